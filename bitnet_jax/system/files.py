"""Local files: where caches go, atomic replacement, locks, and turning an OSError into a message with the fix."""

import errno
import fcntl
import logging
import os
import shutil
import uuid
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from bitnet_jax.errors import InputError, StorageError

TEMPORARY_SUFFIX = ".tmp"

# With these the path is at fault. With any other, the disk is.
_BAD_PATH_ERRORS = ("EACCES", "EPERM", "EROFS", "ENOENT", "ENOTDIR", "EEXIST", "ENAMETOOLONG", "ELOOP", "EBUSY")
log = logging.getLogger(__name__)
IN_USE_FILE = "in-use"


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


@contextmanager
def file_lock(path: Path, *, if_busy: str, wait: bool, if_unsupported: str) -> Iterator[bool]:
    """Lock a folder, or a file that is created if needed. Yields False where the file system has no locks.

    If another process has the lock, `if_busy` is logged before waiting, or raised as an InputError without `wait`.
    """
    try:
        descriptor = take_lock(path, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        if not wait:
            raise InputError(if_busy) from None
        log.info("%s Waiting for it.", if_busy)
        descriptor = take_lock(path, fcntl.LOCK_EX)
    if descriptor is None:
        log.warning("The disk of %s has no file locks. %s", path, if_unsupported)
        yield False
        return
    try:
        yield True
    finally:
        os.close(descriptor)


class InUse:
    """Keeps `bitnet-jax cache prune` from a cache's folder until it is closed or collected, and records the use.

    Make it before looking into the folder, which it creates if needed.
    """

    def __init__(self, folder: Path) -> None:
        descriptor = None
        with suppress(OSError):  # What can't be written or locked can't be pruned either.
            descriptor = take_lock(folder / IN_USE_FILE, fcntl.LOCK_SH)
            os.utime(folder / IN_USE_FILE)
        self.close = weakref.finalize(self, _release, descriptor)


def take_lock(path: Path, operation: int) -> int | None:
    """A descriptor that holds the lock, or None where the file system has no locks."""
    while True:
        path.parent.mkdir(parents=True, exist_ok=True)
        with ExitStack() as unless_held:
            descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR | os.O_CREAT, 0o666)
            unless_held.callback(os.close, descriptor)
            try:
                fcntl.flock(descriptor, operation)
            except BlockingIOError:
                raise
            except OSError:
                return None
            # A cache may have been pruned meanwhile, and the lock of a deleted file keeps nobody out.
            if path.exists() and os.path.samestat(os.fstat(descriptor), path.stat()):
                unless_held.pop_all()
                return descriptor


def _release(descriptor: int | None) -> None:
    if descriptor is not None:
        with suppress(OSError):
            os.utime(descriptor)
        os.close(descriptor)
