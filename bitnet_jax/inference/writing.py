"""Generating for many prompts. A row that finishes makes room for the next prompt, so the batch stays full."""

import logging
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

import numpy as np

from bitnet_jax.errors import BitnetError
from bitnet_jax.inference.cached_rows import CachedRows
from bitnet_jax.inference.decoder import LONGEST_BURST, Burst
from bitnet_jax.inference.healing import Healed, Healer
from bitnet_jax.inference.replies import Reply, ReplyForm, ReplyStream
from bitnet_jax.inference.sampling import NOT_FINITE, Sampler
from bitnet_jax.inference.text_stream import TextStream
from bitnet_jax.system.forks import refuse_forked_child

log = logging.getLogger(__name__)


@dataclass
class Completion:
    """What the model wrote after one prompt."""

    text: str = ""
    ids: list[int] = field(default_factory=list)
    """Every token that was written, including those of the stop string or the end token that finished it.

    If the prompt was healed, the first token also spells the prompt's end.
    """
    logprobs: list[float] | None = None
    """On request, the model's own log-probability of each of `ids`, whatever the sampling options."""
    finish_reason: Literal["end", "stop", "length"] | None = None
    reply: Reply | None = None
    """With `as_replies`, once it has finished. `text` is then the reply's content."""


@dataclass(frozen=True)
class Writing:
    """One call's settings."""

    max_new_tokens: int
    sampler: Sampler
    rng: np.random.Generator
    stop: Sequence[str]
    stop_ids: frozenset[int]
    with_logprobs: bool
    context: int
    token_bytes: Sequence[bytes]
    eos_id: int
    healer: Healer
    to_heal: Container[int]
    """The numbers of the prompts that may end inside a token."""
    reply_form: ReplyForm | None

    def run(
        self, prompts: Sequence[list[int]], make_reader: Callable[[], CachedRows]
    ) -> Iterator[tuple[int, Completion, str]]:
        """After each token: its prompt's number, that prompt's completion so far, and the text that it gained."""
        if (longest := max(map(len, prompts), default=0)) > self.context:
            log.warning("A prompt has %d tokens, so the model reads only its last %d.", longest, self.context)
        if not (self.max_new_tokens and prompts):
            yield from ((number, self.begin("length"), "") for number in range(len(prompts)))
            return
        reader, waiting = make_reader(), (_Row(self, *numbered) for numbered in enumerate(prompts))
        rows: list[_Row | None] = [None] * reader.batch
        while any(rows := [row if row and not row.completion.finish_reason else next(waiting, None) for row in rows]):
            refuse_forked_child()  # The reader may be older than the fork.
            if healed := self._heal(rows, reader):
                yield from ((row.number, row.completion, row.add_healed(ending)) for row, ending in healed)
                continue  # A row may have finished.
            draws_NB = np.zeros((LONGEST_BURST, len(rows)), np.float32)
            for place, row in enumerate(rows):
                draws_NB[:, place] = row.next_draws() if row else 0
            burst = Burst.of(draws_NB, min(row.next_steps() for row in rows if row), self.stop_ids)
            windows = [row.window if row else [] for row in rows]
            written = reader.write(windows, self.sampler, burst, self.with_logprobs)
            for row, window, (tokens, logprobs) in zip(rows, windows, written, strict=True):
                for step, token in enumerate(tokens[: self.context + 1 - len(window)]):
                    if row and not row.completion.finish_reason:
                        yield row.number, row.completion, row.add(token, logprobs and logprobs[step])

    def _heal(self, rows: "list[_Row | None]", reader: CachedRows) -> "list[tuple[_Row, Healed]]":
        """This is also the prefill of the new rows, as the reader keeps what it has read."""
        new = {place: row for place, row in enumerate(rows) if row and row.endings}
        inputs, wanted_from = [list[int]()] * len(rows), [0] * len(rows)
        for place, row in new.items():
            opening = [self.eos_id] * (row.endings[0].kept == 0)  # A prompt's first token follows the end of text.
            inputs[place], wanted_from[place] = opening + row.window[:-1], len(opening) + row.endings[0].kept - 1
        logits, healed = reader.logits_from(inputs, wanted_from) if new else {}, []
        for place, row in new.items():
            sample = partial(reader.sample, self.sampler, row.healing_draw())
            ending = self.healer.choose(row.window, row.endings, logits[place], sample)
            row.endings = []
            healed += [(row, ending)] if ending else []
        return healed

    def begin(self, finish_reason: Literal["length"] | None = None) -> Completion:
        return Completion(logprobs=[] if self.with_logprobs else None, finish_reason=finish_reason)


class _Row:
    def __init__(self, writing: Writing, number: int, prompt: list[int]) -> None:
        self.number, self.window, self.completion = number, prompt[-writing.context :], writing.begin()
        # Each prompt draws its own numbers, so its text doesn't depend on the batch that it is in.
        [self._rng] = writing.rng.spawn(1)
        self._draws: list[float] = []
        self._writing, form = writing, writing.reply_form
        self._stream = ReplyStream(form, prompt, writing.stop) if form else TextStream(writing.stop)
        self.endings = writing.healer.endings(self.window) if number in writing.to_heal else []

    def healing_draw(self) -> float:
        """From a stream of its own, so that a prompt which stays as it is goes on as its ids would."""
        return self._rng.spawn(1)[0].random()

    def add_healed(self, healed: Healed) -> str:
        del self.window[healed.kept :]
        return self.add(healed.token, healed.logprob, healed.covered_bytes)

    def next_draws(self) -> list[float]:
        """Draws that a burst leaves unused come first in the next burst."""
        self._draws += self._rng.random(LONGEST_BURST - len(self._draws)).tolist()
        return self._draws

    def next_steps(self) -> int:
        """Up to its last token or the context's end. The first token comes alone, so that it shows at once."""
        written, writing = len(self.completion.ids), self._writing
        return min(writing.max_new_tokens - written, writing.context + 1 - len(self.window)) if written else 1

    def add(self, token: int, logprob: float, prompt_bytes: int = 0) -> str:
        """When the context is full, its newer half is prefilled again, and decoding goes on."""
        if token == NOT_FINITE:
            raise BitnetError("The model's logits aren't finite. If it ran in float16, load it in float32.")
        writing, completion, window = self._writing, self.completion, [*self.window, token]
        self.window = window if len(window) <= writing.context else window[-(writing.context // 2) :]
        completion.ids.append(token)
        del self._draws[:1]
        if completion.logprobs is not None:
            completion.logprobs.append(logprob)
        is_end, is_last = token in writing.stop_ids, len(completion.ids) == writing.max_new_tokens
        content = b"" if is_end else writing.token_bytes[token][prompt_bytes:]
        piece = self._stream.add_token(None if is_end else token, content, final=is_end or is_last)
        completion.text, is_end = completion.text + piece, is_end or self._stream.ended
        if self._stream.stopped or is_end or is_last:
            completion.finish_reason = "stop" if self._stream.stopped else "end" if is_end else "length"
            completion.reply = self._stream.reply if isinstance(self._stream, ReplyStream) else None
        return piece
