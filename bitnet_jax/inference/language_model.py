"""A packed model with its tokenizer: logits, generation and evaluation."""

import operator
import os
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from bitnet_jax.backends.choosing import Compute
from bitnet_jax.config import DataConfig, ModelConfig
from bitnet_jax.config.fields import brief, nearest
from bitnet_jax.core.model import Transformer, Tree
from bitnet_jax.data.chat_templates import with_defaults
from bitnet_jax.data.reading.fields import parse_template, spelled_tokens
from bitnet_jax.data.rendering.conventions import Conventions
from bitnet_jax.data.rendering.renderer import Renderer
from bitnet_jax.data.tokenizers.base import Tokenizer
from bitnet_jax.errors import InputError
from bitnet_jax.inference import evaluation
from bitnet_jax.inference.cached_rows import CachedRows, rows_that_fit, shared_length
from bitnet_jax.inference.decoder import Decoder
from bitnet_jax.inference.healing import Healer
from bitnet_jax.inference.likelihoods import Ids, Likelihood, score_pairs
from bitnet_jax.inference.replies import ReplyForm
from bitnet_jax.inference.sampling import Sampler, count_of, seeded
from bitnet_jax.inference.scoring import Score
from bitnet_jax.inference.streamed import StreamedWeights
from bitnet_jax.inference.text_stream import stop_strings
from bitnet_jax.inference.writing import Completion, Writing
from bitnet_jax.system.forks import refuse_forked_child

