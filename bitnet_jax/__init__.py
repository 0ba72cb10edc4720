"""Train ternary (BitNet b1.58) language models in JAX."""

__version__ = "0.1.0"
