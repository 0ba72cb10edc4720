"""LoRA on a frozen, packed base that runs a layer at a time: resident, or streamed from host memory or from disk."""

from bitnet_jax.lora.base import Base, open_base
from bitnet_jax.lora.passes import Passes

__all__ = ["Base", "Passes", "open_base"]
