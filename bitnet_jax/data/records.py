"""Records in the token cache: encoding them, finding each again, and rows that hold them whole."""

import dataclasses
import functools
import itertools
import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from bitnet_jax.data.flags import FIELD_BYTE, OPENS_RECORD, OPENS_SEQUENCE, OPENS_TEXT, PROMPT_FLAG, split_flags
from bitnet_jax.data.packing import Packing
from bitnet_jax.data.rendering.framed import is_framed
from bitnet_jax.data.rendering.renderer import Renderer
from bitnet_jax.data.streams import CHUNK_TOKENS, StreamWriter, TokenStream
from bitnet_jax.data.tokenizers.base import Utf8Passage
from bitnet_jax.errors import TokenReadError

log = logging.getLogger(__name__)

RECORDS_VERSION = 1
"""That of the flags and the index. A cached stream of another version is built again."""


class Piece(NamedTuple):
    """Positions in the record. A piece is its prompt, then the response from `overlap_start` to `stop`."""

    prompt_start: int
    prompt_stop: int
    overlap_start: int
    """From here to `first_target` the response is context only, as an earlier piece has scored it."""
    first_target: int
    stop: int

    @property
    def length(self) -> int:
        return self.prompt_stop - self.prompt_start + self.stop - self.overlap_start


