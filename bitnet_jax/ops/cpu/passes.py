"""Kernels for the head and for the passes over all the weights."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from bitnet_jax.config import OptimizerConfig
from bitnet_jax.kernels.library import call, like
from bitnet_jax.ops import reference
from bitnet_jax.ops.chunks import scale_gradients
from bitnet_jax.ops.interface import Tree, Update
from bitnet_jax.quant import Quantized


def cross_entropy(variant: str, *operands: jax.Array, sixteen_bits: bool = False) -> Any:
    """Of hidden states, the head, targets and weights. `sixteen_bits` lets a pass with gradients use int16."""
    return _cross_entropy(variant, sixteen_bits, *operands)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _cross_entropy(variant: str, sixteen_bits: bool, *operands: jax.Array) -> Any:
    return _head_losses(variant, sixteen_bits, *operands, gradients=False)[0]


def _head_losses(variant: str, sixteen_bits: bool, *operands: Any, gradients: bool = True) -> Any:
    hidden, head_VD, targets, weights = operands
    inputs = [hidden, head_VD, targets.astype(jnp.int32), weights]
    outputs = [like(targets.shape), *([hidden, head_VD] if gradients else [])]
    losses, *found = call(variant, "head_losses", inputs, outputs, {"sixteen_bits": sixteen_bits})
    return ((losses * weights).sum(), losses), found


_cross_entropy.defvjp(_head_losses, lambda _, __, gradients, d: (*scale_gradients(gradients, d), None, None))


def ternarize(variant: str, w_IO: jax.Array) -> Quantized:
    """By the mean magnitude of each matrix."""
    outputs = [like(w_IO.shape, jnp.int8), like((*w_IO.shape[:-2], 1, 1))]
    return Quantized(*call(variant, "ternarize", [jax.lax.stop_gradient(w_IO).astype(jnp.float32)], outputs))


def sum_of_squares(variant: str, x: jax.Array) -> jax.Array:
    return call(variant, "sum_of_squares", [x.astype(jnp.float32)], [like(())])[0]


def gradient_norm(variant: str, grads: Tree) -> jax.Array:
    return jnp.sqrt(sum(sum_of_squares(variant, leaf) for leaf in jax.tree.leaves(grads)))


def adamw(variant: str, config: OptimizerConfig, step: Update, params: Tree, moments: Any) -> tuple[Tree, Any]:
    """Updates in place. It keeps Optax's state, so a checkpoint resumes on either."""
    adam, *others = moments
    count = adam.count + step.is_finite
    betas = config.beta1, config.beta2
    constants = *betas, *(1 - beta**count for beta in betas), reference.ADAM_EPS

    def of_leaf(grad: jax.Array, decays: bool, *state: jax.Array) -> list[jax.Array]:
        numbers = step.is_finite, step.clip_factor, step.learning_rate, config.weight_decay * decays, *constants
        packed = jnp.stack([jnp.float32(number) for number in numbers])  # In the order of csrc/update.h.
        return call(variant, "adamw", [*state, grad, packed], state, in_place={0: 0, 1: 1, 2: 2})

    updated = jax.tree.map(of_leaf, step.grads, reference.decayed(params), params, adam.mu, adam.nu)
    params, first, second = jax.tree.transpose(jax.tree.structure(params), None, updated)
    return params, (adam._replace(count=count, mu=first, nu=second), *others)


def orthogonalize(variant: str, x_LIO: jax.Array, precision: str = "float32", sixteen_bits: bool = False) -> jax.Array:
    attributes = dict(zip("abc", reference.NEWTON_SCHULZ, strict=True), steps=reference.NEWTON_SCHULZ_STEPS)
    attributes |= {"bfloat16": precision == "bfloat16", "sixteen_bits": sixteen_bits}
    return call(variant, "orthogonalize", [x_LIO], [x_LIO], attributes)[0]
