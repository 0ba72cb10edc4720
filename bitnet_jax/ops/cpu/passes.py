"""Kernels for the head and for the passes over all the weights."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from bitnet_jax.kernels.library import call, like


def head_losses(
    variant: str, hidden: jax.Array, head_VD: jax.Array, targets: jax.Array, gradients: bool = False
) -> list[jax.Array]:
    """Each token's loss, and optionally their sum's gradients for `hidden` and the head. Twin: `model.loss`."""
    outputs = [like(targets.shape), *([hidden, head_VD] if gradients else [])]
    return call(variant, "head_losses", [hidden, head_VD, targets.astype(jnp.int32)], outputs)


def ternarize(variant: str, w_IO: jax.Array) -> list[jax.Array]:
    """Codes and scale. Twin: `quant.quantize_weights`."""
    outputs = [like(w_IO.shape, jnp.int8), like((*w_IO.shape[:-2], 1, 1))]
    return call(variant, "ternarize", [jax.lax.stop_gradient(w_IO).astype(jnp.float32)], outputs)


def sum_of_squares(variant: str, x: jax.Array) -> jax.Array:
    return call(variant, "sum_of_squares", [x.astype(jnp.float32)], [like(())])[0]


def adamw(
    variant: str, state: Sequence[jax.Array], gradient: jax.Array, numbers: Sequence[jax.Array | float]
) -> list[jax.Array]:
    """Updates (weights, first moment, second moment) in place. `numbers` are as in csrc/update.h. Twin: Optax's."""
    packed = jnp.stack([jnp.float32(number) for number in numbers])
    return call(variant, "adamw", [*state, gradient, packed], state, in_place={0: 0, 1: 1, 2: 2})


def orthogonalize(
    variant: str, precision: str, coefficients: Sequence[float], steps: int, x_LIO: jax.Array
) -> jax.Array:
    """Multiplies in `precision`. Twin: `training.optimizers.orthogonalize`."""
    attributes = dict(zip("abc", coefficients, strict=True), steps=steps, bfloat16=precision == "bfloat16")
    return call(variant, "orthogonalize", [x_LIO], [x_LIO], attributes)[0]
