"""The head and the cross-entropy, a stretch of the sequence at a time: whole logits would dwarf the model."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from bitnet_jax.ops.cpu import passes
from bitnet_jax.quant.products import einsum32

MAX_LOGITS_PER_DEVICE = 1 << 25

# Hidden states [B, T, D] and the head [V, D].
Features = tuple[jax.Array, jax.Array]


def project(hidden: jax.Array, head_VD: jax.Array) -> jax.Array:
    """float32 logits, multiplied in the precision of `hidden`."""
    return einsum32("...d,vd->...v", hidden, head_VD.astype(hidden.dtype))


def chunk_count(rows_per_device: int, length: int, vocab_size: int) -> int:
    """The fewest equal stretches of the sequence whose logits each fit the budget."""
    divisors = (count for count in range(1, length + 1) if length % count == 0)
    return next((n for n in divisors if rows_per_device * length // n * vocab_size <= MAX_LOGITS_PER_DEVICE), length)


def token_losses(
    hidden_BTD: jax.Array, head_VD: jax.Array, targets_BT: jax.Array, chunks: int = 1, native: str | None = None
) -> jax.Array:
    """Each target's negative log-likelihood, in nats. `native` names the kernels to use instead of XLA's code."""
    if native:
        return passes.head_losses(native, hidden_BTD, head_VD, targets_BT)[0]
    pieces = _split(hidden_BTD, chunks), _split(targets_BT, chunks)
    return _join(jax.lax.map(lambda piece: cross_entropy(project(piece[0], head_VD), piece[1]), pieces))


@partial(jax.custom_vjp, nondiff_argnums=(3, 4))
def summed_loss(
    hidden_BTD: jax.Array, head_VD: jax.Array, targets_BT: jax.Array, chunks: int = 1, native: str | None = None
) -> jax.Array:
    """The sum of `token_losses`. Its gradients are taken while each stretch's logits exist, so none is recomputed."""
    return token_losses(hidden_BTD, head_VD, targets_BT, chunks, native).sum()


def _summed_forward(
    hidden_BTD: jax.Array, head_VD: jax.Array, targets_BT: jax.Array, chunks: int, native: str | None
) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    if native:
        losses, d_hidden, d_head = passes.head_losses(native, hidden_BTD, head_VD, targets_BT, gradients=True)
        return losses.sum(), (d_hidden, d_head)

    def add_stretch(d_head: jax.Array, piece: Any) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        hidden, targets = piece
        logits = project(hidden, head_VD)
        loss, d_logits = jax.value_and_grad(lambda logits: cross_entropy(logits, targets).sum())(logits)
        d_logits, head = d_logits.astype(hidden.dtype), head_VD.astype(hidden.dtype)
        d_hidden = einsum32("btv,vd->btd", d_logits, head)
        d_head += einsum32("btv,btd->vd", d_logits, hidden)
        return d_head, (loss, d_hidden.astype(hidden.dtype))

    pieces = _split(hidden_BTD, chunks), _split(targets_BT, chunks)
    d_head, (losses, d_hidden) = jax.lax.scan(add_stretch, jnp.zeros_like(head_VD), pieces)
    return losses.sum(), (_join(d_hidden), d_head)


def _summed_backward(
    chunks: int, native: str | None, gradients: tuple[jax.Array, jax.Array], scale: jax.Array
) -> tuple[jax.Array, jax.Array, None]:
    d_hidden, d_head = gradients
    return (d_hidden * scale).astype(d_hidden.dtype), d_head * scale, None


summed_loss.defvjp(_summed_forward, _summed_backward)


def summed_divergence(student: Features, teacher: Features, temperature: float, chunks: int = 1) -> jax.Array:
    """KL(teacher || student) of the softened predictions, summed over the tokens."""

    @jax.checkpoint
    def of_stretch(hidden: Features) -> jax.Array:
        ours, theirs = (
            jax.nn.log_softmax(project(states, head_VD) / temperature)
            for states, head_VD in zip(hidden, (student[1], teacher[1]), strict=True)
        )
        return (jnp.exp(theirs) * (theirs - ours)).sum()

    return jax.lax.map(of_stretch, (_split(student[0], chunks), _split(teacher[0], chunks))).sum()


def cross_entropy(logits: jax.Array, targets: jax.Array) -> jax.Array:
    # A masked sum, not a gather: its gradient needs no scatter, and it shards over the vocabulary.
    is_target = targets[..., None] == jnp.arange(logits.shape[-1])
    return jax.nn.logsumexp(logits, axis=-1) - jnp.where(is_target, logits, 0).sum(-1)


def _split(x_BT: jax.Array, chunks: int) -> jax.Array:
    return x_BT.reshape(x_BT.shape[0], chunks, -1, *x_BT.shape[2:]).swapaxes(0, 1)


def _join(x_CBT: jax.Array) -> jax.Array:
    return x_CBT.swapaxes(0, 1).reshape(x_CBT.shape[1], -1, *x_CBT.shape[3:])
