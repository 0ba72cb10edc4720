"""Token streams -> batches, through Grain. Runs resume by this order, so it must never change."""

import hashlib
import itertools
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bitnet_jax.data.corpus import Corpus, row_count, whole_ratio
from bitnet_jax.data.flags import PROMPT_FLAG
from bitnet_jax.data.records import RecordRows, RecordStream
from bitnet_jax.data.streams import TokenStream
from bitnet_jax.errors import InputError

_ENDLESS = 1 << 62


def training_samples(corpus: Corpus, context: int, seed: int) -> Any:
    """An endless Grain data set of rows, each int32 [context + 1] with the cache's `flags`."""
    import grain

    streams, sources = list(corpus.train.values()), []
    for index, stream in enumerate(streams):
        if isinstance(stream, RecordStream):
            sources.append(_shuffled_records(stream.rows(context), _derive(seed, index)))
        else:
            sources.append(_shuffled_windows(stream, context, _derive(seed, index)))
    shares = whole_ratio(corpus.weights or [row_count(stream, context) for stream in streams])
    return grain.MapDataset.select_from_datasets(sources, _Mixture(shares))


def training_rows(corpus: Corpus, context: int, batch_size: int, seed: int, rows: Sequence[int] | None = None) -> Any:
    """A Grain data set with each step's int32 [rows, context + 1]. Row r of step s is sample s * batch_size + r."""
    import grain

    # A few records are worth tuning on, even if a batch then holds some twice.
    has_records = any(isinstance(stream, RecordStream) for stream in corpus.train.values())
    if corpus.train_tokens <= context * batch_size and not has_records:
        raise InputError(
            f"The corpus is too small for one batch: it has {corpus.train_tokens:,} training tokens, and "
            f"train.batch_size={batch_size} sequences of model.context={context} need {context * batch_size + 1:,}. "
            "Add text, or lower one of the two."
        )
    own_rows, mixed = range(batch_size) if rows is None else rows, training_samples(corpus, context, seed)
    own = grain.MapDataset.select_from_datasets([mixed], _HostRows(own_rows, batch_size))
    return own.batch(len(own_rows), batch_fn=np.stack)


def evaluation_rows(stream: TokenStream, context: int) -> Iterator[np.ndarray]:
    """Rows with `flags`, in which every scored token is a target once. The last of plain text may be short."""
    if isinstance(stream, RecordStream):
        return map(stream.rows(context).row, range(row_count(stream, context)))
    starts = range(stream.bos_id is not None, len(stream) - 1, context)
    return (_with_bos_unscored(stream.read(start, start + context + 1), stream) for start in starts)


def padded_batches(rows: Iterator[np.ndarray], context: int, batch_size: int) -> Generator[np.ndarray, None, None]:
    while taken := [*itertools.islice(rows, batch_size)]:
        batch = np.full((batch_size, context + 1), PROMPT_FLAG, np.int32)
        for place, row in enumerate(taken):
            batch[place, : len(row)] = row
        yield batch


def _with_bos_unscored(tokens: np.ndarray, stream: TokenStream) -> np.ndarray:
    return tokens if stream.bos_id is None else np.where(tokens == stream.bos_id, tokens | PROMPT_FLAG, tokens)


def _shuffled_windows(stream: TokenStream, context: int, seed: int) -> Any:
    """An endless Grain data set of windows, each epoch covering all of `stream` in a new order.

    The stream is a ring: its first end-of-text token also closes its last document, so no tail is dropped. After the
    first epoch the windows' edges move too, or a small corpus would show the very same sequences again and again.
    """
    import grain

    count = row_count(stream, context)
    order: Any = grain.MapDataset.range(count).shuffle(seed=seed).repeat()

    def window(index: int) -> np.ndarray:
        epoch = index // count
        shift = _derive(seed, epoch) % context if epoch else 0
        start = (order[index] * context + shift) % len(stream)
        tokens = stream.read(start, start + context + 1)
        while len(tokens) <= context:
            tokens = np.concatenate([tokens, stream.read(0, context + 1 - len(tokens))])
        return _with_bos_unscored(tokens, stream)

    return grain.MapDataset.range(_ENDLESS).map(window)


def _shuffled_records(rows: RecordRows, seed: int) -> Any:
    """An endless Grain data set of rows. Each epoch has every record once, in a new order and with new neighbours."""
    import grain

    order: Any = grain.MapDataset.range(len(rows)).shuffle(seed=seed).repeat()
    return grain.MapDataset.range(_ENDLESS).map(lambda index: rows.row(order[index], _derive(seed, index // len(rows))))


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
