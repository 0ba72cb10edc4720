"""A trained model with its tokenizer: logits, generation and evaluation."""

import itertools
import operator
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import numpy as np

from bitnet_jax.config import DataConfig, ModelConfig
from bitnet_jax.data import Tokenizer, encode_files, evaluation_batches
from bitnet_jax.errors import InputError
from bitnet_jax.inference.sampling import Sampler
from bitnet_jax.inference.scoring import Score, score
from bitnet_jax.model import KVCache, Transformer, Tree

MIN_PROMPT_BUCKET = 16
EVALUATION_BATCH_TOKENS = 2048


@partial(jax.jit, static_argnums=0)
def _forward(module: Transformer, variables: Tree, tokens_BT: jax.Array) -> Any:
    return module.apply(variables, tokens_BT)


@partial(jax.jit, static_argnums=0, donate_argnames="cache")
def _decode(module: Transformer, variables: Tree, tokens_BT: jax.Array, start: int, count: int, cache: KVCache) -> Any:
    return module.apply(variables, tokens_BT, start, count, cache, method="decode")


@dataclass(frozen=True, eq=False)
class LanguageModel:
    module: Transformer
    variables: Tree = field(repr=False)
    tokenizer: Tokenizer
    reading: DataConfig = field(default=DataConfig(), repr=False)

    @property
    def config(self) -> ModelConfig:
        return self.module.config

    def logits(self, ids: Iterable[int]) -> np.ndarray:
        """float32 [len(ids), vocab]; row i predicts the token after ids[i]."""
        ids = self._valid_ids(ids)
        if len(ids) > self.config.context:
            raise InputError(f"{len(ids)} tokens don't fit the model's context of {self.config.context}. Pass fewer.")
        return np.array(_forward(self.module, self.variables, self._padded(ids)))[0, : len(ids)]

    def generate(
        self,
        prompt: str,
        max_new_tokens: int = 100,
        temperature: float = 1.0,
        *,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop_at_eos: bool = True,
    ) -> str:
        """The text that follows `prompt`. Without a `seed`, each call differs."""
        ids = self.tokenizer.encode(prompt)
        new = self.generate_ids(
            ids, max_new_tokens, temperature, top_k=top_k, top_p=top_p, seed=seed, stop_at_eos=stop_at_eos
        )
        # Some tokenizers drop the space that starts a text, so the new part is decoded in its place.
        before, whole = self.tokenizer.decode(ids), self.tokenizer.decode(ids + new)
        return whole[len(before) :] if whole.startswith(before) else self.tokenizer.decode(new)

    def generate_ids(
        self,
        ids: Iterable[int],
        max_new_tokens: int = 100,
        temperature: float = 1.0,
        *,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop_at_eos: bool = True,
    ) -> list[int]:
        """The ids that follow `ids`, less the end-of-text token that stopped them. No ids start a new document."""
        if max_new_tokens < 0:
            raise InputError(f"max_new_tokens must be 0 or more, not {max_new_tokens}.")
        if seed is not None and seed < 0:
            raise InputError(f"seed must be 0 or more, not {seed}.")
        history = self._valid_ids(ids) or [self.tokenizer.eos_id]
        tokens = self._continue(history, Sampler(temperature, top_k, top_p), np.random.default_rng(seed))
        if stop_at_eos:
            tokens = itertools.takewhile(lambda token: token != self.tokenizer.eos_id, tokens)
        return list(itertools.islice(tokens, max_new_tokens))

    def evaluate(self, paths: Sequence[str | os.PathLike[str]], reading: DataConfig | None = None) -> Score:
        """Score files, read as the model's training data was unless `reading` says otherwise."""
        paths = [paths] if isinstance(paths, str | os.PathLike) else paths
        stream = encode_files([os.fspath(path) for path in paths], reading or self.reading, self.tokenizer)
        context = self.config.context
        batches = evaluation_batches(stream, context=context, batch_size=max(1, EVALUATION_BATCH_TOKENS // context))
        return score(self.module, self.variables, self.tokenizer.byte_lengths(), batches)

    def _continue(self, history: list[int], sampler: Sampler, rng: np.random.Generator) -> Iterator[int]:
        """Endless. When the context is full, the model reads its newer half afresh and goes on."""
        context = self.config.context
        cache = self.module.empty_cache(batch=1)
        window = history[-context:]
        while True:
            logits, cache = _decode(self.module, self.variables, self._padded(window), 0, len(window), cache)
            while True:
                window.append(sampler.choose(np.asarray(logits)[0], rng))
                yield window[-1]
                if len(window) > context:
                    break
                latest = np.array([window[-1:]], np.int32)
                logits, cache = _decode(self.module, self.variables, latest, len(window) - 1, 1, cache)
            window = window[-(context // 2) :]

    def _padded(self, ids: list[int]) -> np.ndarray:
        """Up to a power of two, so that a new length rarely compiles. Causality hides the padding."""
        length = min(max(MIN_PROMPT_BUCKET, 1 << (len(ids) - 1).bit_length()), self.config.context)
        return np.array([ids + [0] * (length - len(ids))], np.int32)

    def _valid_ids(self, ids: Iterable[int]) -> list[int]:
        try:
            ids = [operator.index(token) for token in ids]
        except TypeError:
            raise InputError("Expected a flat list of token ids. Make one with model.tokenizer.encode(text).") from None
        for token in ids:
            if not 0 <= token < self.module.vocab_size:
                raise InputError(f"Token id {token} is outside the vocabulary of {self.module.vocab_size}.")
        return ids
