"""Quantizers, the ternary matmul and bit packing, for any JAX model."""

from bitnet_jax.quant.interface import Quantizer, quantize_weights
from bitnet_jax.quant.matmul import ternary_matmul
from bitnet_jax.quant.packing import Dense, Floats, Packed, pack
from bitnet_jax.quant.quantizers import Quantized, quantize_activations, round_to_ternary, straight_through

__all__ = [
    "Dense",
    "Floats",
    "Packed",
    "Quantized",
    "Quantizer",
    "pack",
    "quantize_activations",
    "quantize_weights",
    "round_to_ternary",
    "straight_through",
    "ternary_matmul",
]
