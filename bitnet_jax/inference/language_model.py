"""A packed model with its tokenizer: logits, generation and evaluation."""

import logging
import operator
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from bitnet_jax.config import DataConfig, ModelConfig
from bitnet_jax.config.fields import brief, nearest
from bitnet_jax.data import Tokenizer, encode_files
from bitnet_jax.data.batch import Batch
from bitnet_jax.data.prompts import require_scored_text
from bitnet_jax.data.reading.fields import spelled_tokens
from bitnet_jax.data.records import RecordStream
from bitnet_jax.data.rendering import Renderer
from bitnet_jax.errors import InputError, UnknownOptionError
from bitnet_jax.inference.cached_rows import CachedRows, rows_that_fit, shared_length
from bitnet_jax.inference.decoder import Decoder
from bitnet_jax.inference.likelihoods import Ids, Likelihood, score_pairs
from bitnet_jax.inference.sampling import Sampler, count_of, seeded
from bitnet_jax.inference.scoring import Score, score_text
from bitnet_jax.inference.streamed import StreamedWeights
from bitnet_jax.inference.text_stream import stop_strings
from bitnet_jax.inference.writing import Completion, Writing
from bitnet_jax.model import Compute, Transformer, Tree
from bitnet_jax.system.forks import refuse_forked_child
from bitnet_jax.weights.stored import Conventions

log = logging.getLogger(__name__)

EVALUATION_BATCH_TOKENS = 2048
SLOW_WINDOW_TOKENS = 16_384
_OPTIONS = ("max_new_tokens", *Sampler._fields, "seed", "stop", "stop_at_eos", "logprobs", "batch_size")

Prompt = str | Iterable[int]


