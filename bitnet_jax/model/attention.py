"""Rotary positions, the KV cache, and causal grouped-query attention.

Axes: B batch, T queries, S keys, H heads, K KV heads, G heads in a group, E a head's size.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp


class KVCache(NamedTuple):
    """Position p lives in slot p. A whole model's cache has a leading axis of layers."""

    keys_BSKE: jax.Array
    values_BSKE: jax.Array

    def write(self, k_BTKE: jax.Array, v_BTKE: jax.Array, start: jax.Array) -> "KVCache":
        keys, values = (
            jax.lax.dynamic_update_slice_in_dim(old, new.astype(old.dtype), start, axis=1)
            for old, new in zip(self, (k_BTKE, v_BTKE), strict=True)
        )
        return KVCache(keys, values)


def rotate(x_BTHE: jax.Array, positions_T: jax.Array, base: float) -> jax.Array:
    """RoPE, pairing dimension i with i + E / 2 as transformers does."""
    half = x_BTHE.shape[-1] // 2
    angles = positions_T[:, None, None] * base ** (-jnp.arange(half, dtype=jnp.float32) / half)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    first, second = jnp.split(x_BTHE.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x_BTHE.dtype)


def attend(q_BTHE: jax.Array, k_BSKE: jax.Array, v_BSKE: jax.Array, positions_T: jax.Array) -> jax.Array:
    """Each query sees the keys up to its own position. Scores and softmax are float32."""
    batch, length, _, size = q_BTHE.shape
    dtype = q_BTHE.dtype
    q_BTKGE = q_BTHE.reshape(batch, length, k_BSKE.shape[2], -1, size)
    scores = jnp.einsum("btkge,bske->bkgts", q_BTKGE, k_BSKE.astype(dtype), preferred_element_type=jnp.float32)
    visible_TS = jnp.arange(k_BSKE.shape[1]) <= positions_T[:, None]
    shares = jax.nn.softmax(jnp.where(visible_TS, scores * size**-0.5, -jnp.inf)).astype(dtype)
    out = jnp.einsum("bkgts,bske->btkge", shares, v_BSKE.astype(dtype), preferred_element_type=jnp.float32)
    return out.reshape(q_BTHE.shape).astype(dtype)
