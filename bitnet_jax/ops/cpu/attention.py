"""Flash attention with RoPE. Twins: `model.attention.dense_attention` and `model.cache.attend_with_cache`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from bitnet_jax.kernels.library import call, like

Arrays = Sequence[jax.Array]


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def attention(variant: str, qkv: Arrays, rotation: Arrays, first_visible_BT: jax.Array) -> jax.Array:
    """`rotation` is the cosines and sines [T, E / 2]. `first_visible_BT` must not decrease along a row."""
    return _forward(variant, qkv, rotation, first_visible_BT)[0]


def _forward(variant: str, qkv: Arrays, rotation: Arrays, first_visible_BT: jax.Array) -> tuple[jax.Array, Any]:
    batch, length, heads, _ = qkv[0].shape
    inputs = [*qkv, *rotation, jnp.broadcast_to(first_visible_BT, (batch, length)).astype(jnp.int32)]
    outputs = call(variant, "attention", inputs, [qkv[0], like((batch, heads, length))])
    return outputs[0], inputs + outputs


def _backward(variant: str, residuals: Any, d_out: jax.Array) -> tuple[Any, ...]:
    return call(variant, "attention_backward", [*residuals, d_out], residuals[:3]), None, None


attention.defvjp(_forward, _backward)


def cached_attention(
    variant: str, cache: Arrays, qkv: Arrays, rotation: Arrays, first_visible_BT: jax.Array, spans: Arrays
) -> tuple[jax.Array, list[jax.Array]]:
    """`cache` is keys, their scales, values and theirs. `spans` is each row's first position and token count."""
    integers = [array.astype(jnp.int32) for array in (first_visible_BT, *spans)]
    in_place = {index: index + 1 for index in range(4)}
    outputs = [like(qkv[0].shape), *cache]
    out, *cache = call(variant, "cached_attention", [*cache, *qkv, *rotation, *integers], outputs, in_place=in_place)
    return out, cache