@dataclass(frozen=True, eq=False)
class LanguageModel:
    decoder: Decoder
    weights: Tree = field(repr=False)
    tokenizer: Tokenizer
    conventions: Conventions = field(default=Conventions(), repr=False)
    reading: DataConfig = field(default=DataConfig(), repr=False)

    @property
    def config(self) -> ModelConfig:
        return self.decoder.config

    @property
    def vocab_size(self) -> int:
        return self.decoder.model.vocab_size

    @cached_property
    def renderer(self) -> Renderer:
        """Its `render` turns text or a conversation into ids and loss weights, as training does."""
        return Renderer(self.tokenizer, self.conventions)

    def with_context(self, context: int) -> "LanguageModel":
        """The same weights, reading at most this many tokens at a time."""
        if (context := count_of("context", context, 2)) > self.config.context:
            raise InputError(f"context can't be above the model's own, {self.config.context:,}. Lower it.")
        module = self.decoder.model.clone(config=replace(self.config, context=context))
        return replace(self, decoder=replace(self.decoder, model=module))

    def as_flax(self) -> tuple[Transformer, Tree]:
        """The Flax module and its variables, for `module.apply(variables, ids[None], capture_intermediates=True)`.

        It computes in plain JAX and float32, so it can be transformed and differentiated like any other.
        """
        refuse_forked_child()
        if isinstance(self.weights, StreamedWeights):
            raise InputError("as_flax needs all the layers in memory. Load the model without stream.")
        return self.decoder.model.clone(compute=Compute(matmul="fake")), self.weights

    def reader(self, batch: int, longest: int) -> CachedRows:
        refuse_forked_child()
        return CachedRows(self.decoder, self.weights, batch, longest)

    def logits(self, ids: Iterable[int]) -> np.ndarray:
        """float32 [len(ids), vocab]; row i predicts the token after ids[i]."""
        ids = self._valid_ids(ids)
        if len(ids) > self.config.context:
            raise InputError(f"{len(ids)} tokens don't fit the model's context of {self.config.context}. Pass fewer.")
        reader, logits = self.reader(1, len(ids)), np.empty((len(ids), self.vocab_size), np.float32)
        for _, start, hidden_TD in reader.read([ids]):
            found_TV = np.asarray(self.decoder.logits(self.weights, _padded(hidden_TD)))
            logits[start : start + len(hidden_TD)] = found_TV[: len(hidden_TD)]
        return logits

    def score(self, pairs: Iterable[tuple[Prompt, Prompt]]) -> list[Likelihood]:
        """For each (context, continuation), as strings or as ids: its `logprob`, and whether it `is_greedy`.

        Strings are encoded joined, and a token that spans the join belongs to the continuation.
        """
        refuse_forked_child()
        return score_pairs(self.decoder, self.weights, [*map(self._pair_ids, pairs)])

    def generate(self, prompt: str, max_new_tokens: int = 100, temperature: float = 1.0, **options: Any) -> str:
        """The text that follows `prompt`. The options are `stop` (strings), and those of `generate_ids`."""
        return self.generate_batch([prompt], max_new_tokens, temperature, **options)[0]

    def generate_batch(
        self, prompts: Sequence[str], max_new_tokens: int = 100, temperature: float = 1.0, **options: Any
    ) -> list[str]:
        """Like `generate`, for many prompts of any lengths."""
        if isinstance(prompts, str):
            raise InputError("generate_batch takes a list of prompts. For one, use generate.")
        rows = [*map(self._prompt_ids, prompts)]
        return [completion.text for completion in self.complete(rows, max_new_tokens, temperature, **options)]

    def complete(
        self, prompts: Iterable[Prompt], max_new_tokens: int = 100, temperature: float = 1.0, **options: Any
    ) -> Iterator[Completion]:
        """A `Completion` for each prompt, which is a string or ids. They come in order, each as soon as it can.

        The options are `logprobs`, `batch_size`, and those of `generate`.
        """
        if isinstance(prompts, str):
            raise InputError("complete takes a list of prompts. For one, use generate.")
        rows = [self._prompt_ids(prompt) if isinstance(prompt, str) else self._valid_ids(prompt) for prompt in prompts]
        return _in_order(self._write(rows, max_new_tokens, temperature, **options))

    def stream(self, prompt: str, max_new_tokens: int = 100, temperature: float = 1.0, **options: Any) -> Iterator[str]:
        """Like `generate`, but yields the text as it is written, in whole characters."""
        return (piece for _, piece in self.pieces([self._prompt_ids(prompt)], max_new_tokens, temperature, **options))

    def generate_ids(
        self, ids: Iterable[int], max_new_tokens: int = 100, temperature: float = 1.0, **options: Any
    ) -> list[int]:
        """The ids that follow `ids`, less the end-of-text token that stopped them. No ids start a new document.

        The options are `top_k`, `top_p`, `min_p`, `repetition_penalty`, `stop_at_eos` and `seed`. Without a seed, each
        call differs.
        """
        if "stop" in options:
            raise UnknownOptionError("generate_ids has no option stop, which works on text. Use generate.")
        [completion] = self.complete([self._valid_ids(ids)], max_new_tokens, temperature, **options)
        return completion.ids[:-1] if completion.finish_reason == "end" else completion.ids

    def pieces(
        self, rows: list[list[int]], max_new_tokens: int, temperature: float, stop: Sequence[str] = (), **options: Any
    ) -> Iterator[tuple[int, str]]:
        """(row, text) for rows of ids, as the text is written."""
        for row, _, piece in self._write(rows, max_new_tokens, temperature, stop=stop, **options):
            if piece:
                yield row, piece

    def evaluate(self, paths: Sequence[str | os.PathLike[str]], reading: DataConfig | None = None) -> Score:
        """Score files, read as the model's training data was unless `reading` says otherwise."""
        refuse_forked_child()
        paths = [paths] if isinstance(paths, str | os.PathLike) else paths
        reading, context = reading or self.reading, self.config.context
        stream = encode_files([os.fspath(path) for path in paths], reading, self.tokenizer, self.conventions)
        require_scored_text(stream, self.tokenizer, "The text")
        if isinstance(stream, RecordStream):
            stream.rows(context).warn_of_long_records("The text")
        elif (window := min(context, len(stream))) > SLOW_WINDOW_TOKENS:
            log.info(f"Scoring {window:,} tokens at a time is slow. --context, or model.with_context, shortens that.")
        batch_size = max(1, min(EVALUATION_BATCH_TOKENS // context, -(-len(stream) // context)))
        return score_text(stream, self.tokenizer, self.config, batch_size, partial(map, self._token_losses))

    def _token_losses(self, batch: Batch) -> np.ndarray:
        """Each record or document of a row is read by itself, as far as its last scored token."""
        (tokens_BT, starts_BT), (targets_BT, weights_BT) = batch.inputs, batch.targets
        stops = {(row, starts_BT[row, at]): at + 1 for row, at in np.argwhere(weights_BT > 0).tolist()}
        spans, nats_BT = sorted(stops.items(), key=lambda span: span[0][1] - span[1]), np.zeros(targets_BT.shape)
        reader = self.reader(len(tokens_BT), max(stops.values(), default=1))
        for first in range(0, len(spans), reader.batch):
            group = spans[first : first + reader.batch]
            for index, start, hidden_TD in reader.read([tokens_BT[row, at:stop].tolist() for (row, at), stop in group]):
                (row, offset), _ = group[index]
                own = slice(offset + start, offset + start + len(hidden_TD))
                found_1T = self.decoder.losses(
                    self.weights, _padded(hidden_TD)[None], _padded(targets_BT[row, own])[None]
                )
                nats_BT[row, own] = np.asarray(found_1T)[0, : len(hidden_TD)]
        return nats_BT

    def _write(
        self,
        rows: list[list[int]],
        max_new_tokens: int,
        temperature: float,
        *,
        seed: int | None = None,
        stop: Sequence[str] = (),
        stop_at_eos: bool = True,
        logprobs: bool = False,
        batch_size: int | None = None,
        reader: CachedRows | None = None,
        **sampling: Any,
    ) -> Iterator[tuple[int, Completion, str]]:
        for name in sampling.keys() - set(Sampler._fields):
            raise UnknownOptionError(f"There is no option {name} for generating. {nearest(name, _OPTIONS)}")
        eos_id, max_new_tokens = self.tokenizer.eos_id, count_of("max_new_tokens", max_new_tokens, 0)
        longest = max(map(len, rows), default=0) + max_new_tokens + 1
        if batch_size is None:
            batch_size = rows_that_fit(self.decoder, len(rows), longest)
        batch = min(count_of("batch_size", batch_size, 1), 1 << (len(rows) - 1).bit_length())
        writing = Writing(
            max_new_tokens,
            Sampler.of(temperature, **sampling),
            seeded(seed),
            stop_strings(stop),
            frozenset({eos_id, *self.conventions.stop_ids} if stop_at_eos else ()),
            bool(logprobs),
            self.config.context,
            self.tokenizer.token_bytes,
        )
        return writing.run([row or [eos_id] for row in rows], lambda: reader or self.reader(batch, longest))

    def _pair_ids(self, pair: tuple[Prompt, Prompt]) -> tuple[Ids, Ids]:
        if isinstance(pair, str) or not isinstance(pair, Sequence) or len(pair) != 2:
            raise InputError(f"score takes a list of (context, continuation) pairs, and one of them is {brief(pair)}.")
        context, continuation = pair
        if isinstance(context, str) and isinstance(continuation, str):
            whole = self._prompt_ids(context + continuation)
            join = shared_length(self._prompt_ids(context), whole)
            context, continuation = whole[:join], whole[join:]
        elif isinstance(context, str) or isinstance(continuation, str):
            raise InputError("A context and its continuation must both be strings, or both be token ids.")
        return (*self._valid_ids(context),) or (self.tokenizer.eos_id,), (*self._valid_ids(continuation),)

    def _prompt_ids(self, prompt: str) -> list[int]:
        if not isinstance(prompt, str):
            raise InputError(f"A prompt must be a string, not {brief(prompt)}. See generate_batch and generate_ids.")
        return self.renderer.render(prompt, as_tokens=self._tokens_of_training).ids

    @cached_property
    def _tokens_of_training(self) -> list[str]:
        """The special tokens that its `prompt_key` and `text_key` spelled. A prompt that spells one means it too."""
        if self.reading.packing == "legacy":
            return []
        sources: list[Any] = [self.reading, *(entry for entry in self.reading.train if not isinstance(entry, str))]
        return [token for source in sources for token in spelled_tokens(source, self.renderer)]

    def _valid_ids(self, ids: Iterable[int]) -> list[int]:
        try:
            ids = [operator.index(token) for token in ids]
        except TypeError:
            raise InputError("Expected a flat list of token ids. Make one with model.tokenizer.encode(text).") from None
        for token in ids:
            if not 0 <= token < self.vocab_size:
                raise InputError(f"Token id {token} is outside the vocabulary of {self.vocab_size}.")
        return ids


def _padded(rows: np.ndarray) -> np.ndarray:
    """To one of a few lengths, each of which compiles once."""
    length = next(length for length in (16, 128, 512, len(rows)) if length >= len(rows))
    return np.pad(rows, [(0, length - len(rows))] + [(0, 0)] * (rows.ndim - 1))


def _in_order(progress: Iterator[tuple[int, Completion, str]]) -> Iterator[Completion]:
    finished, due = {}, 0
    for number, completion, _ in progress:
        if completion.finish_reason:
            finished[number] = completion
        while due in finished:
            yield finished.pop(due)
            due += 1
