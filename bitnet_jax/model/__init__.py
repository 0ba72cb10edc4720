"""BitNet b1.58 as pure-functional Flax Linen modules."""

from bitnet_jax.model.attention import KVCache
from bitnet_jax.model.block import Block, Compute
from bitnet_jax.model.layers import BitLinear, RMSNorm
from bitnet_jax.model.transformer import Placement, Transformer, Tree, init_params, ternarize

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
