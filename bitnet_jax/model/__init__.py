"""BitNet b1.58 as pure-functional Flax Linen modules."""

from bitnet_jax.model.block import Attention, Block, FeedForward
from bitnet_jax.model.layers import BitLinear, RMSNorm
from bitnet_jax.model.tensors import init_params, ternarize
from bitnet_jax.model.transformer import Transformer
from bitnet_jax.ops.cache import KVCache
from bitnet_jax.ops.compute import Compute
from bitnet_jax.ops.interface import Placement, Tree

__all__ = [
    "Attention",
    "BitLinear",
    "Block",
    "Compute",
    "FeedForward",
    "KVCache",
    "Placement",
    "RMSNorm",
    "Transformer",
    "Tree",
    "init_params",
    "ternarize",
]
