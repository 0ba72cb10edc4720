"""The shipped quantizers besides BitNet's own: baselines on other grids, and other ways to train a ternary model."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp

from bitnet_jax.core.quant import MIN_SCALE, QUANTIZERS, Quantized, absmean, round_to_ternary, straight_through

Axes = tuple[int, ...]


def median(w_IO: jax.Array, axes: tuple[int, ...]) -> Quantized:
    """The scale is the lower median of the magnitudes. It is found a bit at a time: a sort is slow, and can't shard."""
    bits = jax.lax.bitcast_convert_type(jnp.abs(w_IO), jnp.int32)
    rank = (math.prod(w_IO.shape[axis] for axis in axes) - 1) // 2

    def settle_bit(index: jax.Array, found: jax.Array) -> jax.Array:
        trial = found | 1 << (30 - index)
        return jnp.where((bits < trial).sum(axes, keepdims=True) <= rank, trial, found)

    found = jax.lax.fori_loop(0, 31, settle_bit, jnp.zeros_like(bits.max(axes, keepdims=True)))
    return round_to_ternary(w_IO, jax.lax.bitcast_convert_type(found, jnp.float32))


def binary(w: jax.Array, axes: Axes) -> Quantized:
    return Quantized(jnp.where(w < 0, -1, 1).astype(jnp.int8), _mean_magnitude(w, axes))


# These two factors give the least squared error on normally distributed weights.
def two_bit(w: jax.Array, axes: Axes) -> Quantized:
    return _round(w, 1.31 * _mean_magnitude(w, axes), -2, 1)


def four_bit(w: jax.Array, axes: Axes) -> Quantized:
    return _round(w, 0.425 * _mean_magnitude(w, axes), -8, 7)


def eight_bit(w: jax.Array, axes: Axes) -> Quantized:
    return _round(w, jnp.maximum(abs(w).max(axes, keepdims=True) / 127, MIN_SCALE), -127, 127)


class LearnedScale(nn.Module):
    """A trained step size, with no gradient for the weights beyond `limit` steps (after ParetoQ).

    It learns a factor on the mean magnitude, so the scale keeps up while the weights grow or decay.
    """

    limit: float = 1.5

    @nn.compact
    def __call__(self, w: jax.Array, axes: Axes) -> Quantized:
        mean = _mean_magnitude(w, axes)
        scale = mean * jnp.exp(self.param("log_factor", nn.initializers.zeros, mean.shape))
        steps = w / scale
        return Quantized(straight_through(jnp.where(abs(steps) <= self.limit, steps, 0), _ternary(steps)), scale)


def fading_float(w: jax.Array, axes: Axes, progress: jax.Array, strength: float = 1.0, end: float = 0.8) -> Quantized:
    """Adds a share of the latent weights, which falls from `strength` to nothing at `end` of the run (after Sherry)."""
    scale = _mean_magnitude(w, axes)
    steps, share = w / scale, jnp.where(progress < end, strength * (1 - progress / end), 0)
    return Quantized(straight_through(steps, _ternary(steps)) + share * steps, scale)


def trust_mask(w: jax.Array, axes: Axes, limit: float = 0.5) -> Quantized:
    """No gradient where the rounding error is over `limit` steps (after QuEST)."""
    scale = _mean_magnitude(w, axes)
    steps = w / scale
    codes = _ternary(steps)
    return Quantized(straight_through(jnp.where(abs(steps - codes) <= limit, steps, 0), codes), scale)


class GridPull(nn.Module):
    """From `start` of the run on, each update also pulls the weights toward their rounded values (after CAGE)."""

    strength: float = 2.0
    start: float = 0.8

    def __call__(self, w: jax.Array, axes: Axes) -> Quantized:
        return absmean(w, axes)

    def after_update(self, w: jax.Array, axes: Axes, progress: jax.Array, learning_rate: jax.Array) -> jax.Array:
        rise = jnp.where(progress > self.start, (progress - self.start) / (1 - self.start), 0)
        return w - learning_rate * self.strength * rise * (w - self(w, axes).dequantize())


def _mean_magnitude(w: jax.Array, axes: Axes) -> jax.Array:
    return jax.lax.stop_gradient(jnp.maximum(abs(w).mean(axes, keepdims=True), MIN_SCALE))


def _ternary(steps: jax.Array) -> jax.Array:
    return jnp.clip(jnp.round(steps), -1, 1)


def _round(w: jax.Array, scale: jax.Array, lowest: int, highest: int) -> Quantized:
    return Quantized(jnp.clip(jnp.round(w / scale), lowest, highest).astype(jnp.int8), scale)


def ends_as_absmean(name: str) -> bool:
    """These differ only in how they train."""
    return QUANTIZERS.named(name) in (absmean, fading_float, trust_mask, GridPull)


for _each in (median, binary, two_bit, four_bit, eight_bit, LearnedScale, fading_float, trust_mask, GridPull):
    QUANTIZERS.add(_each)
