"""The pieces of `plain.py` as Pallas kernels for Triton, which read their operands once. A CPU interprets them."""

import importlib.util
import math
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct as Shape
from jax.experimental import pallas as pl

from bitnet_jax.ops.gpu import plain
from bitnet_jax.ops.gpu.plain import Fusion
from bitnet_jax.quant import Packed, Quantized
from bitnet_jax.quant.packing import PANEL_OUTPUTS, WORD_INPUTS
from bitnet_jax.quant.quantizers import MIN_SCALE

# JAX 0.11 deprecated Pallas's Triton back end, and 0.12.2 removed it. Its interpreter is still there.
warnings.filterwarnings("ignore", ".*(Pallas.*Triton|pallas.triton)", DeprecationWarning)
MODULE = "jax.experimental.pallas.triton"
triton: Any = importlib.import_module(MODULE) if importlib.util.find_spec(MODULE) else None


def _launch(
    kernel: Callable[..., None], results: Any, grid: Any, *operands: Any, warps: int = 4, stages: int = 1, **specs: Any
) -> Any:
    """The kernel's first argument says whether it is being interpreted."""

    def call(interpret: bool) -> Any:
        options = None if interpret else triton.CompilerParams(num_warps=warps, num_stages=stages)
        body = partial(kernel, interpret)
        return pl.pallas_call(
            body, results, grid=grid, name=kernel.__name__, interpret=interpret, compiler_params=options, **specs
        )

    return jax.lax.platform_dependent(*operands, cuda=call(interpret=triton is None), default=call(interpret=True))


def _spans(width: int) -> list[Any]:
    """Triton's blocks are powers of two, so a row is read in such pieces: 576 as 512 and 64."""
    return [pl.ds(width >> bit + 1 << bit + 1, 1 << bit) for bit in range(width.bit_length()) if width >> bit & 1]


def _row_blocks(how: Fusion, x_TI: jax.Array) -> tuple[int, int, int]:
    """The width after gating, the rows that a program holds at once, and its warps."""
    width = x_TI.shape[1] // (2 if how.activation else 1)
    rows = math.gcd(len(x_TI), 4 if width <= 1024 else 2 if width <= 2048 else 1)
    return width, rows, 4 if width <= 4096 else 8


def _read_rows(how: Fusion, x_ref: Any, gain_ref: Any, rows: Any, width: int) -> tuple[list[Any], Any]:
    """For each span the inputs, their gated product and the gain. And each row's factor in the norm."""
    parts = []
    for span in _spans(width):
        inputs = [
            x_ref[rows, pl.ds(start + span.start, span.size)].astype(jnp.float32)
            for start in range(0, x_ref.shape[1], width)
        ]
        gated = plain.activate(how.activation, inputs[0]) * inputs[1] if how.activation else inputs[0]
        parts.append((inputs, gated, 1.0 if gain_ref is None else gain_ref[span][None]))
    squares: Any = sum((gated * gated).sum(1)[:, None] for _, gated, _ in parts)
    # Without a norm the factor is 1, or NaN if the row holds one: rounding must not hide that.
    return parts, 1 + 0 * squares if gain_ref is None else jax.lax.rsqrt(squares / width + how.eps)


def _rounded(how: Fusion, parts: list[Any], factor: Any) -> tuple[list[Any], Any]:
    """The normed rows as codes and a scale, or as they are."""
    values = [gated * gain for _, gated, gain in parts]
    if not how.bits:
        return values, factor
    peak, top = jnp.float32(MIN_SCALE), 2 ** (how.bits - 1) - 1
    for value in values:
        peak = jnp.maximum(peak, jnp.abs(value).max(1)[:, None] * factor)
    return [jnp.floor(value * (factor * top / peak) + 0.5) for value in values], peak / top + 0 * factor


