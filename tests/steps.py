"""Batches and steps, as the tests make them."""

import dataclasses
import itertools

import jax.numpy as jnp
import numpy as np

from bitnet_jax.backends.int8 import integer_matmul
from bitnet_jax.config import Config, ModelConfig
from bitnet_jax.core.model import Transformer
from bitnet_jax.core.objectives import Batch, Head
from bitnet_jax.core.quant import ternary_matmul
from bitnet_jax.core.step import TrainState
from bitnet_jax.data.batch import starts_of
from bitnet_jax.data.flags import PROMPT_FLAG, split_flags
from bitnet_jax.data.pipeline import evaluation_rows, padded_batches, training_rows
from bitnet_jax.quant import quantize_weights
from bitnet_jax.training.objectives import objective_of
from bitnet_jax.training.optimizers import Optimizer
from bitnet_jax.training.recipe_step import step_class


def batch_of(tokens, weights, eos_id=0):
    return Batch(tokens, weights.astype(np.float32), starts_of(tokens == eos_id))


def training_batches(corpus, *, context, batch_size, seed, start_step=0, rows=None):
    """Each step's ids, with the flag of those that aren't scored."""
    steps = training_rows(corpus, context, batch_size, seed, rows)
    return (split_flags(steps[step])[0] | steps[step] & PROMPT_FLAG for step in itertools.count(start_step))


def evaluation_batches(stream, *, context, batch_size, rows=slice(None)):
    """Ids [rows, context + 1], and a mask [rows, context] of the scored targets."""
    for batch in padded_batches(evaluation_rows(stream, context), context, batch_size):
        tokens, scored = split_flags(batch[rows])
        yield tokens, scored[:, 1:]


def step_of(model, config=None, total_steps=10):
    config = dataclasses.replace(config or Config(), model=model.config)
    return step_class(config)(
        config, model, objective_of(config), Optimizer(config.optimizer, total_steps), total_steps
    )


def loss_and_gradients(step, params, batch, done=0):
    (loss, _), grads = step.gradients(TrainState(jnp.int32(done), params, None, None), batch)
    return loss, grads


def cross_entropy(hidden, table, targets, weights, **options):
    """The core's."""
    return Head(table, Transformer(ModelConfig(), 1).logits, **options).cross_entropy(hidden, targets, weights)


def next_logits(reader, ids):
    return reader.logits_from([list(ids)], [len(ids) - 1])[0][-1]


def quantized_matmul(x, kernel, weights=None, path="int8"):
    weights = weights or quantize_weights(kernel)
    return ternary_matmul(x, kernel, weights) if path == "fake" else integer_matmul(path, x, kernel, weights)
