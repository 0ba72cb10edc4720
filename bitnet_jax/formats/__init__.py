"""Models in and out: run folders, transformers' folders and GGUF files."""

from bitnet_jax.formats.exporting import export
from bitnet_jax.formats.opening import open_model
from bitnet_jax.formats.stored import StoredModel

__all__ = ["StoredModel", "export", "open_model"]
