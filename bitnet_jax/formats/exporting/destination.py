"""Where an export goes: it appears whole or not at all, and replaces only an earlier export."""

import contextlib
import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from bitnet_jax.errors import InputError, StorageError
from bitnet_jax.formats.gguf.container import read_gguf
from bitnet_jax.formats.gguf.reader import DETAILS_KEY
from bitnet_jax.formats.hf.reader import EXPORT_FILE, exported_files, sha256_of

_BAD_PATH_ERRORS = (
    errno.EACCES,
    errno.EPERM,
    errno.EROFS,
    errno.ENOTDIR,
    errno.EEXIST,
    errno.ENAMETOOLONG,
    errno.EBUSY,
)


def checked_destination(output: str | os.PathLike[str], is_folder: bool) -> Path:
    if "://" in os.fspath(output) or not os.fspath(output):
        raise InputError(f"An export is written to a local path, not to {os.fspath(output)!r}. Name one.")
    path = Path(output).expanduser().resolve()
    with _explained(path):
        if path.exists() and (obstacle := _folder_obstacle(path) if is_folder else _file_obstacle(path)):
            kind = "folder" if is_folder else "file"
            raise InputError(f"{path} {obstacle}. Nothing was changed. Name a new {kind}, or remove this first.")
    return path


def _file_obstacle(path: Path) -> str | None:
    if not path.is_file():
        return "isn't a file, and a GGUF export is one"
    with contextlib.suppress(InputError):
        if not path.stat().st_size or DETAILS_KEY in read_gguf(path)[0]:
            return None
    return "exists, and isn't an earlier export"


def _folder_obstacle(path: Path) -> str | None:
    if not path.is_dir():
        return "isn't a folder, and this export is one"
    if Path.cwd().is_relative_to(path):
        return "holds the working directory, and an export replaces its folder"
    known = exported_files(path) if (path / EXPORT_FILE).is_file() else {}
    for entry in path.rglob("*"):
        name = entry.relative_to(path).as_posix()
        if name in (EXPORT_FILE, ".DS_Store") or (known and entry.is_dir() and not entry.is_symlink()):
            continue
        if name not in known:
            return f"holds {name}, which no export wrote"
        if sha256_of(entry) != known[name]:
            return f"holds {name}, which has changed since it was exported"
    return None


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write, which takes the place of `path` if the block succeeds."""
    with _explained(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        work = Path(tempfile.mkdtemp(prefix=f".{path.name[:100]}.", suffix=".tmp", dir=path.parent))
        new, old = work / "new", work / "old"
        try:
            yield new
            for written in filter(Path.is_file, (new, *new.rglob("*"))):
                with written.open("rb+") as file:
                    os.fsync(file.fileno())
            if path.is_dir():
                path.rename(old)
            new.replace(path)
        finally:
            if old.exists() and not path.exists():
                old.rename(path)
            shutil.rmtree(work, ignore_errors=True)


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        kind = InputError if error.errno in _BAD_PATH_ERRORS else StorageError
        fix = "Name another path" if kind is InputError else "Free some space, or name another path"
        raise kind(f"Can't write {path}: {error.strerror}. Nothing was changed. {fix}.") from error
