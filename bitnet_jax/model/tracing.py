"""A block's list of its tensors, found by tracing it."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict

from bitnet_jax.config import ModelConfig
from bitnet_jax.model.block import Block
from bitnet_jax.model.positions import locate_rows
from bitnet_jax.model.sublayer import PROJECTIONS
from bitnet_jax.ops.compute import Compute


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


def projection_shapes(config: ModelConfig) -> dict[str, Any]:
    """(inputs, outputs) by name."""
    return {tensor.name: tensor.shape for tensor in block_tensors(config, "projection")}


def init_block(config: ModelConfig, key: jax.Array) -> Any:
    positions = locate_rows(config, jnp.zeros((1, 1), jnp.int32))
    return Block(config, Compute(matmul="fake"), parent=None).init(key, jnp.zeros((1, 1, config.width)), positions)


# Jitted for the cache, which `jax.clear_caches` empties after an edit in a notebook.
@partial(jax.jit, static_argnums=0)
def _trace_block(config: ModelConfig) -> list[Tensor]:
    variables = init_block(config, jax.random.key(0))
    declared = {(name, "kernel"): facts["writes_residual"][0] for name, facts in variables[PROJECTIONS].items()}
    return [
        Tensor("projection" if path in declared else "float", path, leaf.shape, declared.get(path, False))
        for path, leaf in flatten_dict(variables["params"]).items()
    ]
