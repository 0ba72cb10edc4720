"""The optimizers. Each takes the rate as a value, since the schedule follows the run's step, skipped or not."""

from collections.abc import Callable
from functools import partial

import jax
import optax

from bitnet_jax.config import OptimizerConfig
from bitnet_jax.model import Compute, Tree
from bitnet_jax.ops import reference
from bitnet_jax.system.plugins import Registry

MUON_MOMENTUM = 0.95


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
    config: OptimizerConfig,
    learning_rate: jax.Array,
    orthogonalize: Callable[[jax.Array], jax.Array] = reference.orthogonalize,
) -> optax.GradientTransformation:
    """Muon for the blocks' matrices, each layer's on its own. AdamW for all else."""

    def labels(params: Tree) -> Tree:
        return jax.tree.map_with_path(
            lambda path, x: "muon" if path[-1].key == "kernel" and x.ndim == 3 else "adamw", params
        )

    def direction(momentum_LIO: jax.Array, _: object) -> jax.Array:
        return orthogonalize(momentum_LIO) * max(1, momentum_LIO.shape[2] / momentum_LIO.shape[1]) ** 0.5

    projections = optax.chain(
        optax.trace(MUON_MOMENTUM, nesterov=True),
        optax.stateless_with_tree_map(direction),
        optax.add_decayed_weights(config.weight_decay),
        optax.scale_by_learning_rate(learning_rate),
    )
    others = adamw(config, learning_rate * ((config.adamw_lr or config.lr) / config.lr))
    return optax.partition({"muon": projections, "adamw": others}, labels)


OPTIMIZERS: Registry[reference.MakeOptimizer] = Registry("optimizer.name", "register_optimizer", adamw=adamw, muon=muon)


def register_optimizer(function: reference.MakeOptimizer) -> reference.MakeOptimizer:
    """Offer `function(optimizer_config, learning_rate) -> optax.GradientTransformation` as optimizer.name."""
    return OPTIMIZERS.add(function)


def optimizer_named(name: str, compute: Compute) -> reference.MakeOptimizer:
    if name != "muon":
        return OPTIMIZERS.named(name)
    precision = "bfloat16" if compute.precision == "bfloat16" else "float32"
    return partial(muon, orthogonalize=partial(compute.ops.orthogonalize, precision=precision))
