"""Local files: where caches go, replacing a file atomically, and turning an OSError into a message with the fix."""

import errno
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from bitnet_jax.errors import InputError, StorageError

TEMPORARY_SUFFIX = ".tmp"

# With these the path is at fault. With any other, the disk is.
_BAD_PATH_ERRORS = ("EACCES", "EPERM", "EROFS", "ENOENT", "ENOTDIR", "EEXIST", "ENAMETOOLONG", "ELOOP", "EBUSY")


def remove(path: Path) -> None:
    """Delete a file or a folder, if it exists."""
    with suppress(FileNotFoundError):
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def temporary_beside(path: Path) -> Path:
    return path.with_name(f".{path.name[:50]}.{uuid.uuid4().hex[:8]}{TEMPORARY_SUFFIX}")


@contextmanager
def replacing(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yield a path at which to write a file or a folder. It replaces `path` only if the block succeeds.

    `durable` flushes the content to the disk first, so that a power cut can't leave it half written.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    new, old = temporary_beside(path), temporary_beside(path)
    try:
        yield new
        for written in filter(Path.is_file, (new, *new.rglob("*")) if durable else ()):
            with written.open("rb+") as file:
                os.fsync(file.fileno())
        if new.is_dir() and path.is_dir():  # A rename can't overwrite a folder that has content.
            path.rename(old)
        new.replace(path)
    finally:
        if old.exists() and not path.exists():
            old.rename(path)
        with suppress(OSError):  # A failure to clean up must not hide the outcome.
            remove(new)
            remove(old)


@contextmanager
def explain_write_errors(what: object, fix: str) -> Iterator[None]:
    """Raise an InputError for a bad path and a StorageError for a failing disk. `fix` says how to choose another."""
    try:
        yield
    except OSError as error:
        problem = f"Can't write {what}: {error.strerror or error}."
        if errno.errorcode.get(error.errno or 0) in _BAD_PATH_ERRORS:
            raise InputError(f"{problem} {fix[0].upper()}{fix[1:]}.") from error
        raise StorageError(f"{problem} Free some space, or {fix}.") from error


@contextmanager
def explain_read_errors(path: object, advice: str = "Check it and its permissions.") -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Can't read {error.filename or path}: {error.strerror or error}. {advice}") from error


def cache_folder(configured: str | None = None) -> Path:
    """The folder for the caches of tokens, compiled programs and layers."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "bitnet_jax"
    return Path(configured or os.environ.get("BITNET_JAX_CACHE") or default).expanduser().resolve()
