"""What the loop calls to take a step and to score a text: one jitted step, or LoRA's passes over a frozen base."""

from collections.abc import Iterator

import jax

from bitnet_jax.backends.attach import Accelerated
from bitnet_jax.backends.programs import program
from bitnet_jax.core.model import Tree, with_entries
from bitnet_jax.core.objectives import Batch
from bitnet_jax.core.step import StepMetrics, TrainState
from bitnet_jax.lora.base import Base
from bitnet_jax.runs.metrics_log import Row
from bitnet_jax.system.devices import matmul_types, program_bytes, require_memory
from bitnet_jax.training.lora_runner import AdapterRunner, compile_passes
from bitnet_jax.training.monitoring.statistics import quantized
from bitnet_jax.training.plan import TrainingPlan


class WholeModelRunner:
    waits = False
    """Whether a step has finished by the time that it returns."""

    def __init__(self, plan: TrainingPlan) -> None:
        self._plan, self._compiled = plan, plan.compile_step()
        require_memory(program_bytes(self._compiled), plan.mesh, "a step needs")
        self._teacher = plan.teacher_arguments()
        self.matmuls = matmul_types(plan.traced_step.jaxpr)

    def step(self, state: TrainState, batch: Batch) -> tuple[TrainState, StepMetrics]:
        return self._compiled(state, batch, *self._teacher)

    def token_nll(self, params: Tree, batches: Iterator[Batch]) -> Iterator[jax.Array]:
        model = self._plan.model
        variables = {"params": params | {"blocks": with_entries(params["blocks"], "rounded", quantized(model, params))}}
        return (_token_nll(model, variables, batch) for batch in batches)

    def take_metrics(self) -> Row:
        return {}


Runner = WholeModelRunner | AdapterRunner


@program
def _token_nll(model: Accelerated, variables: Tree, batch: Batch) -> jax.Array:
    hidden_BTD, head = model.bind(variables).features(*batch.inputs)
    return model.placement.everywhere(head.cross_entropy(hidden_BTD, *batch.targets)[1])


def make_runner(plan: TrainingPlan, base: Base | None) -> Runner:
    """Compiles the step, and refuses one that can't fit."""
    return WholeModelRunner(plan) if base is None else AdapterRunner(plan, base)


def step_bytes(plan: TrainingPlan) -> int | None:
    """What the compiled step needs on each device. None if the compiler refuses it as too large, as a TPU's does."""
    try:
        return compile_passes(plan).step_bytes if plan.config.lora.rank else program_bytes(plan.compile_step())
    except RuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return None
