"""Applying gradients to the weights: through Optax, with native kernels for the heavy parts on a CPU."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from bitnet_jax.config import OptimizerConfig
from bitnet_jax.model import Compute, Tree
from bitnet_jax.ops.cpu import passes
from bitnet_jax.training.optimizers import (
    ADAM_EPS,
    NEWTON_SCHULZ,
    NEWTON_SCHULZ_STEPS,
    OPTIMIZERS,
    all_but_norms,
    muon,
    orthogonalize,
)


class Update(NamedTuple):
    grads: Tree
    shrink: jax.Array
    """The factor that clips the gradients."""
    learning_rate: jax.Array
    wanted: jax.Array
    """If false, the weights and the optimizer stay as they are."""


def gradient_norm(grads: Tree, native: str | None) -> jax.Array:
    if native is None:
        return optax.tree.norm(grads)
    return jnp.sqrt(sum(passes.sum_of_squares(native, leaf) for leaf in jax.tree.leaves(grads)))


def apply_update(
    config: OptimizerConfig, update: Update, params: Tree, moments: Any, compute: Compute
) -> tuple[Tree, Any]:
    native = compute.native
    if native and config.name == "adamw":
        return _native_adamw(config, update, params, moments, native)
    if config.name == "muon":
        optimizer = muon(config, update.learning_rate, _orthogonalizer(compute))
    else:
        optimizer = OPTIMIZERS.named(config.name)(config, update.learning_rate)
    changes, new_moments = optimizer.update(optax.tree.scale(update.shrink, update.grads), moments, params)
    return optax.tree.where(update.wanted, (optax.apply_updates(params, changes), new_moments), (params, moments))


def _orthogonalizer(compute: Compute) -> Callable[[jax.Array], jax.Array]:
    precision = "bfloat16" if compute.precision == "bfloat16" else "float32"
    if compute.native:
        return partial(passes.orthogonalize, compute.native, precision, NEWTON_SCHULZ, NEWTON_SCHULZ_STEPS)
    return partial(orthogonalize, precision=precision)


def _native_adamw(config: OptimizerConfig, update: Update, params: Tree, moments: Any, native: str) -> tuple[Tree, Any]:
    """Keeps Optax's state, so a checkpoint resumes on either."""
    adam, *others = moments
    count = adam.count + update.wanted
    corrections = [1 - beta**count for beta in (config.beta1, config.beta2)]

    def of_leaf(grad: jax.Array, decays: bool, *state: jax.Array) -> list[jax.Array]:
        rates = update.wanted, update.shrink, update.learning_rate, config.weight_decay * decays
        return passes.adamw(native, state, grad, [*rates, config.beta1, config.beta2, *corrections, ADAM_EPS])

    updated = jax.tree.map(of_leaf, update.grads, all_but_norms(params), params, adam.mu, adam.nu)
    params, first, second = jax.tree.transpose(jax.tree.structure(params), None, updated)
    return params, (adam._replace(count=count, mu=first, nu=second), *others)
