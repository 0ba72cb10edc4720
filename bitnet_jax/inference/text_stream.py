"""Tokens -> text as it is written, in whole characters and up to a stop string."""

import codecs
from collections.abc import Iterable, Sequence

from bitnet_jax.config.fields import brief
from bitnet_jax.errors import InputError


def stop_strings(stop: str | Iterable[str] | None) -> list[str]:
    strings = [] if stop is None else [stop] if isinstance(stop, str) or not isinstance(stop, Iterable) else [*stop]
    if not all(isinstance(string, str) for string in strings):
        raise InputError(f"stop must be a string or a list of strings, not {brief(stop)}.")
    if "" in strings:
        raise InputError("A stop string is empty. Give it some text, or leave it out.")
    return strings


class TextStream:
    """Holds back a character until it is whole, and any text that may turn out to begin a stop string."""

    def __init__(self, stop: str | Sequence[str] = ()) -> None:
        self._stop = stop_strings(stop)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""
        self.stopped = self.ended = False

    def add_token(self, token: int | None, content: bytes, final: bool) -> str:
        """`token` is None for an end token."""
        return self.add(content, final)

    def add(self, token_bytes: bytes, final: bool = False) -> str:
        """The text that is now certain. A stop string and all that follows it are left out."""
        if self.stopped:
            return ""
        text = self._held + self._decoder.decode(token_bytes, final)
        if found := [text.index(stop) for stop in self._stop if stop in text]:
            self.stopped = True
            return text[: min(found)]
        doubtful = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stop))
        certain = len(text) if final else next(doubtful, len(text))
        self._held = text[certain:]
        return text[:certain]
