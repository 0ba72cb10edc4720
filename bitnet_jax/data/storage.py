"""The token cache's folder: its keys, its small JSON records, and the lock on an entry that is being built."""

import contextlib
import hashlib
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bitnet_jax.system.files import cache_folder, remove, replacing
from bitnet_jax.system.locks import file_lock

CACHE_VERSION = 1
"""Raise it whenever the same files and settings would give other ids, or the layout changes."""


def cache_root(configured: str | None) -> Path:
    return cache_folder(configured) / f"tokens-v{CACHE_VERSION}"


def key_of(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def write_record(path: Path, content: dict[str, Any]) -> None:
    with replacing(path, durable=False) as temporary:
        temporary.write_text(json.dumps({"format_version": CACHE_VERSION, "content": content}))


def read_record(path: Path) -> dict[str, Any] | None:
    """What `write_record` stored, or None. A damaged record counts as missing, since it can be rebuilt."""
    try:
        record = json.loads(path.read_bytes())
        return record["content"] if record["format_version"] == CACHE_VERSION else None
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
