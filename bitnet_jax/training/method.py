"""What `train.objective` changes in the loop: where a step's batch comes from, and what validation measures."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from bitnet_jax.data import Corpus
from bitnet_jax.data.batch import Batch
from bitnet_jax.inference.scoring import Score
from bitnet_jax.model import Tree
from bitnet_jax.runs.metrics_log import Row
from bitnet_jax.training.monitoring.validation import validate, validation_row
from bitnet_jax.training.plan import TrainingPlan
from bitnet_jax.training.runner import Runner


@dataclass
class Method:
    """Predicting the next token. DPO and GRPO override what they do differently."""

    plan: TrainingPlan
    corpus: Corpus
    runner: Runner
    data_start: int
    """The step since which the run has trained on this text."""

    @property
    def seed(self) -> int:
        """In the old order, a source that a branch shares with its parent would repeat the rows that it began with."""
        return (self.plan.config.run.seed + self.data_start) % 2**31

    def items(self) -> Any:
        """A Grain data set with what can be made ready for each step from `data_start` on."""
        return self.plan.batches(self.corpus, self.seed)

    def batch(self, item: Any, params: Tree, step: int) -> tuple[Batch, Row]:
        """Also the numbers whose means go into the metrics."""
        return item, {}

    def validate(self, params: Tree, should_stop: Callable[[], bool]) -> Row | None:
        """The run keeps the checkpoint with the lowest `val_loss`. None if `should_stop` cut it short."""
        scores = validate(self.plan, self.corpus, partial(self.runner.token_losses, params), should_stop)
        if scores is None:
            return None
        return validation_row(sum(scores.values(), Score()), scores if len(self.corpus.validation) > 1 else {})

    def has_collapsed(self, row: Row) -> bool:
        """Whether a validation row shows a ruined model, which is never the best, whatever its `val_loss`."""
        return False


def mean_row(examples: dict[str, list[Row]]) -> Row:
    """From each validation source's examples: every number's mean, and with several sources each one's loss."""

    def mean(rows: list[Row], key: str) -> float:
        return sum(row[key] for row in rows) / len(rows)

    every = [row for rows in examples.values() for row in rows]
    own = {f"val_loss/{name}": mean(rows, "val_loss") for name, rows in examples.items() if rows}
    return {key: mean(every, key) for key in every[0]} | (own if len(examples) > 1 else {})
