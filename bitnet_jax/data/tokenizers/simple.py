"""The `byte` and `char` tokenizers."""

import sys
import unicodedata
from collections.abc import Iterable, Sequence

import numpy as np

from bitnet_jax.data.tokenizers.base import Passage, Place, Tokenizer
from bitnet_jax.errors import InputError


class ByteTokenizer(Tokenizer):
    """Ids 0 to 255 are the bytes of the UTF-8 text."""

    kind = "byte"
    vocab_size = 257
    eos_id = 256
    longest_segment = 1 << 16

    def to_files(self) -> dict[str, bytes]:
        return self._description()

    def encode_parts(self, parts: Sequence[tuple[bytes, Place]]) -> tuple[np.ndarray, np.ndarray]:
        texts = [text for text, _ in parts]
        return np.frombuffer(b"".join(texts), np.uint8).astype(np.int32), np.array([*map(len, texts)], int)

    def _encode_segments(self, segments: Sequence[Passage]) -> list[np.ndarray]:
        return [np.frombuffer(segment.text.encode(), np.uint8) for segment in segments]

    def _spell_tokens(self) -> list[bytes]:
        return [*(bytes([value]) for value in range(256)), b""]


class CharTokenizer(Tokenizer):
    """An id for each of `characters`, then the end-of-text token."""

    kind = "char"
    longest_segment = 1 << 16

    def __init__(self, characters: str) -> None:
        self.characters = characters
        self.eos_id = len(characters)
        self.vocab_size = len(characters) + 1
        self._ids = np.full(sys.maxunicode + 1, -1, np.int32)
        self._ids[code_points(characters)] = np.arange(len(characters))

    def to_files(self) -> dict[str, bytes]:
        return self._description(characters=self.characters)

    def _encode_segments(self, segments: Sequence[Passage]) -> list[np.ndarray]:
        text = "".join(segment.text for segment in segments)
        ids = self._ids[code_points(text)]
        if ids.min(initial=0) < 0:
            unknown = text[int(ids.argmin())]
            raise InputError(
                f"The char tokenizer doesn't know {unknown!r} (U+{ord(unknown):04X} "
                f"{unicodedata.name(unknown, 'with no name')}), as its corpus didn't have it. "
                "Leave it out, or train with tokenizer.kind=bpe or byte, which encode any text."
            )
        return np.split(ids, np.cumsum([len(segment.text) for segment in segments], dtype=np.int64))[:-1]

    def _spell_tokens(self) -> list[bytes]:
        return [*(character.encode() for character in self.characters), b""]


def code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), "<u4")


def collect_characters(texts: Iterable[str]) -> CharTokenizer:
    seen = np.zeros(sys.maxunicode + 1, bool)
    for text in texts:
        seen[code_points(text)] = True
    return CharTokenizer("".join(map(chr, np.flatnonzero(seen))))
