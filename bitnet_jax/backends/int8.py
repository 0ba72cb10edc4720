"""The ternary matmul in integers, with a backward pass that keeps only int8 codes.

Each path takes `x`, the latent `kernel`, and their quantized forms. The floats only receive the gradients. The result
has the dtype of `x`, which is also the precision of the backward pass.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from bitnet_jax.core.quant import Quantized, einsum32, quantize_activations

GROUP_TOKENS = 256
MIN_GRADIENT = 1e-30

Operands = tuple[Quantized, Quantized]


def _int8_forward(x_TI: jax.Array, kernel_IO: jax.Array, quantized: Operands) -> tuple[jax.Array, Operands]:
    tokens, weights = quantized
    if weights.groups > 1:  # XLA would write each group's integer sums to memory.
        floats = (each.dequantize().astype(x_TI.dtype) for each in quantized)
        return einsum32("ti,io->to", *floats).astype(x_TI.dtype), quantized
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


def _int8_matmul(backward: Callable[..., Any]) -> Any:
    matmul = jax.custom_vjp(lambda *operands: _int8_forward(*operands)[0])
    matmul.defvjp(_int8_forward, backward)
    return matmul


PATHS = {
    "int8": _int8_matmul(_int8_backward),
    "all_int8": _int8_matmul(partial(_all_int8_backward, partial(quantize_activations, min_peak=MIN_GRADIENT))),
    "all_int8_short_sums": _int8_matmul(partial(_all_int8_backward, _round_for_short_sums)),
}


def integer_matmul(path: str, x: jax.Array, kernel: Any, weights: Quantized, bits: int = 8) -> jax.Array:
    """`quant.ternary_matmul` on one of the PATHS."""
    sink = jnp.zeros(weights.codes.shape, jnp.float32) if kernel is None else kernel.astype(jnp.float32)
    x_TI = x.reshape(-1, x.shape[-1])
    return PATHS[path](x_TI, sink, (quantize_activations(x_TI, bits), weights)).reshape(*x.shape[:-1], -1)
