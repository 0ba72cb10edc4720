"""Adapters folded into their base's ternary weights. Rounding loses most of a small change."""

import dataclasses
import logging
from typing import Any

import numpy as np

from bitnet_jax.lora.adapters import as_pairs
from bitnet_jax.quant import Quantized
from bitnet_jax.quant.grid import grid_of
from bitnet_jax.weights.latent import by_scale, effective_weights
from bitnet_jax.weights.stored import Projection, StoredModel

log = logging.getLogger(__name__)


def merged(model: StoredModel) -> StoredModel:
    """Each weight goes to the nearest point of its matrix's grid. Says how much of the adapters that loses."""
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

    error = size = 0.0
    for layer in range(model.config.layers):
        for name in pairs:
            _, wanted, made = merge(layer, name)
            error, size = error + float(np.square(made - wanted).sum()), size + float(np.square(wanted).sum())
    log.warning(
        "Merging is lossy: the rounding error is %.0f%% of the size of the adapters' change. Evaluate the result.",
        100 * (error / size) ** 0.5 if size else 0,
    )

    def projection(layer: int, name: str) -> Projection:
        return merge(layer, name)[0] if name in pairs else model.projection(layer, name)

    return dataclasses.replace(model, projection=projection, adapters=None, stamp=None, packed=None)
