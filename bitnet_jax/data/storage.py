"""The token cache's folder: its keys, its small JSON records, and the lock on an entry that is being built."""

import contextlib
import hashlib
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bitnet_jax.config import DataConfig
from bitnet_jax.system.files import cache_folder, file_lock, remove, replacing
from bitnet_jax.system.storage import Location, json_checksum

CACHE_VERSION = 1
"""Raise it whenever the same files and settings would give other ids, or the layout changes."""
_FOLDER = f"tokens-v{CACHE_VERSION}"


def cache_roots(data: DataConfig) -> tuple[Path, Location | None]:
    """The folder on this machine, and the one in a bucket if that is what data.cache_dir names."""
    if data.cache_dir and data.is_cache_shared:
        return cache_folder() / _FOLDER, Location.of(data.cache_dir) / _FOLDER
    return cache_folder(data.cache_dir) / _FOLDER, None


def key_of(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def write_record(path: Path, content: dict[str, Any]) -> None:
    record = {"format_version": CACHE_VERSION, "content": content, "crc32": json_checksum(content)}
    with replacing(path, durable=False) as temporary:
        temporary.write_text(json.dumps(record))


def read_record(path: Path | Location) -> dict[str, Any] | None:
    """What `write_record` stored, or None. A damaged record counts as missing, since it can be rebuilt."""
    try:
        record = json.loads(Location(str(path)).read())
        checksum = json_checksum(record["content"])
        is_good = record["format_version"] == CACHE_VERSION and record.get("crc32", checksum) == checksum
        return record["content"] if is_good else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def publish(finished: Path, target: Path) -> None:
    """Make a finished folder visible, all at once."""
    try:
        finished.rename(target)
    except OSError:
        if not target.is_dir():  # otherwise another builder, on a disk without locks, has put the same thing there
            raise


@contextlib.contextmanager
def workspace(entry: Path) -> Iterator[Path]:
    """A folder in `entry` that only this builder writes to. It keeps a killed builder's work, to resume from."""
    entry.mkdir(parents=True, exist_ok=True)
    busy, unsupported = f"Another process is preparing the same text in {entry}.", "A build that is killed starts over."
    with file_lock(entry / "lock", if_busy=busy, wait=True, if_unsupported=unsupported) as locked:
        if locked:
            yield entry / "building"
            remove(entry / "building")
        else:
            with tempfile.TemporaryDirectory(prefix="building-", dir=entry) as private:
                yield Path(private)
