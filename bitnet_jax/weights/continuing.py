"""A stored model's projections as the start of more training."""

import logging
from typing import Any

import numpy as np

from bitnet_jax.config import ModelConfig
from bitnet_jax.config.schema import QUANTIZATION_SETTINGS
from bitnet_jax.model.quantizing import quantized_names
from bitnet_jax.quant import Quantizer
from bitnet_jax.weights.latent import effective_weights, from_latent, latent_weights
from bitnet_jax.weights.stored import StoredModel

log = logging.getLogger(__name__)

_NOTABLE_CHANGE = 1e-3


def inherited_quantization(source: ModelConfig, given: dict[str, Any]) -> dict[str, Any]:
    """The source's settings, but for those that the `given` ones would leave without a use."""
    settings = {name: getattr(source, name) for name in QUANTIZATION_SETTINGS}
    if given.get("model.weights") == "float":
        return {name: getattr(ModelConfig, name) for name in settings}
    if given.get("model.per_channel") or given.get("model.scale_group"):
        settings |= {"per_channel": False, "scale_group": None}
    is_same = given.get("model.quantizer", source.quantizer) == source.quantizer
    return settings if is_same else settings | {"quantizer_options": ()}


def first_weights(source: StoredModel, config: ModelConfig, layer: int, name: str) -> np.ndarray:
    projection = source.projection(layer, name)
    if config.is_float(layer, name):  # A ternary model's latent weights, used as they are, would be another model.
        return effective_weights(projection)
    latent = latent_weights(projection)
    is_first = name == quantized_names(config)[0] and all(map(config.is_float, range(layer)))
    if is_first and projection.latent is None:
        before, after = map(effective_weights, (projection, from_latent(latent, Quantizer.of(config))))
        if (change := np.linalg.norm(after - before) / np.maximum(np.linalg.norm(before), 1e-30)) > _NOTABLE_CHANGE:
            log.warning(
                "The source holds only codes and scales, and this run's quantizer doesn't find the same ones again: "
                "the first projection changes by %.2g%%.",
                100 * change,
            )
    return latent


def shares_learned(source: ModelConfig, config: ModelConfig, name: str) -> bool:
    """Whether what the source's quantizer learned for a projection also suits this run's."""
    ours, theirs = (Quantizer(each.quantizer, each.per_channel, each.scale_group) for each in (config, source))
    return ours == theirs and name in quantized_names(source)
