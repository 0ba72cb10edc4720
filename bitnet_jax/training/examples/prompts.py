"""Prompts: each batch is sampled from the packed model, with each answer's advantage within its group."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bitnet_jax.core.model import Tree
from bitnet_jax.core.objectives import Batch
from bitnet_jax.data.pipeline import evaluation_rows, training_samples
from bitnet_jax.data.records import read_record
from bitnet_jax.inference.language_model import LanguageModel
from bitnet_jax.inference.writing import Completion
from bitnet_jax.runs.metrics_log import Row
from bitnet_jax.training.examples.text import TextExamples, row_by_source
from bitnet_jax.training.objectives import rows_per_step
from bitnet_jax.training.rewards import reward_of
from bitnet_jax.training.snapshots import Snapshots

log = logging.getLogger(__name__)

SMALLEST_SPREAD = 1e-4
STEPS_WITHOUT_SIGNAL = 10


def advantages_of(rewards_GS: np.ndarray) -> np.ndarray:
    """How many standard deviations each reward lies above its group's mean."""
    return (rewards_GS - rewards_GS.mean(1, keepdims=True)) / (
        rewards_GS.std(1, ddof=1, keepdims=True) + SMALLEST_SPREAD
    )


def answer_batch(
    prompts: Sequence[list[int]], answers: Sequence[list[int]], advantages: np.ndarray, context: int
) -> Batch:
    """A row for each answer, which alone is scored."""
    tokens, starts = np.zeros((2, len(answers), context + 1), np.int32)
    weights = np.zeros(tokens.shape, np.float32)
    for row, (prompt, answer) in enumerate(zip(prompts, answers, strict=True)):
        tokens[row, : len(prompt) + len(answer)] = prompt + answer
        weights[row, len(prompt) : len(prompt) + len(answer)] = 1
    return Batch(tokens, weights, starts, weights * advantages.astype(np.float32)[:, None], np.zeros_like(weights))


@dataclass
class PromptExamples(TextExamples):
    snapshots: Snapshots
    reference: Tree | None
    _steps_without_signal: int = 0

    def items(self) -> Any:
        config = self.plan.config
        prompts = training_samples(self.corpus, config.model.context, self.seed)
        return prompts.batch(rows_per_step(config), batch_fn=list)

    def batch(self, item: list[np.ndarray], params: Tree, step: int) -> tuple[Batch, Row]:
        config, model = self.plan.config, self.snapshots.of(params, as_trained=True)
        rows = [row for row in item for _ in range(config.grpo.samples)]
        prompts, answers, rewards = zip(*self._answers(model, rows, 1.0, config.run.seed << 32 | step), strict=True)
        rewards_GS = np.reshape(rewards, (len(item), -1))
        advantages = advantages_of(rewards_GS).ravel()
        batch = answer_batch(prompts, [answer.ids for answer in answers], advantages, config.model.context)
        if self.reference is not None:
            size = self.plan.micro_batch_size
            parts = (batch.map(lambda field, at=at: field[at : at + size]) for at in range(0, len(rows), size))
            losses = self.runner.token_nll(self.reference, map(self.plan.put_whole, parts))
            batch.reference_nll[:, 1:] = np.concatenate([*losses])
        tied_groups = float((np.ptp(rewards_GS, axis=1) == 0).mean())
        self._watch_signal(tied_groups)
        return self.plan.put(batch), {
            "reward": float(rewards_GS.mean()),
            "tied_groups": tied_groups,
            "answer_tokens": float(np.mean([len(answer.ids) for answer in answers])),
            "cut_off": float(np.mean([answer.finish_reason == "length" for answer in answers])),
        }

    def validate(self, params: Tree, should_stop: Callable[[], bool]) -> Row | None:
        """Decodes greedily, so that the reward has no sampling noise."""
        model, rewards = self.snapshots.of(params, as_trained=True), dict[str, list[float]]()
        for name, stream in self.corpus.validation.items():
            rows = [*evaluation_rows(stream, self.plan.config.model.context)] if len(stream) else []
            for *_, reward in self._answers(model, rows, 0.0, 0):
                if should_stop():
                    return None
                rewards.setdefault(name, []).append(reward)
        return row_by_source({name: self.plan.objective.validate(np.array(own)) for name, own in rewards.items()})

    def _answers(
        self, model: LanguageModel, rows: list[np.ndarray], temperature: float, seed: int
    ) -> Iterator[tuple[list[int], Completion, float]]:
        """Each row's prompt, an answer and its reward. Every call of the reward gets fields of its own to change."""
        grpo, records = self.plan.config.grpo, [*map(read_record, rows)]
        prompts = [record.sequences[0][0].tolist() for record in records]
        answers = model.complete(prompts, grpo.max_new_tokens, temperature, seed=seed, as_replies=True)
        for prompt, answer, record in zip(prompts, answers, records, strict=True):
            assert answer.reply is not None
            yield prompt, answer, reward_of(str(grpo.reward), answer.reply, record.fields or {})

    def _watch_signal(self, tied_groups: float) -> None:
        if self._steps_without_signal < STEPS_WITHOUT_SIGNAL:  # It is said once.
            self._steps_without_signal = self._steps_without_signal + 1 if tied_groups == 1 else 0
            if self._steps_without_signal == STEPS_WITHOUT_SIGNAL:
                log.warning(
                    "For %d steps all the answers to a prompt have had the same reward, so there is nothing to learn. "
                    "Unless they are all right, give partial credit, raise grpo.samples, or tune on examples first.",
                    STEPS_WITHOUT_SIGNAL,
                )
