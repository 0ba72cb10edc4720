"""`model.matmul=fused`: the fused linear layer, and a loss in large chunks."""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from bitnet_jax.ops import chunks, reference
from bitnet_jax.ops.checking import agrees, loss_probe
from bitnet_jax.ops.fusing import fused_linear
from bitnet_jax.ops.gpu import linear, plain
from bitnet_jax.ops.gpu.plain import barrier
from bitnet_jax.ops.interface import Ops
from bitnet_jax.quant.products import einsum32

MAX_LOGITS_PER_DEVICE = 1 << 28


def ops(with_triton: bool) -> Ops:
    pieces: Any = plain
    if with_triton:
        from bitnet_jax.ops.gpu import triton as pieces
    name, kernel = "Triton" if with_triton else "fused", partial(linear.linear, pieces)
    fused = partial(fused_linear, name, kernel, lambda x, weights: weights.multiply(x))
    return dataclasses.replace(reference.ops(), linear=fused, cross_entropy=cross_entropy)


def cross_entropy(hidden_BTD: jax.Array, head_VD: Any, targets_BT: Any, weights_BT: Any, shards: int = 1) -> Any:
    def in_large_chunks(hidden: jax.Array, head_VD: Any, targets: Any, weights: Any, shards: int = 1) -> Any:
        return chunks.weighted_sum(_token_losses, hidden, head_VD, targets, weights, shards, MAX_LOGITS_PER_DEVICE)

    is_trained = not isinstance(head_VD, tuple)
    is_right = is_trained and agrees(
        "fused", "the loss", in_large_chunks, reference.cross_entropy, *loss_probe(), gradients=2
    )
    return (in_large_chunks if is_right else reference.cross_entropy)(
        hidden_BTD, head_VD, targets_BT, weights_BT, shards
    )


@jax.custom_vjp
def _token_losses(hidden_BTD: jax.Array, head_VD: jax.Array, targets_BT: jax.Array) -> jax.Array:
    """Validation keeps float32 logits. Where gradients are taken, they are held in the precision of `hidden`."""
    return reference.token_loss(reference.logits(hidden_BTD, head_VD), targets_BT)


def _forward(hidden_BTD: jax.Array, head_VD: jax.Array, targets_BT: jax.Array) -> Any:
    head_VD = head_VD.astype(hidden_BTD.dtype)
    logits_BTV = barrier(einsum32("btd,vd->btv", hidden_BTD, head_VD, hidden_BTD.dtype))
    log_total_BT = jax.nn.logsumexp(jnp.float32(logits_BTV), axis=-1)
    losses_BT = log_total_BT - jnp.take_along_axis(logits_BTV, targets_BT[..., None], -1, mode="clip")[..., 0]
    return losses_BT, (hidden_BTD, head_VD, targets_BT, *barrier((logits_BTV, log_total_BT)))


def _backward(saved: Any, weights_BT: jax.Array) -> Any:
    hidden_BTD, head_VD, targets_BT, logits_BTV, log_total_BT = saved
    d_logits = jnp.exp(logits_BTV - log_total_BT[..., None]) - (targets_BT[..., None] == jnp.arange(len(head_VD)))
    d_logits = barrier((d_logits * weights_BT[..., None]).astype(hidden_BTD.dtype))
    d_hidden = einsum32("btv,vd->btd", d_logits, head_VD, hidden_BTD.dtype)
    return d_hidden, einsum32("btv,btd->vd", d_logits, hidden_BTD), None


_token_losses.defvjp(_forward, _backward)
