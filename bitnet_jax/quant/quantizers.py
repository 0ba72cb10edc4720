"""BitNet b1.58's two quantizers, and the straight-through estimator that trains through them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

MIN_SCALE = 1e-5


class Quantized(NamedTuple):
    """The values `codes * scale`, with int8 codes and a float32 scale that broadcasts against them."""

    codes: jax.Array
    scale: jax.Array

    def dequantize(self) -> jax.Array:
        return self.codes.astype(jnp.float32) * self.scale


def quantize_weights(w_IO: jax.Array) -> Quantized:
    """Codes in {-1, 0, 1} with one absmean scale for each matrix; leading axes hold separate matrices."""
    w_IO = jax.lax.stop_gradient(w_IO).astype(jnp.float32)
    scale = jnp.maximum(jnp.mean(jnp.abs(w_IO), axis=(-2, -1), keepdims=True), MIN_SCALE)
    return Quantized(jnp.clip(jnp.round(w_IO / scale), -1, 1).astype(jnp.int8), scale)


def quantize_activations(x_TI: jax.Array, min_peak: float = MIN_SCALE) -> Quantized:
    """int8 codes with one absmax scale for each token."""
    x_TI = jax.lax.stop_gradient(x_TI).astype(jnp.float32)
    peak = jnp.maximum(jnp.max(jnp.abs(x_TI), axis=-1, keepdims=True), min_peak)
    # In this order it rounds as transformers does: PyTorch computes 127 / peak through the reciprocal.
    return Quantized(jnp.clip(jnp.round(x_TI * (1 / peak * 127)), -128, 127).astype(jnp.int8), peak / 127)


@jax.custom_jvp
def straight_through(latent: jax.Array, quantized: jax.Array) -> jax.Array:
    """The value of `quantized` with the gradient of `latent`.

    The usual `latent + stop_gradient(quantized - latent)` can round off the grid. It also reads `latent` in the
    forward pass, which would make FSDP gather float weights.
    """
    return quantized


@straight_through.defjvp
def _straight_through_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return primals[1], tangents[0].astype(primals[1].dtype)
