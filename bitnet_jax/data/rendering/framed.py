"""A record between reading and encoding: its text with a few tags, as the spool holds it. Then its flagged ids.

The tags are bytes that UTF-8 never uses, so no text can pass for one.
"""

import enum
import functools
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from bitnet_jax.data.flags import FIELD_BYTE, OPENS_RECORD, OPENS_SEQUENCE, OPENS_TEXT, PROMPT_FLAG
from bitnet_jax.data.rendering.pieces import Kind, Piece
from bitnet_jax.data.tokenizers.base import Place, Tokenizer

_SEQUENCE, _FIELDS, _FIRST_PIECE_TAG = b"\xfe", b"\xff", 0xF8
_PIECE = re.compile(b"([\xf8-\xfd])([^\xf5-\xff]*)")
_NOT_TEXT = re.compile(b"[\xfa\xfb\xff][^\xf5-\xff]*|[\xf5-\xff]")  # a special token, the fields, or a tag
_AFTER_PROMPT = re.compile(b"[\xf9\xfb\xfd\xff]")  # a scored piece, or the fields
# Any tags that open a sequence, and then a special token, the fields, or text that is encoded in one go.
_CHUNK = re.compile(b"[\xf5-\xf7]?\xfe?(?:[\xfa\xfb\xff][^\xf5-\xff]*|[\xf8\xf9\xfc\xfd][^\xf5-\xf7\xfa-\xff]*)|\xfe")
_OPENING_TAGS, _TEXT_TAG = b"\xf5\xf6\xf7\xfe", re.compile(b"[\xf8\xf9]")


class Form(enum.IntEnum):
    """A record's first byte."""

    TEXT = 0xF5
    """Text with special tokens in it. Like any text it may be cut, and the end of text is added when it is read."""
    RESPONSE = 0xF6
    CONVERSATION = 0xF7


def tagged(pieces: Iterable[Piece]) -> bytes:
    """One sequence."""
    parts = (bytes([_FIRST_PIECE_TAG + 2 * kind + scored]) + text.encode() for text, scored, kind in pieces if text)
    return _SEQUENCE + b"".join(parts)


def untagged(sequence: bytes) -> list[Piece]:
    kinds = ((text, divmod(tag[0] - _FIRST_PIECE_TAG, 2)) for tag, text in _PIECE.findall(sequence))
    return [Piece(text.decode(), bool(is_scored), Kind(kind)) for text, (kind, is_scored) in kinds]


def framed_record(form: Form, sequences: list[bytes], fields: dict[str, Any] | None = None) -> bytes:
    """The sequences share a row and don't see one another. `fields` is kept with them, for a reward."""
    return b"%c%s%s" % (form, b"".join(sequences), b"" if fields is None else _FIELDS + json.dumps(fields).encode())


def is_framed(content: bytes) -> bool:
    """Whether a spooled document that starts so is a `framed_record`."""
    return content[:1] >= b"\xf5"


def prompt_of(content: bytes) -> bytes:
    """What a framed record has before its first answer."""
    return _AFTER_PROMPT.split(content, maxsplit=1)[0]


def plain_texts(content: bytes) -> list[str]:
    """What a tokenizer may learn from a span of a spool, whose edges may cut a character. No token spans two."""
    return [part.decode(errors="ignore") for part in _NOT_TEXT.split(content) if part]


