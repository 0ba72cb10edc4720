"""Encodes spooled text to a token stream, on every core and in bounded memory. A killed build resumes."""

import collections
import contextlib
import logging
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from bitnet_jax.data.holdout import Span
from bitnet_jax.data.prompts import PROMPT_FLAG, encode_with_prompts, split_flags
from bitnet_jax.data.spool import Spool
from bitnet_jax.data.storage import read_record, write_record
from bitnet_jax.data.streams import StreamWriter, TokenStream
from bitnet_jax.data.tokenizers.base import Tokenizer, Utf8Passage
from bitnet_jax.system.console import byte_progress
from bitnet_jax.system.cpu import usable_cores

log = logging.getLogger(__name__)

BLOCK_BYTES = 1 << 20
SAVE_EVERY_TOKENS = 1 << 22
_MAX_THREADS = 16


@dataclass(frozen=True)
class Block:
    """Text that is encoded in one go. It never ends inside a record."""

    passages: list[Utf8Passage]
    are_records: list[bool]
    """For each document that starts in it."""
    text_bytes: int
    stop: int
    """The offset in the spool at which the next block takes over."""


def encode_spans(
    spool: Spool, spans: Iterable[Span], tokenizer: Tokenizer, folder: Path, max_tokens: int | None = None
) -> tuple[TokenStream, bool]:
    """Write the text at `spans` to a stream in `folder`, up to `max_tokens`. Also returns whether that was reached."""
    has_prompts = bool(spool.source.options.prompt_key)
    writer = StreamWriter(folder, tokenizer.vocab_size + PROMPT_FLAG * has_prompts)
    state_path = folder.with_name(f"{folder.name}.json")
    state = read_record(state_path) or {}
    if writer.keep(state.get("tokens", 0), state.get("sha256")):
        log.info(f"Resuming the token cache of {spool.source.label} after {state['tokens']:,} tokens.")
    else:
        state = {"offset": 0, "tokens": 0, "documents": 0, "text_bytes": 0}
    encode = partial(encode_with_prompts, tokenizer) if has_prompts else tokenizer.encode_utf8
    encoded = _encode_in_order(_blocks(spool, spans, tokenizer, state["offset"]), encode)
    on_disk = dict(state)  # The saved state lags one flush behind, so that encoding needn't wait for the disk.
    is_full = False
    with byte_progress("Encoding", spool.size) as report, contextlib.closing(encoded), contextlib.closing(writer):
        for block, ids in encoded:
            if max_tokens is not None and (is_full := writer.tokens + len(ids) >= max_tokens):
                ids = _within(max_tokens - writer.tokens, ids, block, tokenizer.eos_id)
            writer.append(ids)
            state["documents"] += int(np.count_nonzero(ids == tokenizer.eos_id))
            is_recounted = is_full or has_prompts
            state["text_bytes"] += (
                int(tokenizer.byte_lengths()[split_flags(ids)[0]].sum()) if is_recounted else block.text_bytes
            )
            if is_full:
                break
            if writer.unflushed >= SAVE_EVERY_TOKENS:
                writer.start_flush()
                write_record(state_path, on_disk)
                on_disk = state | {"offset": block.stop, "tokens": writer.tokens, "sha256": writer.digest.sha256}
            report(block.stop)
    return writer.finish(state["documents"], state["text_bytes"]), is_full


def _within(room: int, ids: np.ndarray, block: Block, eos_id: int) -> np.ndarray:
    """The first `room` ids, less a record that they would cut."""
    starts = np.flatnonzero(ids[: room + 1] == eos_id)
    cuts_a_record = room < len(ids) and any(block.are_records[len(starts) - 1 : len(starts)])
    return ids[: starts[-1] if cuts_a_record else room]


def _blocks(spool: Spool, spans: Iterable[Span], tokenizer: Tokenizer, offset: int) -> Iterator[Block]:
    step = max(BLOCK_BYTES, 4 * tokenizer.longest_segment + 4)  # more than a segment, even in 4-byte characters
    passages, are_records, size, stop = [], [], 0, 0
    for start, stop, opens, is_record in spans:
        position = max(start, offset)
        while position < stop:
            end = stop if stop - position <= step else spool.boundary(position + step)
            content = spool.read(position, end)
            if end < stop:
                text = content.decode()
                end -= len(text[tokenizer.cuts(text)[-1] :].encode())
            starts_document = opens and position == start
            passages.append((content[: end - position], starts_document))
            if starts_document:
                are_records.append(is_record)
            size += end - position
            position = end
            if size >= BLOCK_BYTES // 2 and not (is_record and position < stop):
                yield Block(passages, are_records, size, position)
                passages, are_records, size = [], [], 0
    if passages:
        yield Block(passages, are_records, size, stop)


def _encode_in_order(
    blocks: Iterable[Block], encode: Callable[[list[Utf8Passage]], np.ndarray]
) -> Generator[tuple[Block, np.ndarray], None, None]:
    threads = min(usable_cores(), _MAX_THREADS)
    pool = ThreadPoolExecutor(threads, thread_name_prefix="encode")
    running: collections.deque[tuple[Block, Future[np.ndarray]]] = collections.deque()
    try:
        for block in blocks:
            running.append((block, pool.submit(encode, block.passages)))
            if len(running) > 2 * threads:
                oldest, ids = running.popleft()
                yield oldest, ids.result()
        for block, ids in running:
            yield block, ids.result()
    finally:
        pool.shutdown(cancel_futures=True)
