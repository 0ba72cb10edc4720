"""`lora.ternary`: a projection computes Q(W + AB), so the merged model is ternary, and is the trained one exactly.

W + AB is measured in steps of the base's grid, so one learning rate suits weights of any size. Stored adapters mean
what this file computes, so neither the dither nor the rounding may change.
"""

import zlib
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from bitnet_jax.backends.packed import Packed
from bitnet_jax.core.quant import Quantized, einsum32, straight_through

_FACTOR_BITS = 8
_SMALLEST_SCALE_FACTOR = 1 / 16


@partial(jax.jit, static_argnums=(0, 1))
def adapted(name: str, lora_scale: float, layer: Any, base: Packed | Quantized, adapter: Any) -> Any:
    """The rounded weights, and the surrogate kernel that takes their gradient to the `adapter`.

    That is (a, b, the scales' relative change). Each array may have a leading axis for experts.
    """
    seed = jnp.uint32(layer) * jnp.uint32(0x9E3779B1) + jnp.uint32(zlib.crc32(name.encode()))
    experts, one = adapter[0].shape[:-2], partial(_adapted_matrix, lora_scale)
    seeds = seed + jnp.arange(adapter[0][..., 0, 0].size, dtype=jnp.uint32).reshape(experts)
    for _ in experts:
        one = jax.vmap(one)
    return one(seeds, base, *adapter)


def _adapted_matrix(lora_scale: float, seed: Any, base: Any, a_IR: Any, b_RO: Any, change: Any) -> Any:
    shape = len(a_IR), b_RO.shape[1]
    base = base.unpack(shape[0]) if isinstance(base, Packed) else base
    steps_IO = base.codes + _dither(seed, shape)
    # LoRA's rates suit weights of the size 1 / sqrt(inputs), so that is one step.
    b_RO = b_RO * (lora_scale * shape[0] ** 0.5)
    moved_IO = steps_IO + einsum32("ir,ro->io", _shortened(a_IR, 1), _shortened(b_RO, 0))
    codes_IO = jax.lax.stop_gradient(jnp.clip(jnp.round(moved_IO), -1, 1)).astype(jnp.int8)
    # A packed base repeats a matrix's one scale for each output.
    scale = base.scale[:, : change.shape[1]] * jnp.maximum(1 + change, _SMALLEST_SCALE_FACTOR)
    return Quantized(codes_IO, jax.lax.stop_gradient(scale)), _surrogate(codes_IO, a_IR, b_RO, scale)


@jax.custom_vjp
def _surrogate(codes_IO: Any, a_IR: Any, b_RO: Any, scale: Any) -> jax.Array:
    """Its value is never read. Written by hand, so that the backward pass keeps int8 codes and no float matrix."""
    return jnp.zeros(codes_IO.shape, jnp.float32)


def _surrogate_backward(operands: Any, d_weights_IO: jax.Array) -> Any:
    def weights(a_IR: Any, b_RO: Any, scale: Any) -> jax.Array:
        return Quantized(straight_through(a_IR @ b_RO, jnp.float32(operands[0])), scale).dequantize()

    return None, *jax.vjp(weights, *operands[1:])[1](d_weights_IO)


_surrogate.defvjp(lambda *operands: (_surrogate(*operands), operands), _surrogate_backward)


def _shortened(x: jax.Array, axis: int) -> jax.Array:
    """Small integers times a power of two. Their product is then exact, in any order of sums and on any device."""
    x = jax.lax.stop_gradient(x)
    peak_bits = jax.lax.bitcast_convert_type(jnp.maximum(abs(x).max(axis, keepdims=True), 2.0**-40), jnp.int32)
    unit = jax.lax.bitcast_convert_type(((peak_bits >> 23) + 1 - _FACTOR_BITS) << 23, jnp.float32)
    return jnp.round(x / unit) * unit


def _dither(seed: jax.Array, shape: tuple[int, int]) -> jax.Array:
    """Spreads each weight over its bin, by a hash of its place. From a bin's middle, no small update flips a code."""
    rows, columns = (jax.lax.broadcasted_iota(jnp.uint32, shape, axis) for axis in (0, 1))
    x = rows * jnp.uint32(shape[1]) + columns + seed * jnp.uint32(0x85EBCA6B)
    for multiplier in (0x7FEB352D, 0x846CA68B):
        x = (x ^ x >> 16) * jnp.uint32(multiplier)
    return (jnp.float32(jnp.int32(x >> 16)) - 32767.5) / 65536
