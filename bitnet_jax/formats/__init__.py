"""Models in and out: run folders, transformers' folders and GGUF files."""

from bitnet_jax.formats.exporting.export import export
from bitnet_jax.formats.opening import open_model
from bitnet_jax.weights.stored import StoredModel

__all__ = ["StoredModel", "export", "open_model"]
