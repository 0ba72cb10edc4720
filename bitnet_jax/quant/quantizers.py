"""The quantizers of weights and activations, and the straight-through estimator that trains through them."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from bitnet_jax.errors import InputError
from bitnet_jax.system.plugins import Registry

MIN_SCALE = 1e-5


class Quantized(NamedTuple):
    """The values `codes * scale`, with int8 codes and a float32 scale that broadcasts against them."""

    codes: jax.Array
    scale: jax.Array

    def dequantize(self) -> jax.Array:
        return self.codes.astype(jnp.float32) * self.scale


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


Quantizer = Callable[[jax.Array, tuple[int, ...]], Quantized]
QUANTIZERS: Registry[Quantizer] = Registry("model.quantizer", "register_quantizer", absmean=absmean, median=median)


def register_quantizer(function: Quantizer) -> Quantizer:
    """Offer `function(weights, axes) -> quant.Quantized` as model.quantizer, under its own name."""
    return QUANTIZERS.add(function)


def quantize_weights(w_IO: jax.Array, quantizer: str = "absmean", per_channel: bool = False) -> Quantized:
    """Codes in {-1, 0, 1}, with a scale for each matrix or each output. Leading axes hold separate matrices."""
    w_IO, axes = jax.lax.stop_gradient(w_IO).astype(jnp.float32), (-2,) if per_channel else (-2, -1)
    codes, scale = QUANTIZERS.named(quantizer)(w_IO, axes)
    scale_shape = (*w_IO.shape[:-2], 1, w_IO.shape[-1] if per_channel else 1)
    if (codes.shape, codes.dtype, scale.shape) != (w_IO.shape, jnp.int8, scale_shape):
        raise InputError(f"The quantizer {quantizer} must return int8 codes {w_IO.shape} and a scale {scale_shape}.")
    return Quantized(codes, scale)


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
