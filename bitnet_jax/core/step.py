"""The training state, and the one function that advances it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax.traverse_util import flatten_dict

from bitnet_jax.config import Config
from bitnet_jax.core.model import Transformer, Tree, each_projection, with_rounded
from bitnet_jax.core.objectives import Batch, Metrics, Objective, kl

SOWN = ("losses", "metrics")


class TrainState(NamedTuple):
    """There is no random state and no data position: both are functions of the seed and `step`."""

    step: jax.Array
    params: Tree
    optimizer: Any
    loss_scale: Any


class StepMetrics(NamedTuple):
    loss: jax.Array
    grad_norm: jax.Array
    learning_rate: jax.Array
    loss_scale: jax.Array
    applied: jax.Array
    scored_share: jax.Array
    others: Metrics


def sown_values(sown: Any) -> tuple[Any, Metrics]:
    """The sum of the sown losses, and all that was sown by name. Over the layers, losses add up and metrics average."""
    total, metrics = jnp.float32(0), {}
    for name, calls in flatten_dict(sown, sep="/").items():
        values = jnp.float32(jnp.concatenate(calls) if "/blocks/" in name else jnp.stack(calls))
        is_loss = name.startswith("losses/")
        metrics[name.replace("/blocks/", "/", 1)] = value = len(values) * values.mean() if is_loss else values.mean(0)
        total += value if is_loss else 0
    return total, metrics


@dataclass(frozen=True)
class Step:
    config: Config
    model: Transformer
    objective: Objective
    optimizer: Any
    total_steps: int
    teacher: Transformer | None = None

    def train_step(self, state: TrainState, batch: Batch, teacher_params: Any = None) -> tuple[TrainState, StepMetrics]:
        return self.update(state, batch, *self.gradients(state, batch, teacher_params))

    def gradients(self, state: TrainState, batch: Batch, teacher_params: Any = None) -> Any:
        """The weights are quantized once, for all the micro-batches that lie along the batch's first axis."""
        config, progress = self.model.config, state.step / self.total_steps
        rounded = each_projection(config, partial(self.model.quantize, progress=progress), state.params["blocks"])
        prepare = partial(with_rounded, config, rounded=rounded, progress=progress)
        return self.accumulate(prepare, state, batch, teacher_params)

    def accumulate(self, prepare: Callable[[Tree], Tree], state: TrainState, batch: Batch, teacher_params: Any) -> Any:
        """((loss, metrics), gradients), as means times the loss scale. `prepare` makes the blocks ready to run."""
        token_weight, keys = self.token_weight_and_keys(state, batch)

        def scaled_loss(params: Tree, batch: Batch, key: jax.Array) -> Any:
            sums = self.loss(params | {"blocks": prepare(params["blocks"])}, batch, key, teacher_params)
            return optax.tree.scale(token_weight, sums)

        def add(grads: Tree, inputs: tuple[Batch, jax.Array]) -> Any:
            values, own = jax.value_and_grad(scaled_loss, has_aux=True)(state.params, *inputs)
            return optax.tree.add(grads, own), values

        if len(keys) == 1:  # Spares a second copy of the gradients.
            return jax.value_and_grad(scaled_loss, has_aux=True)(state.params, batch.map(lambda x: x[0]), keys[0])
        grads, values = jax.lax.scan(add, optax.tree.zeros_like(state.params), (batch, keys))
        return jax.tree.map(lambda each: each.sum(0), values), grads

    def loss(self, params: Tree, batch: Batch, key: jax.Array, teacher_params: Any = None) -> tuple[Any, Metrics]:
        """A micro-batch's loss and metrics, summed with its weights."""
        options: Any = {"rngs": {"dropout": key}, "method": "features", "mutable": SOWN}
        features, sown = self.model.apply({"params": params}, *batch.inputs, **options)
        loss, metrics = self.objective.loss(features[0], features[1], batch)
        if self.teacher:
            theirs: Any = self.teacher.apply({"params": teacher_params}, *batch.inputs, method="features")
            share, temperature = self.config.distill.weight, self.config.distill.temperature
            loss = (1 - share) * loss + share * temperature**2 * kl(features, theirs, batch.targets[1], temperature)
        weight, (sown_loss, sown_metrics) = batch.targets[1].sum(), sown_values(sown)
        return loss + weight * sown_loss, jax.tree.map(lambda mean: weight * jnp.float32(mean), metrics | sown_metrics)

    def token_weight_and_keys(self, state: TrainState, batch: Batch) -> tuple[jax.Array, jax.Array]:
        """The divisor is at least 1, as a batch may be all prompt."""
        key = jax.random.fold_in(jax.random.key(self.config.run.seed), state.step)
        return self.loss_scale(state) / batch.targets[1].sum().clip(1), jax.random.split(key, len(batch.tokens))

    def loss_scale(self, state: TrainState) -> jax.Array:
        return state.loss_scale.value if self.model.dtype == "float16" else jnp.float32(1)

    def update(self, state: TrainState, batch: Batch, *totals: Any) -> tuple[TrainState, StepMetrics]:
        """If the loss or the gradients aren't finite, the weights and the optimizer stay as they are."""
        (loss, others), grads = jax.tree.map(lambda total: total / self.loss_scale(state), totals)
        grad_norm = self.optimizer.gradient_norm(grads)
        finite = jnp.isfinite(loss) & jnp.isfinite(grad_norm)
        params, moments, learning_rate = self.optimizer.update(state, grads, grad_norm, finite)
        next_scale = state.loss_scale.after(finite) if self.model.dtype == "float16" else state.loss_scale
        scored_share = 1 - (1 - batch.targets[1]).mean()
        metrics = StepMetrics(loss, grad_norm, learning_rate, self.loss_scale(state), finite, scored_share, others)
        return TrainState(state.step + 1, params, moments, next_scale), metrics
