"""Losses over a stretch of the sequence at a time. A whole batch's logits would take more memory than the model."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

MAX_LOGITS_PER_DEVICE = 1 << 25

# (hidden states [B, T, D], the head, anything else with the axes B and T) -> each token's loss [B, T]
TokenLosses = Callable[[jax.Array, Any, Any], jax.Array]


def weighted_sum(
    losses_of: TokenLosses,
    hidden_BTD: jax.Array,
    head_VD: Any,
    others: Any,
    weights_BT: jax.Array,
    shards: int = 1,
    max_logits: int | None = None,
) -> tuple[jax.Array, jax.Array]:
    """The weighted sum of the tokens' losses, and each one's loss.

    The sum has gradients for the hidden states, and for the head unless that is a frozen table. They are taken while
    each stretch's logits exist, so none is computed twice.
    """
    rows, length = weights_BT.shape
    budget = (max_logits or MAX_LOGITS_PER_DEVICE) // (max(rows // shards, 1) * head_VD.shape[0])
    count = next((n for n in range(1, length) if length % n == 0 and length // n <= budget), length)
    pieces = jax.tree.map(
        lambda x: x.reshape(rows, count, -1, *x.shape[2:]).swapaxes(0, 1), (hidden_BTD, others, weights_BT)
    )
    total, losses_CBT = _sum_over_stretches(losses_of, head_VD, *pieces)
    return total, jax.lax.stop_gradient(losses_CBT).swapaxes(0, 1).reshape(rows, length)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _sum_over_stretches(losses_of: TokenLosses, head: Any, hidden: jax.Array, others: Any, weights: jax.Array) -> Any:
    losses = jax.lax.map(lambda piece: losses_of(piece[0], head, piece[1]), (hidden, others))
    return (losses * weights).sum(), losses


def _forward(losses_of: TokenLosses, head: Any, hidden: jax.Array, others: Any, weights: jax.Array) -> Any:
    trained = None if isinstance(head, tuple) else head

    def add_stretch(d_head: Any, piece: Any) -> Any:
        hidden, others, weights = piece
        losses, pull_back = jax.vjp(lambda x, w: losses_of(x, head if w is None else w, others), hidden, trained)
        d_hidden, d_head_here = pull_back(weights)
        return jax.tree.map(jnp.add, d_head, d_head_here), (losses, d_hidden)

    zeros = jax.tree.map(jnp.zeros_like, trained)
    d_head, (losses, d_hidden) = jax.lax.scan(add_stretch, zeros, (hidden, others, weights))
    return ((losses * weights).sum(), losses), (d_head, d_hidden)


def scale_gradients(gradients: Any, d_results: Any) -> Any:
    """The backward pass of a sum whose gradients the forward pass has already taken."""
    return jax.tree.map(lambda gradient: (gradient * d_results[0]).astype(gradient.dtype), gradients)


_sum_over_stretches.defvjp(_forward, lambda _, gradients, d: (*scale_gradients(gradients, d), None, None))
