"""Floating-point products that are summed in float32, whatever their operands' precision."""

import jax
import jax.numpy as jnp


def einsum32(subscripts: str, left: jax.Array, right: jax.Array) -> jax.Array:
    # Older releases compile some bfloat16 products for a CPU, and then fail to run them. Widening changes no value.
    if jax.__version_info__ < (0, 10) and jax.default_backend() == "cpu":
        left, right = left.astype(jnp.float32), right.astype(jnp.float32)
    return jnp.einsum(subscripts, left, right, preferred_element_type=jnp.float32)
