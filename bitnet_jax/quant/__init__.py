"""Quantizers and the ternary matmul, for any JAX model."""

from bitnet_jax.quant.matmul import ternary_matmul
from bitnet_jax.quant.quantizers import Quantized, quantize_activations, quantize_weights, straight_through

__all__ = ["Quantized", "quantize_activations", "quantize_weights", "straight_through", "ternary_matmul"]
