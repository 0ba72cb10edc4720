"""What every tokenizer offers, and the one rule by which long text is cut into segments."""

import abc
import copy
import functools
import hashlib
import itertools
import json
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from bitnet_jax.errors import InputError

FORMAT_VERSION = 1
TEMPLATE_VERSION = 2
"""That of a tokenizer which has been given a chat template. Any other is written as every release reads it."""
DESCRIPTION_FILE = "bitnet_tokenizer.json"
END_OF_TEXT = "<|endoftext|>"


Utf8Passage = tuple[bytes, bool]
"""A `Passage` with its text as UTF-8."""
Place = Literal["first", "after_token", "within"]
"""Where a part of a text stands: at its start, after a special token, or after other text."""


class Passage(NamedTuple):
    """A document, or a part of one that starts and ends at the tokenizer's cuts."""

    text: str
    starts_document: bool


class Tokenizer(abc.ABC):
    """Text to ids and back. Instances are safe to share between threads."""

    kind: str
    vocab_size: int
    eos_id: int
    eos_token: str = END_OF_TEXT
    given_template: str | None = None
    """From `tokenizer.chat_template`."""
    added_tokens: tuple[str, ...] = ()
    """The special tokens that were added for it. They have the last ids."""
    stripping: Mapping[str, tuple[bool, bool]] = MappingProxyType({})
    """Whether a special token takes the white space on its left with it, and that on its right."""
    longest_segment = 4096
    """The most characters that are encoded in one go, which keeps the time linear in the text."""

    def encode(self, text: str) -> list[int]:
        """The ids of `text`, with no special tokens. Text that spells a special token stays text."""
        return self.encode_utf8([(as_utf8(text), True)])[1:].tolist()

    def encode_parts(self, parts: Sequence[tuple[bytes, Place]]) -> tuple[np.ndarray, np.ndarray]:
        """Their ids end to end, and how many each has. The place matters where a text gets a space before it."""
        ids = self.encode_utf8([(text, True) for text, _ in parts]) if parts else np.zeros(0, np.int32)
        return ids[ids != self.eos_id], np.diff(np.flatnonzero(ids == self.eos_id), append=len(ids)) - 1

    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`. Special tokens give nothing, and a character that is cut short gives U+FFFD."""
        ids = [int(token) for token in ids]
        for token in ids:
            if not 0 <= token < self.vocab_size:
                raise InputError(f"Token id {token} is outside the vocabulary, which has {self.vocab_size} tokens.")
        return self._decode([token for token in ids if token < self.vocab_size - len(self.added_tokens)])

    @functools.cached_property
    def special_tokens(self) -> dict[str, int]:
        """The id of each special token, by its spelling. `encode` treats such a spelling as ordinary text."""
        return {self.eos_token: self.eos_id}

    @property
    def chat_template(self) -> str | None:
        """The Jinja source."""
        return self.given_template

    def with_template(self, template: str | None, tokens: Sequence[str]) -> Self:
        """A copy that has this chat template, and these special tokens after its own."""
        other = copy.copy(self)
        for stale in ("fingerprint", "token_bytes", "_byte_lengths"):
            vars(other).pop(stale, None)
        other.given_template, other.added_tokens = template, (*self.added_tokens, *tokens)
        other.special_tokens = self.special_tokens | {text: at for at, text in enumerate(tokens, self.vocab_size)}
        other.vocab_size += len(tokens)
        return other

    def byte_lengths(self) -> np.ndarray:
        """How many UTF-8 bytes each token stands for; 0 for special ones."""
        return self._byte_lengths

    @functools.cached_property
    def _byte_lengths(self) -> np.ndarray:
        return np.array([len(spelling) for spelling in self.token_bytes], np.int32)

    @functools.cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for name, content in sorted(self.to_files().items()):
            digest.update(f"{name}\0{len(content)}\0".encode() + content)
        return digest.hexdigest()

    @abc.abstractmethod
    def to_files(self) -> dict[str, bytes]:
        """All that `tokenizer_from_files` needs, by file name."""

    @functools.cached_property
    def token_bytes(self) -> list[bytes]:
        """The bytes that each token stands for; none for special ones."""
        spellings = self._spell_tokens()
        return spellings + [b""] * (self.vocab_size - len(spellings))

    def cuts(self, text: str) -> list[int]:
        """Where `text` is cut into segments: at the last safe place within `longest_segment`, or else at that length.

        A cut depends only on the `longest_segment` + 1 characters after the previous cut. So a reader that holds only
        a part of a document finds the same cuts as one that holds it all.
        """
        found, start = [], 0
        while len(text) - start > self.longest_segment:
            reach = start + self.longest_segment
            start = self._last_safe_cut(text, start, reach) or reach
            found.append(start)
        return found

    def encode_utf8(self, passages: Sequence[Utf8Passage]) -> np.ndarray:
        """The packed ids of `passages`, with the end-of-text token before each that starts a document."""
        segments = self._segments(passages)
        end_of_text = np.array([self.eos_id], np.int32)
        parts = [end_of_text[:0]]
        for segment, ids in zip(segments, self._encode_segments(segments), strict=True):
            parts += (end_of_text, ids) if segment.starts_document else (ids,)
        return np.concatenate(parts, dtype=np.int32)

    def _segments(self, passages: Sequence[Utf8Passage]) -> list[Passage]:
        segments = []
        for content, starts_document in passages:
            if len(text := content.decode()) <= self.longest_segment:
                segments.append(Passage(text, starts_document))
                continue
            for start, stop in itertools.pairwise([0, *self.cuts(text), len(text)]):
                segments.append(Passage(text[start:stop], starts_document and start == 0))
        return segments

    def _last_safe_cut(self, text: str, start: int, reach: int) -> int | None:
        """The last position in (start, reach] that no token can span. It may look at `text[reach]`, but no further."""
        return reach

    @abc.abstractmethod
    def _encode_segments(self, segments: Sequence[Passage]) -> Sequence[np.ndarray]: ...

    @abc.abstractmethod
    def _spell_tokens(self) -> list[bytes]: ...

    def _decode(self, ids: list[int]) -> str:
        return b"".join(map(self.token_bytes.__getitem__, ids)).decode(errors="replace")

    def _description(self, **details: Any) -> dict[str, bytes]:
        content = {"format_version": FORMAT_VERSION, "kind": self.kind, **details}
        if self.given_template:
            added = {"chat_template": self.given_template, "added_tokens": self.added_tokens}
            content |= {"format_version": TEMPLATE_VERSION, **added}
        return {DESCRIPTION_FILE: json.dumps(content, indent=1).encode() + b"\n"}


def as_utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"The text has a lone surrogate, U+{ord(text[error.start]):04X}, at position {error.start}. "
            "It was decoded with the wrong encoding, or cut inside a character."
        ) from error
