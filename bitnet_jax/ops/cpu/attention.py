"""Flash attention with RoPE."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from bitnet_jax.kernels.library import call, like
from bitnet_jax.ops.cache import KVCache
from bitnet_jax.ops.interface import Positions

Arrays = Sequence[jax.Array]


def attention(variant: str, q: jax.Array, k: jax.Array, v: jax.Array, positions: Positions) -> jax.Array:
    qkv = [x.astype(v.dtype) for x in (q, k, v)]
    return _attention(variant, qkv, [positions.cos_BTE[0], positions.sin_BTE[0]], positions.first_visible_BT)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attention(variant: str, qkv: Arrays, rotation: Arrays, first_visible_BT: jax.Array) -> jax.Array:
    """`rotation` is the cosines and sines [T, E / 2]. `first_visible_BT` must not decrease along a row."""
    return _forward(variant, qkv, rotation, first_visible_BT)[0]


def _forward(variant: str, qkv: Arrays, rotation: Arrays, first_visible_BT: jax.Array) -> tuple[jax.Array, Any]:
    batch, length, heads, _ = qkv[0].shape
    inputs = [*qkv, *rotation, jnp.broadcast_to(first_visible_BT, (batch, length)).astype(jnp.int32)]
    outputs = call(variant, "attention", inputs, [qkv[0], like((batch, heads, length))])
    return outputs[0], inputs + outputs


def _backward(variant: str, residuals: Any, d_out: jax.Array) -> tuple[Any, ...]:
    return call(variant, "attention_backward", [*residuals, d_out], residuals[:3]), None, None


_attention.defvjp(_forward, _backward)


def cached_attention(
    variant: str, q: jax.Array, k: jax.Array, v: jax.Array, positions: Positions, cache: KVCache
) -> tuple[jax.Array, KVCache]:
    row_B = jnp.arange(len(q)) if positions.cache_row_B is None else positions.cache_row_B
    spans: Any = positions.first_visible_BT, positions.index_BT[:, 0], positions.count_B, row_B
    inputs = [*cache, q, k, v, positions.cos_BTE, positions.sin_BTE, *(x.astype(jnp.int32) for x in spans)]
    in_place = {index: index + 1 for index in range(4)}
    out, *arrays = call(variant, "cached_attention", inputs, [like(q.shape), *cache], in_place=in_place)
    return out, KVCache(*arrays)
