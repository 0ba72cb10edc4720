"""BitNet's quantizers of weights and activations, and the straight-through estimator that trains through them."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

MIN_SCALE = 1e-5


class Quantized(NamedTuple):
    """The values `codes * scale`, with int8 codes and a float32 scale. While a quantizer trains, codes may be floats.

    The scale broadcasts against the codes, or else is [groups, outputs]: a row for each group of consecutive inputs.
    """

    codes: jax.Array
    scale: jax.Array

    @property
    def groups(self) -> int:
        return jnp.shape(self.scale)[-2] if jnp.ndim(self.scale) > 1 else 1

    def dequantize(self) -> jax.Array:
        values = self.codes.astype(jnp.float32)
        if self.groups == 1 or self.groups == values.shape[-2]:
            return values * self.scale
        by_group = values.reshape(*values.shape[:-2], self.groups, -1, values.shape[-1])
        return (by_group * self.scale[..., None, :]).reshape(values.shape)


def absmean(w_IO: jax.Array, axes: tuple[int, ...]) -> Quantized:
    """BitNet b1.58's own: the scale is the mean magnitude."""
    return round_to_ternary(w_IO, jnp.mean(jnp.abs(w_IO), axes, keepdims=True))


def median(w_IO: jax.Array, axes: tuple[int, ...]) -> Quantized:
    """The scale is the lower median of the magnitudes. It is found a bit at a time: a sort is slow, and can't shard."""
    bits = jax.lax.bitcast_convert_type(jnp.abs(w_IO), jnp.int32)
    rank = (math.prod(w_IO.shape[axis] for axis in axes) - 1) // 2

    def settle_bit(index: jax.Array, found: jax.Array) -> jax.Array:
        trial = found | 1 << (30 - index)
        return jnp.where((bits < trial).sum(axes, keepdims=True) <= rank, trial, found)

    found = jax.lax.fori_loop(0, 31, settle_bit, jnp.zeros_like(bits.max(axes, keepdims=True)))
    return round_to_ternary(w_IO, jax.lax.bitcast_convert_type(found, jnp.float32))


def round_to_ternary(w_IO: jax.Array, scale: jax.Array) -> Quantized:
    scale = jnp.maximum(scale, MIN_SCALE)
    return Quantized(jnp.clip(jnp.round(w_IO / scale), -1, 1).astype(jnp.int8), scale)


def quantize_activations(x_TI: jax.Array, bits: int = 8, min_peak: float = MIN_SCALE) -> Quantized:
    """Signed codes of `bits` bits, held in int8, with one absmax scale for each token."""
    x_TI, top = jax.lax.stop_gradient(x_TI).astype(jnp.float32), 2 ** (bits - 1) - 1
    peak = jnp.maximum(jnp.max(jnp.abs(x_TI), axis=-1, keepdims=True), min_peak)
    # In this order it rounds as transformers does: PyTorch computes 127 / peak through the reciprocal.
    return Quantized(jnp.clip(jnp.round(x_TI * (1 / peak * top)), -top - 1, top).astype(jnp.int8), peak / top)


@jax.custom_jvp
def straight_through(latent: jax.Array, quantized: jax.Array) -> jax.Array:
    """The value of `quantized` with the gradient of `latent`.

    The usual `latent + stop_gradient(quantized - latent)` can round off the grid. It also reads `latent` in the
    forward pass, which would make FSDP gather float weights.
    """
    return quantized


@straight_through.defjvp
def _straight_through_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return primals[1], tangents[0].astype(primals[1].dtype)
