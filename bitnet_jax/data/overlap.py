"""How much of the validation text also occurs in training, estimated from a sample of it in one pass."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from bitnet_jax.data.flags import OPENS_RECORD, split_flags
from bitnet_jax.data.records import RecordStream
from bitnet_jax.data.streams import CHUNK_TOKENS, TokenStream

_PROBES = 400
_MATCH_BYTES = 64
"""Long enough that a common phrase is no match."""
_LONGEST_PROMPT = 1 << 13


class _Probe(NamedTuple):
    """A place in the validation text. It occurs in training if any of its `keys` does."""

    source: int
    keys: list[int]


def validation_overlap(train: Iterable[TokenStream], validation: Sequence[TokenStream], eos_id: int) -> list[float]:
    """For each validation stream, the share of its scored tokens that lie in text which training has too.

    Training is hashed in blocks of `width` tokens. A passage twice as long holds a whole block wherever it falls.
    A document with less scored text than that must match whole, prompt and all.
    """
    tokens, text_bytes = sum(map(len, validation)), sum(stream.text_bytes for stream in validation)
    width = max(round(_MATCH_BYTES * tokens / max(text_bytes, 1)), 4)
    factors = np.random.default_rng(0).integers(1 << 63, size=width, dtype=np.uint64) * 2 + 1
    probes = [
        _Probe(source, keys) for source, stream in enumerate(validation) for keys in _sample(stream, eos_id, factors)
    ]
    wanted, found = np.array([key for probe in probes for key in probe.keys], np.uint64), set[int]()
    wanted_keys = set(wanted.tolist())
    # Nearly every hash fails this quick look-up, which leaves few for the exact comparison.
    may_match = np.zeros(1 << 22, bool)
    may_match[wanted >> 42] = True
    for stream in train if probes else ():
        for start in range(0, len(stream), CHUNK_TOKENS):
            ids, _, opens = _read(stream, start, start + CHUNK_TOKENS, eos_id)
            blocks = ids[: len(ids) // width * width].reshape(-1, width)
            for keys in (blocks.astype(np.uint64) @ factors, _document_keys(ids, opens)):
                found |= wanted_keys.intersection(keys[may_match[keys >> 42]].tolist())
    shares = [[not found.isdisjoint(keys) for own, keys in probes if own == index] for index in range(len(validation))]
    return [sum(matches) / max(len(matches), 1) for matches in shares]


def _sample(stream: TokenStream, eos_id: int, factors: np.ndarray) -> Iterator[list[int]]:
    width = len(factors)
    for place in np.linspace(0, len(stream) - 1, min(len(stream), _PROBES), dtype=np.int64).tolist():
        first = max(place - _LONGEST_PROMPT, 0)
        ids, scored, opens = _read(stream, first, place + _LONGEST_PROMPT, eos_id)
        ends = np.flatnonzero(opens)
        start = int(ends[ends <= place - first].max(initial=0))
        stop = int(ends[ends > place - first].min(initial=len(ids)))
        text = ids[start + 1 : stop][scored[start + 1 : stop]]
        if len(text) < 2 * width:
            yield _document_keys(ids[start:stop], opens[start:stop]).tolist()
        else:
            offset = max(min(len(text) - (stop - (place - first)) - width, len(text) - 2 * width), 0)
            windows = np.lib.stride_tricks.sliding_window_view(text[offset : offset + 2 * width], width)
            yield (windows.astype(np.uint64) @ factors).tolist()


def _read(stream: TokenStream, start: int, stop: int, eos_id: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The ids, which of them are scored, and which open a document."""
    tokens = stream.read(start, stop)
    ids, scored = split_flags(tokens)
    return ids, scored, tokens & OPENS_RECORD > 0 if isinstance(stream, RecordStream) else ids == eos_id


def _document_keys(ids: np.ndarray, opens: np.ndarray) -> np.ndarray:
    """A hash for each document that starts in `ids`: a sum over its pairs of neighbouring tokens."""
    starts = np.flatnonzero(opens)
    pairs = ids.astype(np.uint64)
    pairs[1:] |= pairs[:-1] << 32
    pairs[starts] = ids[starts] + 1
    pairs *= 0x9E3779B97F4A7C15
    pairs ^= pairs >> 29
    return np.add.reduceat(pairs, starts) * np.uint64(0xBF58476D1CE4E5B9)
