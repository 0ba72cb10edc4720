"""The quantizer, applied to all the layers' projections at once. `blocks` is their parameters, stacked by layer."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bitnet_jax.config import ModelConfig
from bitnet_jax.config.fields import nearest
from bitnet_jax.errors import InputError
from bitnet_jax.model.layers import LEARNED
from bitnet_jax.model.tracing import projection_shapes
from bitnet_jax.ops.interface import Ops, Tree
from bitnet_jax.quant import Floats, Quantized, Quantizer
from bitnet_jax.quant.interface import FINISHED, Progress


def quantized_names(config: ModelConfig) -> list[str]:
    """The projections that are quantized, in every layer but those of `config.float_layers`."""
    if config.weights == "float":
        return []
    names = projection_shapes(config)
    if unknown := sorted(set(config.float_projections) - set(names)):
        raise InputError(f"model.float_projections names {unknown[0]}, which isn't one. {nearest(unknown[0], names)}")
    if set(config.float_projections) == set(names):
        raise InputError("model.float_projections leaves nothing to quantize. Set model.weights=float instead.")
    return [name for name in names if name not in config.float_projections]


def each_projection(function: Callable[[jax.Array, Tree], Any], blocks: Tree, config: ModelConfig) -> Tree:
    """`function(kernel_LIO, the quantizer's parameters)`, by name."""
    return {name: function(blocks[name]["kernel"], blocks[name].get(LEARNED, {})) for name in quantized_names(config)}


def with_kernels(blocks: Tree, config: ModelConfig, kernels: Tree) -> Tree:
    """The float layers keep their own."""
    if config.float_layers:
        is_float_L11 = np.array([config.is_float(layer) for layer in range(config.layers)])[:, None, None]
        kernels = {name: jnp.where(is_float_L11, blocks[name]["kernel"], new) for name, new in kernels.items()}
    return blocks | {name: blocks[name] | {"kernel": new} for name, new in kernels.items()}


def with_learned(blocks: Tree, config: ModelConfig, key: jax.Array) -> Tree:
    """Adds the quantizer's own parameters, where it has any and they aren't there yet."""
    for index, name in enumerate(quantized_names(config)):
        if learned := Quantizer.of(config).init(blocks[name]["kernel"], jax.random.fold_in(key, index)):
            blocks = blocks | {name: {LEARNED: learned} | blocks[name]}
    return blocks


def with_surrogates(blocks: Tree, config: ModelConfig, progress: Progress = FINISHED, share: Any = 1.0) -> Tree:
    """A matmul gives its gradient to the kernel whose codes it read. These kernels pass it on as the quantizer says."""

    def surrogate(kernel: jax.Array, learned: Tree) -> jax.Array:
        own = Quantizer.of(config).surrogate(kernel, learned, progress)
        return kernel if own is kernel else (1 - share) * kernel + share * own

    return with_kernels(blocks, config, each_projection(surrogate, blocks, config))


def quantize(blocks: Tree, config: ModelConfig, ops: Ops, progress: Progress = FINISHED) -> dict[str, Quantized]:
    quantizer = Quantizer.of(config)
    return each_projection(lambda kernel, learned: ops.quantize(kernel, quantizer, learned, progress), blocks, config)


def ready_blocks(blocks: Tree, config: ModelConfig, codes: dict[str, Quantized]) -> Tree | tuple[Tree, ...]:
    """The blocks of the collection "quantized". Unlike layers can't be stacked, so then it is a tuple."""
    floats = {name: {"kernel": Floats(blocks[name]["kernel"])} for name in projection_shapes(config)}
    rounded = floats | {name: {"kernel": weights} for name, weights in codes.items()}
    if not config.float_layers:
        return rounded
    return tuple(
        jax.tree.map(lambda stacked, layer=layer: stacked[layer], floats if config.is_float(layer) else rounded)
        for layer in range(config.layers)
    )
