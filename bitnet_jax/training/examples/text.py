"""Text, which is scored on its next tokens. The other forms override what they do differently."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from bitnet_jax.core.model import Tree
from bitnet_jax.core.objectives import Answer, Batch, Metrics
from bitnet_jax.data.corpus import Corpus
from bitnet_jax.errors import InputError
from bitnet_jax.inference.scoring import Score, score_text
from bitnet_jax.runs.metrics_log import Row
from bitnet_jax.training.plan import TrainingPlan
from bitnet_jax.training.runner import Runner


@dataclass
class TextExamples:
    plan: TrainingPlan
    corpus: Corpus
    runner: Runner
    data_start: int
    """The step since which the run has trained on this text."""

    @property
    def seed(self) -> int:
        """With the parent's seed, a source that a branch shares with its parent would repeat its first rows."""
        return (self.plan.config.run.seed + self.data_start) % 2**31

    def items(self) -> Any:
        """A Grain data set with what can be prefetched for each step from `data_start` on."""
        return self.plan.batches(self.corpus, self.seed)

    def batch(self, item: Any, params: Tree, step: int) -> tuple[Batch, Row]:
        """Also the numbers whose means go into the metrics."""
        return item, {}

    def validate(self, params: Tree, should_stop: Callable[[], bool]) -> Row | None:
        """The run keeps the checkpoint with the lowest `val_loss`. None if `should_stop` cut it short."""
        plan, tokenizer = self.plan, self.corpus.tokenizer

        def token_nll(batches: Any) -> Any:
            return self.runner.token_nll(params, map(plan.put_whole, batches))

        def row_of(score: Score) -> Row:
            own = plan.objective.validate(Answer(np.array([score.nll]), np.array([score.tokens])))
            return mean_row(own) | {"val_bits_per_byte": score.bits_per_byte}

        shape = plan.config.model, plan.micro_batch_size  # A micro-batch is known to fit in memory.
        texts = {name: text for name, text in self.corpus.validation.items() if len(text)}
        scores = {name: score_text(text, tokenizer, *shape, token_nll, should_stop) for name, text in texts.items()}
        if should_stop():
            return None
        total, sources = sum(scores.values(), Score()), scores if len(self.corpus.validation) > 1 else {}
        own = {f"{key}/{name}": value for name, score in sources.items() for key, value in row_of(score).items()}
        return row_of(total) | {"val_tokens": total.tokens} | own

    def has_collapsed(self, row: Row) -> bool:
        """Whether a validation row shows a ruined model, which is never the best, whatever its `val_loss`."""
        return False


def mean_row(*sources: Metrics) -> Row:
    """The mean over the examples of all the sources. Each key gets the prefix "val_" if it lacks it."""
    means = {key: np.hstack([own[key] for own in sources]).mean(dtype=np.float64) for key in sources[0]}
    if "val_loss" not in (row := {f"val_{key.removeprefix('val_')}": float(mean) for key, mean in means.items()}):
        raise InputError("An objective's `validate` must return val_loss, which chooses the best checkpoint. Add it.")
    return row


def row_by_source(sources: dict[str, Metrics]) -> Row:
    own = {f"val_loss/{name}": mean_row(metrics)["val_loss"] for name, metrics in sources.items()}
    return mean_row(*sources.values()) | (own if len(sources) > 1 else {})
