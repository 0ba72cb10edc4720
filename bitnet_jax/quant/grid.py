"""Which codes a quantizer gives, found by trying it. One that has no usable final form is refused here."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bitnet_jax.config import ModelConfig
from bitnet_jax.errors import InputError
from bitnet_jax.quant.interface import Quantizer

_PROBE_WIDTH = 256


class Grid(NamedTuple):
    lowest: int
    highest: int

    @staticmethod
    def of(codes: Any) -> "Grid":
        return Grid(int(np.min(codes)), int(np.max(codes)))

    def within(self, other: "Grid") -> bool:
        return other.lowest <= self.lowest and self.highest <= other.highest

    def __str__(self) -> str:
        return f"codes from {self.lowest} to {self.highest}"


TERNARY, FOUR_BITS, EIGHT_BITS = Grid(-1, 1), Grid(-8, 7), Grid(-128, 127)


def grid_of(config: ModelConfig) -> Grid:
    """Weights could still bring out a code that the trial didn't, so whatever packs them checks them again."""
    quantizer, width = Quantizer.of(config), min(config.width, _PROBE_WIDTH)
    inputs = width + -width % (config.scale_group or 1)
    heavy_tailed_IO = np.float32(np.random.default_rng(0).standard_t(3, (inputs, width)) / 50)
    codes, is_finite, has_gradient = jax.device_get(_try(quantizer, heavy_tailed_IO))
    problem = None
    if not is_finite:
        problem = "gives NaN or infinity, in its values or its gradient. Keep every divisor above 0, at any progress."
    elif (codes != np.rint(codes)).any():
        problem = "has no final form that could be stored. Its codes must be whole numbers"
        problem += " once progress is 1." if quantizer.sees_progress else ", unless it takes `progress`."
    elif not Grid.of(codes).within(EIGHT_BITS):
        problem = f"gives {Grid.of(codes)}. Clip them to 8 bits: from -128 to 127."
    elif not has_gradient:
        problem = "gives float codes with no gradient. Return them as int8, or pass them through straight_through."
    if problem:
        raise InputError(f"The quantizer {config.quantizer} {problem}")
    return Grid.of(codes)


@partial(jax.jit, static_argnums=0)
def _try(quantizer: Quantizer, w_IO: jax.Array) -> Any:
    learned = quantizer.init(w_IO, jax.random.key(0))
    # Training can take the weights far from where a learned scale began.
    finals = jax.vmap(lambda factor: quantizer(factor * w_IO, learned))(jnp.array([1, 100, 0.01]))
    slopes = jnp.ones(())
    if finals.codes.dtype != jnp.int8:
        slope = jax.grad(lambda w_IO, progress: quantizer(w_IO, learned, progress).codes.sum())
        slopes = jax.vmap(slope, (None, 0))(w_IO, jnp.array([0, 0.5, 0.999]))
    return finals.codes, jnp.stack([jnp.isfinite(x).all() for x in (*finals, slopes)]).all(), slopes.any()