def pieces_of(is_scored: np.ndarray, capacity: int) -> Iterator[Piece]:
    """A response's prompt is all that precedes it, earlier turns included. One that doesn't fit loses its start.

    The prompt leaves a quarter of the row to targets, and an eighth to the part of the response that they follow.
    """
    targets, done = np.flatnonzero(is_scored), 0
    response_starts = targets[np.diff(targets, prepend=-2) > 1]

    def stop_within(first: int, room: int) -> int:
        return int(targets[np.searchsorted(targets, first + room) - 1]) + 1

    while done < len(targets):
        first = int(targets[done])
        response_start = int(response_starts[np.searchsorted(response_starts, first, "right") - 1])
        overlap = min(first - response_start, capacity // 8 or 1)
        prompt = min(response_start, capacity - overlap - (stop_within(first, capacity // 4 or 1) - first))
        stop = stop_within(first, capacity - prompt - overlap)
        overlap = min(first - response_start, capacity - prompt - (stop - first))
        yield Piece(response_start - prompt, response_start, first - overlap, first, stop)
        done = int(np.searchsorted(targets, stop))


class Record(NamedTuple):
    sequences: list[tuple[np.ndarray, np.ndarray]]
    """The ids of each, and whether each id is scored."""
    fields: dict[str, Any] | None


def read_record(tokens: np.ndarray) -> Record:
    is_field = tokens & FIELD_BYTE > 0
    fields, tokens = tokens[is_field].astype(np.uint8).tobytes(), tokens[~is_field]
    sequences = np.split(tokens, np.flatnonzero(tokens & OPENS_SEQUENCE)[1:])
    return Record([*map(split_flags, sequences)], json.loads(fields) if fields else None)


@dataclass(frozen=True, kw_only=True)
class RecordStream(TokenStream):
    """Records end to end, told apart by their `flags`. An index beside them says where each starts."""

    eos_id: int
    index_sha256: str
    format_version: int = RECORDS_VERSION
    drops_long: bool = False
    """`data.long_records=drop`"""

    @staticmethod
    def indexed(stream: TokenStream, eos_id: int) -> "RecordStream":
        writer = StreamWriter(stream.folder / "index", 1 << 32)  # type: ignore[arg-type]
        writer.keep(0, None)
        for offset in range(0, len(stream), CHUNK_TOKENS):
            tokens = stream.read(offset, offset + CHUNK_TOKENS)
            starts = np.flatnonzero(tokens & OPENS_RECORD)
            writer.append((2 * (offset + starts) + (tokens[starts] & OPENS_TEXT > 0)).astype("<i8").view("<u4"))
        fields = {field.name: getattr(stream, field.name) for field in dataclasses.fields(stream)}
        return RecordStream(**fields, eos_id=eos_id, index_sha256=writer.finish(0, 0).sha256)

    def record(self, number: int) -> Record:
        """There are `documents` of them."""
        return read_record(self.read(*self.index[0][number : number + 2].tolist()))

    def rows(self, context: int) -> "RecordRows":
        if context not in self._rows:
            self._rows[context] = self.pack(context)
        return self._rows[context]

    def pack(self, context: int) -> "RecordRows":
        return RecordRows(self, context, self.drops_long)

    @property
    def needed_context(self) -> int:
        """The shortest that holds each record whole."""
        edges, is_text = self.index
        return int(np.diff(edges)[~is_text].max(initial=1)) - 1

    def is_whole(self) -> bool:
        try:
            return self.format_version == RECORDS_VERSION and super().is_whole() and len(self.index) > 0
        except TokenReadError:
            return False

    @functools.cached_property
    def index(self) -> tuple[np.ndarray, np.ndarray]:
        """Where each record starts, and the last ends. Then whether each is plain text."""
        stored = TokenStream(self.folder / "index", "<u4", 2 * self.documents, 0, 0, self.index_sha256)
        entries = stored.read().view("<i8")
        return np.append(entries // 2, self.tokens), entries % 2 > 0

    @functools.cached_property
    def _rows(self) -> dict[int, "RecordRows"]:
        return {}


class RecordRows:
    """A stream's records, packed into rows of `context` + 1 tokens. Plain text among them is cut at any token.

    A record that is longer than a row is split into pieces. With `drops_long` it is left out instead, unless that
    would leave nothing: then the records are cut as plain text is.
    """

    def __init__(self, stream: RecordStream, context: int, drops_long: bool) -> None:
        self._stream, self._context = stream, context
        edges, is_text = stream.index
        lengths = np.diff(edges) + is_text  # The end of text that closes plain text isn't stored.
        is_long = ~is_text & (lengths > context + 1)
        self.records, self.too_long = int((~is_text).sum()), int(is_long.sum())
        self.are_cut = drops_long and self.too_long == self.records > 0
        self._is_trained = ~is_long | self.are_cut | (not drops_long)
        self.tokens = int(np.diff(edges)[self._is_trained].sum())
        # A part starts with the last token of the one before, so that every token is a target once.
        parts = -(-(lengths - 1) // context) * (~is_long | self.are_cut)
        owners = np.repeat(np.arange(len(parts)), parts)
        offsets = context * (np.arange(len(owners)) - (np.cumsum(parts) - parts)[owners])
        self._starts, part_lengths = edges[owners] + offsets, np.minimum(lengths[owners] - offsets, context + 1)
        self._stops = np.minimum(self._starts + part_lengths, edges[owners + 1])
        self._pieces = [
            Piece(*(int(edges[record]) + place for place in piece))
            for record in np.flatnonzero(is_long & (not drops_long))
            for piece in pieces_of(split_flags(stream.read(*edges[record : record + 2].tolist()))[1], context + 1)
        ]
        self._lengths = np.append(part_lengths, np.array([piece.length for piece in self._pieces], np.int64))
        self._packing = Packing(self._lengths, context + 1)

    def __len__(self) -> int:
        return self._packing.rows

    @property
    def fill(self) -> float:
        """The share of the rows' tokens that isn't padding."""
        return int(self._lengths.sum()) / max(len(self) * (self._context + 1), 1)

    @functools.cached_property
    def scored_tokens(self) -> int:
        """The targets of an epoch."""
        (edges, is_text), count = self._stream.index, 0
        for start in range(0, len(self._stream), CHUNK_TOKENS):
            places = start + np.flatnonzero(self._stream.read(start, start + CHUNK_TOKENS) < PROMPT_FLAG)
            if self.tokens < len(self._stream):
                places = places[self._is_trained[np.searchsorted(edges, places, "right") - 1]]
            count += len(places)
        return count + int(is_text.sum())

    def row(self, number: int, seed: int | None = None) -> np.ndarray:
        """int32 with flags. The padding at its end is a sequence of unscored zeros."""
        row, place = np.full(self._context + 1, PROMPT_FLAG, np.int32), 0
        for item in self._packing.row(number, seed):
            tokens, length = self._read(item), self._lengths[item]
            row[place : place + length] = self._stream.eos_id
            row[place : place + len(tokens)] = tokens
            row[place] |= OPENS_SEQUENCE | PROMPT_FLAG
            place += length
        row[place : place + 1] |= OPENS_SEQUENCE
        return row

    def _read(self, item: int) -> np.ndarray:
        if item < len(self._starts):
            return self._stream.read(int(self._starts[item]), int(self._stops[item]))
        piece = self._pieces[item - len(self._starts)]
        prompt = self._stream.read(piece.prompt_start, piece.prompt_stop)
        tokens = np.concatenate([prompt, self._stream.read(piece.overlap_start, piece.stop)])
        tokens[: piece.first_target - piece.stop] |= PROMPT_FLAG
        return tokens

    def report_long_records(self, what: str) -> None:
        if not self.too_long:
            return
        count = f"{'all' if self.are_cut else f'{self.too_long:,} of'} {self.records:,} records"
        outcome = ", and are left out"
        if self.are_cut:
            outcome = ". They are cut, so a response may lose its prompt"
        elif self._pieces:
            outcome = f". They are split into {len(self._pieces):,} pieces, each with as much of its prompt as fits"
        log.warning(
            f"{what}: {count} are longer than the context of {self._context:,}{outcome}. "
            f"A model.context of {self._stream.needed_context:,} would hold them all."
        )


def encode_records(renderer: Renderer, passages: Sequence[Utf8Passage]) -> np.ndarray:
    """Each passage is a whole `framed_record`, or plain text from the same source."""
    tokenizer, bos_id = renderer.tokenizer, renderer.conventions.bos_id
    opening = (
        (tokenizer.eos_id if bos_id is None else bos_id) | OPENS_RECORD | OPENS_SEQUENCE | PROMPT_FLAG | OPENS_TEXT
    )
    parts = [np.zeros(0, np.int32)]
    for are_framed, group in itertools.groupby(passages, lambda passage: is_framed(passage[0])):
        if are_framed:
            parts.append(renderer.encoder.encode(b"".join(content for content, _ in group)))
            continue
        for content, starts_document in group:
            parts.append(tokenizer.encode_utf8([(content, starts_document)]))
            parts[-1][: int(starts_document)] = opening
    return np.concatenate(parts)
