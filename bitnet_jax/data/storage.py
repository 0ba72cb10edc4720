"""The cache folder: where it is, who may write to it, and records that are whole or absent."""

import contextlib
import errno
import fcntl
import hashlib
import json
import logging
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bitnet_jax.errors import InputError, StorageError
from bitnet_jax.system.cache_folder import cache_folder

logger = logging.getLogger(__name__)

CACHE_VERSION = 1
"""Raise it whenever the same files and settings would give other ids, or the layout changes."""


def cache_root(configured: str | None) -> Path:
    return cache_folder(configured) / f"tokens-v{CACHE_VERSION}"


def key_of(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def write_record(path: Path, content: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{uuid.uuid4().hex}.partial")
    partial.write_text(json.dumps({"format_version": CACHE_VERSION, "content": content}))
    partial.replace(path)


def read_record(path: Path) -> dict[str, Any] | None:
    """What `write_record` stored, or None. All that is in the cache can be made again, so damage is only a miss."""
    try:
        record = json.loads(path.read_bytes())
        return record["content"] if record["format_version"] == CACHE_VERSION else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def remove(folder: Path) -> None:
    with contextlib.suppress(FileNotFoundError):
        shutil.rmtree(folder)


def publish(finished: Path, target: Path) -> None:
    """Make a finished folder visible, all at once."""
    try:
        finished.rename(target)
    except OSError:
        if not target.is_dir():  # otherwise another builder, on a disk without locks, has put the same thing there
            raise


@contextlib.contextmanager
def workspace(entry: Path) -> Iterator[Path]:
    """A folder in `entry` that only this builder writes to. It holds what a killed builder left, to resume from."""
    entry.mkdir(parents=True, exist_ok=True)
    with (entry / "lock").open("a") as lock:
        if _acquire(lock.fileno(), entry):
            yield entry / "building"
            remove(entry / "building")
        else:
            with tempfile.TemporaryDirectory(prefix="building-", dir=entry) as private:
                yield Path(private)


def _acquire(descriptor: int, entry: Path) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        logger.info(f"Another process is preparing the same text in {entry}. Waiting for it.")
        fcntl.flock(descriptor, fcntl.LOCK_EX)
    except OSError:
        logger.warning(f"The disk of {entry} has no file locks, so a build that is killed there starts over.")
        return False
    return True


@contextlib.contextmanager
def explained_disk_errors(root: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST):
            raise InputError(
                f"Can't use {root} for the token cache: {error.strerror}. Set data.cache_dir to a writable folder."
            ) from error
        raise StorageError(
            f"Can't write the token cache in {root}: {error.strerror or error}. "
            "Free some space, or set data.cache_dir to another disk."
        ) from error
