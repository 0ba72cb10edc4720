"""The training state, and the one function that advances it."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from bitnet_jax.config import Config
from bitnet_jax.data.batch import Batch
from bitnet_jax.lora.adapters import init_adapters
from bitnet_jax.model import Transformer, Tree, init_params
from bitnet_jax.model.quantizing import each_projection, with_kernels
from bitnet_jax.ops.interface import Update
from bitnet_jax.quant import Quantizer
from bitnet_jax.training.objective import Objective, Teacher, chosen_loss, make_objective, soft_codes
from bitnet_jax.training.optimizers import optimizer_named
from bitnet_jax.training.schedules import make_schedule, steps_until_ternary, ternary_share, weight_decay_at

INITIAL_LOSS_SCALE = 2.0**16
MAX_LOSS_SCALE = 2.0**24
LOSS_SCALE_GROWTH_STEPS = 1000


class LossScale(NamedTuple):
    """Keeps float16 gradients from underflowing: halved on overflow, doubled after a clean stretch."""

    value: jax.Array
    clean_steps: jax.Array

    def after(self, finite: jax.Array) -> "LossScale":
        clean_steps = jnp.where(finite, self.clean_steps + 1, 0)
        grow = clean_steps == LOSS_SCALE_GROWTH_STEPS
        factor = jnp.where(finite, jnp.where(grow, 2.0, 1.0), 0.5)
        return LossScale(jnp.clip(self.value * factor, 1.0, MAX_LOSS_SCALE), jnp.where(grow, 0, clean_steps))


class TrainState(NamedTuple):
    """There is no random state and no data position: both are functions of the seed and `step`."""

    step: jax.Array
    params: Tree
    optimizer: Any
    loss_scale: LossScale


class StepMetrics(NamedTuple):
    loss: jax.Array
    grad_norm: jax.Array
    learning_rate: jax.Array
    loss_scale: jax.Array
    applied: jax.Array
    scored_share: jax.Array | float = 1.0
    """Of the batch's tokens. Those of prompts aren't scored."""


def init_state(config: Config, model: Transformer) -> TrainState:
    key = jax.random.key(config.run.seed)
    params = init_adapters(config.model, config.lora, key) if config.lora.rank else init_params(model, key)
    optimizer = optimizer_named(config.optimizer.name, model.compute)(config.optimizer, jnp.float32(0))
    loss_scale = LossScale(jnp.float32(INITIAL_LOSS_SCALE), jnp.int32(0))
    return TrainState(jnp.int32(0), params, optimizer.init(params), loss_scale)


def loss_and_gradients(
    objective: Objective, params: Tree, batch: Batch, key: jax.Array, loss_scale: jax.Array | float = 1.0
) -> tuple[jax.Array, Tree]:
    """The mean loss and its float32 gradients, over the micro-batches that lie along the batch's first axis."""
    micro_batches, token_weight = len(batch.tokens), loss_scale / batch.total_weight

    def scaled_loss(params: Tree, micro_batch: Batch, key: jax.Array) -> jax.Array:
        return objective(params, micro_batch, key) * token_weight

    def accumulate(totals: tuple[jax.Array, Tree], inputs: tuple[Batch, jax.Array]) -> tuple[Any, None]:
        return jax.tree.map(jnp.add, totals, jax.value_and_grad(scaled_loss)(params, *inputs)), None

    keys = jax.random.split(key, micro_batches)
    if micro_batches == 1:  # Spares a second copy of the gradients.
        totals = jax.value_and_grad(scaled_loss)(params, batch.map(lambda field: field[0]), keys[0])
    else:
        totals, _ = jax.lax.scan(accumulate, (jnp.float32(0), optax.tree.zeros_like(params)), (batch, keys))
    return jax.tree.map(lambda total: total / loss_scale, totals)


def train_step(
    config: Config,
    model: Transformer,
    total_steps: int,
    state: TrainState,
    batch: Batch,
    teacher: Teacher | None = None,
) -> tuple[TrainState, StepMetrics]:
    """One update of all the weights."""
    progress, loss_scale = state.step / total_steps, loss_scale_of(model, state)
    may_be_soft = config.model.weights == "ternary" and Quantizer.of(config.model).sees_progress

    def differentiate(share: jax.Array | None = None, soft: bool = False) -> tuple[jax.Array, Tree]:
        objective = make_objective(model, state.params, teacher, share, progress, soft, chosen_loss(config))
        return loss_and_gradients(objective, state.params, batch, step_key(config, state), loss_scale)

    def quantized() -> tuple[jax.Array, Tree]:
        if not may_be_soft:
            return differentiate()
        # The integer kernels take over whenever all the codes are whole numbers.
        codes = [weights.codes for weights in soft_codes(model, state.params, progress).values()]
        are_whole = jnp.stack([(each == jnp.round(each)).all() for each in codes]).all()
        return jax.lax.cond(are_whole, differentiate, lambda: differentiate(soft=True))

    if steps_until_ternary(config):
        share = ternary_share(config.train, state.step)
        loss, grads = jax.lax.cond(share < 1, lambda: differentiate(share, may_be_soft), quantized)
    else:
        loss, grads = quantized()
    state, metrics = finish_step(config, model, total_steps, state, batch, loss, grads)
    return state._replace(params=_after_update(model, state.params, progress, metrics)), metrics


def _after_update(model: Transformer, params: Tree, progress: jax.Array, step: StepMetrics) -> Tree:
    """The quantizer's turn to change the weights, unless the update was skipped."""

    def changed(kernel: jax.Array, learned: Tree) -> jax.Array:
        new = Quantizer.of(model.config).after_update(kernel, learned, progress, step.learning_rate)
        return kernel if new is kernel else jnp.where(step.applied, new, kernel)

    blocks = params["blocks"]
    return params | {"blocks": with_kernels(blocks, model.config, each_projection(changed, blocks, model.config))}


def step_key(config: Config, state: TrainState) -> jax.Array:
    return jax.random.fold_in(jax.random.key(config.run.seed), state.step)


def loss_scale_of(model: Transformer, state: TrainState) -> jax.Array:
    return state.loss_scale.value if model.compute.precision == "float16" else jnp.float32(1)


def finish_step(
    config: Config,
    model: Transformer,
    total_steps: int,
    state: TrainState,
    batch: Batch,
    loss: jax.Array,
    grads: Tree,
) -> tuple[TrainState, StepMetrics]:
    """Clip and apply the gradients. If they or the loss aren't finite, the weights and the optimizer stay."""
    ops = model.compute.ops
    grad_norm = ops.gradient_norm(grads)
    finite = jnp.isfinite(loss) & jnp.isfinite(grad_norm)
    clip = config.optimizer.clip
    clip_factor = clip / jnp.maximum(grad_norm, clip) if clip else jnp.float32(1)
    learning_rate = jnp.float32(make_schedule(config.optimizer, total_steps)(state.step))
    update = Update(grads, clip_factor, learning_rate, finite)
    decay: Any = weight_decay_at(config.optimizer, total_steps, state.step)
    settings = dataclasses.replace(config.optimizer, weight_decay=decay)
    optimizer = optimizer_named(settings.name, model.compute)
    params, moments = ops.update(optimizer, settings, update, state.params, state.optimizer)

    next_scale = state.loss_scale.after(finite) if model.compute.precision == "float16" else state.loss_scale
    scored_share = 1 - (1 - batch.targets[1]).mean()
    metrics = StepMetrics(loss, grad_norm, learning_rate, loss_scale_of(model, state), finite, scored_share)
    return TrainState(state.step + 1, params, moments, next_scale), metrics
