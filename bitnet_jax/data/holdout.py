"""Which bytes of a spool are training text, and which are held out. It depends on neither seed nor tokenizer.

Runs resume on the split that they started with, so a rule must never change. Add another instead.
"""

import itertools
import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from bitnet_jax.config.data import HoldoutRule
from bitnet_jax.data.rendering.framed import prompt_of
from bitnet_jax.data.spool import Spool

MANY_DOCUMENTS = 20
_BUCKETS = 1 << 16
_SHORTEST_DIVIDED = 1024
# A source gives about this many passages, unless they would be too short to score in context or needlessly long.
_PASSAGES, _PASSAGE_BYTES = 32, (256, 1 << 16)
_LONGEST_LINE = 4096

Span = tuple[int, int, bool, bool]
"""A start, a stop, whether it opens a document, and whether it is a record."""


@dataclass(frozen=True)
class Holdout:
    """A split of the first `extent` bytes of `spool`. Any later bytes are training text."""

    spool: Spool
    extent: int
    fraction: float
    rule: HoldoutRule
    held_buckets: np.ndarray
    """Documents that stay whole are hashed into buckets, and these are held out."""
    shortest_divided: float = math.inf
    """Plain text of this many bytes or more gives a part of itself instead."""

    def training_spans(self, limit: int) -> Iterator[Span]:
        """The training text within `limit` bytes, which is at least the extent."""
        resume, opens = self.extent, True
        for span in self._spans(held=False):
            if span[1] < self.extent:
                yield span
            else:  # The extent may end inside a document, which then stays one span with its remainder.
                resume, _, opens, _ = span
        for entries in self.spool.entries(limit):
            for start, stop, _, is_record in entries[entries["stop"] > resume].tolist():
                yield max(start, resume), stop, opens or start > resume, is_record

    def validation_spans(self) -> Iterator[Span]:
        return self._spans(held=True)

    def split_documents(self) -> int:
        """How many documents are partly training text and partly held out."""
        divided = (entries[_is_divided(entries, self.shortest_divided)] for entries in self.spool.entries(self.extent))
        return sum(
            bool(self._parts(start, stop, held=True)) for entries in divided for start, stop, *_ in entries.tolist()
        )

    def whole_documents(self) -> tuple[int, int]:
        """How many distinct ones are held out, and how many there are. It is exact only for a few."""
        is_filled = _bucket_sizes(self.spool, self.extent, self.shortest_divided) > 0
        return int((is_filled & self.held_buckets).sum()), int(is_filled.sum())

    def _spans(self, held: bool) -> Iterator[Span]:
        for entries in self.spool.entries(self.extent):
            divided = _is_divided(entries, self.shortest_divided)
            chosen = divided | (self.held_buckets[_bucket(self.spool, entries)] == held)
            for (start, stop, _, is_record), is_divided in zip(entries[chosen].tolist(), divided[chosen], strict=True):
                if not is_divided:
                    yield start, stop, True, is_record
                    continue
                # The parts are joined up, so that the model is taught no end of text where there is none.
                for index, part in enumerate(self._parts(start, stop, held)):
                    yield *part, index == 0, False

    def _parts(self, start: int, stop: int, held: bool) -> list[tuple[int, int]]:
        """A divided document's held-out parts, or those between them."""
        if self.rule == "spread":
            edges = self._passage_edges(start, stop)
        else:
            edges = [self.spool.boundary(start + max(int((stop - start) * (1 - self.fraction)), 1)), stop]
        parts = list(itertools.pairwise([start, *edges, stop]))[held::2]
        return [(first, last) for first, last in parts if first < last]

    def _passage_edges(self, start: int, stop: int) -> list[int]:
        """Evenly spaced passages of whole lines. They depend only on the document, so its copies give the same."""
        usual = min(max(self.fraction * self.extent / _PASSAGES, _PASSAGE_BYTES[0]), _PASSAGE_BYTES[1])
        count = max(round(self.fraction * (stop - start) / usual), 1)
        stride = (stop - start) / count
        length, edges = max(round(self.fraction * stride), 1), []
        for index in range(count):
            low, high = start + int(index * stride) + 1, start + int((index + 1) * stride)
            first = self._break_near((low + high - length) // 2, low, max(high - length, low))
            edges += [first, self._break_near(first + length, first + 1, high) if first < high else first]
        return edges

    def _break_near(self, offset: int, low: int, high: int) -> int:
        """The nearest end of a line from `low` to `high`, or failing that of a word, or of a character."""
        offset = min(max(offset, low), high)
        first = max(low - 1, offset - _LONGEST_LINE)
        text = self.spool.read(first, min(high, offset + _LONGEST_LINE))
        for mark in (b"\n", b" "):
            found = text.rfind(mark, 0, offset - first), text.find(mark, offset - first)
            if breaks := [first + place + 1 for place in found if place >= 0]:
                return min(breaks, key=lambda each: abs(each - offset))
        return self.spool.boundary(offset)


def hold_out(spool: Spool, extent: int, fraction: float, rule: HoldoutRule = "spread") -> Holdout:
    """About `fraction` of the bytes: whole documents where there are many, and otherwise parts of long plain text."""
    nothing = np.zeros(_BUCKETS, bool)
    if not fraction:
        return Holdout(spool, extent, fraction, rule, nothing)
    sizes = _bucket_sizes(spool, extent, math.inf)
    held, distinct = _choose_buckets(sizes, fraction), np.count_nonzero(sizes)
    falls_short = sizes[held].sum() < fraction * extent / 2 and sizes.max() > extent / 10
    if distinct >= MANY_DOCUMENTS and not (sizes.max() > extent / 2 or falls_short):
        return Holdout(spool, extent, fraction, rule, _at_least_one(held, sizes))
    shortest = 0 if rule == "legacy" or distinct == 1 else _SHORTEST_DIVIDED
    whole = _bucket_sizes(spool, extent, shortest)
    held = _choose_buckets(whole, fraction)
    if whole.sum() == extent and distinct > 1:
        held = _at_least_one(held, whole)
    return Holdout(spool, extent, fraction, rule, held, shortest)


def _is_divided(entries: np.ndarray, shortest: float) -> np.ndarray:
    return ~entries["is_record"] & (entries["stop"] - entries["start"] >= shortest)


def _bucket(spool: Spool, entries: np.ndarray) -> np.ndarray:
    """By content, so that the copies of a document all fall on the same side. For DPO and GRPO, by the prompt's."""
    checksums = entries["checksum"]
    if spool.source.options.form != "text":
        prompts = (prompt_of(spool.read(start, stop)) for start, stop, *_ in entries.tolist())
        checksums = np.array([*map(zlib.crc32, prompts)], np.uint32)
    return (checksums * np.uint32(0x9E3779B1)) >> 16


def _bucket_sizes(spool: Spool, extent: int, shortest_divided: float) -> np.ndarray:
    """The bytes in each bucket, of the documents that stay whole."""
    sizes = np.zeros(_BUCKETS)
    for entries in spool.entries(extent):
        whole = entries[~_is_divided(entries, shortest_divided)]
        sizes += np.bincount(_bucket(spool, whole), whole["stop"] - whole["start"], _BUCKETS)
    return sizes


def _choose_buckets(sizes: np.ndarray, fraction: float) -> np.ndarray:
    held, filled, total = np.zeros(_BUCKETS, bool), np.flatnonzero(sizes), float(sizes.sum())
    target_bytes, held_bytes = fraction * total, 0.0
    for bucket, size in zip(filled.tolist(), sizes[filled].tolist(), strict=True):
        if held_bytes < target_bytes and held_bytes + size <= min(1.1 * target_bytes, (target_bytes + total) / 2):
            held[bucket] = True
            held_bytes += size
    return held


def _at_least_one(held: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """`held`, or if it is empty the smallest bucket."""
    return held if held.any() else np.arange(_BUCKETS) == np.where(sizes > 0, sizes, np.inf).argmin()
