"""The model's public names. Its source is `core/model.py`."""

from bitnet_jax.core.model import Attention, BitLinear, Block, FeedForward, RMSNorm, Sublayer, Transformer

__all__ = ["Attention", "BitLinear", "Block", "FeedForward", "RMSNorm", "Sublayer", "Transformer"]
