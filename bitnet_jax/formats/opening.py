"""From a MODEL argument to the reader for its format."""

import os
from pathlib import Path

from bitnet_jax.errors import InputError
from bitnet_jax.formats.gguf_reader import open_gguf
from bitnet_jax.formats.hf_reader import CONFIG_FILE, open_transformers
from bitnet_jax.formats.hub import HUB_NAME, download
from bitnet_jax.formats.run_folder import open_run
from bitnet_jax.formats.stored import StoredModel
from bitnet_jax.runs.folder import RunFolder
from bitnet_jax.runs.storage import Location

_CHOICES = "Name the folder of a run, a transformers folder, a GGUF file, or a Hugging Face model as OWNER/MODEL."


def open_model(model: str | os.PathLike[str], checkpoint: str | int = "best") -> StoredModel:
    """A run folder, a transformers folder, a GGUF file or a Hugging Face name. Only a run has checkpoints."""
    origin = os.fspath(model)
    if not origin.startswith("hf://"):
        folder = RunFolder(Location.of(origin))
        if folder.is_run():
            return open_run(folder, checkpoint)
        if folder.root.local is None:
            raise InputError(f"{origin} has no run.json, and only a run is read from a bucket. Copy it to a disk.")
    path = Path(origin).expanduser()
    # A mistyped runs/name isn't sent to the Hub.
    name = None if path.exists() or (path.parts and Path(path.parts[0]).is_dir()) else HUB_NAME.fullmatch(origin)
    if name is None and not path.exists():
        raise InputError(f"{origin} doesn't exist. {_CHOICES}")
    if path.is_dir() and not (path / CONFIG_FILE).exists():
        raise InputError(f"{origin} has no run.json or {CONFIG_FILE}. {_CHOICES}")
    if checkpoint != "best":
        raise InputError(f"{origin} isn't a run, so it has no checkpoint {checkpoint}. Leave that out.")
    path = (download(name) if name else path).absolute()
    return open_transformers(path, origin.rstrip("/")) if path.is_dir() else open_gguf(path)
