"""The optimizers. Each takes the rate as a value, since the schedule follows the run's step, skipped or not."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from bitnet_jax.config import OptimizerConfig
from bitnet_jax.model import Tree
from bitnet_jax.quant.products import einsum32
from bitnet_jax.system.plugins import Registry

ADAM_EPS = 1e-8
MUON_MOMENTUM = 0.95
NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)
NEWTON_SCHULZ_STEPS = 5


def all_but_norms(params: Tree) -> Tree:
    return jax.tree.map_with_path(lambda path, _: path[-1].key != "gain", params)


def adamw(config: OptimizerConfig, learning_rate: jax.Array) -> optax.GradientTransformation:
    return optax.adamw(
        learning_rate, config.beta1, config.beta2, ADAM_EPS, weight_decay=config.weight_decay, mask=all_but_norms
    )


def orthogonalize(x_LIO: jax.Array, precision: str = "float32") -> jax.Array:
    """Moves each matrix's singular values close to 1, by Newton-Schulz iterations."""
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


def muon(
    config: OptimizerConfig, learning_rate: jax.Array, orthogonalize: Callable[[jax.Array], jax.Array] = orthogonalize
) -> optax.GradientTransformation:
    """Muon for the projections, each layer's matrix on its own; AdamW for the embedding, head and norms."""

    def labels(params: Tree) -> Tree:
        return jax.tree.map_with_path(lambda path, _: "muon" if path[-1].key == "kernel" else "adamw", params)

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


OPTIMIZERS: Registry[Callable[[OptimizerConfig, jax.Array], optax.GradientTransformation]] = Registry(
    "optimizer.name", "register_optimizer", adamw=adamw, muon=muon
)
