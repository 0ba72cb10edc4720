"""The folder that holds a conversion's text, finished blocks and checkpoint, so that it resumes."""

import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bitnet_jax.errors import InputError
from bitnet_jax.system.files import TEMPORARY_SUFFIX, explain_write_errors, file_lock, remove, replacing
from bitnet_jax.system.storage import Location, refuse_foreign_folder

FORMAT_VERSION = 2

_SETTINGS = "conversion.json"
_FIX = "name another output"

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class WorkFolder:
    """A piece is a block, by its layer's index, or has a name."""

    path: Path

    def save(self, piece: int | str, arrays: Arrays) -> None:
        with explain_write_errors(self.path, _FIX), replacing(self._file(piece)) as new, new.open("wb") as file:
            np.savez(file, allow_pickle=False, **arrays)

    def has(self, piece: int | str) -> bool:
        """A zip file carries checksums, so a damaged piece counts as missing."""
        try:
            with zipfile.ZipFile(self._file(piece)) as archive:
                return archive.testzip() is None
        except (OSError, ValueError, EOFError, NotImplementedError, zipfile.BadZipFile):
            return False

    def read(self, piece: int | str, name: str) -> np.ndarray:
        with np.load(self._file(piece), allow_pickle=False) as arrays:
            return arrays[name]

    def decided(self, piece: str, decide: Callable[[], Sequence[Any]]) -> list[Any]:
        """Numbers or names that were measured are kept, so that a resume goes on with the same."""
        if not self.has(piece):
            self.save(piece, {"values": np.array(decide())})
        return self.read(piece, "values").tolist()

    def _file(self, piece: int | str) -> Path:
        return self.path / (f"block-{piece}.npz" if isinstance(piece, int) else f"{piece}.npz")


def begun_with(path: Path) -> dict[str, Any] | None:
    """The settings of an unfinished conversion."""
    file = Location(str(path)) / _SETTINGS
    return file.read_json(FORMAT_VERSION) if any(path.glob("*.npz")) and file.exists() else None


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
        saved = begun_with(path) or settings
        if changed := [key for key, value in settings.items() if saved.get(key) != value]:
            raise InputError(
                f"{path} holds an unfinished conversion that differs in its {', '.join(changed)}. Undo that to "
                f"resume it, delete that folder to start over, or {_FIX}."
            )
        (root / _SETTINGS).write_json(settings, FORMAT_VERSION)
        yield WorkFolder(path)
        remove(path)
