"""Using a trained model."""

from bitnet_jax.inference.chat import Chat

__all__ = ["Chat"]
