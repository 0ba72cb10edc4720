"""`model.matmul=fused`: the gate, the norm, the quantizer and the matmuls as one operation, and a loss in large chunks.

It keeps only its input and int8 codes, where JAX's own backward pass would keep several float32 arrays as wide.
Axes: T tokens, I inputs, O outputs.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import custom_vjp_primal_tree_values

from bitnet_jax.backends.linear import Linear, Pair, RawInput
from bitnet_jax.backends.one_pass import OnePassHead, filled, is_differentiated
from bitnet_jax.backends.packed import SHIFTS, WORD_INPUTS, Packed
from bitnet_jax.core.objectives import token_nll
from bitnet_jax.core.quant import MIN_SCALE, Quantized, einsum32

MAX_LOGITS_PER_DEVICE = 1 << 28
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


def linear(how: Linear, raw: RawInput, pairs: Sequence[Pair]) -> list[jax.Array]:
    latent, ready = ([each for each in column if each is not None] for column in zip(*pairs, strict=True))
    fusion = Fusion(raw.activation, raw.eps, how.activation_bits if ready else None, how.dtype, how.result_dtype)
    # Gate and up were split from one array, so in that array's shape the compiler joins them for free.
    x_TI = jnp.concatenate([x.reshape(-1, x.shape[-1]) for x in raw.arrays], axis=1)
    outputs = _linear(fusion, x_TI, raw.gain, latent, ready)
    return [y_TO.reshape(*raw.arrays[0].shape[:-1], -1) for y_TO in outputs]


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _linear(how: Fusion, x_TI: jax.Array, gain: Any, latent: Any, ready: Any) -> list[jax.Array]:
    if ready and isinstance(ready[0], Packed) and len(x_TI) <= FEW_TOKENS:
        codes, floats_TI = prepare(how, x_TI, gain)
        h_TI = codes or Quantized(floats_TI, jnp.ones((len(x_TI), 1)))
        return [packed_matmul(how, h_TI, weights) for weights in ready]
    return _forward(how, x_TI, gain, latent, ready)[0]


def _forward(how: Fusion, x_TI: jax.Array, gain: Any, latent: Any, ready: Any, is_trained: bool = False) -> Any:
    (codes, floats_TI), weights = prepare(how, x_TI, gain), ready or [w.astype(how.dtype) for w in latent]
    # In 16 bits: XLA would write an int8 matmul's sums to memory as int32, which costs more than int8 saves.
    h_TI = as_floats(codes, how.dtype) if floats_TI is None else floats_TI
    y_TO = barrier(einsum32("ti,io->to", h_TI, as_floats(_joined(how, x_TI, weights), how.dtype), how.result_dtype))
    return jnp.split(y_TO, _edges(weights), axis=1), (x_TI, gain, (codes or floats_TI) if is_trained else None, weights)


def _backward(how: Fusion, saved: Any, d_outputs: list[jax.Array]) -> Any:
    # Tied to the gradient, so that nothing is recomputed early, or shared with the forward pass and so kept.
    x_TI, gain, h_TI, weights = saved
    x_TI, weights, dy_TO = barrier((x_TI, weights, jnp.concatenate(filled(d_outputs), axis=1).astype(how.dtype)))
    dh_TI = barrier(einsum32("to,io->ti", dy_TO, as_floats(_joined(how, x_TI, weights), how.dtype), how.dtype))
    dx_TI, d_gain = prepare_backward(how, x_TI, gain, dh_TI)
    if h_TI is None:
        return dx_TI, d_gain, None, None
    floats_TI = as_floats(barrier((h_TI, dy_TO))[0], how.dtype)
    # Both are finished before the next layer's, or the compiler may put this matmul off and keep its operands.
    dx_TI, dw_IO = barrier((dx_TI, einsum32("ti,to->io", floats_TI, dy_TO)))
    return dx_TI, d_gain, jnp.split(dw_IO, _edges(weights), axis=1), None


def _forward_rule(how: Fusion, *operands: Any) -> Any:
    x_TI, gain, latent, ready = custom_vjp_primal_tree_values(operands)
    return _forward(how, x_TI, gain, latent, ready, is_differentiated(operands[2]))


_linear.defvjp(_forward_rule, _backward, symbolic_zeros=True)


def _joined(how: Fusion, x_TI: jax.Array, weights: Sequence[Any]) -> Any:
    """The matrices side by side."""
    if not isinstance(weights[0], Packed | Quantized):
        return jnp.concatenate(list(weights), axis=1)
    weights = [w.unpack(x_TI.shape[1] // (2 if how.activation else 1)) if isinstance(w, Packed) else w for w in weights]
    scales = [jnp.broadcast_to(w.scale, (w.groups, w.codes.shape[1])) for w in weights]
    return Quantized(jnp.concatenate([w.codes for w in weights], axis=1), jnp.concatenate(scales, axis=1))


def _edges(weights: Sequence[Any]) -> list[int]:
    """Where one matrix's outputs end and the next one's begin."""
    sizes = [w.outputs if isinstance(w, Packed) else jax.tree.leaves(w)[0].shape[1] for w in weights]
    return np.cumsum(sizes)[:-1].tolist()


def gated(how: Fusion, x_TI: jax.Array) -> jax.Array:
    gate, *up = jnp.split(x_TI, 2 if how.activation else 1, axis=-1)
    gate = jnp.float32(gate)
    if how.activation == "silu":
        return gate / (1 + jnp.exp(-jnp.maximum(gate, -40))) * up[0]
    return jnp.square(jnp.maximum(gate, 0)) * up[0] if how.activation else gate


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
    """The gradients of `x` and the gain."""

    def normed(x_TI: jax.Array, gain: jax.Array | None) -> jax.Array:
        g_TI = gated(how, x_TI)
        return g_TI if gain is None else g_TI * norm_factor(how, g_TI, gain) * gain

    return jax.vjp(normed, x_TI, gain)[1](dh_TI.astype(jnp.float32))


def as_floats(values: Any, dtype: Any) -> jax.Array:
    return (values.dequantize() if isinstance(values, Quantized) else values).astype(dtype)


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


def cross_entropy(hidden_BTD: jax.Array, head_VD: jax.Array, targets_BT: Any, weights_BT: Any, shards: int = 1) -> Any:
    head = OnePassHead(head_VD, lambda *operands: operands, MAX_LOGITS_PER_DEVICE * shards)  # type: ignore[arg-type]
    return head.weighted_sum(lambda pair, targets: _token_nll(*pair, targets), hidden_BTD, targets_BT, weights_BT)


@jax.custom_vjp
def _token_nll(hidden_BTD: jax.Array, head_VD: jax.Array, targets_BT: jax.Array) -> jax.Array:
    """Validation keeps float32 logits. Where gradients are taken, they are held in the precision of `hidden`."""
    return token_nll(einsum32("btd,vd->btv", hidden_BTD, head_VD.astype(hidden_BTD.dtype)), targets_BT)


def _nll_forward(hidden_BTD: jax.Array, head_VD: jax.Array, targets_BT: jax.Array) -> Any:
    head_VD = head_VD.astype(hidden_BTD.dtype)
    logits_BTV = barrier(einsum32("btd,vd->btv", hidden_BTD, head_VD, hidden_BTD.dtype))
    log_total_BT = jax.nn.logsumexp(jnp.float32(logits_BTV), axis=-1)
    losses_BT = log_total_BT - jnp.take_along_axis(logits_BTV, targets_BT[..., None], -1, mode="clip")[..., 0]
    return losses_BT, (hidden_BTD, head_VD, targets_BT, *barrier((logits_BTV, log_total_BT)))


def _nll_backward(saved: Any, weights_BT: jax.Array) -> Any:
    hidden_BTD, head_VD, targets_BT, logits_BTV, log_total_BT = saved
    d_logits = jnp.exp(logits_BTV - log_total_BT[..., None]) - (targets_BT[..., None] == jnp.arange(len(head_VD)))
    d_logits = barrier((d_logits * weights_BT[..., None]).astype(hidden_BTD.dtype))
    d_hidden = einsum32("btv,vd->btd", d_logits, head_VD, hidden_BTD.dtype)
    return d_hidden, einsum32("btv,btd->vd", d_logits, hidden_BTD), None


_token_nll.defvjp(_nll_forward, _nll_backward)
