"""The ternary matmul: int8 activations times ternary weights, with straight-through gradients.

Each path takes `x`, the latent float `kernel`, and their quantized forms. The floats' values are never read: they only
receive the gradients. The result has the dtype of `x`, which is also the precision of the backward pass.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from bitnet_jax.quant.interface import quantize_weights
from bitnet_jax.quant.products import einsum32
from bitnet_jax.quant.quantizers import Quantized, quantize_activations, straight_through

GROUP_TOKENS = 256
MIN_GRADIENT = 1e-30

Operands = tuple[Quantized, Quantized]
Matmul = Callable[[jax.Array, jax.Array, Operands], jax.Array]


def fake_matmul(x_TI: jax.Array, kernel_IO: jax.Array, quantized: Operands) -> jax.Array:
    """The reference: multiply the rounded values in floating point."""
    tokens, weights = quantized
    return _float_matmul(straight_through(x_TI, tokens.dequantize().astype(x_TI.dtype)), kernel_IO, weights)


def _float_matmul(x_TI: jax.Array, kernel_IO: jax.Array, weights: Quantized) -> jax.Array:
    rounded_IO = straight_through(kernel_IO, weights.dequantize().astype(x_TI.dtype))
    return einsum32("ti,io->to", x_TI, rounded_IO).astype(x_TI.dtype)


def _int8_forward(x_TI: jax.Array, kernel_IO: jax.Array, quantized: Operands) -> tuple[jax.Array, Operands]:
    tokens, weights = quantized
    if weights.groups > 1:  # XLA would write each group's integer sums to memory.
        return fake_matmul(x_TI, kernel_IO, quantized), quantized
    sums_TO = jnp.matmul(tokens.codes, weights.codes, preferred_element_type=jnp.int32)
    return (sums_TO * (tokens.scale * weights.scale)).astype(x_TI.dtype), quantized


def _int8_backward(residuals: Operands, dy_TO: jax.Array) -> tuple[jax.Array, jax.Array, None]:
    tokens, weights = residuals
    dtype = dy_TO.dtype
    codes_IO, scale = weights
    if weights.groups > 1:
        codes_IO, scale = weights.dequantize() / abs(scale).max(), abs(scale).max()
    # One scale for the matrix applies afterwards, which keeps small float16 gradients from underflowing.
    before, after = (1.0, scale) if scale.size == 1 else (scale, 1.0)
    scaled_TO = (dy_TO * before).astype(dtype)
    dx_TI = einsum32("to,io->ti", scaled_TO, codes_IO.astype(dtype))
    dw_IO = einsum32("ti,to->io", tokens.dequantize().astype(dtype), dy_TO)
    return (dx_TI * after).astype(dtype), dw_IO, None


def split_scales(scale_GO: jax.Array, largest_code: jax.Array | int) -> tuple[jax.Array, jax.Array]:
    """Factors that keep the codes within int8, and a scale for each output. Their product is `scale_GO`."""
    top = jnp.maximum(127 // jnp.maximum(largest_code, 2), 1)
    scale_1O = jnp.maximum(abs(scale_GO).max(0, keepdims=True), MIN_GRADIENT) / top
    return scale_GO / scale_1O, scale_1O


def without_groups(weights: Quantized) -> Quantized:
    """Rounded again, for the int8 backward pass: it sums over the outputs, so it can take only a scale for each."""
    if weights.groups == 1:
        return weights
    factors_GO, scale_1O = split_scales(weights.scale, abs(weights.codes.astype(jnp.int32)).max())
    return Quantized(jnp.round(Quantized(weights.codes, factors_GO).dequantize()).astype(jnp.int8), scale_1O)


def _round_for_short_sums(dy_OT: jax.Array) -> Quantized:
    """Codes so small that AVX2 can add sixteen of their products in 16 bits. That keeps about what float8 does.

    The sixteen are every other pair of 32 tokens. Their positive codes add up to at most 128, and so do the negative
    ones: 120, and up to a half for each rounding.
    """
    sixteens = dy_OT.reshape(len(dy_OT), -1, 8, 2, 2)
    larger_side = (abs(sixteens).sum((2, 4)) + abs(sixteens.sum((2, 4)))) / 2
    peak_O1 = jnp.maximum(larger_side.max((1, 2)), MIN_GRADIENT)[:, None]
    return Quantized(jnp.round(dy_OT * (120 / peak_O1)).astype(jnp.int8), peak_O1 / 120)


def _all_int8_backward(
    round_columns: Callable[[jax.Array], Quantized], residuals: Operands, dy_TO: jax.Array
) -> tuple[jax.Array, jax.Array, None]:
    """Rounds the output's gradient twice: with a scale for each token, and for each column of a group of tokens."""
    tokens, weights = residuals[0], without_groups(residuals[1])
    by_token = quantize_activations(dy_TO * weights.scale, min_peak=MIN_GRADIENT)
    dx_TI = jnp.einsum("to,io->ti", by_token.codes, weights.codes, preferred_element_type=jnp.int32) * by_token.scale

    def add_group(dw_IO: jax.Array, group: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        by_column = round_columns(group[1].T)
        sums_IO = jnp.einsum("ti,ot->io", group[0], by_column.codes, preferred_element_type=jnp.int32)
        return dw_IO + sums_IO * by_column.scale.T, None

    def grouped(x: jax.Array) -> jax.Array:
        return jnp.pad(x, ((0, -len(x) % GROUP_TOKENS), (0, 0))).reshape(-1, GROUP_TOKENS, x.shape[1])

    groups = grouped(tokens.codes), grouped(dy_TO * tokens.scale)
    dw_IO, _ = jax.lax.scan(add_group, jnp.zeros(weights.codes.shape, jnp.float32), groups)
    return dx_TI.astype(dy_TO.dtype), dw_IO, None


def _int8_matmul(backward: Callable[..., Any]) -> Matmul:
    """int8 x int8 -> int32, keeping only int8 codes and scales for the backward pass."""
    matmul = jax.custom_vjp(lambda *operands: _int8_forward(*operands)[0])
    matmul.defvjp(_int8_forward, backward)
    return matmul


MATMULS: dict[str, Matmul] = {
    "fake": fake_matmul,
    "int8": _int8_matmul(_int8_backward),
    "all_int8": _int8_matmul(partial(_all_int8_backward, partial(quantize_activations, min_peak=MIN_GRADIENT))),
    "all_int8_short_sums": _int8_matmul(partial(_all_int8_backward, _round_for_short_sums)),
}


def ternary_matmul(
    x: jax.Array, kernel: jax.Array | None, weights: Quantized | None = None, path: str = "int8", bits: int | None = 8
) -> jax.Array:
    """`x @ kernel` with both sides quantized, for `x` of any rank. With `bits` None, `x` stays as it is.

    Pass `weights` to reuse a quantization of `kernel`, or in its place when no gradient is needed.
    """
    if path not in MATMULS:
        raise ValueError(f"The matmul path must be one of {', '.join(MATMULS)}, not {path!r}.")
    if weights is None:
        if kernel is None:
            raise ValueError("ternary_matmul needs a kernel or its quantized weights.")
        weights = quantize_weights(kernel)
    if weights.codes.dtype != jnp.int8:  # A quantizer's soft codes.
        path = "fake"
    sink = jnp.zeros(weights.codes.shape, jnp.float32) if kernel is None else kernel.astype(jnp.float32)
    x_TI = x.reshape(-1, x.shape[-1])
    y = (
        MATMULS[path](x_TI, sink, (quantize_activations(x_TI, bits), weights))
        if bits
        else _float_matmul(x_TI, sink, weights)
    )
    return y.reshape(*x.shape[:-1], y.shape[-1])
