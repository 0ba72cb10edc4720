"""A packed model with its tokenizer: logits, generation and evaluation."""

import logging
import operator
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bitnet_jax.config import DataConfig, ModelConfig
from bitnet_jax.data import Tokenizer, encode_files, evaluation_batches
from bitnet_jax.data.prompts import require_scored_text
from bitnet_jax.errors import InputError
from bitnet_jax.inference.cached_rows import CachedRows
from bitnet_jax.inference.decoder import Decoder, Weights
from bitnet_jax.inference.sampling import Sampler
from bitnet_jax.inference.scoring import Score
from bitnet_jax.inference.text_stream import TextStream
from bitnet_jax.weights.stored import Conventions

log = logging.getLogger(__name__)

EVALUATION_BATCH_TOKENS = 2048


@dataclass(frozen=True, eq=False)
class LanguageModel:
    decoder: Decoder
    weights: Weights = field(repr=False)
    tokenizer: Tokenizer
    conventions: Conventions = field(default=Conventions(), repr=False)
    reading: DataConfig = field(default=DataConfig(), repr=False)

    @property
    def config(self) -> ModelConfig:
        return self.decoder.config

    @property
    def vocab_size(self) -> int:
        return len(self.weights.embedding.values_OI)

    def reader(self, batch: int, longest: int) -> CachedRows:
        return CachedRows(self.decoder, self.weights, self.tokenizer.eos_id, batch, longest)

    def logits(self, ids: Iterable[int]) -> np.ndarray:
        """float32 [len(ids), vocab]; row i predicts the token after ids[i]."""
        ids = self._valid_ids(ids)
        if len(ids) > self.config.context:
            raise InputError(f"{len(ids)} tokens don't fit the model's context of {self.config.context}. Pass fewer.")
        reader, logits = self.reader(1, len(ids)), np.empty((len(ids), self.vocab_size), np.float32)
        for chunk, hidden_BTD in reader.read([ids]):
            start, count = chunk.start_B[0], chunk.count_B[0]
            logits[start : start + count] = np.asarray(self.decoder.logits(reader.head, hidden_BTD))[0, :count]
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
        texts = [""] * len(prompts)
        for row, piece in self.pieces([*map(self._prompt_ids, prompts)], max_new_tokens, temperature, **options):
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
        return [
            token for _, token in self._tokens([self._valid_ids(ids)], set(), max_new_tokens, temperature, **options)
        ]

    def pieces(
        self, rows: list[list[int]], max_new_tokens: int, temperature: float, stop: Sequence[str] = (), **options: Any
    ) -> Iterator[tuple[int, str]]:
        """(row, text) for rows of ids, as the text is written."""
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
        paths = [paths] if isinstance(paths, str | os.PathLike) else paths
        stream = encode_files([os.fspath(path) for path in paths], reading or self.reading, self.tokenizer)
        require_scored_text(stream, self.tokenizer, "The text")
        context, byte_lengths, total = self.config.context, self.tokenizer.byte_lengths(), Score()
        batch = max(1, min(EVALUATION_BATCH_TOKENS // context, -(-len(stream) // context)))
        for tokens_BT, real_BT in evaluation_batches(stream, context=context, batch_size=batch):
            lengths = (real_BT * np.arange(1, context + 1)).max(axis=1)
            rows = [tokens[:length].tolist() for tokens, length in zip(tokens_BT, lengths, strict=True)]
            reader = self.reader(batch, max(map(len, rows)))
            for chunk, hidden_BTD in reader.read(rows):
                offsets = np.arange(chunk.tokens_BT.shape[1])
                places_BT = np.minimum(chunk.start_B[:, None] + offsets, context - 1)
                targets_BT = np.take_along_axis(tokens_BT, places_BT + 1, 1)
                counted = (offsets < chunk.count_B[:, None]) & np.take_along_axis(real_BT, places_BT, 1)
                nats = np.asarray(self.decoder.losses(reader.head, hidden_BTD, targets_BT))[counted]
                total += Score.of(nats, byte_lengths[targets_BT[counted]])
        return total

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
    ) -> Iterator[tuple[int, int]]:
        """(row, token) until each row is `finished`, which the caller may also declare.

        When a row's context is full, the model reads its newer half afresh and goes on.
        """
        if max_new_tokens < 0:
            raise InputError(f"max_new_tokens must be 0 or more, not {max_new_tokens}.")
        if seed is not None and seed < 0:
            raise InputError(f"seed must be 0 or more, not {seed}.")
        sampler, context, eos_id = Sampler(temperature, top_k, top_p), self.config.context, self.tokenizer.eos_id
        if (longest := max(map(len, rows), default=0)) > context:
            log.warning("A prompt has %d tokens, so the model reads only its last %d.", longest, context)
        windows = [row[-context:] or [eos_id] for row in rows]
        # Each row draws its own numbers, so its text doesn't depend on the rows after it.
        rngs = np.random.default_rng(seed).spawn(len(rows))
        stop_ids = {eos_id, *self.conventions.stop_ids} if stop_at_eos else set()
        for _ in range(max_new_tokens):
            if len(finished) == len(rows):
                return
            reader = reader or self.reader(len(rows), longest + max_new_tokens + 1)
            logits = reader.next_logits([[] if row in finished else window for row, window in enumerate(windows)])
            for row in sorted(set(range(len(rows))) - finished):
                token = sampler.choose(logits[row, : self.tokenizer.vocab_size], rngs[row])
                if token in stop_ids:
                    finished.add(row)
                    continue
                window = [*windows[row], token]
                windows[row] = window if len(window) <= context else window[-(context // 2) :]
                yield row, token

    def _prompt_ids(self, prompt: str) -> list[int]:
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
