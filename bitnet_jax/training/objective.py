"""What a step differentiates: the cross-entropy, perhaps with a teacher, perhaps on weights that are part float."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from bitnet_jax.config import Config, DistillConfig
from bitnet_jax.data.batch import Batch
from bitnet_jax.model import Transformer, Tree
from bitnet_jax.model.quantizing import each_projection, quantize, ready_blocks, with_kernels, with_surrogates
from bitnet_jax.ops import chunks
from bitnet_jax.quant import Quantized, Quantizer, straight_through
from bitnet_jax.quant.interface import FINISHED, Progress
from bitnet_jax.training.preference_losses import dpo_loss, grpo_loss, through_nats

# (params, a micro-batch, a dropout key) -> the loss, summed over the tokens by their weights
Objective = Callable[[Tree, Batch, jax.Array], jax.Array]


class Teacher(NamedTuple):
    config: DistillConfig
    model: Transformer
    variables: Tree


def prediction_loss(model: Transformer, hidden_BTD: jax.Array, head_VD: Any, batch: Batch) -> jax.Array:
    """What whole models and LoRA's adapters are trained on. Validation measures the plain cross-entropy."""
    targets_BT, weights_BT = batch.targets
    loss, _ = model.compute.ops.cross_entropy(hidden_BTD, head_VD, targets_BT, weights_BT, model.placement.batch_shards)
    return loss


def make_objective(
    model: Transformer,
    params: Tree,
    teacher: Teacher | None = None,
    ternary_share: jax.Array | None = None,
    progress: Progress = FINISHED,
    soft: bool = False,
    loss_of: Callable[..., jax.Array] = prediction_loss,
) -> Objective:
    """Quantizes `params` once, for any number of micro-batches. A `ternary_share` blends that with the floats.

    With `soft`, the codes are used as the quantizer gives them, whole numbers or not.
    """
    config, blocks = model.config, params["blocks"]
    codes = soft_codes(model, params, progress) if soft else quantize(blocks, config, model.compute.ops, progress)
    if ternary_share is not None:
        on_floats = make_objective(model.clone(config=dataclasses.replace(config, weights="float")), params, teacher)
        return lambda params, *inputs: on_floats(_blend(model, params, codes, ternary_share, progress), *inputs)
    quantized = {"blocks": ready_blocks(blocks, config, codes)} if codes else {}

    def objective(params: Tree, batch: Batch, key: jax.Array) -> jax.Array:
        params = params | {"blocks": with_surrogates(params["blocks"], config, progress)}
        rngs = {"dropout": key} if config.dropout else {}
        ours: Any = model.apply({"params": params, "quantized": quantized}, *batch.inputs, rngs=rngs, method="features")
        loss = loss_of(model, ours[0], ours[1], batch)
        if teacher is None:
            return loss
        weight, temperature = teacher.config.weight, teacher.config.temperature
        return (1 - weight) * loss + weight * temperature**2 * _divergence(model, ours, teacher, batch)

    return objective


def chosen_loss(config: Config) -> Callable[..., jax.Array]:
    """That of `train.objective`."""
    if config.train.objective == "dpo":
        return partial(through_nats, partial(dpo_loss, config.dpo.beta))
    if config.train.objective == "grpo":
        return partial(through_nats, partial(grpo_loss, config.grpo.kl))
    return prediction_loss


def soft_codes(model: Transformer, params: Tree, progress: Progress) -> dict[str, Quantized]:
    return each_projection(partial(Quantizer.of(model.config), progress=progress), params["blocks"], model.config)


def _divergence(student: Transformer, features: Any, teacher: Teacher, batch: Batch) -> jax.Array:
    """KL(teacher || student) of the softened predictions."""
    their_hidden_BTD, their_head_VD = teacher.model.apply(teacher.variables, *batch.inputs, method="features")

    def of_tokens(our_hidden: jax.Array, our_head_VD: jax.Array, their_hidden: jax.Array) -> jax.Array:
        ours, theirs = (
            jax.nn.log_softmax(student.compute.ops.logits(*pair) / teacher.config.temperature)
            for pair in ((our_hidden, our_head_VD), (their_hidden, their_head_VD))
        )
        return (jnp.exp(theirs) * (theirs - ours)).sum(-1)

    hidden_BTD, head_VD = features
    shards = student.placement.batch_shards
    return chunks.weighted_sum(of_tokens, hidden_BTD, head_VD, their_hidden_BTD, batch.targets[1], shards)[0]


def _blend(model: Transformer, params: Tree, codes: dict[str, Quantized], share: jax.Array, progress: Progress) -> Tree:
    blocks = params["blocks"]
    surrogates = with_surrogates(blocks, model.config, progress, share)
    blended = {
        name: straight_through(
            surrogates[name]["kernel"], jnp.float32((1 - share) * blocks[name]["kernel"] + share * own.dequantize())
        )
        for name, own in codes.items()
    }
    return params | {"blocks": with_kernels(blocks, model.config, blended)}
