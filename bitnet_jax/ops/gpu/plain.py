"""The pieces of the fused linear layer in plain XLA, for any device. Axes: T tokens, I inputs, O outputs."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from bitnet_jax.quant import Packed, Quantized
from bitnet_jax.quant.packing import SHIFTS, WORD_INPUTS
from bitnet_jax.quant.products import einsum32
from bitnet_jax.quant.quantizers import MIN_SCALE

# XLA computes what lies before a barrier once and stores it in its type, and moves nothing across it.
barrier = jax.lax.optimization_barrier
FEW_TOKENS = 8
"""Up to this many, as in decoding, launching kernels and reading the weights take all the time."""


class Fusion(NamedTuple):
    """With an activation, a row holds the gate and then up. `bits` is None where activations stay floats."""

    activation: str | None
    eps: float
    bits: int | None
    dtype: Any
    result_dtype: Any


def activate(name: str, gate: jax.Array) -> jax.Array:
    return gate / (1 + jnp.exp(-jnp.maximum(gate, -40))) if name == "silu" else jnp.square(jnp.maximum(gate, 0))


def gated(how: Fusion, x_TI: jax.Array) -> jax.Array:
    gate, *up = jnp.split(x_TI, 2 if how.activation else 1, axis=-1)
    return activate(how.activation, jnp.float32(gate)) * up[0] if how.activation else jnp.float32(gate)


def norm_factor(how: Fusion, g_TI: jax.Array, gain: jax.Array | None) -> Any:
    return 1.0 if gain is None else jax.lax.rsqrt(jnp.mean(g_TI * g_TI, -1, keepdims=True) + how.eps)


def prepare(how: Fusion, x_TI: jax.Array, gain: jax.Array | None) -> tuple[Any, Any]:
    """What meets the weights: as Quantized codes and as floats. Either may be None."""
    g_TI, gain_I = gated(how, x_TI), 1.0 if gain is None else gain
    factor, largest = norm_factor(how, g_TI, gain), abs(g_TI * gain_I).max(-1, keepdims=True)
    if len(x_TI) > FEW_TOKENS:  # A second pass gates each row again, which costs less than storing it as float32.
        x_TI, factor, largest = barrier((x_TI, factor, largest))
    h_TI = gated(how, x_TI) * gain_I * factor
    if not how.bits:
        return None, barrier(h_TI.astype(how.dtype))
    top, peak = 2 ** (how.bits - 1) - 1, jnp.maximum(largest * factor, MIN_SCALE)
    rounded = Quantized(jnp.round(h_TI * (top / peak)).astype(jnp.int8), peak / top)
    return barrier((rounded, as_floats(rounded, how.dtype)))


def prepare_backward(how: Fusion, x_TI: jax.Array, gain: jax.Array | None, dh_TI: jax.Array) -> Any:
    """The gradients of `x` and the gain, and the floats that met the weights if they were made again on the way."""

    def normed(x_TI: jax.Array, gain: jax.Array | None) -> jax.Array:
        g_TI = gated(how, x_TI)
        return g_TI if gain is None else g_TI * norm_factor(how, g_TI, gain) * gain

    return *jax.vjp(normed, x_TI, gain)[1](dh_TI.astype(jnp.float32)), None


def as_floats(values: Any, dtype: Any) -> jax.Array:
    return (values.dequantize() if isinstance(values, Quantized) else values).astype(dtype)


def matmul(how: Fusion, codes: Any, floats_TI: jax.Array | None, w_IO: Any) -> jax.Array:
    """In 16 bits: XLA would write an int8 matmul's sums to memory as int32, which costs more than int8 saves."""
    h_TI = as_floats(codes, how.dtype) if floats_TI is None else floats_TI
    return einsum32("ti,io->to", h_TI, as_floats(w_IO, how.dtype), how.result_dtype)


def packed_matmul(how: Fusion, h_TI: Quantized, weights: Packed) -> jax.Array:
    """For a few tokens. Each weight is unpacked inside the sum, so memory is read at two bits a weight."""
    tokens, steps = len(h_TI.codes), weights.words.shape[1]
    codes = jnp.pad(h_TI.codes, [(0, 0), (0, steps * WORD_INPUTS - h_TI.codes.shape[1])])
    codes = codes.astype(jnp.int32 if how.bits else jnp.float32)
    codes_T1S1, words = codes.reshape(tokens, 1, steps, 1, WORD_INPUTS), weights.words.view(jnp.int32)
    # Spelled out for each of a word's weights: given an axis of 16, XLA stores the products.
    products: Any = sum(((words >> int(shift) & 3) - 1) * codes_T1S1[..., i] for i, shift in enumerate(SHIFTS))
    if weights.groups > 1:
        by_group = products.reshape(tokens, len(words), weights.groups, -1, words.shape[2]).sum(3)
        sums_TGO = by_group.swapaxes(1, 2).reshape(tokens, weights.groups, -1)[..., : weights.outputs]
        return ((jnp.float32(sums_TGO) * weights.scale_O).sum(1) * h_TI.scale).astype(how.result_dtype)
    sums_TO = products.sum(2).reshape(tokens, -1)[:, : weights.outputs]
    return (sums_TO * (h_TI.scale * weights.scale_O)).astype(how.result_dtype)
