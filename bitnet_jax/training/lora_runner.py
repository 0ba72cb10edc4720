"""LoRA in the training loop: opening the base, the memory that a step needs, the step and the validation."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from bitnet_jax.data.batch import Batch
from bitnet_jax.errors import InputError
from bitnet_jax.lora.base import Base, open_base
from bitnet_jax.lora.merging import base_of
from bitnet_jax.lora.passes import LayerwisePasses
from bitnet_jax.lora.streaming.layout import Layout
from bitnet_jax.lora.tables import FrozenTable
from bitnet_jax.model import Tree
from bitnet_jax.runs.metrics_log import Row
from bitnet_jax.system import inspection
from bitnet_jax.system.console import format_bytes
from bitnet_jax.system.devices import explain_out_of_memory
from bitnet_jax.system.host_memory import total_bytes
from bitnet_jax.training.distributed.sharding import BATCH_AXES
from bitnet_jax.training.objective import chosen_loss
from bitnet_jax.training.plan import TrainingPlan
from bitnet_jax.training.step import StepMetrics, TrainState, finish_step, loss_scale_of, step_key
from bitnet_jax.weights.stored import StoredModel
from bitnet_jax.weights.variables import outer_variables

KEEPING_SHARE = 1 / 3
"""A resident base's activations are kept, not recomputed, while a step stays within this share of the memory."""
MEMORY_ADVICE = (
    "These settings need less: streaming.tier=disk, fewer streaming.buffers, a larger train.accumulate, a smaller "
    "train.batch_size or model.context, or a lower lora.rank. `bitnet-jax doctor --config ...` shows what fits."
)


def open_frozen_base(plan: TrainingPlan, source: StoredModel) -> Base:
    config = plan.config
    if jax.process_count() > 1:
        raise InputError("LoRA runs on one host. Set distributed.mode=off.")

    def check(layout: Layout) -> None:
        inspection.require_memory(_layer_bytes(plan, layout), plan.mesh, "the base's layers need")
        whole = config.model.layers * layout.size
        if config.streaming.tier == "host" and whole > total_bytes():
            raise MemoryError(f"the base's layers need {format_bytes(whole)}, more than the host has")

    with explain_out_of_memory(MEMORY_ADVICE):
        # A float base's true size takes a pass over its weights, so the least that it could be is tried first.
        check(Layout(config.model, "bfloat16" if config.model.weights == "float" else "float32"))
        return open_base(base_of(source), config.streaming, plan.placement.sharding(), check)


def _layer_bytes(plan: TrainingPlan, layout: Layout) -> int:
    model, streaming = plan.config.model, plan.config.streaming
    is_resident = streaming.tier == "resident"
    return layout.size * (model.layers if is_resident else streaming.pool_size)


class CompiledPasses(NamedTuple):
    passes: LayerwisePasses
    update: Callable[..., tuple[TrainState, StepMetrics]]
    matmuls: dict[str, int]
    step_bytes: int
    recompute: bool


