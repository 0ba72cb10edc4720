"""Encodes spooled text to a token stream, on every core and in bounded memory. A killed build resumes."""

import collections
import contextlib
import dataclasses
import logging
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from bitnet_jax.data.flags import FIELD_BYTE, OPENS_RECORD, PROMPT_FLAG
from bitnet_jax.data.holdout import Span
from bitnet_jax.data.prompts import encode_with_prompts
from bitnet_jax.data.records import RecordStream, encode_records
from bitnet_jax.data.rendering.framed import is_framed
from bitnet_jax.data.rendering.renderer import Renderer
from bitnet_jax.data.spool import Spool
from bitnet_jax.data.storage import read_record, write_record
from bitnet_jax.data.streams import StreamWriter, TokenStream
from bitnet_jax.data.tokenizers.base import Tokenizer, Utf8Passage
from bitnet_jax.system.console import showing_progress
from bitnet_jax.system.host import usable_cores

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
    spool: Spool, extent: int, spans: Iterable[Span], renderer: Renderer, folder: Path, max_tokens: int | None = None
) -> tuple[TokenStream, bool]:
    """Write the text at `spans` to a stream in `folder`, up to `max_tokens`. Also returns whether that was reached.

    It is a stream of records if the spool has any framed ones within `extent`.
    """
    tokenizer, options, has_records = renderer.tokenizer, spool.source.options, bool(spool.forms(extent))
    has_flags, bos_id = has_records or options.marks_prompts, renderer.conventions.bos_id
    bos_id = None if has_records or options.packing == "legacy" or bos_id == tokenizer.eos_id else bos_id
    writer = StreamWriter(folder, tokenizer.vocab_size + PROMPT_FLAG * has_flags)
    state_path = folder.with_name(f"{folder.name}.json")
    state = read_record(state_path) or {}
    state = state if state.get("has_records", False) == has_records else {}
    if writer.keep(state.get("tokens", 0), state.get("sha256")):
        log.info(f"Resuming the token cache of {spool.source.label} after {state['tokens']:,} tokens.")
    else:
        state = {"offset": 0, "tokens": 0, "documents": 0, "text_bytes": 0, "has_records": has_records}
    encode = partial(encode_with_prompts, tokenizer) if has_flags else partial(_encode_text, tokenizer, bos_id)
    encode = partial(encode_records, renderer) if has_records else encode
    encoded = _encode_in_order(_blocks(spool, spans, tokenizer, state["offset"]), encode)
    on_disk = dict(state)  # The saved state lags one flush behind, so that encoding needn't wait for the disk.
    is_full = False
    with showing_progress("Encoding", spool.size) as report, contextlib.closing(encoded), contextlib.closing(writer):
        for block, ids in encoded:
            starts = np.flatnonzero(ids & OPENS_RECORD if has_records else ids == tokenizer.eos_id)
            if max_tokens is not None and (is_full := writer.tokens + len(ids) >= max_tokens):
                ids = _within(max_tokens - writer.tokens, ids, block, starts)
            writer.append(ids)
            state["documents"] += int(np.count_nonzero(starts < len(ids)))
            state["text_bytes"] += _text_bytes(ids, tokenizer) if is_full or has_flags else block.text_bytes
            if is_full:
                break
            if writer.unflushed >= SAVE_EVERY_TOKENS:
                writer.start_flush()
                write_record(state_path, on_disk)
                on_disk = state | {"offset": block.stop, "tokens": writer.tokens, "sha256": writer.digest.sha256}
            report(block.stop)
    stream = dataclasses.replace(writer.finish(state["documents"], state["text_bytes"]), bos_id=bos_id)
    return RecordStream.indexed(stream, tokenizer.eos_id) if has_records else stream, is_full


def _encode_text(tokenizer: Tokenizer, bos_id: int | None, passages: list[Utf8Passage]) -> np.ndarray:
    ids = tokenizer.encode_utf8(passages)
    return ids if bos_id is None else np.insert(ids, np.flatnonzero(ids == tokenizer.eos_id) + 1, bos_id)


def _text_bytes(tokens: np.ndarray, tokenizer: Tokenizer) -> int:
    is_field = tokens & FIELD_BYTE > 0
    ids = (tokens[~is_field] if is_field.any() else tokens) & (FIELD_BYTE - 1)
    return int(tokenizer.byte_lengths().take(ids).sum())


def _within(room: int, ids: np.ndarray, block: Block, starts: np.ndarray) -> np.ndarray:
    """The first `room` ids, less a record that they would cut."""
    starts = starts[starts <= room]
    cuts_a_record = room < len(ids) and any(block.are_records[len(starts) - 1 : len(starts)])
    return ids[: starts[-1] if cuts_a_record else room]


def _blocks(spool: Spool, spans: Iterable[Span], tokenizer: Tokenizer, offset: int) -> Iterator[Block]:
    step = max(BLOCK_BYTES, 4 * tokenizer.longest_segment + 4)  # more than a segment, even in 4-byte characters
    passages, are_records, size, stop = [], [], 0, 0
    for start, stop, opens, is_record in spans:
        position = max(start, offset)
        while position < stop:
            is_whole = stop - position <= step or is_framed(spool.read(position, position + 1))
            end = stop if is_whole else spool.boundary(position + step)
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
