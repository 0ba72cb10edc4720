"""Weights as inference holds them: those with up to four levels at two bits, the others a row for each output."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bitnet_jax.quant.grid import Grid
from bitnet_jax.quant.products import einsum32
from bitnet_jax.quant.quantizers import Quantized

PANEL_OUTPUTS = 32
WORD_INPUTS = 16
# Where a word holds each of its inputs: one shift and one mask give four neighbours, a byte each.
SHIFTS = np.array([2 * (index // 4) + 8 * (index % 4) for index in range(WORD_INPUTS)], np.uint32)
_FIELD = Grid(-1, 2)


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


def words_shape(inputs: int, outputs: int) -> tuple[int, int, int]:
    return -(-outputs // PANEL_OUTPUTS), -(-inputs // WORD_INPUTS), PANEL_OUTPUTS


def fits_two_bits(grid: Grid) -> bool:
    return grid.within(_FIELD) or Grid(-grid.highest, -grid.lowest).within(_FIELD)


def pack(weights: Quantized) -> Packed:
    """Runs in NumPy, so that loading a model compiles nothing."""
    (inputs, outputs), grid = weights.codes.shape, Grid.of(weights.codes)
    if not fits_two_bits(grid):
        raise ValueError(f"Two bits can't hold {grid}.")
    if not grid.within(_FIELD):  # Codes from -2 to 1 are held as their negatives.
        weights = Quantized(-weights.codes, -weights.scale)
    padded = np.ones((inputs + -inputs % WORD_INPUTS, outputs + -outputs % PANEL_OUTPUTS), np.uint8)
    np.add(weights.codes, 1, out=padded[:inputs, :outputs], casting="unsafe")
    planes = padded.reshape(-1, 4, 4, padded.shape[1])
    joined = planes[:, 0] | planes[:, 1] << 2 | planes[:, 2] << 4 | planes[:, 3] << 6
    words = sum(joined[:, byte].astype(np.uint32) << 8 * byte for byte in range(4))
    panels: Any = np.ascontiguousarray(np.reshape(words, (len(planes), -1, PANEL_OUTPUTS)).swapaxes(0, 1))
    scale: Any = np.asarray(weights.scale, np.float32)
    scale = scale if weights.groups > 1 else np.broadcast_to(scale.reshape(-1), outputs)
    return Packed(panels, scale.copy())


class Floats(NamedTuple):
    """A projection that stays float in a quantized model. Its activations aren't rounded either."""

    values_IO: jax.Array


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
