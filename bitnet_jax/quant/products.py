"""Floating-point products that are summed in float32, whatever their operands' precision."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike


def einsum32(subscripts: str, left: jax.Array, right: jax.Array, result: DTypeLike = jnp.float32) -> jax.Array:
    """Ask for a 16-bit `result` here: a GPU would write the float32 one to memory before a later cast."""
    # Older releases compile some bfloat16 products for a CPU, and then fail to run them. Widening changes no value.
    if jax.__version_info__ < (0, 10) and jax.default_backend() == "cpu":
        return jnp.einsum(subscripts, left.astype(jnp.float32), right.astype(jnp.float32)).astype(result)
    return jnp.einsum(subscripts, left, right, preferred_element_type=result)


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