class FramedEncoder:
    """The text between two special tokens is encoded whole, as other programs do.

    A token that spans two pieces goes with the later one. A chunk that recurs, as a header does, is encoded once.
    """

    def __init__(self, tokenizer: Tokenizer, special_tokens: Mapping[str, int], bos_id: int | None) -> None:
        self._tokenizer, self._special_tokens, self._bos_id = tokenizer, special_tokens, bos_id

    def encode(self, content: bytes) -> np.ndarray:
        """Records or sequences end to end -> their ids, with flags."""
        if self._tokenizer.stripping:
            content = re.sub(b"\xfe[^\xf5-\xf7\xfe\xff]*", lambda found: self._stripped(found[0]), content)
        chunks = _CHUNK.findall(content)
        bodies = {chunk: chunk.lstrip(_OPENING_TAGS) for chunk in dict.fromkeys(chunks)}
        table = self._encode_texts(
            {chunk: body for chunk, body in bodies.items() if body and body[0] in b"\xf8\xf9\xfc\xfd"}
        )
        for chunk, body in bodies.items():
            if chunk not in table or len(body) < len(chunk):
                table[chunk] = self._finished(chunk, body, table.get(chunk, b""))
        return np.frombuffer(b"".join(map(table.__getitem__, chunks)), np.int32)

    def _finished(self, chunk: bytes, body: bytes, text_ids: Any) -> bytes:
        ids = np.frombuffer(text_ids, np.int32)
        if body[:1] == _FIELDS:
            ids = np.frombuffer(body[1:], np.uint8).astype(np.int32) | FIELD_BYTE | PROMPT_FLAG
        elif body[:1] in (b"\xfa", b"\xfb"):
            ids = np.array([self._special_tokens[body[1:].decode()] | PROMPT_FLAG * (body[0] == 0xFA)], np.int32)
        if len(body) < len(chunk):
            # Some templates write the BOS token, and some leave that to the caller.
            lacks_bos = self._bos_id is not None and (ids[:1] & ~PROMPT_FLAG).tolist() != [self._bos_id]
            ids = np.insert(ids, 0, self._bos_id or 0) if lacks_bos else ids.copy()
            opens_record = OPENS_RECORD * (chunk[:1] != _SEQUENCE) | OPENS_TEXT * (chunk[0] == Form.TEXT)
            ids[:1] |= OPENS_SEQUENCE | PROMPT_FLAG | opens_record
        return ids.tobytes()

    def _encode_texts(self, bodies: dict[bytes, bytes]) -> dict[bytes, Any]:
        parts, flags, edges = list[tuple[bytes, Place]](), [], list[tuple[int, int, int]]()
        for chunk, body in bodies.items():
            place: Place = "within" if body[0] > 0xFB else "after_token" if len(body) == len(chunk) else "first"
            text, is_scored = body[1:], body[0] % 2
            flags.append(0 if is_scored else PROMPT_FLAG)
            if b"\xf8" in text or b"\xf9" in text:
                text, tags = b"".join(pieces := _TEXT_TAG.split(text)), _TEXT_TAG.findall(text)
                later = len(text)
                for piece, tag in zip(pieces, tags, strict=False):
                    later -= len(piece)
                    if tag[0] % 2 != is_scored:
                        is_scored = tag[0] % 2
                        edges.append((len(parts), later, len(text)))
            parts.append((text, place))
        ids, counts = self._tokenizer.encode_parts(parts)
        firsts = np.append(0, np.cumsum(counts))
        # Each edge starts another run of tokens within its part, with the other flag.
        run_starts, run_flags = firsts[:-1], np.array(flags, np.int32)
        if edges:
            owners = np.array(edges)[:, 0]
            flips = (np.arange(len(owners)) - np.searchsorted(owners, owners) + 1) % 2 * PROMPT_FLAG
            run_starts = np.insert(run_starts, owners + 1, self._tokens_at(np.array(edges), parts, ids, firsts))
            run_flags = np.insert(run_flags, owners + 1, run_flags[owners] ^ flips)
        flagged = (ids | np.repeat(run_flags, np.diff(run_starts, append=len(ids)))).data
        return dict(
            zip(bodies, map(flagged.__getitem__, map(slice, firsts.tolist(), firsts[1:].tolist())), strict=True)
        )

    def _tokens_at(
        self, edges: np.ndarray, parts: list[tuple[bytes, Place]], ids: np.ndarray, firsts: np.ndarray
    ) -> Any:
        """The first token that reaches past each edge. Bytes are counted from a part's end, as it may gain a space."""
        (owners, later, sizes), ends = edges.T, np.zeros(len(ids) + 1, np.int32)
        np.cumsum(self._byte_lengths.take(ids), out=ends[1:])
        starts, stops = ends[firsts[owners]], ends[firsts[owners + 1]]
        stretches = np.where(np.append(owners[1:] == owners[:-1], False), np.roll(later, -1), 0), later.copy()
        for at in np.flatnonzero((stops - starts < sizes) | (stops - starts > sizes + 1))[::-1]:
            # The tokenizer has normalized the text, so the bytes up to the next edge are measured in its tokens.
            text = parts[owners[at]][0][sizes[at] - stretches[1][at] : sizes[at] - stretches[0][at]]
            measured = self._byte_lengths[self._tokenizer.encode_parts([(text, "within")])[0]].sum()
            later[at] = measured + (later[at + 1] if stretches[0][at] else 0)
        return np.searchsorted(ends, np.maximum(stops - later, starts).astype(np.int32), "right") - 1

    @functools.cached_property
    def _byte_lengths(self) -> np.ndarray:
        """An unknown token stands for at least a byte."""
        return np.maximum(self._tokenizer.byte_lengths(), 1)

    def _stripped(self, sequence: bytes) -> bytes:
        """Without the white space that a special token takes with it, as Phi-3's do on their right."""
        pieces = untagged(sequence)
        for side, strip, order in ((1, str.lstrip, range(len(pieces))), (0, str.rstrip, range(len(pieces))[::-1])):
            strips = False
            for at in order:
                if pieces[at].kind == Kind.SPECIAL:
                    strips = self._tokenizer.stripping.get(pieces[at].text, (False, False))[side]
                elif strips:
                    pieces[at] = pieces[at]._replace(text=strip(pieces[at].text))
                    strips = not pieces[at].text
        return tagged(pieces)
