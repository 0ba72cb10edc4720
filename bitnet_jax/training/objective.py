"""What a step differentiates: the cross-entropy, perhaps with a teacher, perhaps on weights that are part float."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from bitnet_jax.config import DistillConfig
from bitnet_jax.data.batch import Batch
from bitnet_jax.model import Transformer, Tree, ternarize
from bitnet_jax.ops import chunks
from bitnet_jax.quant import straight_through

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
    model: Transformer, params: Tree, teacher: Teacher | None = None, ternary_share: jax.Array | None = None
) -> Objective:
    """Quantizes `params` once, for any number of micro-batches. A `ternary_share` blends that with the floats."""
    quantized = ternarize(params, model)
    if ternary_share is not None:
        float_twin = model.clone(config=dataclasses.replace(model.config, weights="float"))
        on_floats = make_objective(float_twin, params, teacher)
        return lambda params, *inputs: on_floats(_blend(params, quantized, ternary_share), *inputs)

    def objective(params: Tree, batch: Batch, key: jax.Array) -> jax.Array:
        rngs = {"dropout": key} if model.config.dropout else {}
        ours: Any = model.apply({"params": params, "quantized": quantized}, *batch.inputs, rngs=rngs, method="features")
        loss = prediction_loss(model, ours[0], ours[1], batch)
        if teacher is None:
            return loss
        weight, temperature = teacher.config.weight, teacher.config.temperature
        return (1 - weight) * loss + weight * temperature**2 * _divergence(model, ours, teacher, batch)

    return objective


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


def _blend(params: Tree, quantized: Tree, share: jax.Array) -> Tree:
    def blended(kernel: jax.Array, rounded: jax.Array) -> Tree:
        return {"kernel": straight_through(kernel, jnp.float32((1 - share) * kernel + share * rounded))}

    blocks = params["blocks"]
    changed = {
        name: blocks[name] | blended(blocks[name]["kernel"], layer["kernel"].dequantize())
        for name, layer in quantized["blocks"].items()
    }
    return params | {"blocks": blocks | changed}
