"""Which codes a quantizer gives, found by trying it. One that has no usable final form is refused here."""

import math
from functools import partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from bitnet_jax.backends.tensors import block_tensors, parameter_count, projection_shapes, projection_weights
from bitnet_jax.config import ModelConfig
from bitnet_jax.config.fields import nearest
from bitnet_jax.core.quant import Quantizer
from bitnet_jax.errors import InputError

_PROBE_WIDTH = 256


class Grid(NamedTuple):
    lowest: int
    highest: int

    @staticmethod
    def of(codes: Any) -> "Grid":
        return Grid(int(np.min(codes)), int(np.max(codes)))

    def within(self, other: "Grid") -> bool:
        return other.lowest <= self.lowest and self.highest <= other.highest

    def __str__(self) -> str:
        return f"codes from {self.lowest} to {self.highest}"


TERNARY, FOUR_BITS, EIGHT_BITS = Grid(-1, 1), Grid(-8, 7), Grid(-128, 127)


def check_quantization(config: ModelConfig) -> None:
    """Refuses settings that don't suit the block's projections, and a quantizer whose model couldn't be loaded."""
    shapes = projection_shapes(config)
    if unknown := sorted(set(config.float_projections) - set(shapes)):
        raise InputError(f"model.float_projections names {unknown[0]}, which isn't one. {nearest(unknown[0], shapes)}")
    if set(config.float_projections) == set(shapes):
        raise InputError("model.float_projections leaves nothing to quantize. Set model.weights=float instead.")
    for name in shapes.keys() - config.float_projections:
        if (inputs := shapes[name][-2]) % (config.scale_group or 1):
            raise InputError(f"model.scale_group ({config.scale_group}) must divide the {inputs} inputs of {name}.")
    grid_of(config)


def grid_of(config: ModelConfig) -> Grid:
    """Weights could still bring out a code that the trial didn't, so whatever packs them checks them again."""
    quantizer, width = Quantizer.of(config), min(config.width, _PROBE_WIDTH)
    inputs = width + -width % (config.scale_group or 1)
    heavy_tailed_IO = np.float32(np.random.default_rng(0).standard_t(3, (inputs, width)) / 50)
    codes, is_finite, has_gradient = jax.device_get(_try(quantizer, heavy_tailed_IO))
    problem = None
    if not is_finite:
        problem = "gives NaN or infinity, in its values or its gradient. Keep every divisor above 0, at any progress."
    elif (codes != np.rint(codes)).any():
        problem = "has no final form that could be stored. Its codes must be whole numbers"
        problem += " once progress is 1." if quantizer.sees_progress else ", unless it takes `progress`."
    elif not Grid.of(codes).within(EIGHT_BITS):
        problem = f"gives {Grid.of(codes)}. Clip them to 8 bits: from -128 to 127."
    elif not has_gradient:
        problem = "gives float codes with no gradient. Return them as int8, or pass them through straight_through."
    if problem:
        raise InputError(f"The quantizer {config.quantizer} {problem}")
    return Grid.of(codes)


@partial(jax.jit, static_argnums=0)
def _try(quantizer: Quantizer, w_IO: jax.Array) -> Any:
    _check_results(quantizer, w_IO)
    learned = quantizer.init(w_IO, jax.random.key(0))
    # Training can take the weights far from where a learned scale began.
    finals = jax.vmap(lambda factor: quantizer(factor * w_IO, learned))(jnp.array([1, 100, 0.01]))
    slopes = jnp.ones(())
    if finals.codes.dtype != jnp.int8:
        slope = jax.grad(lambda w_IO, progress: quantizer(w_IO, learned, progress).codes.sum())
        slopes = jax.vmap(slope, (None, 0))(w_IO, jnp.array([0, 0.5, 0.999]))
    return finals.codes, jnp.stack([jnp.isfinite(x).all() for x in (*finals, slopes)]).all(), slopes.any()


def _check_results(quantizer: Quantizer, w_IO: jax.Array) -> None:
    run, (w, axes, *rest) = quantizer.definition, quantizer.arguments(w_IO, 0.0)
    if isinstance(run, nn.Module):
        variables = run.init(jax.random.key(0), w, axes, *rest)
        if others := sorted(set(variables) - {"params"}):
            raise InputError(f"The quantizer {quantizer.name} keeps {others[0]}, which isn't saved. Use self.param.")
        run = partial(run.apply, variables)
    (codes, scale), shape = run(w, axes, *rest), w.sum(axes, keepdims=True).shape
    if (codes.shape, jnp.shape(scale)) != (w.shape, shape) or codes.dtype not in (jnp.int8, jnp.float32):
        raise InputError(
            f"The quantizer {quantizer.name} must return int8 or float32 codes {w.shape} and a scale {shape}, "
            f"not {codes.dtype} codes {codes.shape} and a scale {jnp.shape(scale)}."
        )


def projection_bits(model: ModelConfig) -> int:
    """Codes take the bits of their range, and floats and scales sixteen. A matrix's lone scale isn't counted."""
    bits, (lowest, highest) = 0, grid_of(model)
    for tensor in block_tensors(model, "projection"):
        name, shape = tensor.name, tensor.shape
        scales = math.prod(Quantizer.of(model).scale_shape(*shape[-2:]))
        packed = math.prod(shape) * (highest - lowest).bit_length() + 16 * math.prod(shape[:-2]) * scales * (scales > 1)
        bits += sum(16 * math.prod(shape) if model.is_float(layer, name) else packed for layer in tensor.layers)
    return bits


def packed_bytes(model: ModelConfig, vocab_size: int) -> int:
    """With sixteen bits for each weight outside the projections."""
    return (projection_bits(model) + 16 * (parameter_count(model, vocab_size) - projection_weights(model))) // 8
