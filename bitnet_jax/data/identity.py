"""The cache key of a source's content."""

import dataclasses
import hashlib
import logging
import time
import uuid
from pathlib import Path
from typing import Any

from bitnet_jax.data.files import InputFile
from bitnet_jax.data.sources import Source
from bitnet_jax.data.storage import key_of, read_record, write_record
from bitnet_jax.system.console import showing_progress

log = logging.getLogger(__name__)

ALWAYS_HASHED_BYTES = 256 << 20
# A file this fresh could be written to again without a change in its time stamps.
SETTLING_SECONDS = 3


def source_identity(source: Source, root: Path, *, is_partial_read: bool) -> list[Any]:
    """Changes whenever the documents would. `is_partial_read` means that only the files' start is needed."""
    kinds = key_of([(file.format, file.is_named) for file in source.files])
    options = dataclasses.asdict(source.options)
    for name in ("packing", "objective", "needs_answer"):  # `CorpusPlan` adds them, where they make a difference.
        del options[name]
    if not source.options.prompt_key:  # Stored caches without prompts have keys that lack this option.
        del options["prompt_key"]
    return [options, kinds, _content_key(source, root, is_partial_read)]


def _content_key(source: Source, root: Path, is_partial_read: bool) -> str:
    files = source.files
    if sum(file.size or 0 for file in files if file.is_local) <= ALWAYS_HASHED_BYTES:
        return _hash_files(files, is_partial_read)
    if is_partial_read:
        newest = max(file.changed_at for file in files)
        time.sleep(min(max(newest + SETTLING_SECONDS - time.time(), 0), SETTLING_SECONDS))
        return key_of([(file.path, file.stamp or uuid.uuid4().hex) for file in files])
    memo = root / "digests" / f"{key_of([(file.path, file.stamp) for file in files])}.json"
    if known := read_record(memo):
        return str(known["key"])
    settled = all(file.stamp and file.changed_at < time.time() - SETTLING_SECONDS for file in files)
    key = _hash_files(files, is_partial_read)
    if settled:
        write_record(memo, {"key": key})
    return key


def _hash_files(files: tuple[InputFile, ...], is_partial_read: bool) -> str:
    digests, done = [], 0
    with showing_progress("Checking", sum(file.size or 0 for file in files)) as report:
        for file in files:
            if not file.is_local and file.stamp:
                digests.append(key_of(file.path, file.stamp))
            elif not file.is_local and is_partial_read:
                log.warning(f"The server can't tell whether {file.path} has changed, so it is read again each time.")
                digests.append(uuid.uuid4().hex)
            else:
                digest = hashlib.sha256()
                with file.open() as handle:
                    while block := handle.read(1 << 20):
                        digest.update(block)
                        done += len(block)
                        report(done)
                digests.append(digest.hexdigest())
    return key_of(digests)
