"""The rows of DPO, which hold whole pairs, and those of GRPO, which hold one prompt each."""

import dataclasses
import logging
from dataclasses import dataclass

import numpy as np

from bitnet_jax.config import Config
from bitnet_jax.data.corpus import Corpus
from bitnet_jax.data.flags import FIELD_BYTE
from bitnet_jax.data.records import RecordRows, RecordStream
from bitnet_jax.data.streams import CHUNK_TOKENS, TokenStream
from bitnet_jax.errors import InputError

log = logging.getLogger(__name__)


class PairRows(RecordRows):
    """A row's sequences take turns: chosen, rejected, chosen and so on."""

    def warn_of_long_records(self, what: str) -> None:
        _report_long(self, what, "pairs", "(a row holds both answers, each after the prompt)", "")


class PromptRows(RecordRows):
    """A row is a prompt's record as it is stored, fields and all, and isn't padded."""

    def __init__(self, stream: "PromptStream", context: int) -> None:
        self._stream, self._context, self._edges = stream, context, stream.index[0]
        lengths = np.zeros(stream.documents, np.int64)
        for start in range(0, len(stream), CHUNK_TOKENS):
            places = start + np.flatnonzero(stream.read(start, start + CHUNK_TOKENS) & FIELD_BYTE == 0)
            lengths += np.bincount(np.searchsorted(self._edges, places, "right") - 1, minlength=len(lengths))
        needed = lengths + stream.answer_tokens - 1
        self._kept = np.flatnonzero(needed <= context)
        self._lengths = lengths[self._kept]
        self.records, self.too_long = len(lengths), len(lengths) - len(self._kept)
        self.needed_context = int(needed.max(initial=1))

    def __len__(self) -> int:
        return len(self._kept)

    def row(self, number: int, seed: int | None = None) -> np.ndarray:
        record = self._kept[number]
        return self._stream.read(*self._edges[record : record + 2].tolist())

    def warn_of_long_records(self, what: str) -> None:
        _report_long(self, what, "prompts", "with grpo.max_new_tokens", ", or lower grpo.max_new_tokens")


@dataclass(frozen=True, kw_only=True)
class PairStream(RecordStream):
    def pack(self, context: int) -> RecordRows:
        return PairRows(self, context)


@dataclass(frozen=True, kw_only=True)
class PromptStream(RecordStream):
    answer_tokens: int
    """The room that a prompt must leave."""

    def pack(self, context: int) -> RecordRows:
        return PromptRows(self, context)


def with_preference_rows(corpus: Corpus, config: Config) -> Corpus:
    def converted(stream: TokenStream) -> TokenStream:
        if not isinstance(stream, RecordStream):
            return stream
        fields = {field.name: getattr(stream, field.name) for field in dataclasses.fields(stream)}
        if config.train.objective == "dpo":
            return PairStream(**fields)
        return PromptStream(**fields, answer_tokens=config.grpo.max_new_tokens)

    train, validation = (
        {name: converted(stream) for name, stream in streams.items()} for streams in (corpus.train, corpus.validation)
    )
    return dataclasses.replace(corpus, train=train, validation=validation)


def _report_long(rows: RecordRows, what: str, kind: str, reason: str, other_fix: str) -> None:
    """None is ever cut: that would change which answer is the better one."""
    problem = f"{what}: {rows.too_long:,} of {rows.records:,} {kind} are longer than the context {reason}"
    fix = f"To keep them all, set model.context={rows.needed_context}{other_fix}."
    if rows.too_long == rows.records > 0:
        raise InputError(f"{problem}. {fix}")
    if rows.too_long:
        log.warning(f"{problem}, and are left out. {fix}")
