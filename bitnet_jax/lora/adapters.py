"""LoRA's trained weights: for each adapted projection, `a` [layers, inputs, rank] and `b` [layers, rank, outputs]."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from bitnet_jax.config import LoraConfig, ModelConfig
from bitnet_jax.errors import InputError
from bitnet_jax.model import Tree
from bitnet_jax.model.tensors import projection_shapes
from bitnet_jax.weights.stored import StoredModel


def as_params(pairs: Mapping[str, tuple[Any, Any]]) -> Tree:
    """Each is a "kernel", so that optimizers treat it as they do a projection."""
    return {"blocks": {name: {"a": {"kernel": a}, "b": {"kernel": b}} for name, (a, b) in pairs.items()}}


def as_pairs(params: Tree) -> dict[str, tuple[Any, Any]]:
    return {name: (pair["a"]["kernel"], pair["b"]["kernel"]) for name, pair in params["blocks"].items()}


def init_adapters(model: ModelConfig, lora: LoraConfig, key: jax.Array) -> Tree:
    """As in PEFT. `b` is zero, so training starts from the base itself."""
    assert lora.rank
    shapes = {name: shape for name, shape in projection_shapes(model).items() if name in lora.targets}
    if unknown := set(lora.targets) - set(shapes):
        raise InputError(
            f"Each of lora.targets must be one of {', '.join(projection_shapes(model))}, not {min(unknown)!r}."
        )
    # One draw, as each takes half a second to compile.
    rows = sum(inputs for inputs, _ in shapes.values())
    drawn_LIR, pairs = jax.random.uniform(key, (model.layers, rows, lora.rank), jnp.float32, -1, 1), {}
    for name, (inputs, outputs) in shapes.items():
        a_LIR, drawn_LIR = jnp.split(drawn_LIR, [inputs], axis=1)
        pairs[name] = a_LIR * inputs**-0.5, jnp.zeros((model.layers, lora.rank, outputs), jnp.float32)
    return as_params(pairs)


def layer_of(params: Tree, index: Any) -> Tree:
    return jax.tree.map(lambda stacked: stacked[index], params)


def adapter_variables(layer: Tree, lora: LoraConfig) -> Tree:
    """A block's collection "adapters"."""
    return {name: {"a": a_IR, "b": b_RO * lora.scale} for name, (a_IR, b_RO) in as_pairs(layer).items()}


def continued(fresh: Tree, lora: LoraConfig, trained: Tree, trained_with: LoraConfig) -> Tree:
    """New adapters that compute what the `trained` ones do. Further ranks and targets stay as they are in `fresh`."""
    pairs = as_pairs(fresh)
    for name, (a_LIR, b_LRO) in as_pairs(trained).items():
        rank, rescaled_LRO = trained_with.rank, b_LRO * (trained_with.scale / lora.scale)
        pairs[name] = pairs[name][0].at[..., :rank].set(a_LIR), pairs[name][1].at[:, :rank].set(rescaled_LRO)
    return as_params(pairs)


def adapters_of(stored: StoredModel, layer: int) -> Tree:
    """What a stored model's adapters, if it has any, add to a layer's variables."""
    adapters = stored.adapters
    return {"adapters": adapter_variables(layer_of(adapters.params, layer), adapters.lora)} if adapters else {}
