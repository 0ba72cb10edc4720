"""A ternary embedding or head, held at two bits a weight."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bitnet_jax.quant.packing import PANEL_OUTPUTS, SHIFTS, WORD_INPUTS, Packed, pack, words_shape
from bitnet_jax.quant.products import times_transposed
from bitnet_jax.quant.quantizers import Quantized

MAX_UNPACKED_VALUES = 1 << 22


class PackedTable(NamedTuple):
    matrix: Packed
    """Its outputs are the table's rows."""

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

    def multiply(self, x: jax.Array) -> jax.Array:
        """A few rows at a time, in the backward pass too, so that the table is never unpacked whole."""
        vocab_size, width = self.shape
        size = min(max(MAX_UNPACKED_VALUES // width, 1), vocab_size)

        @jax.checkpoint
        def with_rows(x: jax.Array, start: jax.Array) -> jax.Array:
            return times_transposed(x, self.rows(jnp.minimum(start + jnp.arange(size), vocab_size - 1)))

        pieces = jax.lax.map(lambda start: with_rows(x, start), jnp.arange(0, vocab_size, size))
        return jnp.moveaxis(pieces, 0, -2).reshape(*x.shape[:-1], -1)[..., :vocab_size]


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
