"""Sums by index without a scatter, as a GPU's deterministic scatter may launch a kernel for each token."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp


def segment_sum(data: jax.Array, segment_ids: jax.Array, num_segments: int) -> jax.Array:
    """As `jax.ops.segment_sum`, for ids within range."""
    return _sums(num_segments, data.reshape(len(data), -1), segment_ids).reshape(num_segments, *data.shape[1:])


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _sums(segments: int, rows_TD: jax.Array, ids_T: jax.Array) -> jax.Array:
    def add(earlier: Any, later: Any) -> Any:
        return later[0], later[1] + jnp.where((earlier[0] == later[0])[:, None], earlier[1], 0)

    order_T, ids_S = jnp.argsort(ids_T), jnp.arange(segments)
    sorted_T, sums_TD = jax.lax.associative_scan(add, (ids_T[order_T], rows_TD[order_T]))
    last_S = jnp.searchsorted(sorted_T, ids_S, side="right", method="scan_unrolled") - 1
    return jnp.where((sorted_T[last_S] == ids_S)[:, None], sums_TD[last_S], 0)


_sums.defvjp(lambda *operands: (_sums(*operands), operands[2]), lambda _, ids_T, d_SD: (d_SD[ids_T], None))


@jax.custom_vjp
def look_up(table_VD: jax.Array, tokens_GT: jax.Array) -> jax.Array:
    """For the gradient, each group G of tokens is sorted apart, so that none leaves its device."""
    return table_VD[tokens_GT]


look_up.defvjp(
    lambda table_VD, tokens_GT: (table_VD[tokens_GT], (table_VD[:, :0], tokens_GT)),
    lambda saved, d_GTD: (jax.vmap(partial(_sums, len(saved[0])))(jnp.asarray(d_GTD), saved[1]).sum(0), None),
)
