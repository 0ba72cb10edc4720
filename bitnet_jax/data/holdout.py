"""Which bytes of a spool are training text, and which are held out. It depends on neither seed nor tokenizer."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from bitnet_jax.data.spool import Spool

MANY_DOCUMENTS = 20
_BUCKETS = 1 << 16

Span = tuple[int, int]


@dataclass(frozen=True)
class Holdout:
    """A split of the first `extent` bytes of `spool`. Any later bytes are training text."""

    spool: Spool
    extent: int
    fraction: float
    held_buckets: np.ndarray | None
    """Documents are hashed into buckets, and these are held out. None holds out each document's tail instead."""

    def training_spans(self, limit: int) -> Iterator[Span]:
        """The training documents within `limit` bytes, which is at least the extent."""
        stop = 0
        for start, cut, stop in self._cuts():
            if start < cut and stop < self.extent:
                yield start, cut
        # The extent may end inside a document. If no part of it is held out, it stays one span with its remainder.
        resume = start if cut == stop else stop
        if start < cut < stop:
            yield start, cut
        for entries in self.spool.entries(limit):
            for start, stop, _ in entries[entries["stop"] > resume].tolist():
                yield max(start, resume), stop

    def validation_spans(self) -> Iterator[Span]:
        return ((cut, stop) for _, cut, stop in self._cuts() if cut < stop)

    def split_documents(self) -> int:
        return 0 if self.held_buckets is not None else sum(start < cut < stop for start, cut, stop in self._cuts())

    def _cuts(self) -> Iterator[tuple[int, int, int]]:
        """For each document its start, where its held-out part starts, and its stop."""
        for entries in self.spool.entries(self.extent):
            starts, stops = entries["start"].tolist(), entries["stop"].tolist()
            if self.held_buckets is not None:
                cuts = np.where(self.held_buckets[_bucket(entries)], entries["start"], entries["stop"]).tolist()
            else:
                heads = ((entries["stop"] - entries["start"]) * (1 - self.fraction)).astype(np.int64)
                cuts = [self.spool.boundary(cut) for cut in (entries["start"] + np.maximum(heads, 1)).tolist()]
            yield from zip(starts, cuts, stops, strict=True)


def hold_out(spool: Spool, extent: int, fraction: float) -> Holdout:
    """Hold out about `fraction` of the bytes: whole documents where there are many, and otherwise each one's tail."""
    held = np.zeros(_BUCKETS, bool)
    if not fraction:
        return Holdout(spool, extent, fraction, held)
    sizes = np.zeros(_BUCKETS)
    for entries in spool.entries(extent):
        sizes += np.bincount(_bucket(entries), entries["stop"] - entries["start"], _BUCKETS)
    filled = np.flatnonzero(sizes)
    if len(filled) < MANY_DOCUMENTS:
        return Holdout(spool, extent, fraction, None)
    target_bytes, held_bytes = fraction * extent, 0.0
    for bucket, size in zip(filled.tolist(), sizes[filled].tolist(), strict=True):
        if held_bytes < target_bytes and held_bytes + size <= min(1.1 * target_bytes, (target_bytes + extent) / 2):
            held[bucket] = True
            held_bytes += size
    if sizes.max() > extent / 2 or (held_bytes < target_bytes / 2 and sizes.max() > extent / 10):
        return Holdout(spool, extent, fraction, None)  # a few long documents hold much of the text
    if not held_bytes:
        held[filled[sizes[filled].argmin()]] = True
    return Holdout(spool, extent, fraction, held)


def _bucket(entries: np.ndarray) -> np.ndarray:
    # By content, so that the copies of a document all fall on the same side.
    return (entries["checksum"] * np.uint32(0x9E3779B1)) >> 16
