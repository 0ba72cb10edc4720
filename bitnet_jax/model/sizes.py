"""How many weights a model has, and how much room they take when packed."""

import math

from bitnet_jax.config import ModelConfig
from bitnet_jax.model.tensors import block_tensors, outer_tensors, projection_shapes
from bitnet_jax.quant import Quantizer
from bitnet_jax.quant.grid import grid_of


def projection_weights(model: ModelConfig) -> int:
    return model.layers * sum(map(math.prod, projection_shapes(model).values()))


def parameter_count(model: ModelConfig, vocab_size: int) -> int:
    """Of the model itself, embedding included, and neither its adapters nor what its quantizer learns."""
    return projection_weights(model) + _outside_projections(model, vocab_size)


def projection_bits(model: ModelConfig) -> int:
    """Codes take the bits of their range, and floats and scales sixteen. A matrix's lone scale isn't counted."""
    bits, (lowest, highest) = 0, grid_of(model)
    for name, shape in projection_shapes(model).items():
        scales = math.prod(Quantizer.of(model).scale_shape(*shape))
        packed = math.prod(shape) * (highest - lowest).bit_length() + 16 * scales * (scales > 1)
        bits += sum(16 * math.prod(shape) if model.is_float(layer, name) else packed for layer in range(model.layers))
    return bits


def packed_bytes(model: ModelConfig, vocab_size: int) -> int:
    """With sixteen bits for each weight outside the projections."""
    return (projection_bits(model) + 16 * _outside_projections(model, vocab_size)) // 8


def _outside_projections(model: ModelConfig, vocab_size: int) -> int:
    outer = [*outer_tensors(model, vocab_size, "table"), *outer_tensors(model, vocab_size, "float")]
    return sum(math.prod(each.shape) for each in outer + model.layers * block_tensors(model, "float"))
