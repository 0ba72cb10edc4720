"""The folder that holds a conversion's finished blocks, so that it resumes and its memory stays flat."""

import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bitnet_jax.errors import InputError
from bitnet_jax.system.files import TEMPORARY_SUFFIX, explain_write_errors, file_lock, remove, replacing
from bitnet_jax.system.storage import Location, refuse_foreign_folder

FORMAT_VERSION = 1

_SETTINGS = "conversion.json"
_FIX = "name another output"

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class WorkFolder:
    path: Path

    def save(self, layer: int, arrays: Arrays) -> None:
        with explain_write_errors(self.path, _FIX), replacing(self._file(layer)) as new, new.open("wb") as file:
            np.savez(file, allow_pickle=False, **arrays)

    def has(self, layer: int) -> bool:
        """A zip file carries checksums, so a damaged block counts as missing."""
        try:
            with zipfile.ZipFile(self._file(layer)) as archive:
                return archive.testzip() is None
        except (OSError, ValueError, EOFError, NotImplementedError, zipfile.BadZipFile):
            return False

    def read(self, layer: int, name: str) -> np.ndarray:
        with np.load(self._file(layer), allow_pickle=False) as arrays:
            return arrays[name]

    def _file(self, layer: int) -> Path:
        return self.path / f"block-{layer}.npz"


@contextmanager
def working_in(path: Path, settings: dict[str, Any]) -> Iterator[WorkFolder]:
    """The folder is removed if the block succeeds. One that an earlier try left must have the same `settings`."""
    root, busy = Location(str(path)), f"Another process is converting in {path}. Wait for it, or {_FIX}."
    refuse_foreign_folder(
        root, _SETTINGS, "--output", "is no conversion's", lambda name: name.endswith(TEMPORARY_SUFFIX)
    )
    with explain_write_errors(path, _FIX):
        path.mkdir(parents=True, exist_ok=True)
    with file_lock(path, if_busy=busy, wait=False, if_unsupported="Start no second conversion there."):
        saved = (root / _SETTINGS).read_json(FORMAT_VERSION) if any(path.glob("block-*.npz")) else settings
        if changed := [key for key, value in settings.items() if saved.get(key) != value]:
            raise InputError(
                f"{path} holds an unfinished conversion that differs in its {', '.join(changed)}. Undo that to "
                f"resume it, delete that folder to start over, or {_FIX}."
            )
        (root / _SETTINGS).write_json(settings, FORMAT_VERSION)
        yield WorkFolder(path)
        remove(path)
