"""From a MODEL argument to the reader for its format."""

import os

from bitnet_jax.errors import InputError
from bitnet_jax.formats.run_folder import open_run
from bitnet_jax.formats.stored import StoredModel
from bitnet_jax.runs.folder import RunFolder
from bitnet_jax.runs.storage import Location


def open_model(model: str | os.PathLike[str], checkpoint: str | int = "best") -> StoredModel:
    folder = RunFolder(Location.of(model))
    if not folder.is_run():
        problem = "has no run.json" if folder.root.exists() else "doesn't exist"
        raise InputError(f"{model} {problem}. Name the folder of a run, as in its run.dir.")
    return open_run(folder, checkpoint)
