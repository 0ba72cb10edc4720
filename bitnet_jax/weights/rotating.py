"""A stored model into a rotated basis, and out of one. Its logits stay as they are, and its weights are floats."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

from bitnet_jax.architectures.rotation import rotated, unrotated
from bitnet_jax.config import ModelConfig
from bitnet_jax.config.schema import QUANTIZATION_SETTINGS
from bitnet_jax.weights.latent import effective_weights
from bitnet_jax.weights.stored import Projection, StoredModel


def with_rotation(model: StoredModel, block: int) -> StoredModel:
    config = dataclasses.replace(model.config, rotation=block)
    return _turned(model, config, partial(rotated, config))


def without_rotation(model: StoredModel) -> StoredModel:
    config = dataclasses.replace(model.config, rotation=None, rotation_signs=())
    return _turned(model, config, partial(unrotated, model.config))


def _turned(model: StoredModel, config: ModelConfig, turn: Callable[[Any], Any]) -> StoredModel:
    unquantized: Any = {name: getattr(ModelConfig, name) for name in QUANTIZATION_SETTINGS}
    return dataclasses.replace(
        model,
        config=dataclasses.replace(config, weights="float", **unquantized),
        table=lambda name, rows: turn(model.table(name, rows)),
        projection=lambda layer, name: Projection(turn(effective_weights(model.projection(layer, name)).mT).mT, None),
        packed=None,
        table_group=None,
        as_floats=None,
    )
