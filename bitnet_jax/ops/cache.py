"""One layer's KV cache. Axes: B batch, K KV heads, S slots, T new tokens, E a head's size."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from bitnet_jax.config import ModelConfig
from bitnet_jax.ops.interface import Positions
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
        return KVCache(*(array for _ in "kv" for array in (jnp.zeros(shape, dtype), jnp.ones(shape[:3], jnp.float32))))

    def append(self, k_BTKE: jax.Array, v_BTKE: jax.Array, positions: Positions) -> tuple["KVCache", jax.Array]:
        """The cache with the real tokens added, and the position that each slot then holds."""
        assert positions.count_B is not None
        slots, end_B1 = self.keys_BKSE.shape[2], positions.index_BT[:, :1] + positions.count_B[:, None]
        slot_BT = jnp.where(positions.index_BT < end_B1, positions.index_BT % slots, slots)
        row_B = jnp.arange(len(slot_BT)) if positions.cache_row_B is None else positions.cache_row_B
        where = row_B[:, None], slice(None), slot_BT
        cache = KVCache(*_write(*self[:2], where, k_BTKE), *_write(*self[2:], where, v_BTKE))
        return cache, end_B1 - 1 - (end_B1 - 1 - jnp.arange(slots)) % slots

    def read(self, row_B: jax.Array | None = None) -> list[jax.Array]:
        """The keys and the values of some rows, or of all. Each is [B, S, K, E]."""
        arrays = [array if row_B is None else array[row_B] for array in self]
        pairs = arrays[:2], arrays[2:]
        return [(x * scales[..., None] if x.dtype == jnp.int8 else x).swapaxes(1, 2) for x, scales in pairs]


def _write(vectors: jax.Array, scales: jax.Array, where: Any, new_BTKE: jax.Array) -> tuple[jax.Array, ...]:
    if vectors.dtype == jnp.int8:
        new_BTKE, scale = quantize_activations(new_BTKE)
        scales = scales.at[where].set(scale[..., 0], mode="drop")
    return vectors.at[where].set(new_BTKE.astype(vectors.dtype), mode="drop"), scales
