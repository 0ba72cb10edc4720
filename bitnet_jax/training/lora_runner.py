"""LoRA in the training loop: opening the base, the memory that a step needs, the step and the validation."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from bitnet_jax.backends.packed import FrozenTable
from bitnet_jax.backends.placement import BATCH_AXES
from bitnet_jax.backends.programs import jit as jit_on
from bitnet_jax.backends.tensors import one_of_each_kind
from bitnet_jax.core.model import Tree, layer_at
from bitnet_jax.core.objectives import Batch
from bitnet_jax.core.step import Step, StepMetrics, TrainState
from bitnet_jax.errors import InputError
from bitnet_jax.lora.adapters import attached
from bitnet_jax.lora.base import Base, open_base
from bitnet_jax.lora.merging import base_of
from bitnet_jax.lora.passes import LayerwisePasses
from bitnet_jax.lora.streaming.layout import LayerLayout
from bitnet_jax.runs.metrics_log import Row
from bitnet_jax.system.console import format_bytes
from bitnet_jax.system.devices import (
    bytes_per_device,
    explain_out_of_memory,
    matmul_types,
    memory_limit,
    require_memory,
)
from bitnet_jax.system.host import total_bytes
from bitnet_jax.training.plan import TrainingPlan
from bitnet_jax.weights.stored import StoredModel, outer_params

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

    def check(layout: LayerLayout) -> None:
        require_memory(_layer_bytes(plan, layout), plan.mesh, "the base's layers need")
        whole = config.model.layers * layout.size
        if config.streaming.tier == "host" and whole > total_bytes():
            raise MemoryError(f"the base's layers need {format_bytes(whole)}, more than the host has")

    with explain_out_of_memory(MEMORY_ADVICE):
        # A float base's true size takes a pass over its weights, so the least that it could be is tried first.
        check(LayerLayout(config.model, "bfloat16" if config.model.weights == "float" else "float32"))
        return open_base(base_of(source), config.streaming, plan.placement.sharding(), check)


def _layer_bytes(plan: TrainingPlan, layout: LayerLayout) -> int:
    model, streaming = plan.config.model, plan.config.streaming
    is_resident = streaming.tier == "resident"
    return layout.size * (model.layers if is_resident else streaming.pool_size)


class CompiledPasses(NamedTuple):
    passes: LayerwisePasses
    update: Callable[..., tuple[TrainState, StepMetrics]]
    matmuls: dict[str, int]
    step_bytes: int
    recompute: bool


def compile_passes(plan: TrainingPlan, tables: Tree | None = None, layout: LayerLayout | None = None) -> CompiledPasses:
    """Compiles the large programs now, so that no step's time includes it. Floats of unknown type count as float32."""
    config, model, placement, state = plan.config, plan.model, plan.placement, plan.abstract_state
    jit = partial(jit_on, plan.compute)
    passes = LayerwisePasses(model, partial(attached, config.lora), plan.objective, jit, plan.untrained_end)

    def like(shape: tuple[int, ...], dtype: Any = jnp.float32, axes: Any = ()) -> Any:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=placement.sharding(*axes))

    rows, width = plan.micro_batch_size, config.model.width
    tokens = plan.abstract_batch.map(lambda field: like(field.shape[1:], field.dtype, [BATCH_AXES]))
    x = like((rows, config.model.context, width), axes=[BATCH_AXES])
    outer = outer_params(
        config.model, plan.vocab_size, lambda tensor: like(tensor.shape), lambda tensor: FrozenTable(like(tensor.shape))
    )
    tables, layout = tables or {"params": outer}, layout or LayerLayout(config.model)
    key = like((), jax.random.key(0).dtype)
    update = jit(plan.step.update, donate_argnums=0, out_shardings=(plan.state_shardings, placement.sharding()))
    programs, by_kind, kept_bytes, matmuls = [], {}, 0, Counter[str]()

    def placed(shapes: Any, shardings: Any) -> Any:
        def place(leaf: Any, sharding: Any) -> Any:
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding, weak_type=leaf.weak_type)

        return jax.tree.map(place, shapes, shardings)

    for layer in one_of_each_kind(config.model):
        weights = jax.tree.map(lambda leaf: like(leaf.shape, leaf.dtype), layout.shapes(layer.index))
        forward = passes.forward.trace(weights, state.params, layer, tokens, key, x)
        programs.append(forward.lower().compile())
        _, by_kind[layer.kind], kept = placed(forward.out_info, programs[-1].output_shardings)
        programs.append(passes.backward.trace(state.params, weights, layer, kept, (x, like(()))).lower().compile())
        kept_bytes = max(kept_bytes, bytes_per_device(kept))
        matmuls.update(matmul_types(forward.jaxpr))
    sown = [by_kind[layer_at(config.model, index).kind] for index in range(config.model.layers)]
    head = passes.head.trace(tables, tokens, key, x, sown, like(()))
    values = jax.tree.map(lambda leaf: like(leaf.shape), head.out_info[0])
    programs += [
        each.lower().compile() for each in (head, update.trace(state, plan.abstract_batch, values, state.params))
    ]
    temporary, layers = max(each.memory_analysis().temp_size_in_bytes for each in programs), config.model.layers
    fixed = temporary + bytes_per_device((state, state.params, tables)) + _layer_bytes(plan, layout)
    inputs = bytes_per_device(x)
    keeping = fixed + layers * kept_bytes + 2 * inputs
    limit = memory_limit(plan.mesh.local_devices[0], sharing=len(plan.mesh.local_devices)) or 0
    recompute = config.streaming.tier != "resident" or config.model.remat == "full" or keeping > limit * KEEPING_SHARE
    recompute |= config.lora.ternary  # Or each layer's adapted weights would be kept, unpacked.
    needed = fixed + kept_bytes + (layers + 2) * config.train.accumulate * inputs if recompute else keeping
    return CompiledPasses(passes, update, dict(matmuls), needed, recompute)


