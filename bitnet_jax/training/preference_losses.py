"""DPO's and GRPO's losses, from each target token's loss in nats. Like the cross-entropy, they are weighted sums."""

from typing import Any

import jax
import jax.numpy as jnp

from bitnet_jax.data.batch import Batch
from bitnet_jax.model import Transformer


def dpo_loss(beta: float, nats_BT: jax.Array, batch: Batch) -> jax.Array:
    """-log sigmoid(beta x margin) for each pair, whose tokens' weights add up to 1.

    The margin is how much likelier than under the reference the chosen answer is, less the same for the rejected one.
    """
    weights_BT, sides_BT = batch.targets[1], batch.advantages[:, 1:]
    gains_BT = jnp.where(weights_BT > 0, sides_BT * (batch.reference_nats[:, 1:] - nats_BT), 0)
    pair_BT = jnp.cumsum(sides_BT > batch.advantages[:, :-1], axis=1)  # A pair starts where -1 turns to 1.

    def by_pair(values_BT: jax.Array) -> jax.Array:
        return jax.vmap(lambda values, pair: jax.ops.segment_sum(values, pair, len(pair)))(values_BT, pair_BT)

    return -(by_pair(weights_BT) * jax.nn.log_sigmoid(beta * by_pair(gains_BT))).sum()


def grpo_loss(kl_weight: float, nats_BT: jax.Array, batch: Batch) -> jax.Array:
    """The policy gradient, and an estimate of the KL divergence from the reference.

    The samples come from these very weights, so the ratio to the sampling policy is 1 and needs no clipping. Only its
    gradient counts.
    """
    weights_BT = batch.targets[1]
    costs_BT = -batch.advantages[:, 1:]
    if kl_weight:
        log_ratio_BT = jnp.where(weights_BT > 0, nats_BT - batch.reference_nats[:, 1:], 0)
        costs_BT += kl_weight * (jnp.expm1(log_ratio_BT) - log_ratio_BT)
    ratio_BT = jnp.exp(jax.lax.stop_gradient(nats_BT) - nats_BT)
    return (ratio_BT * costs_BT * weights_BT).sum()


def through_nats(loss_of: Any, model: Transformer, hidden_BTD: jax.Array, head_VD: Any, batch: Batch) -> jax.Array:
    """Any function of the tokens' losses has the gradient of a cross-entropy that is weighted by its slopes.

    So it takes two passes over the head, and no more memory than one.
    """
    (targets_BT, weights_BT), shards = batch.targets, model.placement.batch_shards
    cross_entropy = model.compute.ops.cross_entropy
    _, nats_BT = cross_entropy(*jax.lax.stop_gradient((hidden_BTD, head_VD)), targets_BT, weights_BT, shards)
    loss, slopes_BT = jax.value_and_grad(loss_of)(nats_BT, batch)
    weighted, _ = cross_entropy(hidden_BTD, head_VD, targets_BT, slopes_BT, shards)
    return loss + (weighted - jax.lax.stop_gradient(weighted))
