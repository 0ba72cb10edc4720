"""The rows of DPO, which hold whole pairs, and those of GRPO, which hold one prompt each."""

import dataclasses
import functools
import logging
from dataclasses import dataclass

import numpy as np

from bitnet_jax.data.corpus import Corpus
from bitnet_jax.data.flags import FIELD_BYTE
from bitnet_jax.data.records import RecordRows, RecordStream
from bitnet_jax.data.streams import CHUNK_TOKENS
from bitnet_jax.errors import InputError

log = logging.getLogger(__name__)

MOST_LEFT_OUT = 0.1
"""Of a source's records. Long ones differ from the rest, so without more of them the data would be another."""


class PairRows(RecordRows):
    """A row's sequences take turns: chosen, rejected, chosen and so on."""

    def report_long_records(self, what: str) -> None:
        _report_long(self, self._stream, what, "pairs", "(a row holds both answers, each after the prompt)", "")


class PromptRows(RecordRows):
    """A row is a prompt's record as it is stored, fields and all, and isn't padded."""

    scored_tokens = 0

    def __init__(self, stream: "PromptStream", context: int) -> None:
        self._stream, self._context, self._edges = stream, context, stream.index[0]
        lengths = stream.prompt_lengths
        self._kept = np.flatnonzero(lengths + stream.answer_tokens - 1 <= context)
        self._lengths = lengths[self._kept]
        self.records, self.too_long = len(lengths), len(lengths) - len(self._kept)
        self.tokens = int(self._lengths.sum())

    def __len__(self) -> int:
        return len(self._kept)

    def row(self, number: int, seed: int | None = None) -> np.ndarray:
        record = self._kept[number]
        return self._stream.read(*self._edges[record : record + 2].tolist())

    def report_long_records(self, what: str) -> None:
        _report_long(self, self._stream, what, "prompts", "with grpo.max_new_tokens", ", or lower grpo.max_new_tokens")


@dataclass(frozen=True, kw_only=True)
class PairStream(RecordStream):
    def pack(self, context: int) -> RecordRows:
        return PairRows(self, context, drops_long=True)


@dataclass(frozen=True, kw_only=True)
class PromptStream(RecordStream):
    answer_tokens: int
    """The room that a prompt must leave."""

    def pack(self, context: int) -> RecordRows:
        return PromptRows(self, context)

    @property
    def needed_context(self) -> int:
        return int(self.prompt_lengths.max(initial=1)) + self.answer_tokens - 1

    @functools.cached_property
    def prompt_lengths(self) -> np.ndarray:
        lengths = np.zeros(self.documents, np.int64)
        for start in range(0, len(self), CHUNK_TOKENS):
            places = start + np.flatnonzero(self.read(start, start + CHUNK_TOKENS) & FIELD_BYTE == 0)
            lengths += np.bincount(np.searchsorted(self.index[0], places, "right") - 1, minlength=len(lengths))
        return lengths


def with_preference_rows(corpus: Corpus, form: str, answer_tokens: int) -> Corpus:
    def converted(stream: RecordStream) -> RecordStream:
        fields = {field.name: getattr(stream, field.name) for field in dataclasses.fields(RecordStream)}
        return PairStream(**fields) if form == "pairs" else PromptStream(**fields, answer_tokens=answer_tokens)

    return corpus.with_record_streams(converted)


def _report_long(rows: RecordRows, stream: RecordStream, what: str, kind: str, reason: str, other_fix: str) -> None:
    """None is ever cut: that would change which answer is the better one."""
    problem = f"{what}: {rows.too_long:,} of {rows.records:,} {kind} are longer than the context {reason}"
    fix = f"To keep them all, set model.context={stream.needed_context}{other_fix}."
    if rows.too_long == rows.records > 0:
        raise InputError(f"{problem}. {fix}")
    if rows.too_long > MOST_LEFT_OUT * rows.records and not stream.drops_long:
        raise InputError(f"{problem}. {fix} To train without them, set data.long_records=drop.")
    if rows.too_long:
        log.warning(f"{problem}, and are left out. {fix}")