class AdapterRunner:
    waits = True

    def __init__(self, plan: TrainingPlan, base: Base) -> None:
        self._plan, self._base = plan, base
        self._passes, self._update, self.matmuls, needed, self._recompute = compile_passes(
            plan, base.tables, base.layout
        )
        with explain_out_of_memory(MEMORY_ADVICE):
            require_memory(needed, plan.mesh, "a step needs")
        rows, everywhere = plan.placement.sharding(BATCH_AXES), plan.placement.sharding()
        self._begin = jax.jit(partial(_micro_batches, plan.step), out_shardings=(rows, everywhere, everywhere))
        self._steps, self._bytes_read, self._wait_seconds = 0, 0, 0.0

    def step(self, state: TrainState, batch: Batch) -> tuple[TrainState, StepMetrics]:
        totals = self._base.layers.read_totals
        read_before, waited_before = totals.bytes_read, totals.wait_seconds
        rows, keys, token_weight = self._begin(state, batch)
        inputs = [*zip(rows, keys, strict=True)]
        values, grads = self._passes.loss_and_gradients(self._base, state.params, inputs, token_weight, self._recompute)
        self._steps += 1
        self._bytes_read += totals.bytes_read - read_before
        self._wait_seconds += totals.wait_seconds - waited_before
        return jax.block_until_ready(self._update(state, batch, values, grads))

    def token_nll(self, params: Tree, batches: Iterator[Batch]) -> Iterator[jax.Array]:
        """No layer inputs are kept, so one pass over the layers has room for many batches."""
        per_pass = self._plan.config.train.accumulate * -(-self._plan.config.model.layers // 2)
        while group := list(itertools.islice(batches, per_pass)):
            yield from self._passes.token_nll(self._base, params, group)

    def take_metrics(self) -> Row:
        steps, bytes_read, wait_seconds = self._steps, self._bytes_read, self._wait_seconds
        self._steps, self._bytes_read, self._wait_seconds = 0, 0, 0.0
        return {"weight_wait_time_ms": 1000 * wait_seconds / steps, "weight_bytes_read": bytes_read // steps}


def _micro_batches(step: Step, state: TrainState, batch: Batch) -> tuple[list[Batch], list[jax.Array], jax.Array]:
    token_weight, keys = step.token_weight_and_keys(state, batch)
    return [batch.map(itemgetter(index)) for index in range(len(keys))], list(keys), token_weight
