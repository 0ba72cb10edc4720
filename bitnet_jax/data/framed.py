"""A record between reading and encoding: framed, and written to the spool as its text with a few tags.

The tags are bytes that UTF-8 never uses, so no text can pass for one.
"""

import enum
import json
import re
from typing import Any, NamedTuple

from bitnet_jax.data.rendering.pieces import Kind, Piece

_SEQUENCE, _FIELDS, _FIRST_PIECE_TAG = b"\xfe", b"\xff", 0xF8
_PIECE = re.compile(b"([\xf8-\xfd])([^\xf5-\xff]*)")
_NOT_TEXT = re.compile(b"[\xfa\xfb\xff][^\xf5-\xff]*|[\xf5-\xff]")  # a special token, the fields, or a tag
_AFTER_PROMPT = re.compile(b"[\xf9\xfb\xfd\xff]")  # a scored piece, or the fields


class Form(enum.IntEnum):
    """A record's first byte."""

    TEXT = 0xF5
    """Text with special tokens in it. Like any text it may be cut, and the end of text is added when it is read."""
    RESPONSE = 0xF6
    CONVERSATION = 0xF7


class FramedRecord(NamedTuple):
    form: Form
    sequences: list[list[Piece]]
    """They share a row and don't see one another, as the two sides of a preference would."""
    fields: dict[str, Any] | None = None
    """Anything else to keep with it, such as the answer that a reward is checked against."""

    def to_bytes(self) -> bytes:
        parts = [bytes([self.form])]
        for pieces in self.sequences:
            parts.append(_SEQUENCE)
            parts += (bytes([_FIRST_PIECE_TAG + 2 * kind + scored]) + text.encode() for text, scored, kind in pieces)
        return b"".join(parts if self.fields is None else [*parts, _FIELDS, json.dumps(self.fields).encode()])

    @staticmethod
    def from_bytes(content: bytes) -> "FramedRecord":
        def piece(tag: bytes, text: bytes) -> Piece:
            kind, is_scored = divmod(tag[0] - _FIRST_PIECE_TAG, 2)
            return Piece(text.decode(), bool(is_scored), Kind(kind))

        body, _, fields = content.partition(_FIELDS)
        sequences = [[piece(*found) for found in _PIECE.findall(part)] for part in body.split(_SEQUENCE)[1:]]
        return FramedRecord(Form(content[0]), sequences, json.loads(fields) if fields else None)


def is_framed(content: bytes) -> bool:
    """Whether a spooled document that starts so is a `FramedRecord`."""
    return content[:1] >= b"\xf5"


def prompt_of(content: bytes) -> bytes:
    """What a framed record has before its first answer."""
    return _AFTER_PROMPT.split(content, maxsplit=1)[0]


def plain_texts(content: bytes) -> list[str]:
    """What a tokenizer may learn from a span of a spool, whose edges may cut a character. No token spans two."""
    return [part.decode(errors="ignore") for part in _NOT_TEXT.split(content) if part]
