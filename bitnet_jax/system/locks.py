"""The kernel's file lock, which is released however its process ends."""

import fcntl
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bitnet_jax.errors import InputError

log = logging.getLogger(__name__)


@contextmanager
def file_lock(path: Path, *, if_busy: str, wait: bool, if_unsupported: str) -> Iterator[bool]:
    """Lock a folder, or a file that is created if needed. Yields False where the file system has no locks.

    If another process has the lock, `if_busy` is logged before waiting, or raised as an InputError without `wait`.
    """
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_WRONLY | os.O_CREAT, 0o666)
    try:
        locked = True
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if not wait:
                raise InputError(if_busy) from None
            log.info("%s Waiting for it.", if_busy)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        except OSError:
            log.warning("The disk of %s has no file locks. %s", path, if_unsupported)
            locked = False
        yield locked
    finally:
        os.close(descriptor)
