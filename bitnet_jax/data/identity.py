"""What a source holds, as a value to key the cache on."""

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
from bitnet_jax.system.progress import byte_progress

logger = logging.getLogger(__name__)

ALWAYS_HASHED_BYTES = 256 << 20
# A file this fresh could be written to again without a change in its time stamps.
SETTLING_SECONDS = 3


def source_identity(source: Source, root: Path, *, in_part: bool) -> list[Any]:
    """Changes whenever the documents would. `in_part` says that the files may be too large to read to the end."""
    kinds = key_of([(file.format, file.is_named) for file in source.files])
    options = dataclasses.asdict(source.options)
    if not source.options.prompt_key:  # Keeps the keys of the caches that were built before there were prompts.
        del options["prompt_key"]
    return [options, kinds, _content_key(source, root, in_part)]


def _content_key(source: Source, root: Path, in_part: bool) -> str:
    files = source.files
    if sum(file.size or 0 for file in files if file.is_local) <= ALWAYS_HASHED_BYTES:
        return _hash_files(files, in_part)
    if in_part:
        newest = max(file.changed_at for file in files)
        time.sleep(min(max(newest + SETTLING_SECONDS - time.time(), 0), SETTLING_SECONDS))
        return key_of([(file.path, file.stamp or uuid.uuid4().hex) for file in files])
    memo = root / "digests" / f"{key_of([(file.path, file.stamp) for file in files])}.json"
    if known := read_record(memo):
        return str(known["key"])
    settled = all(file.stamp and file.changed_at < time.time() - SETTLING_SECONDS for file in files)
    key = _hash_files(files, in_part)
    if settled:
        write_record(memo, {"key": key})
    return key


def _hash_files(files: tuple[InputFile, ...], in_part: bool) -> str:
    digests, done = [], 0
    with byte_progress("Checking", sum(file.size or 0 for file in files)) as report:
        for file in files:
            if not file.is_local and file.stamp:
                digests.append(key_of(file.path, file.stamp))
            elif not file.is_local and in_part:
                logger.warning(f"The server can't tell whether {file.path} has changed, so it is read again each time.")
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
