"""The forward and backward passes over a frozen base, with one layer's weights at hand at a time.

With `recompute`, all the micro-batches go through a layer while it is there, and only the layers' inputs are kept.
Without, one micro-batch at a time goes through all the layers and keeps their activations. Both ways, and every tier,
run the same programs, so their results are equal bit for bit.
"""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax

from bitnet_jax.backends import routes
from bitnet_jax.backends.attach import Accelerated
from bitnet_jax.backends.tensors import rows_in_stacks
from bitnet_jax.core.model import Layer, Positions, Tree, layer_at, locate, stack_sown
from bitnet_jax.core.objectives import Batch, Objective
from bitnet_jax.core.step import SOWN, sown_values
from bitnet_jax.data.batch import with_target
from bitnet_jax.lora.adapters import adapters_at
from bitnet_jax.lora.base import Base
from bitnet_jax.lora.streaming.layout import widened


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Residuals:
    """What `jax.vjp` returned, less the frozen weights: as a program's results, those would be copied."""

    leaves: list[Any]
    structure: Any = field(metadata={"static": True})
    weight_places: tuple[int | None, ...] = field(metadata={"static": True})

    @staticmethod
    def of(pull_back: Any, weights: Tree) -> "Residuals":
        leaves, structure = jax.tree.flatten(pull_back)
        places = {id(leaf): place for place, leaf in enumerate(jax.tree.leaves(weights))}
        own = [None if id(leaf) in places else leaf for leaf in leaves]
        return Residuals(own, structure, tuple(places.get(id(leaf)) for leaf in leaves))

    def pull_back(self, weights: Tree, gradient: Any) -> Any:
        frozen, pairs = jax.tree.leaves(weights), zip(self.leaves, self.weight_places, strict=True)
        return self.structure.unflatten([leaf if place is None else frozen[place] for leaf, place in pairs])(gradient)


