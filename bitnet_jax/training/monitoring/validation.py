"""Scoring the held-out text on the training mesh."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial

import jax

from bitnet_jax.data import Corpus, TokenStream, evaluation_batches
from bitnet_jax.inference.scoring import Score, score
from bitnet_jax.model import Tree, ternarize
from bitnet_jax.runs.metrics_log import Row
from bitnet_jax.training.distributed.sharding import BATCH_AXES
from bitnet_jax.training.plan import TrainingPlan

_ternarize = jax.jit(ternarize, static_argnums=1)


def validate(
    plan: TrainingPlan, corpus: Corpus, params: Tree, should_stop: Callable[[], bool]
) -> dict[str, Score] | None:
    """A score for each source, or None if `should_stop` cut the evaluation short."""
    variables = {"params": params, "quantized": _ternarize(params, plan.model)}
    scores = {}
    for name, stream in corpus.validation.items():
        batches = itertools.takewhile(lambda _: not should_stop(), _device_batches(plan, stream))
        scores[name] = score(plan.model, variables, corpus.tokenizer.byte_lengths(), batches)
    return None if should_stop() else scores


def validation_row(step: int, total: Score, scores: dict[str, Score]) -> Row:
    row = {"step": step, "val_loss": total.loss, "val_bits_per_byte": total.bits_per_byte, "val_tokens": total.tokens}
    if len(scores) > 1:
        for name, source in scores.items():
            row |= {f"val_loss/{name}": source.loss, f"val_bits_per_byte/{name}": source.bits_per_byte}
    return row


def _device_batches(plan: TrainingPlan, stream: TokenStream) -> Iterator[tuple[jax.Array, jax.Array]]:
    """Micro-batches, since those are known to fit in memory."""
    size, placement = plan.micro_batch_size, plan.placement
    put = partial(jax.make_array_from_process_local_data, placement.sharding(BATCH_AXES))
    context = plan.config.model.context
    for tokens, real in evaluation_batches(stream, context=context, batch_size=size, rows=placement.local_rows(size)):
        yield put(tokens, (size, context + 1)), put(real, (size, context))
