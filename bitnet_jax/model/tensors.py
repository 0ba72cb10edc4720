"""The model's list of its tensors, found by tracing it. Sharding, packing, LoRA and the formats follow it."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict

from bitnet_jax.config import ModelConfig
from bitnet_jax.model.quantizing import quantize, ready_blocks
from bitnet_jax.model.routes import Outline
from bitnet_jax.model.tracing import Tensor, block_tensors, projection_shapes
from bitnet_jax.model.transformer import Transformer
from bitnet_jax.ops.compute import Compute
from bitnet_jax.ops.interface import Tree

__all__ = ["Tensor", "block_tensors", "init_params", "outer_tensors", "projection_shapes", "ternarize"]


def outer_tensors(config: ModelConfig, vocab_size: int, kind: str) -> list[Tensor]:
    """Those outside the blocks."""
    return [tensor for tensor in _trace_outline.eval_shape(config, vocab_size) if tensor.kind == kind]


def init_params(model: Transformer, key: jax.Array) -> Tree:
    unplaced = Transformer(model.config, model.vocab_size, Compute(matmul="fake"))
    return dict(unplaced.init(key, jnp.zeros((1, 1), jnp.int32))["params"])


def ternarize(params: Tree, model: Transformer) -> Tree:
    """The "quantized" collection: every projection in its final form, for any number of forward passes."""
    config, blocks = model.config, params["blocks"]
    if config.weights == "float":
        return {}
    return {"blocks": ready_blocks(blocks, config, quantize(blocks, config, model.compute.ops))}


@partial(jax.jit, static_argnums=(0, 1))
def _trace_outline(config: ModelConfig, vocab_size: int) -> list[Tensor]:
    config = dataclasses.replace(config, weights="float")  # Its blocks have nothing to quantize.
    params = Outline(config, vocab_size).init(jax.random.key(0), jnp.zeros((1, 1), jnp.int32))["params"]
    return [
        Tensor("table" if path in (("embedding",), ("head",)) else "float", path, leaf.shape)
        for path, leaf in flatten_dict(params).items()
        if path[0] != "blocks"
    ]
