"""Scoring the held-out text on the training mesh."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from bitnet_jax.data import Corpus
from bitnet_jax.data.batch import Batch
from bitnet_jax.inference.scoring import Score, score_text
from bitnet_jax.runs.metrics_log import Row
from bitnet_jax.training.plan import TrainingPlan


def validate(
    plan: TrainingPlan,
    corpus: Corpus,
    token_losses: Callable[[Iterator[Batch]], Iterable[Any]],
    should_stop: Callable[[], bool],
) -> dict[str, Score] | None:
    """A score for each source, or None if `should_stop` cut the evaluation short."""
    put = plan.put_whole
    shape = plan.config.model, plan.micro_batch_size  # A micro-batch is known to fit in memory.
    scores = {
        name: score_text(text, corpus.tokenizer, *shape, lambda batches: token_losses(map(put, batches)), should_stop)
        for name, text in corpus.validation.items()
        if len(text)
    }
    return None if should_stop() else scores


def validation_row(total: Score, scores: dict[str, Score]) -> Row:
    row = {"val_loss": total.loss, "val_bits_per_byte": total.bits_per_byte, "val_tokens": total.tokens}
    for name, source in scores.items():
        row |= {f"val_loss/{name}": source.loss, f"val_bits_per_byte/{name}": source.bits_per_byte}
    return row
