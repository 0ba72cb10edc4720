"""The optimizers and their schedules. A schedule follows the run's step, whether or not its update was skipped."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from bitnet_jax.config import OptimizerConfig
from bitnet_jax.config.plugins import Registry
from bitnet_jax.core.model import Tree
from bitnet_jax.core.quant import einsum32
from bitnet_jax.core.step import TrainState

ADAM_EPS = 1e-8
MUON_MOMENTUM = 0.95
NEWTON_SCHULZ, NEWTON_SCHULZ_STEPS = (3.4445, -4.775, 2.0315), 5
INITIAL_LOSS_SCALE, LOSS_SCALE_GROWTH_STEPS = 2.0**16, 1000
MAX_DEFAULT_WARMUP = 2000
DEFAULT_DECAY_FRACTION = 0.3
SECOND_STAGE_RATE = 2 / 3
_TINY = 1e-20

Orthogonalize = Callable[[jax.Array], jax.Array]


class LossScale(NamedTuple):
    """Keeps float16 gradients from underflowing: halved on overflow, doubled after enough clean steps."""

    value: jax.Array
    clean_steps: jax.Array

    def after(self, finite: jax.Array) -> "LossScale":
        clean_steps = jnp.where(finite, self.clean_steps + 1, 0)
        grow = clean_steps == LOSS_SCALE_GROWTH_STEPS
        factor = jnp.where(finite, jnp.where(grow, 2.0, 1.0), 0.5)
        return LossScale(jnp.clip(self.value * factor, 1.0, 2.0**24), jnp.where(grow, 0, clean_steps))


def warmup_steps(config: OptimizerConfig, total_steps: int) -> int:
    return min(total_steps // 20, MAX_DEFAULT_WARMUP) if config.warmup_steps is None else config.warmup_steps


def make_schedule(config: OptimizerConfig, total_steps: int) -> optax.Schedule:
    """The learning rate of the update that follows `step` finished ones."""
    peak, warmup = config.lr, warmup_steps(config, total_steps)
    final, remaining = peak * config.final_lr_fraction, max(total_steps - warmup, 1)
    linear = optax.linear_schedule(peak, final, remaining)
    falling = min(max(round((config.decay_fraction or DEFAULT_DECAY_FRACTION) * total_steps), 1), remaining)
    after_warmup = {
        "cosine": optax.cosine_decay_schedule(peak, remaining, config.final_lr_fraction),
        "linear": linear,
        "constant": optax.constant_schedule(peak),
        "wsd": optax.linear_schedule(peak, final, falling, transition_begin=remaining - falling),
        "two_stage": lambda step: linear(step) * jnp.where(step + warmup < total_steps // 2, 1, SECOND_STAGE_RATE),
    }[config.schedule]
    # The warm-up starts above zero, so that the first batch isn't wasted.
    rising = optax.linear_schedule(peak / (warmup + 1), peak, max(warmup, 1))
    return optax.join_schedules([rising, after_warmup], [warmup])


def orthogonalize(x_LIO: jax.Array, precision: str = "float32") -> jax.Array:
    """For Muon: moves each matrix's singular values close to 1, by Newton-Schulz iterations."""
    if x_LIO.shape[1] > x_LIO.shape[2]:
        return orthogonalize(x_LIO.mT, precision).mT

    def times(left: jax.Array, right: jax.Array) -> jax.Array:
        return einsum32("lij,ljk->lik", left.astype(precision), right.astype(precision))

    a, b, c = NEWTON_SCHULZ
    x_LIO /= jnp.linalg.norm(x_LIO, axis=(1, 2), keepdims=True) + ADAM_EPS
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = times(x_LIO, x_LIO.mT)
        x_LIO = a * x_LIO + times(b * gram + c * times(gram, gram), x_LIO)
    return x_LIO


def decayed(params: Tree) -> Tree:
    """Which parameters get weight decay: the matrices, and no gain, bias or other added parameter."""
    return jax.tree.map_with_path(lambda path, _: path[-1].key in ("kernel", "embedding", "head"), params)


def adamw(config: OptimizerConfig, learning_rate: jax.Array) -> optax.GradientTransformation:
    return optax.adamw(
        learning_rate,
        config.beta1,
        config.beta2,
        ADAM_EPS,
        weight_decay=config.weight_decay,
        mask=decayed,
    )


def muon(
    config: OptimizerConfig, learning_rate: jax.Array, orthogonalize: Orthogonalize = orthogonalize
) -> optax.GradientTransformation:
    """Muon for the blocks' matrices, each layer's and each expert's on its own. AdamW for all else."""
    return _for_matrices(config, learning_rate, optax.trace(MUON_MOMENTUM, nesterov=True), _orthogonal(orthogonalize))


