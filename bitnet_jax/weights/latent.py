"""Between a projection's two forms, in NumPy: latent floats, and ternary codes with a scale."""

from typing import Any

import jax
import numpy as np

from bitnet_jax.ops import reference
from bitnet_jax.quant import Quantized
from bitnet_jax.weights.stored import Projection

_quantize = jax.jit(reference.quantize, static_argnums=(1, 2))
# Well above what a float32 mean differs by from one library to the next.
_THRESHOLD_MARGIN = 4e-6


def from_latent(
    latent_IO: np.ndarray, weights: str, quantizer: str = "absmean", per_channel: bool = False
) -> Projection:
    ternary = jax.device_get(_quantize(latent_IO, quantizer, per_channel)) if weights == "ternary" else None
    return Projection(latent_IO, ternary)


def from_codes(codes_IO: np.ndarray, scale: float) -> Projection:
    codes: Any = codes_IO if scale > 0 else codes_IO * np.int8(np.sign(scale))
    magnitude: Any = np.full((1, 1), abs(scale), np.float32)
    return Projection(None, Quantized(codes, magnitude))


def codes_and_scale(projection: Projection) -> tuple[np.ndarray, float]:
    assert projection.ternary is not None
    return np.asarray(projection.ternary.codes, np.int8), np.asarray(projection.ternary.scale).item()


def effective_weights(projection: Projection) -> np.ndarray:
    """What the forward pass multiplies by."""
    if projection.ternary is None:
        return np.asarray(projection.latent, np.float32)
    return np.asarray(projection.ternary.codes) * np.asarray(projection.ternary.scale, np.float32)


def latent_weights(projection: Projection) -> np.ndarray:
    """Floats that quantize to the projection's codes and scale."""
    if projection.latent is not None:
        return np.asarray(projection.latent, np.float32)
    # The scale is a mean that counts the zeros too, so codes x scale would come back with a smaller one.
    codes, scale = codes_and_scale(projection)
    return codes * np.float32(scale * codes.size / max(int(np.count_nonzero(codes)), 1))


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
