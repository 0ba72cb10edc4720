"""Text that has been framed and is yet to be encoded. It needs only a tokenizer's special tokens, not its merges."""

import enum
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from bitnet_jax.data.tokenizers.base import as_utf8

# Lone surrogates, which no valid text holds.
_HIDES_NEXT, _FENCE = "\ud800", "\ud801"


class Kind(enum.IntEnum):
    """Token caches that are being built hold these numbers."""

    TEXT = 0
    SPECIAL = 1
    """A special token's spelling."""
    APART = 2
    """Text that shares no token with what comes before it, as a response doesn't with its prompt."""


class Piece(NamedTuple):
    text: str
    is_scored: bool
    kind: Kind = Kind.TEXT


class SpecialTokens:
    """Tells the special tokens that a template writes from content that merely spells one."""

    def __init__(self, spellings: Iterable[str]) -> None:
        choices = "|".join(map(re.escape, sorted(filter(None, spellings), key=len, reverse=True)))
        self.pattern = re.compile(f"(?<!{_HIDES_NEXT})(?:{choices or '(?!)'})")

    def hidden(self, content: Any) -> Any:
        """With no special token left to find in any of its strings."""
        if isinstance(content, str):
            as_utf8(content)
            return self.pattern.sub(lambda found: "".join(_HIDES_NEXT + letter for letter in found[0]), content)
        if isinstance(content, Mapping):
            return {self.hidden(key): self.hidden(value) for key, value in content.items()}
        return [*map(self.hidden, content)] if isinstance(content, list | tuple) else content

    def filled(self, literals: Sequence[str], values: Sequence[str]) -> str:
        """A template's text around its fields' values. No token can form where two of them meet."""
        pairs = zip(values, literals[1:], strict=True)
        return literals[0] + "".join(f"{_FENCE}{self.hidden(value)}{_FENCE}{after}" for value, after in pairs)

    def split(self, text: str, scored: Sequence[tuple[int, int]]) -> list[Piece]:
        """`scored` is the spans of `text` that count in the loss."""
        tokens = {found.span() for found in self.pattern.finditer(text)}
        edges = {edge for span in scored for edge in span if not any(start < edge < stop for start, stop in tokens)}
        pieces = []
        for start, stop in itertools.pairwise(sorted({0, len(text), *edges, *itertools.chain(*tokens)})):
            if shown := text[start:stop].replace(_HIDES_NEXT, "").replace(_FENCE, ""):
                is_scored = any(first < stop and start < last for first, last in scored)
                pieces.append(Piece(shown, is_scored, Kind.SPECIAL if (start, stop) in tokens else Kind.TEXT))
        return pieces


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """How many items the two begin with alike."""
    most = min(len(first), len(second))
    return most if first[:most] == second[:most] else next(at for at in range(most) if first[at] != second[at])
