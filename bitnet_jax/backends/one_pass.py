"""The chunked loss with its gradients in one pass, where the core's backward pass computes the logits again."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from bitnet_jax.backends.checking import agrees, draw
from bitnet_jax.core.objectives import Head


@dataclass(frozen=True)
class OnePassHead(Head):
    def sum_chunks(self, loss_of: Any, table: Any, *chunks: Any) -> Any:
        kernel, python = (partial(each, _probe_loss) for each in (_sum_chunks, super().sum_chunks))
        probe = draw(4), draw(2, 3, 4, seed=1), None, draw(2, 3, seed=2)
        is_right = agrees("one-pass", "the sum over chunks", kernel, python, *probe, gradients=2)
        total, losses = (_sum_chunks if is_right else super().sum_chunks)(loss_of, table, *chunks)
        return total, jax.lax.stop_gradient(losses)


def _probe_loss(hidden: jax.Array, table: jax.Array, _: None) -> jax.Array:
    return jnp.square(hidden @ table)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _sum_chunks(loss_of: Any, table: Any, hidden: jax.Array, others: Any, weights: jax.Array) -> Any:
    losses = jax.lax.map(lambda chunk: loss_of(chunk[0], table, chunk[1]), (hidden, others))
    return (losses * weights).sum(), losses


def _forward(loss_of: Any, table: Any, hidden: jax.Array, others: Any, weights: jax.Array) -> Any:
    trained = table if hasattr(table, "dtype") else None  # A frozen table is no array.

    def add_chunk(d_table: Any, chunk: Any) -> Any:
        losses, pull_back = jax.vjp(lambda x, w: loss_of(x, table if w is None else w, chunk[1]), chunk[0], trained)
        d_hidden, d_table_here = pull_back(chunk[2])
        return jax.tree.map(jnp.add, d_table, d_table_here), (losses, d_hidden)

    zeros = jax.tree.map(jnp.zeros_like, trained)
    d_table, (losses, d_hidden) = jax.lax.scan(add_chunk, zeros, (hidden, others, weights))
    return ((losses * weights).sum(), losses), (d_table, d_hidden)


def is_differentiated(operands: Any) -> bool:
    """For the forward rule of a `custom_vjp` with `symbolic_zeros`, which is told what is frozen."""
    return any(leaf.perturbed for leaf in jax.tree.leaves(operands))


def filled(gradients: Any) -> Any:
    """For its backward rule: arrays in place of the symbolic zeros."""
    return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype) if isinstance(x, SymbolicZero) else x, gradients)


def scale_gradients(grads: Any, factor: jax.Array) -> Any:
    return jax.tree.map(lambda grad: (grad * factor).astype(grad.dtype), grads)


_sum_chunks.defvjp(_forward, lambda _, grads, d: (*scale_gradients(grads, d[0]), None, None))
