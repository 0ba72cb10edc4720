"""Small models of each architecture."""

import dataclasses

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from bitnet_jax.backends.tensors import block_tensors
from bitnet_jax.weights.latent import effective_weights
from tests.formats.models import QWEN3

HYBRID = QWEN3 | {
    **{"layers": 3, "layer_types": ("linear_attention", "full_attention"), "attention_gate": True},
    **{"rope_fraction": 0.25, "linear_heads": 6, "linear_key_heads": 2, "linear_head_dim": 16, "linear_value_dim": 16},
}
EXPERTS = QWEN3 | {"experts": 5, "experts_per_token": 2}
EVERYTHING = HYBRID | EXPERTS | {"shared_ffn": 96, "rotation": 32}
KINDS = {"hybrid": HYBRID, "experts": EXPERTS, "everything": EVERYTHING}


def overrides(settings):
    return [f"model.{name}={[*value] if isinstance(value, tuple) else value}" for name, value in settings.items()]


def float_params(stored):
    """The config and the stacked parameters of the float model that has the same weights."""
    config = dataclasses.replace(stored.config, weights="float", scale_group=None, activation_bits=8)
    readers = {"float": stored.gain, "projection": lambda *at: effective_weights(stored.projection(*at))}
    blocks = {
        each.path: np.stack([read(layer, each.name) for layer in each.layers])
        for kind, read in readers.items()
        for each in block_tensors(config, kind)
    }
    tables = {name: stored.table(name, slice(None)) for name in ("embedding", "head")[: 2 - config.tie_head]}
    return config, tables | {"final_norm": {"gain": stored.gain(None, "final_norm")}, "blocks": unflatten_dict(blocks)}


def errors(found, expected):
    """The relative error of each array, by name."""
    each = jax.tree.map(lambda a, b: float(np.linalg.norm(a - b) / np.linalg.norm(b)), found, expected)
    return flatten_dict(each, sep="/")
