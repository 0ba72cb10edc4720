"""LoRA's trained weights: for each adapted projection, `a` [layers, ..., inputs, rank] and `b` [..., rank, outputs].

With `lora.ternary` there is also `scale_change`, of the shape of the projection's scales.
"""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict

from bitnet_jax.backends.grid import TERNARY, grid_of
from bitnet_jax.backends.tensors import layer_of, layers_with, projection_shapes
from bitnet_jax.config import LoraConfig, ModelConfig
from bitnet_jax.core.model import Layer, Tree, entries, layer_at, with_entries
from bitnet_jax.core.quant import Quantizer
from bitnet_jax.errors import InputError
from bitnet_jax.lora import ternary
from bitnet_jax.weights.stored import StoredModel


def as_params(pairs: Mapping[str, tuple[Any, Any]]) -> Tree:
    """Each is a "kernel", so that optimizers treat it as they do a projection."""
    flat = {f"blocks/{name}/{side}/kernel": pair[side == "b"] for name, pair in pairs.items() for side in "ab"}
    return unflatten_dict(flat, sep="/")


def as_pairs(params: Tree) -> dict[str, tuple[Any, Any]]:
    flat = flatten_dict(params["blocks"], sep="/")
    names = [path.removesuffix("/a/kernel") for path in flat if path.endswith("/a/kernel")]
    return {name: (flat[f"{name}/a/kernel"], flat[f"{name}/b/kernel"]) for name in names}


def init_adapters(model: ModelConfig, lora: LoraConfig, key: jax.Array) -> Tree:
    """As in PEFT. `b` is zero, so training starts from the base itself."""
    assert lora.rank
    shapes = {name: shape for name, shape in projection_shapes(model).items() if name in lora.targets}
    if unknown := set(lora.targets) - set(shapes):
        raise InputError(
            f"Each of lora.targets must be one of {', '.join(projection_shapes(model))}, not {min(unknown)!r}."
        )
    # One draw, as each takes half a second to compile.
    rows = sum(math.prod(shape[:-1]) for shape in shapes.values())
    drawn_LIR, pairs, changes = jax.random.uniform(key, (model.layers, rows, lora.rank), jnp.float32, -1, 1), {}, {}
    for name, (*experts, inputs, outputs) in shapes.items():
        a_LIR, drawn_LIR = jnp.split(drawn_LIR, [math.prod(experts) * inputs], axis=1)
        stack = len(layers_with(model, name)), *experts
        b_LRO = jnp.zeros((*stack, lora.rank, outputs), jnp.float32)
        pairs[name] = a_LIR[: stack[0]].reshape(*stack, inputs, -1) * inputs**-0.5, b_LRO
        changes[name] = jnp.zeros((*stack, *Quantizer.of(model).scale_shape(inputs, outputs)), jnp.float32)
    return {"blocks": with_entries(as_params(pairs)["blocks"], "scale_change", changes if lora.ternary else {})}


def check_ternary(model: ModelConfig, lora: LoraConfig) -> None:
    if model.weights == "float":
        raise InputError("lora.ternary needs a ternary base. Make one with `bitnet-jax convert`, or unset it.")
    if (grid := grid_of(model)) != TERNARY:
        raise InputError(f"lora.ternary needs a ternary base, and this one has {grid}. Unset it.")
    if floats := [name for name in lora.targets if name in model.float_projections]:
        others = ",".join(name for name in lora.targets if name not in floats)
        raise InputError(f"lora.ternary can't adapt {floats[0]}, which is float. Set lora.targets=[{others}].")


def adapters_at(config: ModelConfig, params: Tree, layer: Layer | int) -> Tree:
    return {
        "blocks": layer_of(config, params["blocks"], layer if isinstance(layer, Layer) else layer_at(config, layer))
    }


def scaled_pairs(layer: Tree, lora: LoraConfig) -> Tree:
    """What BitLinear reads as its "adapter", by the projection's name."""
    return {name: (a_IR, b_RO * lora.scale) for name, (a_IR, b_RO) in as_pairs(layer).items()}


def ternary_adapter(layer: Tree, name: str) -> tuple[Any, Any, Any]:
    own = entries(layer["blocks"], name)
    return own["a"]["kernel"], own["b"]["kernel"], own["scale_change"]


def attached(lora: LoraConfig, weights: Tree, layer: Tree, index: Any) -> Tree:
    """A frozen layer's `weights` with its adapters, as its block reads them."""
    if not lora.ternary:
        return with_entries(weights, "adapter", scaled_pairs(layer, lora))
    for name in as_pairs(layer):
        base = entries(weights, name)["rounded"]
        rounded, kernel = ternary.adapted(name, lora.scale, index, base, ternary_adapter(layer, name))
        weights = with_entries(with_entries(weights, "rounded", {name: rounded}), "kernel", {name: kernel})
    return weights


def continued(fresh: Tree, lora: LoraConfig, trained: Tree, trained_with: LoraConfig) -> Tree:
    """New adapters that compute what the `trained` ones do. Further ranks and targets stay as they are in `fresh`."""
    pairs = as_pairs(fresh)
    for name, (a_LIR, b_LRO) in as_pairs(trained).items():
        rank, rescaled_LRO = trained_with.rank, b_LRO * (trained_with.scale / lora.scale)
        pairs[name] = pairs[name][0].at[..., :rank].set(a_LIR), pairs[name][1].at[..., :rank, :].set(rescaled_LRO)
    return as_params(pairs)


def adapters_of(stored: StoredModel, layer: int) -> Tree:
    if stored.adapters is None:
        return {}
    return scaled_pairs(adapters_at(stored.config, stored.adapters.params, layer), stored.adapters.lora)
