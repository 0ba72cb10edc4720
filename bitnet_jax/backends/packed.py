"""Frozen weights: projections that are packed or a row for each output, and a compact embedding and head."""

import math
from collections.abc import Callable, Iterable
from functools import reduce
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bitnet_jax.backends.grid import Grid
from bitnet_jax.core.quant import Quantized, einsum32

MAX_WIDENED_VALUES = 1 << 22
PANEL_OUTPUTS = 32
WORD_INPUTS = 16
# Where a word holds each of its inputs: one shift and one mask give four neighbours, a byte each.
SHIFTS = np.array([2 * (index // 4) + 8 * (index % 4) for index in range(WORD_INPUTS)], np.uint32)
_FIELD = Grid(-1, 2)
_BASE_3_PLACES = np.uint32(3 ** np.arange(10)).reshape(5, 1, 2).repeat(2, axis=1)


class Packed(NamedTuple):
    """uint32 words [outputs / 32, inputs / 16, 32] of code + 1, padded with code 0.

    The scales are [outputs], or [groups, outputs].
    """

    words: jax.Array
    scale_O: jax.Array

    @property
    def outputs(self) -> int:
        return self.scale_O.shape[-1]

    @property
    def groups(self) -> int:
        return self.scale_O.size // self.outputs

    def unpack(self, inputs: int) -> Quantized:
        fields = (self.words[:, :, None, :] >> SHIFTS[:, None]) & 3
        codes_IO = fields.astype(jnp.int8).transpose(1, 2, 0, 3).reshape(self.words.shape[1] * WORD_INPUTS, -1) - 1
        return Quantized(codes_IO[:inputs, : self.outputs], self.scale_O.reshape(-1, self.outputs).astype(jnp.float32))


class Base3(Packed):
    """Five ternary weights to a byte, with a scale for each output. A word holds 20 inputs; see csrc/packed.h."""

    def unpack(self, inputs: int) -> Quantized:
        halves = jnp.stack([self.words & 0xFFFF, self.words >> 16], axis=2)[:, :, None, :, None]
        digits = (halves * _BASE_3_PLACES[..., None] & 0xFFFF) * 3 >> 16
        codes_IO = jnp.moveaxis(jnp.int8(digits), 0, -2).reshape(self.words.shape[1] * _BASE_3_PLACES.size, -1) - 1
        return Quantized(codes_IO[:inputs, : self.outputs], self.scale_O[None])


def words_shape(inputs: int, outputs: int) -> tuple[int, int, int]:
    return -(-outputs // PANEL_OUTPUTS), -(-inputs // WORD_INPUTS), PANEL_OUTPUTS


def fits_two_bits(grid: Grid) -> bool:
    return grid.within(_FIELD) or Grid(-grid.highest, -grid.lowest).within(_FIELD)


def pack(weights: Quantized) -> Packed:
    """Runs in NumPy, so that loading a model compiles nothing."""
    if not fits_two_bits(grid := Grid.of(weights.codes)):
        raise ValueError(f"Two bits can't hold {grid}.")
    if not grid.within(_FIELD):  # Codes from -2 to 1 are held as their negatives.
        weights = Quantized(-weights.codes, -weights.scale)
    planes = _fields(weights, 4, 4)
    joined = planes[:, 0] | planes[:, 1] << 2 | planes[:, 2] << 4 | planes[:, 3] << 6
    return Packed(*_in_panels(sum(joined[:, byte].astype(np.uint32) << 8 * byte for byte in range(4)), weights))


def pack_base_3(weights: Quantized) -> Base3:
    digits = _fields(weights, 5, 2, 2)
    pairs = 3 * digits[:, :, :, 0] + digits[:, :, :, 1]
    numbers = reduce(lambda high, low: high * np.uint16(9) + low, pairs.swapaxes(0, 1))
    fractions = ((numbers.astype(np.uint32) << 16) + (3**10 - 1)) // 3**10  # Rounded up, so that no digit falls short.
    return Base3(*_in_panels(fractions[:, 0] | fractions[:, 1] << 16, weights))


def _fields(weights: Quantized, *word_shape: int) -> np.ndarray:
    """Code + 1 as [words, *word_shape, outputs], padded with code 0 to whole words and panels."""
    inputs, outputs = weights.codes.shape
    padded = np.ones((inputs + -inputs % math.prod(word_shape), outputs + -outputs % PANEL_OUTPUTS), np.uint8)
    np.add(weights.codes, 1, out=padded[:inputs, :outputs], casting="unsafe")
    return padded.reshape(-1, *word_shape, padded.shape[1])


def _in_panels(words_WO: Any, weights: Quantized) -> tuple[Any, Any]:
    scale = np.asarray(weights.scale, np.float32)
    scale = scale if weights.groups > 1 else np.broadcast_to(scale.reshape(-1), weights.codes.shape[1])
    return np.ascontiguousarray(words_WO.reshape(len(words_WO), -1, PANEL_OUTPUTS).swapaxes(0, 1)), scale.copy()


def per_matrix(convert: Callable[[Any], Any], weights: Any) -> Any:
    """For a projection that may have leading axes, such as one for experts."""
    if (first := jax.tree.leaves(weights)[0]).ndim == 2:
        return convert(weights)
    parts = (per_matrix(convert, jax.tree.map(itemgetter(index), weights)) for index in range(len(first)))
    return jax.tree.map(lambda *each: np.stack(each), *parts)


class Dense(NamedTuple):
    """float32, bfloat16 or int8 values [outputs, inputs], with a scale for each output."""

    values_OI: jax.Array
    scale_O: jax.Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values_OI.shape

    def rows(self, indices: jax.Array) -> jax.Array:
        values = self.values_OI
        if values.dtype == jnp.bfloat16:  # XLA's CPU code would widen the whole table first.
            picked = jax.lax.bitcast_convert_type(values, jnp.uint16)[indices]
            return jax.lax.bitcast_convert_type(picked, jnp.bfloat16) * self.scale_O[indices, None]
        return values[indices] * self.scale_O[indices, None]

    def multiply(self, x: jax.Array) -> jax.Array:
        values_OI = self.values_OI.astype(x.dtype)
        return einsum32("...i,oi->...o", x, values_OI) * self.scale_O


class FrozenTable(NamedTuple):
    """LoRA's. float32, or uint16 for bfloat16's bits: XLA's CPU code would widen a whole bfloat16 table."""

    values_VD: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values_VD.shape

    def rows(self, indices: jax.Array) -> jax.Array:
        rows = self.values_VD[indices]
        return rows if rows.dtype == jnp.float32 else jax.lax.bitcast_convert_type(jnp.uint32(rows) << 16, jnp.float32)


class PackedTable(NamedTuple):
    matrix: Packed
    """Its outputs are the rows of a ternary embedding or head."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.matrix.outputs, self.matrix.words.shape[1] * WORD_INPUTS

    def rows(self, indices: jax.Array) -> jax.Array:
        words, scale_GV = self.matrix.words, jnp.atleast_2d(self.matrix.scale_O)
        fields = words[indices // PANEL_OUTPUTS, :, indices % PANEL_OUTPUTS][..., None] >> SHIFTS & 3
        # Picked as bits, or XLA's CPU code would widen all of the scales first.
        scales = scale_GV.view(f"uint{8 * scale_GV.dtype.itemsize}")[:, indices].view(scale_GV.dtype)
        by_group = (jnp.float32(fields) - 1).reshape(*indices.shape, len(scale_GV), -1)
        return (by_group * jnp.moveaxis(scales, 0, -1)[..., None]).reshape(*indices.shape, -1)


def times_table(x: jax.Array, table: Any) -> jax.Array:
    """float32 `x @ table.T`. A compact table is widened a few rows at a time, in the backward pass too."""
    if hasattr(table, "dtype"):
        return _times_transposed(x, table)
    if isinstance(table, Dense):
        return table.multiply(x)
    vocab_size, width = table.shape
    size = min(max(MAX_WIDENED_VALUES // width, 1), vocab_size)

    @jax.checkpoint
    def with_rows(x: jax.Array, start: jax.Array) -> jax.Array:
        return _times_transposed(x, table.rows(jnp.minimum(start + jnp.arange(size), vocab_size - 1)))

    pieces = jax.lax.map(lambda start: with_rows(x, start), jnp.arange(0, vocab_size, size))
    return jnp.moveaxis(pieces, 0, -2).reshape(*x.shape[:-1], -1)[..., :vocab_size]


def _times_transposed(x: jax.Array, w_OI: jax.Array) -> jax.Array:
    """Both passes multiply in the precision of `x`, where JAX's own backward pass would widen."""
    return _forward(x, w_OI)[0] if x.dtype == jnp.float32 else _in_16_bits(x, w_OI)


def _forward(x: jax.Array, w_OI: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    return einsum32("...i,oi->...o", x, w_OI.astype(x.dtype)), (x, w_OI)


def _backward(operands: tuple[jax.Array, jax.Array], dy: jax.Array) -> tuple[jax.Array, jax.Array]:
    (x, w_OI), dy = operands, dy.astype(operands[0].dtype)
    dx = einsum32("...o,oi->...i", dy, w_OI.astype(x.dtype))
    return dx.astype(x.dtype), einsum32("...o,...i->oi", dy, x).astype(w_OI.dtype)


_in_16_bits = jax.custom_vjp(lambda x, w_OI: _forward(x, w_OI)[0])
_in_16_bits.defvjp(_forward, _backward)


def pack_table(pieces: Iterable[Any], shape: tuple[int, ...], group: int) -> PackedTable:
    """From a table's rows as floats, a multiple of 32 rows at a time. Each `group` neighbours share a scale."""
    vocab_size, width = shape
    words: Any = np.empty(words_shape(width, vocab_size), np.uint32)
    scale_GV: Any = np.empty((width // group, vocab_size), np.float32)
    start = 0
    for floats in pieces:
        values = floats.reshape(len(floats), -1, group)
        scales, codes = abs(values).max(-1, keepdims=True), np.sign(values)
        if not np.array_equal(codes * scales, values):
            raise ValueError(f"The table isn't ternary with a scale for each {group} values.")
        own = pack(Quantized(codes.astype(np.int8).reshape(floats.shape).T, scales[..., 0].T))
        words[start // PANEL_OUTPUTS :][: len(own.words)] = own.words
        scale_GV[:, start : start + len(floats)] = own.scale_O
        start += len(floats)
    return PackedTable(Packed(words, narrowed(scale_GV) if len(scale_GV) > 1 else scale_GV[0]))


def narrowed(scales: Any) -> Any:
    """In 16 bits, if that loses nothing."""
    with np.errstate(over="ignore"):
        candidates = [scales.astype(kind) for kind in (jnp.bfloat16, np.float16)]
    return next((each for each in candidates if np.array_equal(each.astype(np.float32), scales)), scales)