def prepare(how: Fusion, x_TI: jax.Array, gain: jax.Array | None) -> Any:
    width, count, warps = _row_blocks(how, x_TI)

    def norm_and_quantize(_: bool, x_ref: Any, gain_ref: Any, h_ref: Any, scale_ref: Any) -> None:
        rows = pl.ds(pl.program_id(0) * count, count)
        values, scale = _rounded(how, *_read_rows(how, x_ref, gain_ref, rows, width))
        for value, span in zip(values, _spans(width), strict=True):
            h_ref[rows, span] = (value if how.bits else value * scale).astype(h_ref.dtype)
        scale_ref[rows, :] = scale

    results = Shape((len(x_TI), width), jnp.int8 if how.bits else how.dtype), Shape((len(x_TI), 1), jnp.float32)
    h_TI, scale_T1 = _launch(norm_and_quantize, results, (len(x_TI) // count,), x_TI, gain, warps=warps)
    return (Quantized(h_TI, scale_T1), None) if how.bits else (None, h_TI)


def prepare_backward(how: Fusion, x_TI: jax.Array, gain: jax.Array | None, dh_TI: jax.Array) -> Any:
    """Each program sums the gain's gradient over its own rows, so the result doesn't depend on their order."""
    width, count, warps = _row_blocks(how, x_TI)
    turns = math.gcd(len(x_TI) // count, 16 * (2 if width > 2048 else 1) // count or 1)
    programs = len(x_TI) // count // turns

    def norm_backward(
        _: bool, x_ref: Any, gain_ref: Any, dh_ref: Any, dx_ref: Any, d_gain_ref: Any, h_ref: Any
    ) -> None:
        program, spans = pl.program_id(0), _spans(width)

        def add_rows(turn: jax.Array, d_gains: list[Any]) -> list[Any]:
            rows = pl.ds((program * turns + turn) * count, count)
            parts, factor = _read_rows(how, x_ref, gain_ref, rows, width)
            values, scale = _rounded(how, parts, factor)
            for value, span in zip(values, spans, strict=True):
                h_ref[rows, span] = (value * scale).astype(h_ref.dtype)
            dhs = [dh_ref[rows, span].astype(jnp.float32) for span in spans]
            along: Any = sum((gated * gain * dh).sum(1) for (_, gated, gain), dh in zip(parts, dhs, strict=True))
            along = 0 if gain_ref is None else along[:, None] * factor * factor / width
            for (inputs, gated, gain), dh, span in zip(parts, dhs, spans, strict=True):
                for index, dx in enumerate(_through_gate(how, inputs, (dh * gain - gated * along) * factor)):
                    dx_ref[rows, pl.ds(index * width + span.start, span.size)] = dx.astype(dx_ref.dtype)
            return [total + dh * part[1] * factor for total, dh, part in zip(d_gains, dhs, parts, strict=True)]

        totals = jax.lax.fori_loop(0, turns, add_rows, [jnp.zeros((count, span.size)) for span in spans])
        for total, span in zip(totals, spans, strict=True):
            d_gain_ref[program, span] = total.sum(0)

    results = Shape(x_TI.shape, x_TI.dtype), Shape((programs, width), jnp.float32), Shape(dh_TI.shape, how.dtype)
    dx_TI, d_gains, h_TI = _launch(
        norm_backward, results, (programs,), x_TI, gain, dh_TI, warps=warps * (1 + (width > 4096))
    )
    return dx_TI, None if gain is None else d_gains.sum(0), h_TI


def _through_gate(how: Fusion, inputs: list[Any], d_gated: Any) -> list[Any]:
    if not how.activation:
        return [d_gated]
    gate, up = inputs
    sigmoid = 1 / (1 + jnp.exp(-jnp.maximum(gate, -40)))
    slope = sigmoid * (1 + gate * (1 - sigmoid)) if how.activation == "silu" else 2 * jnp.maximum(gate, 0)
    return [d_gated * up * slope, d_gated * plain.activate(how.activation, gate)]


def matmul(how: Fusion, h_TI: Any, floats_TI: jax.Array | None, w_IO: Any) -> jax.Array:
    """int8 by int8, scaled as it is written."""
    if not how.bits or w_IO.groups > 1:
        return plain.matmul(how, h_TI, floats_TI, w_IO)
    (tokens, inputs), outputs = h_TI.codes.shape, w_IO.codes.shape[1]
    rows, columns, depth = (math.gcd(size, 128) for size in (tokens, outputs, inputs))
    if min(rows, columns, depth) < 32:  # Too small for the tensor cores.
        return plain.matmul(how, h_TI, floats_TI, w_IO)

    def int8_matmul(_: bool, h_ref: Any, h_scale_ref: Any, w_ref: Any, w_scale_ref: Any, y_ref: Any) -> None:
        def add_block(index: jax.Array, sums: jax.Array) -> jax.Array:
            span = pl.ds(index * depth, depth)
            return sums + jnp.einsum("ti,oi->to", h_ref[:, span], w_ref[:, span], preferred_element_type=jnp.int32)

        sums = jax.lax.fori_loop(0, inputs // depth, add_block, jnp.zeros((rows, columns), jnp.int32))
        y_ref[...] = (sums.astype(jnp.float32) * h_scale_ref[...] * w_scale_ref[...]).astype(y_ref.dtype)

    # A group of row blocks runs together, so that it and the weights stay in the L2 cache.
    group = math.gcd(tokens // rows, 8)
    in_specs = [
        pl.BlockSpec((rows, inputs), lambda member, column, first: (first * group + member, 0)),
        pl.BlockSpec((rows, 1), lambda member, column, first: (first * group + member, 0)),
        pl.BlockSpec((columns, inputs), lambda member, column, first: (column, 0)),
        pl.BlockSpec((1, columns), lambda member, column, first: (0, column)),
    ]
    out_specs = pl.BlockSpec((rows, columns), lambda member, column, first: (first * group + member, column))
    grid, result = (group, outputs // columns, tokens // rows // group), Shape((tokens, outputs), how.result_dtype)
    operands = *h_TI, w_IO.codes.T, w_IO.scale
    return _launch(int8_matmul, result, grid, *operands, stages=3, in_specs=in_specs, out_specs=out_specs)


def packed_matmul(how: Fusion, h_TI: Quantized, weights: Packed) -> jax.Array:
    """A shift and a mask give four of a word's weights as bytes, which one instruction multiplies by four codes."""
    (tokens, inputs), outputs, count = h_TI.codes.shape, weights.outputs, 8
    if inputs % WORD_INPUTS or outputs % PANEL_OUTPUTS or weights.groups > 1 or not how.bits:
        return plain.packed_matmul(how, h_TI, weights)

    def packed_sums(
        interpret: bool, h_ref: Any, h_scale_ref: Any, words_ref: Any, w_scale_ref: Any, y_ref: Any
    ) -> None:
        token, first, sums = pl.program_id(0), pl.program_id(1) * count, jnp.zeros(count, jnp.int32)
        for span in _spans(inputs // WORD_INPUTS):
            words = words_ref[jax.lax.div(first, PANEL_OUTPUTS), span, pl.ds(jax.lax.rem(first, PANEL_OUTPUTS), count)]
            partial_sums = jnp.zeros(words.shape, jnp.int32)
            for quad in range(4):
                # A field is its code + 1. Adding 127 and flipping the top bit takes 1 from each byte, with no borrow.
                codes = ((words >> 2 * quad & 0x03030303) + 0x7F7F7F7F) ^ -0x7F7F7F80
                four_inputs = jnp.broadcast_to(h_ref[token, span, quad][:, None], words.shape)
                partial_sums = _dot_bytes(interpret, codes, four_inputs, partial_sums)
            sums += partial_sums.sum(0)
        own = pl.ds(first, count)
        y_ref[token, own] = (sums * h_scale_ref[token, 0] * w_scale_ref[own]).astype(y_ref.dtype)

    quads = jax.lax.bitcast_convert_type(h_TI.codes.reshape(tokens, -1, 4, 4), jnp.int32)
    operands = quads, h_TI.scale, weights.words.view(jnp.int32), weights.scale_O
    return _launch(packed_sums, Shape((tokens, outputs), how.result_dtype), (tokens, outputs // count), *operands)


def _dot_bytes(interpret: bool, left: Any, right: Any, sums: Any) -> Any:
    if interpret:
        return sums + sum((left << shift >> 24) * (right << shift >> 24) for shift in (0, 8, 16, 24))
    shapes = [Shape(sums.shape, jnp.int32)]
    return triton.elementwise_inline_asm(
        "dp4a.s32.s32 $0, $1, $2, $3;",
        args=[left, right, sums],
        constraints="=r,r,r,r",
        pack=1,
        result_shape_dtypes=shapes,
    )[0]
