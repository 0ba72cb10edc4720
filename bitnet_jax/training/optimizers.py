"""The optimizers. Each takes the rate as a value, since the schedule follows the run's step, skipped or not."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax

from bitnet_jax.config import OptimizerConfig
from bitnet_jax.model import Compute, Tree
from bitnet_jax.ops import reference
from bitnet_jax.system.plugins import Registry

MUON_MOMENTUM = 0.95
_TINY = 1e-20

Orthogonalize = Callable[[jax.Array], jax.Array]


def adamw(config: OptimizerConfig, learning_rate: jax.Array) -> optax.GradientTransformation:
    return optax.adamw(
        learning_rate,
        config.beta1,
        config.beta2,
        reference.ADAM_EPS,
        weight_decay=config.weight_decay,
        mask=reference.decayed,
    )


def muon(
    config: OptimizerConfig, learning_rate: jax.Array, orthogonalize: Orthogonalize = reference.orthogonalize
) -> optax.GradientTransformation:
    """Muon for the blocks' matrices, each layer's on its own. AdamW for all else."""
    return _for_matrices(config, learning_rate, optax.trace(MUON_MOMENTUM, nesterov=True), _orthogonal(orthogonalize))


def normuon(
    config: OptimizerConfig, learning_rate: jax.Array, orthogonalize: Orthogonalize = reference.orthogonalize
) -> optax.GradientTransformation:
    """Muon with `beta1` as its momentum, and with steps of the same size for all of a matrix's outputs."""
    momentum = optax.trace(config.beta1, nesterov=True)
    return _for_matrices(config, learning_rate, momentum, _orthogonal(orthogonalize), _even_outputs(config.beta2))


def _orthogonal(orthogonalize: Orthogonalize) -> optax.GradientTransformation:
    def direction(momentum_LIO: jax.Array, _: object) -> jax.Array:
        return orthogonalize(momentum_LIO) * max(1, momentum_LIO.shape[2] / momentum_LIO.shape[1]) ** 0.5

    return optax.stateless_with_tree_map(direction)


def _even_outputs(decay: float) -> optax.GradientTransformation:
    """Divides each output's step by its running RMS, and restores the size of the whole matrix's step."""

    def evened(step_LIO: jax.Array, now_LO: jax.Array, running_LO: jax.Array) -> jax.Array:
        weight_LO = 1 / (running_LO + _TINY)
        restoring_L1 = now_LO.sum(1, keepdims=True) / ((now_LO * weight_LO).sum(1, keepdims=True) + _TINY)
        return step_LIO * jnp.sqrt(weight_LO * restoring_L1)[:, None]

    def update(steps: Any, running: Any, params: Any = None) -> tuple[Any, Any]:
        now = jax.tree.map(lambda step_LIO: jnp.square(step_LIO).mean(1), steps)
        running = optax.tree.update_moment(now, running, decay, 1)
        return jax.tree.map(evened, steps, now, running), running

    return optax.GradientTransformation(partial(jax.tree.map, lambda w_LIO: jnp.zeros_like(w_LIO[:, 0])), update)


def _for_matrices(
    config: OptimizerConfig, learning_rate: jax.Array, *direction: optax.GradientTransformation
) -> optax.GradientTransformation:
    def labels(params: Tree) -> Tree:
        return jax.tree.map_with_path(
            lambda path, x: "muon" if path[-1].key == "kernel" and x.ndim == 3 else "adamw", params
        )

    projections = optax.chain(
        *direction, optax.add_decayed_weights(config.weight_decay), optax.scale_by_learning_rate(learning_rate)
    )
    others = adamw(config, learning_rate * ((config.adamw_lr or config.lr) / config.lr))
    return optax.partition({"muon": projections, "adamw": others}, labels)


OPTIMIZERS: Registry[reference.MakeOptimizer] = Registry("optimizer.name", "register_optimizer", adamw=adamw, muon=muon)
OPTIMIZERS.add(normuon)  # As a user's is, so that a plug-in with this name still gets its own code.


def register_optimizer(function: reference.MakeOptimizer) -> reference.MakeOptimizer:
    """Offer `function(optimizer_config, learning_rate) -> optax.GradientTransformation` as optimizer.name."""
    return OPTIMIZERS.add(function)


def optimizer_named(name: str, compute: Compute) -> reference.MakeOptimizer:
    make: Any = OPTIMIZERS.named(name)
    if make not in (muon, normuon):
        return make
    precision = "bfloat16" if compute.precision == "bfloat16" else "float32"
    return partial(make, orthogonalize=partial(compute.ops.orthogonalize, precision=precision))
