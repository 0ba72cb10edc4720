"""Making a float model ternary from a little text, a block at a time."""

from bitnet_jax.conversion.converting import ConversionResult, convert

__all__ = ["ConversionResult", "convert"]