def compile_passes(plan: TrainingPlan, tables: Tree | None = None, layout: Layout | None = None) -> CompiledPasses:
    """Compiles the large programs now, so that no step's time includes it. Floats of unknown type count as float32."""
    config, model, placement, state = plan.config, plan.model, plan.placement, plan.abstract_state
    jit = partial(jax.jit, compiler_options=plan.compiler_options)
    passes = LayerwisePasses(model, config.lora, chosen_loss(config), jit, plan.untrained_end)

    def update(state: TrainState, batch: Batch, loss: jax.Array, grads: Tree) -> tuple[TrainState, StepMetrics]:
        loss, grads = jax.tree.map(lambda total: total / loss_scale_of(model, state), (loss, grads))
        return finish_step(config, model, plan.total_steps, state, batch, loss, grads)

    def like(shape: tuple[int, ...], dtype: Any = jnp.float32, axes: Any = ()) -> Any:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=placement.sharding(*axes))

    rows, width = plan.micro_batch_size, config.model.width
    tokens = plan.abstract_batch.map(lambda field: like(field.shape[1:], field.dtype, [BATCH_AXES]))
    x = like((rows, config.model.context, width), axes=[BATCH_AXES])
    tables = tables or outer_variables(
        config.model, plan.vocab_size, lambda tensor: like(tensor.shape), lambda tensor: FrozenTable(like(tensor.shape))
    )
    layout = layout or Layout(config.model)
    weights = jax.tree.map(lambda leaf: like(leaf.shape, leaf.dtype), layout.shapes)
    key = like((), jax.random.key(0).dtype) if config.model.dropout else None
    jitted_update = jit(update, donate_argnums=0, out_shardings=(plan.state_shardings, placement.sharding()))
    forward = passes.forward.trace(weights, state.params, 0, tokens, key, x)
    programs = [forward.lower().compile()]
    kept = jax.tree.map(
        lambda leaf, sharding: jax.ShapeDtypeStruct(
            leaf.shape, leaf.dtype, sharding=sharding, weak_type=leaf.weak_type
        ),
        forward.out_info[1],
        programs[0].output_shardings[1],
    )
    programs += [
        each.lower().compile()
        for each in (
            passes.backward.trace(state.params, weights, 0, kept, x),
            passes.head.trace(tables, tokens, x, like(())),
            jitted_update.trace(state, plan.abstract_batch, like(()), state.params),
        )
    ]
    temporary, layers = max(each.memory_analysis().temp_size_in_bytes for each in programs), config.model.layers
    fixed = temporary + inspection.bytes_per_device((state, state.params, tables)) + _layer_bytes(plan, layout)
    inputs, kept_bytes = inspection.bytes_per_device(x), inspection.bytes_per_device(kept)
    keeping = fixed + layers * kept_bytes + 2 * inputs
    limit = inspection.memory_limit(plan.mesh.local_devices[0], sharing=len(plan.mesh.local_devices)) or 0
    recompute = config.streaming.tier != "resident" or config.model.remat == "full" or keeping > limit * KEEPING_SHARE
    needed = fixed + kept_bytes + (layers + 2) * config.train.accumulate * inputs if recompute else keeping
    return CompiledPasses(passes, jitted_update, inspection.matmul_types(forward.jaxpr), needed, recompute)


class AdapterRunner:
    waits = True

    def __init__(self, plan: TrainingPlan, base: Base) -> None:
        self._plan, self._base = plan, base
        self._passes, self._update, self.matmuls, needed, self._recompute = compile_passes(
            plan, base.tables, base.layout
        )
        with explain_out_of_memory(MEMORY_ADVICE):
            inspection.require_memory(needed, plan.mesh, "a step needs")
        self._unstack = jax.jit(_micro_batches, out_shardings=plan.placement.sharding(BATCH_AXES))
        self._steps, self._bytes_read, self._wait_seconds = 0, 0, 0.0

    def step(self, state: TrainState, batch: Batch) -> tuple[TrainState, StepMetrics]:
        config, traffic = self._plan.config, self._base.layers.traffic
        read_before, waited_before = traffic.bytes_read, traffic.wait_seconds
        key = step_key(config, state) if config.model.dropout else None
        loss_scale = loss_scale_of(self._plan.model, state)
        loss, grads = self._passes.loss_and_gradients(
            self._base, state.params, self._unstack(batch), key, loss_scale, self._recompute
        )
        self._steps += 1
        self._bytes_read += traffic.bytes_read - read_before
        self._wait_seconds += traffic.wait_seconds - waited_before
        return jax.block_until_ready(self._update(state, batch, loss, grads))

    def token_losses(self, params: Tree, batches: Iterator[Batch]) -> Iterator[jax.Array]:
        """No layer inputs are kept, so one pass over the layers has room for many batches."""
        per_pass = self._plan.config.train.accumulate * -(-self._plan.config.model.layers // 2)
        while group := list(itertools.islice(batches, per_pass)):
            yield from self._passes.token_losses(self._base, params, group)

    def take_metrics(self) -> Row:
        steps, bytes_read, wait_seconds = self._steps, self._bytes_read, self._wait_seconds
        self._steps, self._bytes_read, self._wait_seconds = 0, 0, 0.0
        return {"weight_wait_time_ms": 1000 * wait_seconds / steps, "weight_bytes_read": bytes_read // steps}


def _micro_batches(batch: Batch) -> list[Batch]:
    return [batch.map(itemgetter(index)) for index in range(len(batch.tokens))]
