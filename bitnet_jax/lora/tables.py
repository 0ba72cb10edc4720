"""The frozen embedding and head, which stay on the device: packed, or as bfloat16 bits, where that loses nothing."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bitnet_jax.lora.streaming.layout import page_aligned
from bitnet_jax.model import Tree
from bitnet_jax.model.tensors import Tensor
from bitnet_jax.ops.interface import Table
from bitnet_jax.quant.products import times_transposed
from bitnet_jax.weights.stored import StoredModel, row_ranges
from bitnet_jax.weights.variables import outer_variables, packed_table

MAX_WIDENED_VALUES = 1 << 22


class FrozenTable(NamedTuple):
    """float32, or uint16 for bfloat16's bits: XLA's CPU code would widen a whole bfloat16 table to use a few rows."""

    values_VD: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values_VD.shape

    def rows(self, indices: jax.Array) -> jax.Array:
        return _widen(self.values_VD[indices])

    def multiply(self, x: jax.Array) -> jax.Array:
        """A few rows at a time, in the backward pass too, so that the table is never widened whole."""
        vocab_size, width = self.shape
        size = min(max(MAX_WIDENED_VALUES // width, 1), vocab_size)

        @jax.checkpoint
        def with_rows(x: jax.Array, start: jax.Array) -> jax.Array:
            return times_transposed(x, _widen(jax.lax.dynamic_slice_in_dim(self.values_VD, start, size)))

        # The last slice is moved back to fit, so it overlaps the one before.
        pieces = jax.lax.map(lambda start: with_rows(x, start), jnp.arange(0, vocab_size, size))
        whole = jnp.moveaxis(pieces[:-1], 0, -2).reshape(*x.shape[:-1], (len(pieces) - 1) * size)
        return jnp.concatenate([whole, pieces[-1, ..., -vocab_size % size :]], axis=-1)


def load_tables(stored: StoredModel, sharding: jax.sharding.Sharding) -> Tree:
    """The variables of the model without its blocks."""

    def table(tensor: Tensor) -> Table:
        name = tensor.name
        held = packed_table(stored, name) if stored.table_group else FrozenTable(_read_table(stored, name))
        return jax.block_until_ready(jax.device_put(held, sharding))

    variables = outer_variables(stored.config, stored.vocab_size, lambda tensor: stored.gain(None, tensor.name), table)
    return jax.device_put(variables, sharding)


def _read_table(stored: StoredModel, name: str) -> np.ndarray:
    ranges = list(row_ranges(stored.vocab_size))

    def bits(rows: slice) -> np.ndarray:
        return np.ascontiguousarray(stored.table(name, rows), np.float32).view(np.uint32)

    is_narrow = not any((bits(rows) & 0xFFFF).any() for rows in ranges)
    dtype = np.dtype(np.uint16 if is_narrow else np.float32)
    table = page_aligned(stored.vocab_size * stored.config.width * dtype.itemsize).view(dtype)
    table = table.reshape(stored.vocab_size, -1)
    for rows in ranges:
        table[rows] = bits(rows) >> 16 if is_narrow else bits(rows).view(np.float32)
    return table


def _widen(rows: jax.Array) -> jax.Array:
    return rows if rows.dtype == jnp.float32 else jax.lax.bitcast_convert_type(jnp.uint32(rows) << 16, jnp.float32)
