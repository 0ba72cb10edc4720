"""Quantizers and the ternary matmul, for any JAX model. Their source is `core/quant.py`."""

import jax

from bitnet_jax.core import quant
from bitnet_jax.core.quant import Quantized, quantize_activations, round_to_ternary, straight_through, ternary_matmul

__all__ = [
    "Quantized",
    "quantize_activations",
    "quantize_weights",
    "round_to_ternary",
    "straight_through",
    "ternary_matmul",
]


def quantize_weights(
    w_IO: jax.Array, quantizer: str = "absmean", per_channel: bool = False, scale_group: int | None = None
) -> Quantized:
    """int8 codes, with a scale for each matrix, each output or each group. Leading axes hold separate matrices."""
    return quant.Quantizer(quantizer, per_channel, scale_group).rounded(w_IO)
