"""The ternary matmul: int8 activations times ternary weights, with straight-through gradients.

Each path takes `x`, the latent float `kernel` and its quantized form. The kernel's values are never read: it only
receives the gradient. The result has the dtype of `x`, which is also the precision of the backward pass.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from bitnet_jax.quant.quantizers import Quantized, quantize_activations, quantize_weights, straight_through


def fake_matmul(x_TI: jax.Array, kernel_IO: jax.Array, weights: Quantized) -> jax.Array:
    """The reference: round both sides, then multiply in floating point."""
    rounded_TI = straight_through(x_TI, quantize_activations(x_TI).dequantize().astype(x_TI.dtype))
    rounded_IO = straight_through(kernel_IO, weights.dequantize().astype(x_TI.dtype))
    return jnp.matmul(rounded_TI, rounded_IO, preferred_element_type=jnp.float32).astype(x_TI.dtype)


@jax.custom_vjp
def int8_matmul(x_TI: jax.Array, kernel_IO: jax.Array, weights: Quantized) -> jax.Array:
    """int8 x int8 -> int32, keeping only int8 codes and scales for the backward pass."""
    return _int8_forward(x_TI, kernel_IO, weights)[0]


def _int8_forward(
    x_TI: jax.Array, kernel_IO: jax.Array, weights: Quantized
) -> tuple[jax.Array, tuple[Quantized, Quantized]]:
    tokens = quantize_activations(x_TI)
    sums_TO = jnp.matmul(tokens.codes, weights.codes, preferred_element_type=jnp.int32)
    return (sums_TO * (tokens.scale * weights.scale)).astype(x_TI.dtype), (tokens, weights)


def _int8_backward(residuals: tuple[Quantized, Quantized], dy_TO: jax.Array) -> tuple[jax.Array, jax.Array, None]:
    tokens, weights = residuals
    dtype = dy_TO.dtype
    dx_TI = jnp.einsum("to,io->ti", dy_TO, weights.codes.astype(dtype), preferred_element_type=jnp.float32)
    dw_IO = jnp.einsum("ti,to->io", tokens.dequantize().astype(dtype), dy_TO, preferred_element_type=jnp.float32)
    return (dx_TI * weights.scale).astype(dtype), dw_IO, None


int8_matmul.defvjp(_int8_forward, _int8_backward)

MATMULS: dict[str, Callable[[jax.Array, jax.Array, Quantized], jax.Array]] = {"int8": int8_matmul, "fake": fake_matmul}


def ternary_matmul(
    x: jax.Array, kernel: jax.Array | None, weights: Quantized | None = None, path: str = "int8"
) -> jax.Array:
    """`x @ kernel` with both sides quantized, for `x` of any rank.

    Pass `weights` to reuse a quantization of `kernel`, or in its place when no gradient is needed.
    """
    if path not in MATMULS:
        raise ValueError(f"The matmul path must be one of {', '.join(MATMULS)}, not {path!r}.")
    if weights is None:
        if kernel is None:
            raise ValueError("ternary_matmul needs a kernel or its quantized weights.")
        weights = quantize_weights(kernel)
    sink = jnp.zeros(weights.codes.shape, jnp.float32) if kernel is None else kernel.astype(jnp.float32)
    y = MATMULS[path](x.reshape(-1, x.shape[-1]), sink, weights)
    return y.reshape(*x.shape[:-1], y.shape[-1])
