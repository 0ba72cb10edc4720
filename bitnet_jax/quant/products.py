"""Floating-point products that are summed in float32, whatever their operands' precision."""

import jax
import jax.numpy as jnp


def einsum32(subscripts: str, left: jax.Array, right: jax.Array) -> jax.Array:
    # Older releases compile some bfloat16 products for a CPU, and then fail to run them. Widening changes no value.
    if jax.__version_info__ < (0, 10) and jax.default_backend() == "cpu":
        left, right = left.astype(jnp.float32), right.astype(jnp.float32)
    return jnp.einsum(subscripts, left, right, preferred_element_type=jnp.float32)


def times_transposed(x: jax.Array, w_OI: jax.Array) -> jax.Array:
    """float32 `x @ w.T`. Both passes multiply in the precision of `x`, where JAX's own backward pass would widen."""
    return _forward(x, w_OI)[0] if x.dtype == jnp.float32 else _in_16_bits(x, w_OI)


def _forward(x: jax.Array, w_OI: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    return einsum32("...i,oi->...o", x, w_OI.astype(x.dtype)), (x, w_OI)


def _backward(operands: tuple[jax.Array, jax.Array], dy: jax.Array) -> tuple[jax.Array, jax.Array]:
    (x, w_OI), dy = operands, dy.astype(operands[0].dtype)
    dx = einsum32("...o,oi->...i", dy, w_OI.astype(x.dtype))
    return dx.astype(x.dtype), einsum32("...o,...i->oi", dy, x).astype(w_OI.dtype)


_in_16_bits = jax.custom_vjp(lambda x, w_OI: _forward(x, w_OI)[0])
_in_16_bits.defvjp(_forward, _backward)
