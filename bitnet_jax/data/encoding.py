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
    passages: list[Utf8Passage]
    text_bytes: int
    stop: int
    """The offset in the spool at which the next block takes over."""


def encode_spans(
    spool: Spool, spans: Iterable[Span], tokenizer: Tokenizer, folder: Path, max_tokens: int | None = None
) -> TokenStream:
    """Write the documents at `spans` to a stream in `folder`, up to `max_tokens`."""
    state_path = folder.with_name(f"{folder.name}.json")
    state = read_record(state_path) or {"offset": 0, "tokens": 0, "documents": 0, "text_bytes": 0}
    if state["tokens"]:
        log.info(f"Resuming the token cache of {spool.source.label} after {state['tokens']:,} tokens.")
    has_prompts = bool(spool.source.options.prompt_key)
    writer = StreamWriter(folder, tokenizer.vocab_size + PROMPT_FLAG * has_prompts, kept=state["tokens"])
    encode = partial(encode_with_prompts, tokenizer) if has_prompts else tokenizer.encode_utf8
    encoded = _encode_in_order(_blocks(spool, spans, tokenizer, state["offset"]), encode)
    on_disk = dict(state)  # The saved state lags one flush behind, so that encoding needn't wait for the disk.
    with byte_progress("Encoding", spool.size) as report, contextlib.closing(encoded), contextlib.closing(writer):
        for block, ids in encoded:
            text_bytes, is_cut = block.text_bytes, max_tokens is not None and writer.tokens + len(ids) > max_tokens
            if is_cut or has_prompts:
                ids = ids[: max_tokens and max_tokens - writer.tokens]
                text_bytes = int(tokenizer.byte_lengths()[split_flags(ids)[0]].sum())
            writer.append(ids)
            state["documents"] += int(np.count_nonzero(ids == tokenizer.eos_id))
            state["text_bytes"] += text_bytes
            if writer.tokens == max_tokens:
                break
            if writer.unflushed >= SAVE_EVERY_TOKENS:
                writer.start_flush()
                write_record(state_path, on_disk)
                on_disk = state | {"offset": block.stop, "tokens": writer.tokens}
            report(block.stop)
    return writer.finish(state["documents"], state["text_bytes"])


def _blocks(spool: Spool, spans: Iterable[Span], tokenizer: Tokenizer, offset: int) -> Iterator[Block]:
    step = max(BLOCK_BYTES, 4 * tokenizer.longest_segment + 4)  # more than a segment, even in 4-byte characters
    passages, size, stop = [], 0, 0
    for start, stop in spans:
        position = max(start, offset)
        while position < stop:
            end = stop if stop - position <= step else spool.boundary(position + step)
            content = spool.read(position, end)
            if end < stop:
                text = content.decode()
                end -= len(text[tokenizer.cuts(text)[-1] :].encode())
            passages.append((content[: end - position], position == start))
            size += end - position
            position = end
            if size >= BLOCK_BYTES // 2:
                yield Block(passages, size, position)
                passages, size = [], 0
    if passages:
        yield Block(passages, size, stop)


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
