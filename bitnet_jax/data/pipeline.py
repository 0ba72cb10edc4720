"""Token streams -> batches, through Grain. Runs resume by this order, so it must never change."""

import hashlib
import itertools
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bitnet_jax.data.corpus import Corpus, whole_ratio, window_count
from bitnet_jax.data.prompts import split_flags
from bitnet_jax.data.streams import TokenStream
from bitnet_jax.errors import InputError

_ENDLESS = 1 << 62


def training_rows(corpus: Corpus, context: int, batch_size: int, seed: int, rows: Sequence[int] | None = None) -> Any:
    """A Grain data set with each step's int32 [rows, context + 1]. Row r of step s is sample s * batch_size + r.

    The ids are as the cache holds them: a prompt's carry a flag, which `prompts.split_flags` takes off.
    """
    import grain

    if corpus.train_tokens <= context * batch_size:
        raise InputError(
            f"The corpus is too small for one batch: it has {corpus.train_tokens:,} training tokens, and "
            f"train.batch_size={batch_size} sequences of model.context={context} need {context * batch_size + 1:,}. "
            "Add text, or lower one of the two."
        )
    own_rows, streams = _checked_rows(rows, batch_size), list(corpus.train.values())
    sources = [_shuffled_windows(stream, context, _derive(seed, index)) for index, stream in enumerate(streams)]
    shares = whole_ratio(corpus.weights or [window_count(stream, context) for stream in streams])
    mixed = grain.MapDataset.select_from_datasets(sources, _Mixture(shares))
    own = grain.MapDataset.select_from_datasets([mixed], _HostRows(own_rows, batch_size))
    return own.batch(len(own_rows), batch_fn=np.stack)


def training_batches(
    corpus: Corpus,
    *,
    context: int,
    batch_size: int,
    seed: int,
    start_step: int = 0,
    rows: Sequence[int] | None = None,
) -> Generator[np.ndarray, None, None]:
    """`training_rows` from `start_step` on, without end."""
    steps = training_rows(corpus, context, batch_size, seed, rows)
    return (steps[step] for step in itertools.count(start_step))


def evaluation_batches(
    stream: TokenStream, *, context: int, batch_size: int, rows: Sequence[int] | None = None
) -> Generator[tuple[np.ndarray, np.ndarray], None, None]:
    """Consecutive windows, in which every token but the first is a target once.

    Each batch is int32 tokens [rows, context + 1] and a mask [rows, context] that is false for padding and prompts.
    """
    own_rows = _checked_rows(rows, batch_size)
    for first in range(0, len(stream) - 1, batch_size * context):
        tokens = np.zeros((len(own_rows), context + 1), np.int32)
        mask = np.zeros((len(own_rows), context), bool)
        for place, row in enumerate(own_rows):
            start = first + row * context
            window, scored = split_flags(stream.read(start, start + context + 1))
            tokens[place, : len(window)] = window
            mask[place, : len(scored[1:])] = scored[1:]
        yield tokens, mask


def _checked_rows(rows: Sequence[int] | None, batch_size: int) -> list[int]:
    own_rows = [int(row) for row in (range(batch_size) if rows is None else rows)]
    if not all(0 <= row < batch_size for row in own_rows):
        raise ValueError(f"rows must lie in range({batch_size}), not {own_rows}")
    return own_rows


def _shuffled_windows(stream: TokenStream, context: int, seed: int) -> Any:
    """An endless Grain data set of windows, each epoch covering all of `stream` in a new order.

    The stream is a ring: its first end-of-text token also closes its last document, so no tail is dropped. After the
    first epoch the windows' edges move too, or a small corpus would show the very same sequences again and again.
    """
    import grain

    count = window_count(stream, context)
    order: Any = grain.MapDataset.range(count).shuffle(seed=seed).repeat()

    def window(index: int) -> np.ndarray:
        epoch = index // count
        shift = _derive(seed, epoch) % context if epoch else 0
        start = (order[index] * context + shift) % len(stream)
        tokens = stream.read(start, start + context + 1)
        while len(tokens) <= context:
            tokens = np.concatenate([tokens, stream.read(0, context + 1 - len(tokens))])
        return tokens

    return grain.MapDataset.range(_ENDLESS).map(window)


@dataclass(frozen=True)
class _Mixture:
    """For Grain: each sample's source, and its place there. Grain's own `mix` rounds the turns differently."""

    shares: Sequence[int]

    def __len__(self) -> int:
        return _ENDLESS

    def __getitem__(self, index: int) -> tuple[int, int]:
        remaining = sum(self.shares)
        for source, share in enumerate(self.shares[:-1]):
            taken = index * share // remaining
            if (index + 1) * share // remaining > taken:
                return source, taken
            index, remaining = index - taken, remaining - share
        return len(self.shares) - 1, index


@dataclass(frozen=True)
class _HostRows:
    """For Grain: the samples that one host reads. With micro-batches they are no plain slice."""

    rows: Sequence[int]
    batch_size: int

    def __len__(self) -> int:
        return _ENDLESS // self.batch_size * len(self.rows)

    def __getitem__(self, index: int) -> tuple[int, int]:
        step, place = divmod(index, len(self.rows))
        return 0, step * self.batch_size + self.rows[place]


def _derive(seed: int, purpose: int) -> int:
    # Grain adds the epoch to its seed, so unhashed, seed 1 would repeat seed 0 an epoch ahead.
    return int.from_bytes(hashlib.sha256(f"{seed}/{purpose}".encode()).digest()[:4], "little")
