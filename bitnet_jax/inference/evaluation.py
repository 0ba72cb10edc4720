"""`eval` on files: one model's loss, or two models' on the same tokens with their KL divergence."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from bitnet_jax.config import DataConfig, ModelConfig
from bitnet_jax.core.model import Tree
from bitnet_jax.core.objectives import Batch
from bitnet_jax.data.batch import with_target
from bitnet_jax.data.corpus import row_count
from bitnet_jax.data.preparation import encode_files
from bitnet_jax.data.prompts import require_scored_text
from bitnet_jax.data.records import RecordStream
from bitnet_jax.data.rendering.conventions import Conventions
from bitnet_jax.data.streams import TokenStream
from bitnet_jax.data.tokenizers.base import Tokenizer
from bitnet_jax.errors import InputError
from bitnet_jax.inference.cached_rows import CachedRows
from bitnet_jax.inference.decoder import Decoder
from bitnet_jax.inference.likelihoods import LOGITS_AT_ONCE
from bitnet_jax.inference.scoring import Score, score_text
from bitnet_jax.system.console import showing_progress
from bitnet_jax.system.forks import refuse_forked_child

log = logging.getLogger(__name__)

EVALUATION_BATCH_TOKENS = 2048
SLOW_WINDOW_TOKENS = 16_384

Paths = Sequence[str | os.PathLike[str]]


class Model(Protocol):
    """What is needed here of a LanguageModel."""

    @property
    def decoder(self) -> Decoder: ...
    @property
    def weights(self) -> Tree: ...
    @property
    def tokenizer(self) -> Tokenizer: ...
    @property
    def conventions(self) -> Conventions: ...
    @property
    def reading(self) -> DataConfig: ...


class Comparison(NamedTuple):
    score: Score
    other_score: Score
    kl_divergence: float
    """KL(other || this model), in nats a scored token."""
    top_token_agreement: float
    """The share of the scored tokens at which both find the same token likeliest."""


def evaluate(model: Model, paths: Paths, reading: DataConfig | None) -> Score:
    def token_nll(batch: Batch) -> np.ndarray:
        targets_BT, nll_BT = _targets(model, batch), np.zeros(batch.targets[0].shape)
        for row, own, hidden_TD in _hidden_states(model, batch):
            found_1T = model.decoder.losses(model.weights, padded(hidden_TD)[None], padded(targets_BT[row, own])[None])
            nll_BT[row, own] = np.asarray(found_1T)[0, : len(hidden_TD)]
        return nll_BT

    return _score(model, model.decoder.config, paths, reading, token_nll)


def compare(model: Model, other: Model, paths: Paths, reading: DataConfig | None) -> Comparison:
    if model.tokenizer.token_bytes != other.tokenizer.token_bytes:
        raise InputError(
            f"The two models have different tokens ({model.tokenizer.vocab_size:,} and {other.tokenizer.vocab_size:,} "
            "of them), so their predictions can't be compared. Run eval on each, and compare their bits per byte."
        )
    other_score, sums, byte_lengths = Score(), np.zeros(2), model.tokenizer.byte_lengths()

    def token_nll(batch: Batch) -> np.ndarray:
        nonlocal other_score, sums
        is_scored_BT = batch.targets[1] > 0
        sides = [(each, _scored_states(each, batch), _targets(each, batch)[is_scored_BT]) for each in (model, other)]
        found = [np.zeros((4, 0))]
        for start in range(0, count := is_scored_BT.sum(), LOGITS_AT_ONCE):
            chunk = slice(start, start + LOGITS_AT_ONCE)
            pairs = [(each.decoder.logits(each.weights, padded(x[chunk])), padded(y[chunk])) for each, x, y in sides]
            found.append(np.asarray(_compared(*pairs, model.tokenizer.vocab_size))[:, : count - start])
        ours_T, theirs_T, *agreement = np.concatenate(found, axis=1)
        other_score += Score.of(theirs_T, byte_lengths[batch.targets[0][is_scored_BT]])
        sums += np.sum(agreement, axis=1)
        nll_BT = np.zeros(is_scored_BT.shape)
        nll_BT[is_scored_BT] = ours_T
        return nll_BT

    shorter = min(model.decoder.config, other.decoder.config, key=lambda config: config.context)
    score = _score(model, shorter, paths, reading, token_nll)
    return Comparison(score, other_score, *(sums / score.tokens).tolist())


@partial(jax.jit, static_argnums=2)
def _compared(ours: tuple[Any, Any], theirs: tuple[Any, Any], tokens: int) -> jax.Array:
    """[4, T]: both NLLs, the KL divergence and whether the top tokens agree. Each side has logits and targets.

    Either embedding may have spare rows beyond the tokenizer's `tokens`.
    """
    nlls = [-jnp.take_along_axis(jax.nn.log_softmax(x_TV), y_T[:, None], -1)[:, 0] for x_TV, y_T in (ours, theirs)]
    q_TV, p_TV = (jax.nn.log_softmax(x_TV[:, :tokens]) for x_TV, _ in (ours, theirs))
    return jnp.stack([*nlls, (jnp.exp(p_TV) * (p_TV - q_TV)).sum(-1), p_TV.argmax(-1) == q_TV.argmax(-1)])


def _score(
    model: Model,
    config: ModelConfig,
    paths: Paths,
    reading: DataConfig | None,
    token_nll: Callable[[Batch], np.ndarray],
) -> Score:
    refuse_forked_child()
    stream, context = _encode(model, paths, reading), config.context
    if isinstance(stream, RecordStream):
        stream.rows(context).report_long_records("The text")
    elif (window := min(context, len(stream))) > SLOW_WINDOW_TOKENS:
        log.info(f"Scoring {window:,} tokens at a time is slow. --context, or model.with_context, shortens that.")
    rows = row_count(stream, context)
    batch_size = max(1, min(EVALUATION_BATCH_TOKENS // context, rows))

    def with_reports(batches: Iterator[Batch]) -> Iterator[np.ndarray]:
        for number, batch in enumerate(batches, 1):
            yield token_nll(batch)
            report(min(number * batch_size, rows))

    with showing_progress("Scoring", rows, "rows") as report:
        return score_text(stream, model.tokenizer, config, batch_size, with_reports)


def _encode(model: Model, paths: Paths, reading: DataConfig | None) -> TokenStream:
    files = [os.fspath(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    stream = encode_files(files, reading or model.reading, model.tokenizer, model.conventions)
    require_scored_text(stream, model.tokenizer, "The text")
    return stream


def _targets(model: Model, batch: Batch) -> np.ndarray:
    return with_target(batch, model.conventions.untrained_end, model.tokenizer.eos_id).targets[0]


def _hidden_states(model: Model, batch: Batch) -> Iterator[tuple[int, slice, np.ndarray]]:
    """Each record or document of a row is read by itself, as far as its last scored token."""
    (tokens_BT, starts_BT), weights_BT = batch.inputs, batch.targets[1]
    stops = {(row, starts_BT[row, at]): at + 1 for row, at in np.argwhere(weights_BT > 0).tolist()}
    spans = sorted(stops.items(), key=lambda span: span[0][1] - span[1])
    reader = CachedRows(model.decoder, model.weights, len(tokens_BT), max(stops.values(), default=1))
    for first in range(0, len(spans), reader.batch):
        group = spans[first : first + reader.batch]
        for index, start, hidden_TD in reader.read([tokens_BT[row, at:stop].tolist() for (row, at), stop in group]):
            (row, offset), _ = group[index]
            yield row, slice(offset + start, offset + start + len(hidden_TD)), hidden_TD


def _scored_states(model: Model, batch: Batch) -> np.ndarray:
    is_scored_BT, decoder = batch.targets[1] > 0, model.decoder
    hidden_BTD = np.zeros((*is_scored_BT.shape, decoder.config.width), jnp.dtype(decoder.compute.precision))
    for row, own, hidden_TD in _hidden_states(model, batch):
        hidden_BTD[row, own] = hidden_TD
    return hidden_BTD[is_scored_BT]


def padded(rows: np.ndarray) -> np.ndarray:
    """To one of a few lengths, each of which compiles once."""
    length = next(length for length in (16, 128, 512, len(rows)) if length >= len(rows))
    return np.pad(rows, [(0, length - len(rows))] + [(0, 0)] * (rows.ndim - 1))
