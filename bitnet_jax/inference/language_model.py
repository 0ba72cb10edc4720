"""A packed model with its tokenizer: logits, generation and evaluation."""

import logging
import operator
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bitnet_jax.config import DataConfig, ModelConfig
from bitnet_jax.config.fields import brief, nearest
from bitnet_jax.data import Tokenizer, encode_files
from bitnet_jax.data.batch import Batch
from bitnet_jax.data.prompts import require_scored_text
from bitnet_jax.errors import BitnetError, InputError, UnknownOptionError
from bitnet_jax.inference.cached_rows import CachedRows
from bitnet_jax.inference.decoder import Decoder
from bitnet_jax.inference.sampling import NOT_FINITE, Sampler, count_of, row_generators
from bitnet_jax.inference.scoring import Score, score_text
from bitnet_jax.inference.text_stream import TextStream, stop_strings
from bitnet_jax.model import Compute, Transformer, Tree
from bitnet_jax.system.forks import refuse_forked_child
from bitnet_jax.weights.stored import Conventions

log = logging.getLogger(__name__)

EVALUATION_BATCH_TOKENS = 2048
_OPTIONS = ("max_new_tokens", "temperature", "top_k", "top_p", "seed", "stop", "stop_at_eos")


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

    def as_flax(self) -> tuple[Transformer, Tree]:
        """The Flax module and its variables, for `module.apply(variables, ids[None], capture_intermediates=True)`.

        It computes in plain JAX and float32, so it can be transformed and differentiated like any other.
        """
        refuse_forked_child()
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
        for chunk, hidden_BTD in reader.read([ids]):
            start, count = chunk.start_B[0], chunk.count_B[0]
            logits[start : start + count] = np.asarray(self.decoder.logits(self.weights, hidden_BTD))[0, :count]
        return logits

    def generate(self, prompt: str, max_new_tokens: int = 100, temperature: float = 1.0, **options: Any) -> str:
        """The text that follows `prompt`. The options are `stop` (strings), and those of `generate_ids`."""
        return self.generate_batch([prompt], max_new_tokens, temperature, **options)[0]

    def generate_batch(
        self, prompts: Sequence[str], max_new_tokens: int = 100, temperature: float = 1.0, **options: Any
    ) -> list[str]:
        """Like `generate`, for prompts of any lengths in one pass over the weights."""
        if isinstance(prompts, str):
            raise InputError("generate_batch takes a list of prompts. For one, use generate.")
        rows = [*map(self._prompt_ids, prompts)]
        texts = [""] * len(rows)
        for row, piece in self.pieces(rows, max_new_tokens, temperature, **options):
            texts[row] += piece
        return texts

    def stream(self, prompt: str, max_new_tokens: int = 100, temperature: float = 1.0, **options: Any) -> Iterator[str]:
        """Like `generate`, but yields the text as it is written, in whole characters."""
        return (piece for _, piece in self.pieces([self._prompt_ids(prompt)], max_new_tokens, temperature, **options))

    def generate_ids(
        self, ids: Iterable[int], max_new_tokens: int = 100, temperature: float = 1.0, **options: Any
    ) -> list[int]:
        """The ids that follow `ids`, less the end-of-text token that stopped them. No ids start a new document.

        The options are `top_k`, `top_p`, `stop_at_eos` and `seed`. Without a seed, each call differs.
        """
        if "stop" in options:
            raise UnknownOptionError("generate_ids has no option stop, which works on text. Use generate.")
        return [
            token for _, token in self._tokens([self._valid_ids(ids)], set(), max_new_tokens, temperature, **options)
        ]

    def pieces(
        self, rows: list[list[int]], max_new_tokens: int, temperature: float, stop: Sequence[str] = (), **options: Any
    ) -> Iterator[tuple[int, str]]:
        """(row, text) for rows of ids, as the text is written."""
        stop = stop_strings(stop)
        streams, finished = [TextStream(stop) for _ in rows], set[int]()
        for row, token in self._tokens(rows, finished, max_new_tokens, temperature, **options):
            if piece := streams[row].add(self.tokenizer.token_bytes[token]):
                yield row, piece
            if streams[row].stopped:
                finished.add(row)
        for row, stream in enumerate(streams):
            if piece := stream.add(b"", final=True):
                yield row, piece

    def evaluate(self, paths: Sequence[str | os.PathLike[str]], reading: DataConfig | None = None) -> Score:
        """Score files, read as the model's training data was unless `reading` says otherwise."""
        refuse_forked_child()
        paths = [paths] if isinstance(paths, str | os.PathLike) else paths
        stream = encode_files([os.fspath(path) for path in paths], reading or self.reading, self.tokenizer)
        require_scored_text(stream, self.tokenizer, "The text")
        context = self.config.context
        batch_size = max(1, min(EVALUATION_BATCH_TOKENS // context, -(-len(stream) // context)))
        return score_text(stream, self.tokenizer, context, batch_size, lambda batches: map(self._token_losses, batches))

    def _token_losses(self, batch: Batch) -> np.ndarray:
        targets_BT, weights_BT = batch.targets
        context, nats_BT = targets_BT.shape[1], np.zeros(targets_BT.shape)
        lengths = ((weights_BT > 0) * np.arange(1, context + 1)).max(axis=1)
        rows = [tokens[:length].tolist() for tokens, length in zip(batch.tokens, lengths, strict=True)]
        for chunk, hidden_BTD in self.reader(len(rows), max(map(len, rows))).read(rows):
            places_BT = np.minimum(chunk.start_B[:, None] + np.arange(hidden_BTD.shape[1]), context - 1)
            found_BT = np.asarray(
                self.decoder.losses(self.weights, hidden_BTD, np.take_along_axis(targets_BT, places_BT, 1))
            )
            for row, (start, count) in enumerate(zip(chunk.start_B, chunk.count_B, strict=True)):
                nats_BT[row, start : start + count] = found_BT[row, :count]
        return nats_BT

    def _tokens(
        self,
        rows: list[list[int]],
        finished: set[int],
        max_new_tokens: int,
        temperature: float,
        *,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop_at_eos: bool = True,
        reader: CachedRows | None = None,
        **unknown: Any,
    ) -> Iterator[tuple[int, int]]:
        """(row, token) until each row is `finished`, which the caller may also declare.

        When a row's context is full, the model reads its newer half afresh and goes on.
        """
        for name in unknown:
            raise UnknownOptionError(f"There is no option {name} for generating. {nearest(name, _OPTIONS)}")
        max_new_tokens, rngs = count_of("max_new_tokens", max_new_tokens, 0), row_generators(seed, len(rows))
        sampler, context, eos_id = Sampler.of(temperature, top_k, top_p), self.config.context, self.tokenizer.eos_id
        if (longest := max(map(len, rows), default=0)) > context:
            log.warning("A prompt has %d tokens, so the model reads only its last %d.", longest, context)
        windows = [row[-context:] or [eos_id] for row in rows]
        stop_ids = {eos_id, *self.conventions.stop_ids} if stop_at_eos else set()
        counts = [0] * len(rows)
        while max_new_tokens and len(finished) < len(rows):
            refuse_forked_child()  # The reader may be older than the fork.
            reader = reader or self.reader(len(rows), longest + max_new_tokens + 1)
            unfinished = [[] if row in finished else window for row, window in enumerate(windows)]
            draws_NB = np.stack([rng.random(reader.burst) for rng in rngs], axis=1, dtype=np.float32)
            for row, tokens in enumerate(reader.write(unfinished, sampler, draws_NB)):
                for token in tokens[: context + 1 - len(windows[row])]:
                    if row in finished:
                        break
                    if token == NOT_FINITE:
                        raise BitnetError("The model's logits aren't finite. If it ran in float16, load it in float32.")
                    counts[row] += 1
                    if token in stop_ids or counts[row] == max_new_tokens:
                        finished.add(row)
                    if token not in stop_ids:
                        window = [*windows[row], token]
                        windows[row] = window if len(window) <= context else window[-(context // 2) :]
                        yield row, token

    def _prompt_ids(self, prompt: str) -> list[int]:
        if not isinstance(prompt, str):
            raise InputError(f"A prompt must be a string, not {brief(prompt)}. See generate_batch and generate_ids.")
        bos_id = self.conventions.bos_id
        return ([] if bos_id is None else [bos_id]) + self.tokenizer.encode(prompt)

    def _valid_ids(self, ids: Iterable[int]) -> list[int]:
        try:
            ids = [operator.index(token) for token in ids]
        except TypeError:
            raise InputError("Expected a flat list of token ids. Make one with model.tokenizer.encode(text).") from None
        for token in ids:
            if not 0 <= token < self.vocab_size:
                raise InputError(f"Token id {token} is outside the vocabulary of {self.vocab_size}.")
        return ids
