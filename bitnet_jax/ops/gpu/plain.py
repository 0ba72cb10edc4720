"""The pieces of the fused linear layer in plain XLA, for any device. Axes: T tokens, I inputs, O outputs."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from bitnet_jax.quant import Packed, Quantized, quantize_activations
from bitnet_jax.quant.packing import SHIFTS, WORD_INPUTS
from bitnet_jax.quant.products import einsum32

# XLA computes what lies before a barrier once and stores it in its type, and moves nothing across it.
barrier = jax.lax.optimization_barrier


class Fusion(NamedTuple):
    """With an activation, a row holds the gate and then up. `bits` is None where activations stay floats."""

    activation: str | None
    eps: float
    bits: int | None
    dtype: Any
    result_dtype: Any


def activate(name: str, gate: jax.Array) -> jax.Array:
    return gate / (1 + jnp.exp(-jnp.maximum(gate, -40))) if name == "silu" else jnp.square(jnp.maximum(gate, 0))


def normed(how: Fusion, x_TI: jax.Array, gain: jax.Array | None) -> jax.Array:
    x_TI = x_TI.astype(jnp.float32)
    if how.activation:
        gate, up = jnp.split(x_TI, 2, axis=-1)
        x_TI = activate(how.activation, gate) * up
    return x_TI if gain is None else x_TI * jax.lax.rsqrt(jnp.mean(x_TI * x_TI, -1, keepdims=True) + how.eps) * gain


def prepare(how: Fusion, x_TI: jax.Array, gain: jax.Array | None) -> Any:
    """What meets the weights: Quantized, or floats."""
    h_TI = normed(how, x_TI, gain)
    return barrier(quantize_activations(h_TI, how.bits) if how.bits else h_TI.astype(how.dtype))


def prepare_backward(how: Fusion, x_TI: jax.Array, gain: jax.Array | None, dh_TI: jax.Array) -> Any:
    """The gradients of `x` and the gain, and the floats that met the weights if they were made again on the way."""
    return *jax.vjp(lambda *operands: normed(how, *operands), x_TI, gain)[1](dh_TI.astype(jnp.float32)), None


def as_floats(values: Any, dtype: Any) -> jax.Array:
    return (values.dequantize() if isinstance(values, Quantized) else values).astype(dtype)


def matmul(how: Fusion, h_TI: Any, w_IO: Any) -> jax.Array:
    """In 16 bits: XLA would write an int8 matmul's sums to memory as int32, which costs more than int8 saves."""
    return einsum32("ti,io->to", as_floats(h_TI, how.dtype), as_floats(w_IO, how.dtype)).astype(how.result_dtype)


def packed_matmul(how: Fusion, h_TI: Quantized, weights: Packed) -> jax.Array:
    """For a few tokens. Each weight is unpacked inside the sum, so memory is read at two bits a weight."""
    tokens, steps = len(h_TI.codes), weights.words.shape[1]
    codes = jnp.pad(h_TI.codes, [(0, 0), (0, steps * WORD_INPUTS - h_TI.codes.shape[1])]).astype(jnp.int32)
    codes_T1S1, words = codes.reshape(tokens, 1, steps, 1, WORD_INPUTS), weights.words.view(jnp.int32)
    products: Any = sum(((words >> int(shift) & 3) - 1) * codes_T1S1[..., i] for i, shift in enumerate(SHIFTS))
    sums_TO = products.sum(2).reshape(tokens, -1)[:, : len(weights.scale_O)]
    return (sums_TO * (h_TI.scale * weights.scale_O)).astype(how.result_dtype)
