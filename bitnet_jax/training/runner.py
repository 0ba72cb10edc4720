"""What the loop calls to take a step and to score a text: one jitted step, or LoRA's passes over a frozen base."""

from collections.abc import Callable
from typing import Protocol

import jax

from bitnet_jax.data import Corpus
from bitnet_jax.inference.scoring import Score
from bitnet_jax.model import Tree
from bitnet_jax.runs.metrics_log import Row
from bitnet_jax.streaming import Base
from bitnet_jax.system import inspection
from bitnet_jax.training.lora_runner import AdapterRunner
from bitnet_jax.training.monitoring.validation import validate
from bitnet_jax.training.plan import TrainingPlan
from bitnet_jax.training.startup import checks
from bitnet_jax.training.step import StepMetrics, TrainState


class Runner(Protocol):
    waits: bool
    """Whether a step has finished by the time that it returns."""
    matmuls: dict[str, int]

    def step(self, state: TrainState, batch: jax.Array) -> tuple[TrainState, StepMetrics]: ...

    def validate(self, corpus: Corpus, params: Tree, should_stop: Callable[[], bool]) -> dict[str, Score] | None: ...

    def take_metrics(self) -> Row:
        """Its own means over the steps since the last call."""


class WholeModelRunner:
    waits = False

    def __init__(self, plan: TrainingPlan) -> None:
        self._plan, self._compiled = plan, plan.compile_step()
        checks.require_memory(inspection.step_bytes(self._compiled), plan.mesh, "a step needs")
        self._teacher = plan.teacher_arguments()
        self.matmuls = inspection.matmul_types(plan.traced_step.jaxpr)

    def step(self, state: TrainState, batch: jax.Array) -> tuple[TrainState, StepMetrics]:
        return self._compiled(state, batch, *self._teacher)

    def validate(self, corpus: Corpus, params: Tree, should_stop: Callable[[], bool]) -> dict[str, Score] | None:
        return validate(self._plan, corpus, params, should_stop)

    def take_metrics(self) -> Row:
        return {}


def make_runner(plan: TrainingPlan, base: Base | None) -> Runner:
    """Compiles the step, and refuses one that can't fit."""
    return WholeModelRunner(plan) if base is None else AdapterRunner(plan, base)
