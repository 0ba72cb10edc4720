"""The model's list of its tensors, found by tracing it. Sharding, packing, LoRA and the formats follow it."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict

from bitnet_jax.config import ModelConfig
from bitnet_jax.model.routes import Outline
from bitnet_jax.model.sublayer import PROJECTIONS
from bitnet_jax.model.transformer import Transformer, init_block
from bitnet_jax.ops.compute import Compute
from bitnet_jax.ops.interface import Tree


@jax.tree_util.register_static
@dataclass(frozen=True)
class Tensor:
    """A "projection" is ternary in a ternary model. A "table" is the embedding or the head. All else stays "float"."""

    kind: Literal["projection", "table", "float"]
    path: tuple[str, ...]
    """In the parameters of a block, or of the model outside its blocks."""
    shape: tuple[int, ...]
    writes_residual: bool = False

    @property
    def name(self) -> str:
        """Such as "query", "ffn_norm" or "attention/temperature"."""
        return self.path[0] if self.kind == "projection" else "/".join(self.path).removesuffix("/gain")


def block_tensors(config: ModelConfig, kind: str) -> list[Tensor]:
    """One layer's, in the order in which the block makes them."""
    return [tensor for tensor in _trace_block.eval_shape(config) if tensor.kind == kind]


def outer_tensors(config: ModelConfig, vocab_size: int, kind: str) -> list[Tensor]:
    """Those outside the blocks."""
    return [tensor for tensor in _trace_outline.eval_shape(config, vocab_size) if tensor.kind == kind]


def projection_shapes(config: ModelConfig) -> dict[str, Any]:
    """(inputs, outputs) by name."""
    return {tensor.name: tensor.shape for tensor in block_tensors(config, "projection")}


def init_params(model: Transformer, key: jax.Array) -> Tree:
    unplaced = Transformer(model.config, model.vocab_size, Compute(matmul="fake"))
    return dict(unplaced.init(key, jnp.zeros((1, 1), jnp.int32))["params"])


def ternarize(params: Tree, model: Transformer) -> Tree:
    """The "quantized" collection: every projection quantized once, for any number of forward passes."""
    config = model.config
    if config.weights == "float":
        return {}
    quantize = partial(model.compute.ops.quantize, quantizer=config.quantizer, per_channel=config.per_channel)
    return {
        "blocks": {name: {"kernel": quantize(params["blocks"][name]["kernel"])} for name in projection_shapes(config)}
    }


# Jitted for the cache, which `jax.clear_caches` empties after an edit in a notebook.
@partial(jax.jit, static_argnums=0)
def _trace_block(config: ModelConfig) -> list[Tensor]:
    variables = init_block(config, jax.random.key(0))
    declared = {(name, "kernel"): facts["writes_residual"][0] for name, facts in variables[PROJECTIONS].items()}
    return [
        Tensor("projection" if path in declared else "float", path, leaf.shape, declared.get(path, False))
        for path, leaf in flatten_dict(variables["params"]).items()
    ]


@partial(jax.jit, static_argnums=(0, 1))
def _trace_outline(config: ModelConfig, vocab_size: int) -> list[Tensor]:
    params = Outline(config, vocab_size).init(jax.random.key(0), jnp.zeros((1, 1), jnp.int32))["params"]
    return [
        Tensor("table" if path in (("embedding",), ("head",)) else "float", path, leaf.shape)
        for path, leaf in flatten_dict(params).items()
        if path[0] != "blocks"
    ]