class LayerwisePasses:
    def __init__(
        self,
        model: Accelerated,
        attach: Callable[[Tree, Tree, Any], Tree],
        objective: Objective,
        jit: Callable[..., Any] = jax.jit,
        untrained_end: int | None = None,
    ) -> None:
        """`attach(frozen weights, trained ones, the layer's index)` gives a block's parameters.

        Where `untrained_end` is the target, the end of text is scored instead.
        """
        routes.check_layerwise(model.config)
        routes.check_layerwise_loss(model.config)
        self._model, self._attach, self._objective, self._untrained_end = model, attach, objective, untrained_end
        self.embed, self.forward, self.head = jit(self._embed), jit(self._forward), jit(self._head)
        self.backward = jit(self._backward, donate_argnums=0)
        self._zeros, self._predict, self.score = jit(optax.tree.zeros_like), jit(self._prediction), jit(self._token_nll)

    def loss_and_gradients(
        self, base: Base, adapters: Tree, inputs: Sequence[tuple[Batch, Any]], token_weight: Any, recompute: bool = True
    ) -> tuple[Any, Tree]:
        """As `Step.accumulate` returns them, from each micro-batch with its dropout key."""
        grads, values = self._zeros(adapters), []
        for group in [inputs] if recompute else [[each] for each in inputs]:
            own, grads = self._both_ways(base, adapters, group, token_weight, grads, recompute)
            values += own
        return jax.tree.map(lambda first, *rest: sum(rest, first), *values), grads

    def _both_ways(
        self, base: Base, adapters: Tree, inputs: Sequence[Any], token_weight: Any, grads: Tree, recompute: bool
    ) -> tuple[list[Any], Tree]:
        last, saved, sown = self._model.config.layers - 1, list[Any](), [list[Tree]() for _ in inputs]
        states = [self.embed(base.tables, *each) for each in inputs]
        with closing(base.layers.visit([*range(last), *range(last, -1, -1)])) as visits:
            for visit, (index, weights) in enumerate(visits):
                forward = partial(self.forward, weights, adapters, layer := layer_at(self._model.config, index))
                if visit <= last:
                    saved.append(list(states))
                    for place, each in enumerate(inputs):
                        states[place], own, *kept = forward(*each, states[place])[: 2 if recompute else 3]
                        saved[-1][place : place + len(kept)] = kept
                        sown[place].append(own)
                if visit == last:  # The last layer is at hand for both passes. From here `states` are gradients.
                    ends = zip(inputs, states, sown, strict=True)
                    results = [self.head(base.tables, *each, x, own, token_weight) for each, x, own in ends]
                    values, states = map(list, zip(*results, strict=True))
                if visit >= last:
                    for place, kept in enumerate(saved.pop()):
                        kept = forward(*inputs[place], kept)[2] if recompute else kept
                        grads, states[place] = jax.block_until_ready(
                            self.backward(grads, weights, layer, kept, states[place])
                        )
                jax.block_until_ready(states)
        return values, grads

    def last_states(self, base: Base, adapters: Tree, rows: Sequence[Batch]) -> list[jax.Array]:
        states = [self.embed(base.tables, batch, None) for batch in rows]
        with closing(base.layers.visit(range(self._model.config.layers))) as visits:
            for index, weights in visits:
                through = partial(self._predict, weights, adapters, layer_at(self._model.config, index))
                states = jax.block_until_ready([through(b, x) for b, x in zip(rows, states, strict=True)])
        return states

    def token_nll(self, base: Base, adapters: Tree, rows: Sequence[Batch]) -> list[jax.Array]:
        states = self.last_states(base, adapters, rows)
        return [self.score(base.tables, *each) for each in zip(rows, states, strict=True)]

    def _positions(self, batch: Batch) -> Positions:
        return locate(self._model.config, batch.inputs[1])

    def _embed(self, tables: Tree, batch: Batch, key: Any) -> Any:
        rngs = {} if key is None else {"dropout": key}
        return self._model.apply(tables, batch.inputs[0], self._positions(batch), method="embed", rngs=rngs)

    def _layer(self, weights: Tree, layer: Layer, batch: Batch, key: Any, own: Tree, x_BTD: jax.Array) -> Any:
        """The output with the layer's sown loss, and all that it has sown."""
        params = self._attach(weights, own, layer.index)
        key = None if key is None else jax.random.fold_in(key, layer.index)
        y_BTD, _, sown = self._model.run_layer(params, layer, x_BTD, self._positions(batch), key=key, mutable=SOWN)
        return (y_BTD, jnp.float32(sown_values(sown)[0])), sown

    def _prediction(self, weights: Tree, adapters: Tree, layer: Layer, batch: Batch, x_BTD: jax.Array) -> jax.Array:
        return self._layer(
            widened(weights), layer, batch, None, adapters_at(self._model.config, adapters, layer), x_BTD
        )[0][0]

    def _forward(self, weights: Tree, adapters: Tree, layer: Layer, batch: Batch, key: Any, x_BTD: jax.Array) -> Any:
        run = partial(self._layer, weights := widened(weights), layer, batch, key)
        (y_BTD, _), pull_back, sown = jax.vjp(
            run, adapters_at(self._model.config, adapters, layer), x_BTD, has_aux=True
        )
        return y_BTD, sown, Residuals.of(pull_back, weights)

    def _backward(self, grads: Tree, weights: Tree, layer: Layer, kept: Residuals, d_outputs: Any) -> tuple[Tree, Any]:
        (d_own, d_BTD), placement = kept.pull_back(widened(weights), d_outputs), self._model.placement

        def add(row: Any, stacked: jax.Array, own: jax.Array) -> jax.Array:
            return placement.everywhere(jax.lax.dynamic_update_index_in_dim(stacked, stacked[row] + own, row, 0))

        rows, blocks = rows_in_stacks(self._model.config, layer), dict(grads["blocks"])
        for name, own in d_own["blocks"].items():
            blocks[name] = jax.tree.map(partial(add, rows[name]), blocks[name], own)
        return {"blocks": blocks}, (placement.activations(d_BTD), d_outputs[1])

    def _features(self, tables: Tree, batch: Batch, key: Any, x_BTD: jax.Array) -> Any:
        def finish(model: Accelerated) -> Any:
            model.embed(batch.inputs[0], self._positions(batch))  # Only for what it may sow.
            return model.finish(x_BTD), model.head()

        return self._model.apply(tables, method=finish, rngs={} if key is None else {"dropout": key}, mutable=SOWN)

    def _head(self, tables: Tree, batch: Batch, key: Any, x_BTD: jax.Array, by_layer: Any, token_weight: Any) -> Any:
        """This micro-batch's share of the loss and the metrics, and the gradients for the last layer's two outputs."""
        weight = batch.targets[1].sum()
        layers_loss, layers_metrics = sown_values({name: {"blocks": own} for name, own in stack_sown(by_layer).items()})

        def share(x_BTD: jax.Array) -> Any:
            (hidden_BTD, head), sown = self._features(tables, batch, key, x_BTD)
            loss, metrics = self._objective.loss(hidden_BTD, head, self._as_scored(batch))
            outer = sown_values(sown)
            sums = jax.tree.map(lambda mean: weight * jnp.float32(mean), metrics | outer[1] | layers_metrics)
            return optax.tree.scale(token_weight, (loss + weight * (outer[0] + layers_loss), sums))

        values, d_BTD = jax.value_and_grad(share, has_aux=True)(x_BTD)
        return values, (self._model.placement.activations(d_BTD), weight * token_weight)

    def _token_nll(self, tables: Tree, batch: Batch, x_BTD: jax.Array) -> jax.Array:
        (hidden_BTD, head), _ = self._features(tables, batch, None, x_BTD)
        return head.cross_entropy(hidden_BTD, *self._as_scored(batch).targets)[1]

    def _as_scored(self, batch: Batch) -> Batch:
        return with_target(batch, self._untrained_end, self._model.eos_id)
