"""Flash attention in plain JAX, for any device: memory linear in the context, and unseen blocks skipped.

Axes: N blocks, B batch, K KV heads, G heads in a group, T queries and S keys of a block, E a head's size.
"""

from typing import Any

import jax
import jax.numpy as jnp

from bitnet_jax.core.quant import einsum32

BLOCK_TOKENS = 256
_HIDDEN = -1e30


def blockwise_attention(
    q_BTHE: jax.Array, k: jax.Array, v: jax.Array, first_visible_BT: jax.Array, block: int = BLOCK_TOKENS
) -> jax.Array:
    batch, length, _, size = q_BTHE.shape
    block = min(block, length)

    def in_blocks(x: jax.Array, mode: str = "constant") -> jax.Array:
        padding = [(0, -length % block * (axis == 1)) for axis in range(x.ndim)]
        return jnp.pad(x, padding, mode).reshape(batch, -1, block, *x.shape[2:]).swapaxes(0, 1)

    q_NBKGTE = in_blocks(q_BTHE.reshape(batch, length, k.shape[2], -1, size)).transpose(0, 1, 3, 4, 2, 5)
    k_NBKSE, v_NBKSE = (in_blocks(x).swapaxes(2, 3) for x in (k, v))
    out_NBKGTE = _flash(q_NBKGTE, k_NBKSE, v_NBKSE, in_blocks(first_visible_BT, "edge"))
    return out_NBKGTE.transpose(1, 0, 4, 2, 3, 5).reshape(batch, -1, *q_BTHE.shape[2:])[:, :length]


def _scores(q: jax.Array, k: jax.Array, first_BT: jax.Array, query_block: Any, key_block: Any) -> jax.Array:
    block, size = q.shape[-2:]
    queries, keys = query_block * block + jnp.arange(block), key_block * block + jnp.arange(block)
    visible_BTS = (keys <= queries[:, None]) & (keys >= first_BT[..., None])
    return jnp.where(visible_BTS[:, None, None], einsum32("bkgte,bkse->bkgts", q, k) * size**-0.5, _HIDDEN)


def _over_visible_keys(first_BT: jax.Array, query_block: jax.Array, step: Any, initial: Any) -> Any:
    return jax.lax.fori_loop(first_BT.min() // first_BT.shape[1], query_block + 1, step, initial)


@jax.custom_vjp
def _flash(q: jax.Array, k: jax.Array, v: jax.Array, first_NBT: jax.Array) -> jax.Array:
    return _flash_forward(q, k, v, first_NBT)[0]


def _flash_forward(q: jax.Array, k: jax.Array, v: jax.Array, first_NBT: jax.Array) -> tuple[jax.Array, Any]:
    def attend_block(inputs: Any) -> tuple[jax.Array, jax.Array]:
        index, queries, first_BT = inputs

        def add_keys(key_block: jax.Array, running: Any) -> Any:
            top, total, sums = running
            scores = _scores(queries, k[key_block], first_BT, index, key_block)
            new_top = jnp.maximum(top, scores.max(-1, keepdims=True))
            weights, decay = jnp.exp(scores - new_top), jnp.exp(top - new_top)
            added = einsum32("bkgts,bkse->bkgte", weights.astype(v.dtype), v[key_block])
            return new_top, total * decay + weights.sum(-1, keepdims=True), sums * decay + added

        zeros = jnp.zeros(queries.shape, jnp.float32)
        top, total, sums = _over_visible_keys(
            first_BT, index, add_keys, (zeros[..., :1] + _HIDDEN, zeros[..., :1], zeros)
        )
        return (sums / total).astype(q.dtype), top + jnp.log(total)

    out, log_totals = jax.lax.map(attend_block, (jnp.arange(len(q)), q, first_NBT))
    return out, (q, k, v, first_NBT, out, log_totals)


def _flash_backward(residuals: Any, d_out: jax.Array) -> tuple[Any, ...]:
    q, k, v, first_NBT, out, log_totals = residuals

    def through_block(d_keys_and_values: Any, inputs: Any) -> tuple[Any, jax.Array]:
        index, queries, first_BT, outputs, log_total, d_outputs = inputs
        baseline = (outputs.astype(jnp.float32) * d_outputs).sum(-1, keepdims=True)

        def through_keys(key_block: jax.Array, sums: Any) -> Any:
            d_q, d_k, d_v = sums
            shares = jnp.exp(_scores(queries, k[key_block], first_BT, index, key_block) - log_total)
            d_shares = einsum32("bkgte,bkse->bkgts", d_outputs, v[key_block])
            d_scores = (shares * (d_shares - baseline) * q.shape[-1] ** -0.5).astype(q.dtype)
            return (
                d_q + einsum32("bkgts,bkse->bkgte", d_scores, k[key_block]),
                _add_at(d_k, key_block, einsum32("bkgts,bkgte->bkse", d_scores, queries)),
                _add_at(d_v, key_block, einsum32("bkgts,bkgte->bkse", shares.astype(q.dtype), d_outputs)),
            )

        initial = (jnp.zeros(queries.shape, jnp.float32), *d_keys_and_values)
        d_q, d_k, d_v = _over_visible_keys(first_BT, index, through_keys, initial)
        return (d_k, d_v), d_q.astype(q.dtype)

    zeros = jnp.zeros(k.shape, jnp.float32)
    blocks = (jnp.arange(len(q)), q, first_NBT, out, log_totals, d_out)
    (d_k, d_v), d_q = jax.lax.scan(through_block, (zeros, zeros), blocks)
    return d_q, d_k.astype(k.dtype), d_v.astype(v.dtype), None


def _add_at(blocks: jax.Array, index: jax.Array, addend: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_index_in_dim(blocks, blocks[index] + addend, index, 0)


_flash.defvjp(_flash_forward, _flash_backward)
