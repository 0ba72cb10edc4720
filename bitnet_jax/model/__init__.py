"""BitNet b1.58 as pure-functional Flax Linen modules."""

from bitnet_jax.model.block import Block
from bitnet_jax.model.cache import KVCache
from bitnet_jax.model.compute import Compute, Placement, Tree
from bitnet_jax.model.layers import BitLinear, RMSNorm
from bitnet_jax.model.transformer import Transformer, init_params, ternarize

__all__ = [
    "BitLinear",
    "Block",
    "Compute",
    "KVCache",
    "Placement",
    "RMSNorm",
    "Transformer",
    "Tree",
    "init_params",
    "ternarize",
]
