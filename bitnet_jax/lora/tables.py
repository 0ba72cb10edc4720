"""The frozen embedding and head, which stay on the device: as bfloat16 bits where that loses nothing."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bitnet_jax.lora.streaming.layout import page_aligned
from bitnet_jax.model.loss import project
from bitnet_jax.quant.products import einsum32
from bitnet_jax.weights.rows import row_ranges
from bitnet_jax.weights.stored import StoredModel

MAX_STRETCH_VALUES = 1 << 22


class Tables(NamedTuple):
    embedding_VD: jax.Array
    untied_head_VD: jax.Array | None
    final_gain: jax.Array

    @property
    def head_VD(self) -> jax.Array:
        return self.embedding_VD if self.untied_head_VD is None else self.untied_head_VD


def load_tables(stored: StoredModel, sharding: jax.sharding.Sharding) -> Tables:
    def load(name: str) -> jax.Array:
        return jax.block_until_ready(jax.device_put(_read_table(stored, name), sharding))

    final_gain = jax.device_put(stored.gain(None, "final_norm"), sharding)
    return Tables(load("embedding"), None if stored.config.tie_head else load("head"), final_gain)


def _read_table(stored: StoredModel, name: str) -> np.ndarray:
    ranges = list(row_ranges(stored.vocab_size))

    def bits(rows: slice) -> np.ndarray:
        return np.ascontiguousarray(stored.table(name, rows), np.float32).view(np.uint32)

    is_narrow = not any((bits(rows) & 0xFFFF).any() for rows in ranges)
    dtype = np.dtype(np.uint16 if is_narrow else np.float32)
    table = page_aligned(stored.vocab_size * stored.config.width * dtype.itemsize).view(dtype)
    table = table.reshape(stored.vocab_size, -1)
    for rows in ranges:
        table[rows] = bits(rows) >> 16 if is_narrow else bits(rows).view(np.float32)
    return table


def widen(rows: jax.Array) -> jax.Array:
    """To float32. A table isn't typed bfloat16, as XLA's CPU code would widen all of it to take a few rows."""
    return rows if rows.dtype == jnp.float32 else jax.lax.bitcast_convert_type(jnp.uint32(rows) << 16, jnp.float32)


def head_losses(hidden_BTD: jax.Array, head_VD: jax.Array, targets_BT: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each token's loss, and its gradient for the hidden state.

    One pass over stretches of the vocabulary, with flash attention's running softmax: the gradient is the head's
    rows averaged by their probabilities, less the target's row.
    """
    (vocab_size, width), dtype = head_VD.shape, hidden_BTD.dtype
    stretches = -(-vocab_size * max(width, targets_BT.size) // MAX_STRETCH_VALUES)
    size = min(max(-(-vocab_size // stretches), 256), vocab_size)

    def add_stretch(sums: Any, first: jax.Array) -> tuple[Any, None]:
        top_BT, total_BT, mixed_BTD = sums
        start = jnp.minimum(first, vocab_size - size)  # The last stretch overlaps the one before.
        rows_VD = widen(jax.lax.dynamic_slice_in_dim(head_VD, start, size)).astype(dtype)
        logits = jnp.where(start + jnp.arange(size) >= first, project(hidden_BTD, rows_VD), -jnp.inf)
        new_top_BT = jnp.maximum(top_BT, logits.max(-1))
        shares, kept_BT = jnp.exp(logits - new_top_BT[..., None]), jnp.exp(top_BT - new_top_BT)
        mixed_BTD = kept_BT[..., None] * mixed_BTD + einsum32("btv,vd->btd", shares.astype(dtype), rows_VD)
        return (new_top_BT, kept_BT * total_BT + shares.sum(-1), mixed_BTD), None

    empty = jnp.full(targets_BT.shape, -jnp.inf), jnp.zeros(targets_BT.shape), jnp.zeros(hidden_BTD.shape)
    (top_BT, total_BT, mixed_BTD), _ = jax.lax.scan(add_stretch, empty, jnp.arange(0, vocab_size, size))
    target_BTD = jnp.float32(widen(head_VD[targets_BT]).astype(dtype))
    losses_BT = top_BT + jnp.log(total_BT) - (target_BTD * hidden_BTD).sum(-1)
    return losses_BT, mixed_BTD / total_BT[..., None] - target_BTD