_OPTIONS = ("max_new_tokens", *Sampler._fields, "seed", "stop", "stop_at_eos", "logprobs", "batch_size", "as_replies")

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

    def with_template_variables(self, variables: Mapping[str, Any]) -> "LanguageModel":
        """The same model, whose chat template gets these, such as {"enable_thinking": False}."""
        template = with_defaults(self.conventions.chat_template, variables, "--chat-template-kwargs")
        return replace(self, conventions=replace(self.conventions, chat_template=template))

    def without_sampling_defaults(self) -> "LanguageModel":
        return replace(self, conventions=replace(self.conventions, sampling={}))

    def as_flax(self) -> tuple[Transformer, Tree]:
        """The Flax module and its variables, for `module.apply(variables, ids[None], capture_intermediates=True)`.

        It computes in plain JAX and float32, so it can be transformed and differentiated like any other.
        """
        refuse_forked_child()
        if isinstance(self.weights, StreamedWeights):
            raise InputError("as_flax needs all the layers in memory. Load the model without stream.")
        return self.decoder.model.clone(compute=Compute(matmul="fake"), dtype="float32"), self.weights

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
            found_TV = np.asarray(self.decoder.logits(self.weights, evaluation.padded(hidden_TD)))
            logits[start : start + len(hidden_TD)] = found_TV[: len(hidden_TD)]
        return logits

    def score(self, pairs: Iterable[tuple[Prompt, Prompt]]) -> list[Likelihood]:
        """For each (context, continuation), as strings or as ids: its `logprob`, and whether it `is_greedy`.

        Strings are encoded joined, and a token that spans the join belongs to the continuation.
        """
        refuse_forked_child()
        return score_pairs(self.decoder, self.weights, [*map(self._pair_ids, pairs)])

    def generate(self, prompt: str, max_new_tokens: int = 100, temperature: float | None = None, **options: Any) -> str:
        """The text that follows `prompt`. The options are `stop` (strings), and those of `generate_ids`.

        A prompt that ends inside a token is healed: the first token may be a longer one that covers its end.
        """
        return self.generate_batch([prompt], max_new_tokens, temperature, **options)[0]

    def generate_batch(
        self, prompts: Sequence[str], max_new_tokens: int = 100, temperature: float | None = None, **options: Any
    ) -> list[str]:
        """Like `generate`, for many prompts of any lengths."""
        if isinstance(prompts, str):
            raise InputError("generate_batch takes a list of prompts. For one, use generate.")
        prompts = [*map(_text_of, prompts)]
        return [completion.text for completion in self.complete(prompts, max_new_tokens, temperature, **options)]

    def complete(
        self, prompts: Iterable[Prompt], max_new_tokens: int = 100, temperature: float | None = None, **options: Any
    ) -> Iterator[Completion]:
        """A `Completion` for each prompt, which is a string or ids. They come in order, each as soon as it can.

        The options are `logprobs`, `batch_size`, and those of `generate`. With `as_replies`, the text is a chat
        reply's content, apart from its reasoning.
        """
        if isinstance(prompts, str):
            raise InputError("complete takes a list of prompts. For one, use generate.")
        prompts = [*prompts]
        rows = [self._prompt_ids(prompt) if isinstance(prompt, str) else self._valid_ids(prompt) for prompt in prompts]
        to_heal = {number for number, prompt in enumerate(prompts) if self._may_end_in_a_token(prompt)}
        return _in_order(self.write(rows, to_heal, max_new_tokens, temperature, **options))

    def stream(
        self, prompt: str, max_new_tokens: int = 100, temperature: float | None = None, **options: Any
    ) -> Iterator[str]:
        """Like `generate`, but yields the text as it is written, in whole characters."""
        rows, to_heal = [self._prompt_ids(prompt)], [0] * self._may_end_in_a_token(prompt)
        return (piece for *_, piece in self.write(rows, to_heal, max_new_tokens, temperature, **options) if piece)

    def generate_ids(
        self, ids: Iterable[int], max_new_tokens: int = 100, temperature: float | None = None, **options: Any
    ) -> list[int]:
        """The ids that follow `ids`, less the end-of-text token that stopped them. No ids start a new document.

        The options are `top_k`, `top_p`, `min_p`, `repetition_penalty`, `stop_at_eos` and `seed`. Without a seed, each
        call differs. A sampling option that is None has the model's own default, if there is one.
        """
        if "stop" in options:
            raise InputError("generate_ids has no option stop, which works on text. Use generate.")
        [completion] = self.complete([self._valid_ids(ids)], max_new_tokens, temperature, **options)
        return completion.ids[:-1] if completion.finish_reason == "end" else completion.ids

    def evaluate(self, paths: Sequence[str | os.PathLike[str]], reading: DataConfig | None = None) -> Score:
        """Score files, read as the model's training data was unless `reading` says otherwise."""
        return evaluation.evaluate(self, paths, reading)

    def compare(
        self, other: "LanguageModel", paths: Sequence[str | os.PathLike[str]], reading: DataConfig | None = None
    ) -> evaluation.Comparison:
        """Both models' scores on the same tokens, framed as this model frames them, and how far they agree."""
        return evaluation.compare(self, other, paths, reading)

    def write(
        self,
        rows: list[list[int]],
        to_heal: Container[int],
        max_new_tokens: int,
        temperature: float | None,
        *,
        seed: int | None = None,
        stop: Sequence[str] = (),
        stop_at_eos: bool = True,
        logprobs: bool = False,
        batch_size: int | None = None,
        as_replies: bool = False,
        reader: CachedRows | None = None,
        **sampling: Any,
    ) -> Iterator[tuple[int, Completion, str]]:
        """After each token: its row's number, that row's completion so far, and the text that it gained."""
        for name in sampling.keys() - set(Sampler._fields):
            raise InputError(f"There is no option {name} for generating. {nearest(name, _OPTIONS)}")
        eos_id, max_new_tokens = self.tokenizer.eos_id, count_of("max_new_tokens", max_new_tokens, 0)
        longest = max(map(len, rows), default=0) + max_new_tokens + 1
        if batch_size is None:
            batch_size = rows_that_fit(self.decoder, len(rows), longest)
        batch = min(count_of("batch_size", batch_size, 1), 1 << (len(rows) - 1).bit_length())
        given = {name: value for name, value in (sampling | {"temperature": temperature}).items() if value is not None}
        sampling = {**self.conventions.sampling, **given}
        writing = Writing(
            max_new_tokens,
            Sampler.of(**sampling),
            seeded(seed),
            stop_strings(stop),
            frozenset({eos_id, *self.conventions.stop_ids} if stop_at_eos else ()),
            bool(logprobs),
            self.config.context,
            self.tokenizer.token_bytes,
            eos_id,
            self._healer,
            to_heal,
            self._reply_form if as_replies else None,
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
        return self.renderer.render(_text_of(prompt), as_tokens=self._tokens_of_training).ids

    def _may_end_in_a_token(self, prompt: Prompt) -> bool:
        """Not one that ends as `data.prompt_key` does: in training, a token ended there."""
        keys = (source.prompt_key for source in self._sources if source.prompt_key)
        return isinstance(prompt, str) and not any(prompt.endswith(parse_template(key).literals[-1]) for key in keys)

    @cached_property
    def _reply_form(self) -> ReplyForm:
        return ReplyForm(self.renderer)

    @cached_property
    def _healer(self) -> Healer:
        return Healer(self.tokenizer.token_bytes)

    @property
    def _sources(self) -> list[Any]:
        return [self.reading, *(entry for entry in self.reading.train if not isinstance(entry, str))]

    @cached_property
    def _tokens_of_training(self) -> list[str]:
        """The special tokens that its `prompt_key` and `text_key` spelled. A prompt that spells one means it too."""
        if self.reading.packing == "legacy":
            return []
        return [token for source in self._sources for token in spelled_tokens(source, self.renderer)]

    def _valid_ids(self, ids: Iterable[int]) -> list[int]:
        try:
            ids = [operator.index(token) for token in ids]
        except TypeError:
            raise InputError("Expected a flat list of token ids. Make one with model.tokenizer.encode(text).") from None
        for token in ids:
            if not 0 <= token < self.vocab_size:
                raise InputError(f"Token id {token} is outside the vocabulary of {self.vocab_size}.")
        return ids


def _text_of(prompt: object) -> str:
    if not isinstance(prompt, str):
        raise InputError(f"A prompt must be a string, not {brief(prompt)}. See generate_batch and generate_ids.")
    return prompt


def _in_order(progress: Iterator[tuple[int, Completion, str]]) -> Iterator[Completion]:
    finished, due = {}, 0
    for number, completion, _ in progress:
        if completion.finish_reason:
            finished[number] = completion
        while due in finished:
            yield finished.pop(due)
            due += 1
