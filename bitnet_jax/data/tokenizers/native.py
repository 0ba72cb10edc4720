"""The bulk BPE encoder of merge.c. docs/tokenizers.md compares it with the libraries."""

import ctypes
import functools
import importlib.util
import itertools
import logging
import sys
from collections.abc import Mapping, Sequence

import numpy as np

from bitnet_jax.data.tokenizers.base import Utf8Passage

log = logging.getLogger(__name__)

_LIBRARY = "bitnet_jax.data.tokenizers._merge"
# Markers in the text that merge.c reads. Neither byte occurs in UTF-8.
_DOCUMENT_START = b"\xff"
_FORCED_CUT = b"\xfe"
_CACHE_LINE = 64
_OVERRUN = 16  # how far merge.c may read past the text, and write past the ids


class _Vocabulary(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("breaks", "character_ids", "byte_ids", "merges")),
        *((name, ctypes.c_int64) for name in ("merge_bits", "eos_id")),
    )


@functools.cache
def load_library() -> ctypes.CDLL | None:
    if (found := importlib.util.find_spec(_LIBRARY)) is None:
        log.warning(
            "The fast BPE encoder wasn't built. SentencePiece gives the same ids, about ten times slower. For a large "
            "corpus, install a C compiler and reinstall bitnet_jax."
        )
        return None
    library = ctypes.CDLL(found.origin)
    pointer, size = ctypes.c_void_p, ctypes.c_int64
    library.add_merges.argtypes = (pointer, pointer, size)
    library.encode.argtypes = (pointer, pointer, ctypes.c_char_p, size, pointer)
    library.encode.restype = library.scratch_bytes.restype = size
    return library


class NativeEncoder:
    def __init__(self, library: ctypes.CDLL, pieces: Mapping[str, int], byte_ids: Sequence[int], eos_id: int) -> None:
        """`pieces` has the id of each learned token, by its text. A lower id merges first."""
        breaks = np.ones((256, 256), np.uint8)
        breaks[:, 0x80:0xC0] = 0  # inside a character
        pairs = np.array([pair for text in map(str.encode, pieces) for pair in itertools.pairwise(text)], int)
        breaks[tuple(pairs.reshape(-1, 2).T)] = 0
        character_ids = np.zeros(sys.maxunicode + 1, np.int32)
        merges = []
        for piece, token in pieces.items():
            if len(piece) == 1:
                character_ids[ord(piece)] = token
            halves = ((piece[:at], piece[at:]) for at in range(1, len(piece)))
            merges += [(pieces[left], pieces[right], token) for left, right in halves if {left, right} <= pieces.keys()]
        bits = len(merges).bit_length() + 2
        self._tables = breaks, character_ids, np.array(byte_ids, np.int32), np.zeros((1 << bits, 3), np.int32)
        self._vocabulary = _Vocabulary(*(table.ctypes.data for table in self._tables), bits, eos_id)
        self._library = library
        self._idle_scratch: list[np.ndarray] = []  # reused, since each caches the ids of the words it has seen
        listed = np.array(merges, np.int32)
        library.add_merges(ctypes.byref(self._vocabulary), listed.ctypes.data, len(merges))

    def encode(self, passages: Sequence[Utf8Passage]) -> np.ndarray | None:
        """The packed ids, or None if a word is longer than a segment. Other threads run meanwhile."""
        parts = [part for text, starts in passages for part in (_DOCUMENT_START if starts else _FORCED_CUT, text)]
        marked = b"".join([*parts, _FORCED_CUT * _OVERRUN])
        try:
            scratch = self._idle_scratch.pop()
        except IndexError:
            memory = np.zeros(self._library.scratch_bytes() + _CACHE_LINE, np.uint8)
            scratch = memory[-memory.ctypes.data % _CACHE_LINE :]
        ids, size = np.empty(len(marked), np.int32), len(marked) - _OVERRUN
        count = self._library.encode(ctypes.byref(self._vocabulary), scratch.ctypes.data, marked, size, ids.ctypes.data)
        self._idle_scratch.append(scratch)
        return None if count < 0 else ids[:count]
