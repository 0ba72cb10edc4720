"""Adapters folded into their base's weights. In a quantized base, rounding loses most of a small change."""

import dataclasses
import logging
from collections.abc import Iterable
from typing import Any

import numpy as np

from bitnet_jax.lora.adapters import as_pairs
from bitnet_jax.quant import Quantized
from bitnet_jax.quant.grid import grid_of
from bitnet_jax.weights.latent import by_scale, effective_weights
from bitnet_jax.weights.stored import Projection, StoredModel

log = logging.getLogger(__name__)


def merged(model: StoredModel) -> StoredModel:
    """A quantized weight goes to the nearest point of its matrix's grid, with a warning of how much that loses."""
    adapters = model.adapters
    assert adapters
    pairs, grid = as_pairs(adapters.params), grid_of(model.config)

    def merge(layer: int, name: str) -> tuple[Projection, np.ndarray, np.ndarray]:
        """With the change that was wanted, and what rounding left of it."""
        base = model.projection(layer, name)
        weights = effective_weights(base)
        wanted = pairs[name][0][layer] @ pairs[name][1][layer] * np.float32(adapters.lora.scale)
        result = Projection(weights + wanted, None)
        if base.ternary is not None:
            scale: Any = np.asarray(base.ternary.scale)
            steps = by_scale(weights + wanted, scale.shape) / np.where(scale == 0, np.inf, scale)[:, None]
            codes: Any = np.clip(np.rint(steps), *grid).astype(np.int8).reshape(weights.shape)
            result = Projection(None, Quantized(codes, scale))
        return result, wanted, effective_weights(result) - weights

    if model.config.weights == "ternary" and set(pairs) - set(model.config.float_projections):
        _warn_of_loss(merge(layer, name)[1:] for layer in range(model.config.layers) for name in pairs)

    def projection(layer: int, name: str) -> Projection:
        return merge(layer, name)[0] if name in pairs else model.projection(layer, name)

    return dataclasses.replace(model, projection=projection, adapters=None, stamp=None, packed=None)


def _warn_of_loss(changes: Iterable[tuple[np.ndarray, np.ndarray]]) -> None:
    error = size = 0.0
    for wanted, made in changes:
        error, size = error + float(np.square(made - wanted).sum()), size + float(np.square(wanted).sum())
    log.warning(
        "Merging is lossy: the rounding error is %.0f%% of the size of the adapters' change. Evaluate the result.",
        100 * (error / size) ** 0.5 if size else 0,
    )
