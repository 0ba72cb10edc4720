"""Models in and out: run folders, transformers' folders and GGUF files."""

from bitnet_jax.weights.stored import Projection, StoredModel

__all__ = ["Projection", "StoredModel"]