def normuon(
    config: OptimizerConfig, learning_rate: jax.Array, orthogonalize: Orthogonalize = orthogonalize
) -> optax.GradientTransformation:
    """Muon with `beta1` as its momentum, and with steps of the same size for all of a matrix's outputs."""
    momentum = optax.trace(config.beta1, nesterov=True)
    return _for_matrices(config, learning_rate, momentum, _orthogonal(orthogonalize), _even_outputs(config.beta2))


def _orthogonal(orthogonalize: Orthogonalize) -> optax.GradientTransformation:
    def direction(momentum: jax.Array, _: object) -> jax.Array:
        inputs, outputs = momentum.shape[-2:]
        return (
            orthogonalize(momentum.reshape(-1, inputs, outputs)).reshape(momentum.shape)
            * max(1, outputs / inputs) ** 0.5
        )

    return optax.stateless_with_tree_map(direction)


def _even_outputs(decay: float) -> optax.GradientTransformation:
    """Divides each output's step by its running RMS, and restores the size of the whole matrix's step."""

    def evened(step_LIO: jax.Array, now_LO: jax.Array, running_LO: jax.Array) -> jax.Array:
        weight_LO = 1 / (running_LO + _TINY)
        restoring_L1 = now_LO.sum(-1, keepdims=True) / ((now_LO * weight_LO).sum(-1, keepdims=True) + _TINY)
        return step_LIO * jnp.sqrt(weight_LO * restoring_L1)[..., None, :]

    def update(steps: Any, running: Any, params: Any = None) -> tuple[Any, Any]:
        now = jax.tree.map(lambda step_LIO: jnp.square(step_LIO).mean(-2), steps)
        running = optax.tree.update_moment(now, running, decay, 1)
        return jax.tree.map(evened, steps, now, running), running

    return optax.GradientTransformation(partial(jax.tree.map, lambda w_LIO: jnp.zeros_like(w_LIO[..., 0, :])), update)


def _for_matrices(
    config: OptimizerConfig, learning_rate: jax.Array, *direction: optax.GradientTransformation
) -> optax.GradientTransformation:
    def labels(params: Tree) -> Tree:
        return jax.tree.map_with_path(
            lambda path, x: "muon" if path[-1].key == "kernel" and x.ndim >= 3 else "adamw", params
        )

    projections = optax.chain(
        *direction, optax.add_decayed_weights(config.weight_decay), optax.scale_by_learning_rate(learning_rate)
    )
    others = adamw(config, learning_rate * ((config.adamw_lr or config.lr) / config.lr))
    return optax.partition({"muon": projections, "adamw": others}, labels)


OPTIMIZERS = Registry("optimizer.name", "register_optimizer", adamw, muon, normuon)
register_optimizer = OPTIMIZERS.add


@dataclasses.dataclass(frozen=True)
class Optimizer:
    config: OptimizerConfig
    total_steps: int
    precision: str = "float32"

    def make(self, config: OptimizerConfig, learning_rate: Any) -> optax.GradientTransformation:
        make = OPTIMIZERS.named(config.name)
        return make(config, learning_rate, *[self.orthogonalize] * (make in (muon, normuon)))

    def orthogonalize(self, x_LIO: jax.Array) -> jax.Array:
        return orthogonalize(x_LIO, "bfloat16" if self.precision == "bfloat16" else "float32")

    def gradient_norm(self, grads: Tree) -> jax.Array:
        return optax.tree.norm(grads)

    def update(self, state: TrainState, grads: Tree, grad_norm: jax.Array, finite: jax.Array) -> tuple[Any, ...]:
        """The new parameters, the optimizer's new state, and the learning rate."""
        config, learning_rate = self.config, jnp.float32(make_schedule(self.config, self.total_steps)(state.step))
        clip_factor = config.clip / jnp.maximum(grad_norm, config.clip) if config.clip else jnp.float32(1)
        if config.schedule == "two_stage":  # BitNet's second stage has no weight decay.
            decay: Any = config.weight_decay * (state.step < self.total_steps // 2)
            config = dataclasses.replace(config, weight_decay=decay)
        return *self.apply(
            config, (finite, clip_factor, learning_rate), grads, state.params, state.optimizer
        ), learning_rate

    def apply(self, config: OptimizerConfig, scalars: Any, grads: Tree, params: Tree, moments: Any) -> tuple[Tree, Any]:
        finite, clip_factor, learning_rate = scalars
        changes, new = self.make(config, learning_rate).update(optax.tree.scale(clip_factor, grads), moments, params)
        return optax.tree.where(finite, (optax.apply_updates(params, changes), new), (params, moments))
