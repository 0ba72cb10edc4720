"""Adapters folded into their base's weights, and a base apart from its adapters."""

import dataclasses
from functools import partial
from typing import Any

import jax
import numpy as np

from bitnet_jax.backends.tensors import projection_shapes
from bitnet_jax.config import ModelConfig
from bitnet_jax.config.schema import QUANTIZATION_SETTINGS
from bitnet_jax.core.quant import Quantized, Quantizer
from bitnet_jax.lora import ternary
from bitnet_jax.lora.adapters import adapters_at, as_pairs, ternary_adapter
from bitnet_jax.weights.latent import effective_weights, from_latent, latent_weights
from bitnet_jax.weights.stored import Projection, StoredModel


def merged(model: StoredModel, all_floats: bool = False) -> StoredModel:
    """Each adapted projection becomes float: most of an adapter's change is far below a ternary weight's step."""
    assert model.adapters
    config, shapes = model.config, projection_shapes(model.config)
    changed = {name for name, (_, b_LRO) in as_pairs(model.adapters.params).items() if b_LRO.any()}
    floats = tuple(name for name in shapes if all_floats or name in (*changed, *config.float_projections))
    if config.weights == "float" or len(floats) == len(shapes):
        unquantized: Any = {name: getattr(ModelConfig, name) for name in QUANTIZATION_SETTINGS}
        config = dataclasses.replace(config, weights="float", **unquantized)
    else:
        config = dataclasses.replace(config, float_projections=floats)

    def projection(layer: int, name: str) -> Projection:
        base = model.projection(layer, name)
        if not config.is_float(layer, name):
            return base
        return Projection(effective_weights(base) + _change(model, layer, name), None)

    return _without_adapters(model, config=config, projection=projection)


def merged_ternary(model: StoredModel) -> StoredModel:
    """The model that adapters with `lora.ternary` computed. It is an ordinary ternary one."""
    assert model.adapters
    lora, params, _ = model.adapters

    def projection(layer: int, name: str) -> Projection:
        base = model.projection(layer, name)
        if name not in lora.targets:
            return base
        adapter = ternary_adapter(adapters_at(model.config, params, layer), name)
        return Projection(None, jax.device_get(_rounded(name, lora.scale, layer, base.ternary, adapter)))

    return _without_adapters(model, projection=projection, merged_adapters=model.adapters)


@partial(jax.jit, static_argnums=(0, 1))
def _rounded(*arguments: Any) -> Quantized:
    return ternary.adapted(*arguments)[0]


def merged_into_latent(model: StoredModel) -> StoredModel:
    """It stays on the base's grid, so only the part of the change that crosses a rounding threshold shows."""

    def projection(layer: int, name: str) -> Projection:
        latent_IO = latent_weights(model.projection(layer, name)) + _change(model, layer, name)
        return from_latent(latent_IO, None if model.config.is_float(layer, name) else Quantizer.of(model.config))

    return _without_adapters(model, projection=projection)


def base_of(model: StoredModel) -> StoredModel:
    """The run that trained the adapters has pinned their base, so it names no checkpoint."""
    if model.adapters is None:
        return model
    return dataclasses.replace(model, origin=model.adapters.base.origin, adapters=None, checkpoint=None)


def _change(model: StoredModel, layer: int, name: str) -> np.ndarray:
    """In float64 first, so that the order of a library's sums doesn't show in a fingerprint."""
    assert model.adapters
    if name not in (pairs := as_pairs(adapters_at(model.config, model.adapters.params, layer))):
        return np.zeros((), np.float32)
    a_IR, b_RO = (np.asarray(each, np.float64) for each in pairs[name])
    return (a_IR @ (b_RO * model.adapters.lora.scale)).astype(np.float32)


def _without_adapters(model: StoredModel, **changes: Any) -> StoredModel:
    return dataclasses.replace(model, adapters=None, stamp=None, packed=None, as_floats=None, **changes)
