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
    # Storing a few tokens' scales would take a kernel of its own.
    return barrier((rounded, as_floats(rounded, how.dtype))) if len(x_TI) > FEW_TOKENS else (rounded, None)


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
    tokens, (panels, steps, lanes) = len(h_TI.codes), weights.words.shape
    inputs = jnp.pad(h_TI.codes, [(0, 0), (0, steps * WORD_INPUTS - h_TI.codes.shape[1])])
    word_sums = _integer_word_sums if how.bits else _float_word_sums
    by_word = word_sums(inputs.reshape(tokens, 1, steps, 1, WORD_INPUTS), weights.words.view(jnp.int32))
    # XLA adds a run of about 32 words in the kernel that reads them. For a longer one it stores each word's sum first.
    even_splits = [count for count in range(1, steps // 32 + 1) if steps % count == 0]
    runs = weights.groups if weights.groups > 1 else max(even_splits, default=1)
    by_run = barrier(by_word.reshape(tokens, panels, runs, -1, lanes).sum(3))
    sums_TRO = jnp.float32(by_run.swapaxes(1, 2).reshape(tokens, runs, -1)[..., : weights.outputs])
    if weights.groups > 1:
        return ((sums_TRO * weights.scale_O).sum(1) * h_TI.scale).astype(how.result_dtype)
    return (sum(jnp.unstack(sums_TRO, axis=1)) * (h_TI.scale * weights.scale_O)).astype(how.result_dtype)


def _float_word_sums(inputs: jax.Array, words: jax.Array) -> Any:
    # Spelled out for each of a word's weights: given an axis of 16, XLA stores the products.
    return sum(((words >> int(shift) & 3) - 1) * jnp.float32(inputs[..., i]) for i, shift in enumerate(SHIFTS))


def _integer_word_sums(codes: jax.Array, words: jax.Array) -> Any:
    """Two weights at a time: with h = 1 << 16, the upper half of (w + v * h) * (b + a * h) is w * a + v * b.

    The lower half, w * b, stays below h / 2 over a word's eight pairs, so rounding takes it off.
    """
    # A word holds inputs 4n + 2 and 4n + 3 sixteen bits above inputs 4n and 4n + 1.
    a, b = jnp.unstack(jnp.int32(codes).reshape(*codes.shape[:-1], 4, 2, 2), axis=-2)
    pairs = barrier((b + (a << 16)).reshape(*codes.shape[:-1], -1))
    low_shifts = SHIFTS[SHIFTS < 16].tolist()
    total = sum(((words >> shift & 0x30003) - 0x10001) * pairs[..., i] for i, shift in enumerate(low_shifts))
    return (total + 0x8000) >> 16
