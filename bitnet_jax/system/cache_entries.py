"""Listing and pruning what the cache folder holds.

An entry is a folder. Whoever builds it has an exclusive lock on its file `lock`, and whoever uses it has a shared one
on `in-use`, whose time is that of the last use.
"""

import fcntl
import json
import os
import re
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from bitnet_jax.system.files import IN_USE_FILE, explain_read_errors, explain_write_errors, take_lock

State = Literal["idle", "in use", "can't be locked", "not ours", "removed"]

_TOKENS = r"tokens-v\d+"
_KINDS = {
    "tokens": rf"{_TOKENS}/[0-9a-f]{{32}}",
    "digests": rf"{_TOKENS}/digests",
    "compiled": r"xla-[0-9a-f]{12}",
    "verdicts": r"verdicts-v\d+",
    "traces": r"traces-v\d+",
    "layers": r"layers-[0-9a-f]{16}",
    "leftover": rf"({_TOKENS}/)?\.pruned-[0-9a-f]{{32}}",
}


@dataclass(frozen=True)
class Entry:
    path: Path
    kind: str
    bytes: int
    last_used: float
    state: State
    purpose: str


def list_entries(root: Path) -> list[Entry]:
    """The most recently used first. Nothing is changed."""
    entries = []
    with explain_read_errors(root, "Name the cache's folder with --dir or BITNET_JAX_CACHE."):
        for top in root.iterdir() if root.exists() else ():
            for path in top.iterdir() if re.fullmatch(_TOKENS, top.name) and top.is_dir() else [top]:
                with suppress(FileNotFoundError):  # Another process has just pruned it.
                    entries.append(_examine(root, path))
    return sorted(entries, key=lambda entry: (-entry.last_used, entry.path))


def prune(entries: list[Entry], max_age: float | None, max_bytes: float | None, dry_run: bool) -> list[Entry]:
    """Remove idle entries that are too old, and the least recently used until the rest fit. Returns them all."""
    total, after = total_bytes(entries), []
    for entry in reversed(entries):
        is_old = max_age is not None and time.time() - entry.last_used >= max_age
        is_excess = max_bytes is not None and (total > max_bytes or not max_bytes)
        if entry.state == "idle" and (is_old or is_excess or entry.kind == "leftover"):
            entry = replace(entry, state="removed" if dry_run else _remove(entry.path))
            total -= entry.bytes if entry.state == "removed" else 0
        after.append(entry)
    return after[::-1]


def total_bytes(entries: list[Entry]) -> int:
    return sum(entry.bytes for entry in entries if entry.state not in ("not ours", "removed"))


def _examine(root: Path, path: Path) -> Entry:
    name = path.relative_to(root).as_posix()
    kind = next((kind for kind, pattern in _KINDS.items() if re.fullmatch(pattern, name)), None)
    if kind is None or path.is_symlink() or not path.is_dir():
        # Not measured: the folder may be a whole drive that the cache shares.
        return Entry(path, "other", 0, path.lstat().st_mtime, "not ours", "")
    last_used = (path / IN_USE_FILE if (path / IN_USE_FILE).exists() else path).stat().st_mtime
    size = 0
    for folder, _, names in os.walk(path):
        for name in names:
            with suppress(FileNotFoundError):
                size += Path(folder, name).lstat().st_size
    with _claim(path, create=False) as state:
        return Entry(path, kind, size, last_used, state, _purpose(kind, path))


def _purpose(kind: str, path: Path) -> str:
    if kind == "tokens":
        try:
            return ", ".join(json.loads((path / "sources.json").read_bytes())["content"]["sources"])
        except (OSError, ValueError, KeyError, TypeError):
            return "text that it doesn't name"
    if kind == "compiled":
        return f"{len(list(path.glob('*-cache')))} programs for one kind of CPU"
    if kind == "verdicts":
        return "the results of checking the kernels against the Python"
    if kind == "traces":
        return "traced programs, for a quick start of generate, chat and eval"
    if kind == "layers":
        return f"{len(list(path.glob('layer-*.bin')))} layers of a streamed base"
    return "the checksums of large sources" if kind == "digests" else "what an interrupted prune left"


@contextmanager
def _claim(path: Path, create: bool) -> Iterator[State]:
    """While this yields "idle", nothing can begin to use the entry. Without `create`, that is only a glance."""
    with ExitStack() as held:
        state: State = "idle"
        try:
            for file in (file for file in (path / "lock", path / IN_USE_FILE) if create or file.exists()):
                if (descriptor := take_lock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)) is None:
                    state = "can't be locked"
                    break
                held.callback(os.close, descriptor)
        except OSError as error:
            state = "in use" if isinstance(error, BlockingIOError) else "can't be locked"
        yield state


def _remove(path: Path) -> State:
    # Renamed first, so that an interrupt leaves no half of an entry to be used.
    doomed = path.with_name(f".pruned-{uuid.uuid4().hex}")
    with explain_write_errors(path, "check its permissions"):
        with _claim(path, create=True) as state:
            if state != "idle":
                return state
            path.rename(doomed)
        with suppress(FileNotFoundError):  # Another prune has taken it over.
            shutil.rmtree(doomed)
    return "removed"
