"""The kernel's file lock, which is released however its process ends."""

import fcntl
import logging
import os
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from bitnet_jax.errors import InputError

log = logging.getLogger(__name__)

IN_USE_FILE = "in-use"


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
