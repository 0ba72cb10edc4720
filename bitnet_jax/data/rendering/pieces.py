"""Text that has been framed and is yet to be encoded. It needs only a tokenizer's special tokens, not its merges."""

import enum
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from bitnet_jax.data.tokenizers.base import as_utf8

# Lone surrogates, which no valid text holds.
_HIDES_NEXT, _FENCE = "\ud800", "\ud801"

Span = tuple[int, int]


class Kind(enum.IntEnum):
    """Token caches that are being built hold these numbers."""

    TEXT = 0
    SPECIAL = 1
    """A special token's spelling."""
    APART = 2
    """Text that shares no token with what comes before it, as a response doesn't with its prompt."""


_KINDS = Kind.TEXT, Kind.SPECIAL


class Piece(NamedTuple):
    text: str
    is_scored: bool
    kind: Kind = Kind.TEXT


class SpecialTokens:
    """Tells the special tokens that a template writes from content that merely spells one."""

    def __init__(self, spellings: Iterable[str]) -> None:
        longest_first = sorted(filter(None, spellings), key=len, reverse=True)
        # A look-behind on every choice would keep `re` from skipping ahead to a token's first character.
        choices = (f"(?<!{_HIDES_NEXT})" * (len(each) == 1) + re.escape(each) for each in longest_first)
        self.pattern = re.compile(f"({'|'.join(choices) or '(?!)'})")

    def hidden(self, content: Any) -> Any:
        """With no special token left to find in any of its strings."""
        if isinstance(content, str):
            as_utf8(content)
            return self.pattern.sub(lambda found: "".join(_HIDES_NEXT + letter for letter in found[0]), content)
        if isinstance(content, dict):
            return {self.hidden(key): self.hidden(value) for key, value in content.items()}
        return [*map(self.hidden, content)] if isinstance(content, list | tuple) else content

    def filled(self, literals: Sequence[str], values: Sequence[str]) -> str:
        """A template's text around its fields' values. No token can form where two of them meet."""
        pairs = zip(values, literals[1:], strict=True)
        return literals[0] + "".join(f"{_FENCE}{self.hidden(value)}{_FENCE}{after}" for value, after in pairs)

    def split(self, text: str, scored: Sequence[Span]) -> list[Piece]:
        """`scored` is the spans of `text` that count in the loss, in order."""
        pieces, start, has_hidden = [], 0, _HIDES_NEXT in text or _FENCE in text
        for number, stop in enumerate([*(edge for span in scored for edge in span), len(text)]):
            for place, part in enumerate(self.pattern.split(text[start:stop])):
                if shown := part.replace(_HIDES_NEXT, "").replace(_FENCE, "") if has_hidden else part:
                    pieces.append(Piece(shown, number % 2 == 1, _KINDS[place % 2]))
            start = max(start, stop)
        return pieces


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """How many items the two begin with alike."""
    most = min(len(first), len(second))
    return most if first[:most] == second[:most] else next(at for at in range(most) if first[at] != second[at])
