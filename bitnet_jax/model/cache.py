"""One layer's KV cache, and attention over it. Axes: B batch, K KV heads, S slots, T new tokens, E a head's size."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from bitnet_jax.config import ModelConfig
from bitnet_jax.model.attention import masked_attention
from bitnet_jax.model.compute import Compute
from bitnet_jax.model.positions import Positions, rotate
from bitnet_jax.ops.cpu import attention as kernels
from bitnet_jax.quant import quantize_activations


class KVCache(NamedTuple):
    """A ring: position p lives in slot p % S. Vectors are float32, bfloat16, or int8 times their scale."""

    keys_BKSE: jax.Array
    key_scales_BKS: jax.Array
    values_BKSE: jax.Array
    value_scales_BKS: jax.Array

    @staticmethod
    def empty(config: ModelConfig, batch: int, slots: int, dtype: str) -> "KVCache":
        shape = (batch, config.kv_head_count, slots, config.head_dim)
        return KVCache(*(array for _ in "kv" for array in (jnp.zeros(shape, dtype), jnp.zeros(shape[:3], jnp.float32))))


def attend_with_cache(
    compute: Compute, qkv: list[jax.Array], positions: Positions, cache: KVCache
) -> tuple[jax.Array, KVCache]:
    """Append the real tokens' keys and values, then attend. The cache must have room for all that they see."""
    start_B, count_B = positions.index_BT[:, 0], positions.count_B
    assert count_B is not None
    if compute.attention == "native":
        assert compute.kernels
        rotation, spans = (positions.cos_BTE, positions.sin_BTE), (start_B, count_B)
        out, arrays = kernels.cached_attention(compute.kernels, cache, qkv, rotation, positions.first_visible_BT, spans)
        return out, KVCache(*arrays)

    slots, end_B1 = cache.keys_BKSE.shape[2], (start_B + count_B)[:, None]
    slot_BT = jnp.where(positions.index_BT < end_B1, positions.index_BT % slots, slots)
    cache = KVCache(*_write(*cache[:2], slot_BT, rotate(qkv[1], positions)), *_write(*cache[2:], slot_BT, qkv[2]))
    held_B1S = (end_B1 - 1 - (end_B1 - 1 - jnp.arange(slots)) % slots)[:, None]
    visible_BTS = (held_B1S >= positions.first_visible_BT[..., None]) & (held_B1S <= positions.index_BT[..., None])
    k, v = ((vectors * scales[..., None]).swapaxes(1, 2) for vectors, scales in (cache[:2], cache[2:]))
    return masked_attention(rotate(qkv[0], positions), k, v, visible_BTS), cache


def _write(vectors: jax.Array, scales: jax.Array, slot_BT: jax.Array, new_BTKE: jax.Array) -> tuple[jax.Array, ...]:
    values, scale = quantize_activations(new_BTKE) if vectors.dtype == jnp.int8 else (new_BTKE, jnp.ones(1))
    where = jnp.arange(len(slot_BT))[:, None], slice(None), slot_BT
    return vectors.at[where].set(values.astype(vectors.dtype), mode="drop"), scales.at[where].set(
        scale[..., 0], mode="drop"
    )
