"""What the loop calls to take a step and to score a text: one jitted step, or LoRA's passes over a frozen base."""

from collections.abc import Iterator
from functools import partial
from typing import Any, Protocol

import jax

from bitnet_jax.data.batch import Batch
from bitnet_jax.lora.base import Base
from bitnet_jax.model import Transformer, Tree, ternarize
from bitnet_jax.runs.metrics_log import Row
from bitnet_jax.system import inspection
from bitnet_jax.training.lora_runner import AdapterRunner, compile_passes
from bitnet_jax.training.plan import TrainingPlan
from bitnet_jax.training.step import StepMetrics, TrainState


class Runner(Protocol):
    waits: bool
    """Whether a step has finished by the time that it returns."""
    matmuls: dict[str, int]

    def step(self, state: TrainState, batch: Batch) -> tuple[TrainState, StepMetrics]: ...

    def token_losses(self, params: Tree, batches: Iterator[Batch]) -> Iterator[jax.Array]: ...

    def take_metrics(self) -> Row:
        """Its own means over the steps since the last call."""


class WholeModelRunner:
    waits = False

    def __init__(self, plan: TrainingPlan) -> None:
        self._plan, self._compiled = plan, plan.compile_step()
        inspection.require_memory(inspection.step_bytes(self._compiled), plan.mesh, "a step needs")
        self._teacher = plan.teacher_arguments()
        self.matmuls = inspection.matmul_types(plan.traced_step.jaxpr)

    def step(self, state: TrainState, batch: Batch) -> tuple[TrainState, StepMetrics]:
        return self._compiled(state, batch, *self._teacher)

    def token_losses(self, params: Tree, batches: Iterator[Batch]) -> Iterator[jax.Array]:
        model = self._plan.model
        variables = {"params": params, "quantized": jax.jit(ternarize, static_argnums=1)(params, model)}
        return (_token_losses(model, variables, batch) for batch in batches)

    def take_metrics(self) -> Row:
        return {}


@partial(jax.jit, static_argnums=0)
def _token_losses(model: Transformer, variables: Tree, batch: Batch) -> jax.Array:
    features: Any = model.apply(variables, *batch.inputs, method="features")
    _, losses_BT = model.compute.ops.cross_entropy(*features, *batch.targets, model.placement.batch_shards)
    return model.placement.everywhere(losses_BT)


def make_runner(plan: TrainingPlan, base: Base | None) -> Runner:
    """Compiles the step, and refuses one that can't fit."""
    return WholeModelRunner(plan) if base is None else AdapterRunner(plan, base)


def step_bytes(plan: TrainingPlan) -> int | None:
    """What the compiled step needs on each device. None if the compiler refuses it as too large, as a TPU's does."""
    try:
        return compile_passes(plan).step_bytes if plan.config.lora.rank else inspection.step_bytes(plan.compile_step())
    except RuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return None
