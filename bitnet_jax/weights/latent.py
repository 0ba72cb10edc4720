"""Between a projection's two forms, in NumPy: latent floats, and codes with their scales."""

import zlib
from typing import Any

import jax
import numpy as np

from bitnet_jax.backends.grid import TERNARY, Grid
from bitnet_jax.core.quant import Quantized, Quantizer
from bitnet_jax.weights.stored import Projection

_quantize = jax.jit(Quantizer.rounded, static_argnums=0)
# Well above what a float32 mean differs by from one library to the next.
_THRESHOLD_MARGIN = 4e-6
_SPREAD_MARGIN = 1e-4


def from_latent(latent_IO: np.ndarray, quantizer: Quantizer | None, learned: Any = None) -> Projection:
    """With no quantizer it stays float."""
    return Projection(latent_IO, jax.device_get(_quantize(quantizer, latent_IO, learned)) if quantizer else None)


def from_codes(codes_IO: np.ndarray, scale: float | np.ndarray) -> Projection:
    """`scale` is a number, or [groups, outputs], where there may be one group."""
    scales: Any = np.atleast_2d(np.asarray(scale, np.float32))
    codes: Any = codes_IO
    if scales.size == 1 and scales.item() <= 0:
        codes, scales = codes * np.sign(scales).astype(np.int8), abs(scales)
    return Projection(None, Quantized(codes, scales))


def codes_and_scale(projection: Projection) -> tuple[np.ndarray, float]:
    """Of a projection with one scale."""
    assert projection.ternary is not None
    return np.asarray(projection.ternary.codes, np.int8), np.asarray(projection.ternary.scale).item()


def effective_weights(projection: Projection) -> np.ndarray:
    """What the forward pass multiplies by."""
    if projection.ternary is None:
        return np.asarray(projection.latent, np.float32)
    return np.asarray(Quantized(*jax.device_get(projection.ternary)).dequantize(), np.float32)


def by_scale(values_IO: np.ndarray, scale_shape: tuple[int, ...]) -> np.ndarray:
    """As [groups, the weights that share a scale, outputs]. With one scale, there is one of each."""
    return values_IO.reshape(scale_shape[0], -1, scale_shape[1])


def latent_weights(projection: Projection) -> np.ndarray:
    """Floats that `absmean` takes to the projection's codes and scales. On other grids, its effective weights.

    They are spread over their bins as a trained model's are. From a bin's middle, no small update would flip a code.
    """
    if projection.latent is not None:
        return np.asarray(projection.latent, np.float32)
    assert projection.ternary is not None
    codes_IO, scale = map(np.asarray, projection.ternary)
    if codes_IO.ndim > 2:
        return np.stack([*map(latent_weights, projection.matrices)])
    if not Grid.of(codes_IO).within(TERNARY):
        return effective_weights(projection)
    codes = by_scale(codes_IO, scale.shape)
    rng, is_zero = np.random.default_rng(zlib.crc32(np.ascontiguousarray(codes_IO).data)), codes == 0
    # In units of the scale: a zero lies anywhere between the thresholds, and the others in a tail beyond.
    # An exponential tail puts as many weights near a threshold as training does.
    inside = (2 * rng.random(codes.shape, np.float32) - 1) * np.float32(0.5 - _SPREAD_MARGIN) * is_zero
    tail = (rng.standard_exponential(codes.shape, np.float32) + np.float32(_SPREAD_MARGIN)) * ~is_zero

    def total(values: np.ndarray) -> np.ndarray:
        return values.sum(axis=1, keepdims=True, dtype=np.float64)

    # The scale is the mean magnitude, so the tail is stretched until that mean is 1.
    nonzero = total(~is_zero)
    stretch = (codes.shape[1] - total(abs(inside)) - 0.5 * nonzero) / np.maximum(total(tail), _SPREAD_MARGIN)
    steps = inside * (nonzero > 0) + codes * (np.float32(0.5) + tail * stretch.astype(np.float32))
    return (steps * scale.astype(np.float32)[:, None]).reshape(codes_IO.shape)


def unambiguous_latent_weights(projection: Projection) -> np.ndarray:
    """With the few weights that lie on a rounding threshold moved just off it, so that any library finds our codes."""
    latent = latent_weights(projection)
    if projection.ternary is None:
        return latent
    codes, scale = codes_and_scale(projection)
    near = np.abs(np.abs(latent) - scale / 2) < _THRESHOLD_MARGIN * scale / 2
    moved = latent.copy()
    sides = np.where(codes[near] == 0, -1, 1)
    moved[near] = np.sign(latent[near]) * scale / 2 * (1 + _THRESHOLD_MARGIN * sides)
    return moved
