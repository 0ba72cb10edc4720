"""The forward and backward passes over a frozen base, with one layer's weights at hand at a time.

With `recompute`, all the micro-batches go through a layer while it is there, and only the layers' inputs are kept.
Without, one micro-batch at a time goes through all the layers and keeps their activations. Both ways, and every tier,
run the same programs, so their results are equal bit for bit.
"""

from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from bitnet_jax.config import LoraConfig
from bitnet_jax.data.batch import Batch
from bitnet_jax.lora.adapters import adapter_variables, layer_of
from bitnet_jax.lora.base import Base
from bitnet_jax.lora.residuals import Residuals
from bitnet_jax.lora.streaming.layout import widened
from bitnet_jax.model import Transformer, Tree, routes
from bitnet_jax.model.positions import locate_rows

# (the model, its last hidden states, its head, a micro-batch) -> the loss, summed over the tokens
Loss = Callable[[Transformer, jax.Array, Any, Batch], jax.Array]


class LayerwisePasses:
    def __init__(
        self,
        model: Transformer,
        lora: LoraConfig,
        loss: Loss,
        jit: Callable[..., Any] = jax.jit,
        untrained_end: int | None = None,
    ) -> None:
        """Where `untrained_end` is the target, the end of text is scored instead."""
        routes.check_layerwise(model.config)
        self._model, self._lora, self._loss = model, lora, loss
        self._as_scored = lambda batch: batch.with_target(untrained_end, model.eos_id)
        self.embed, self.forward, self.head = jit(self._embed), jit(self._forward), jit(self._head)
        self.backward = jit(self._backward, donate_argnums=0)
        self._begin, self._predict, self.score = jit(self._first_sums), jit(self._prediction), jit(self._token_losses)

    def loss_and_gradients(
        self,
        base: Base,
        adapters: Tree,
        rows: Sequence[Batch],
        key: jax.Array | None = None,
        loss_scale: Any = 1.0,
        recompute: bool = True,
    ) -> tuple[jax.Array, Tree]:
        """The micro-batches' mean loss and the adapters' gradients, both times `loss_scale`. `key` turns dropout on."""
        grads, token_weight, keys = self._begin(adapters, rows, key, loss_scale)
        inputs, losses = list(zip(rows, keys, strict=True)), []
        for group in [inputs] if recompute else [[each] for each in inputs]:
            own, grads = self._both_ways(base, adapters, group, token_weight, grads, recompute)
            losses += own
        return sum(losses[1:], losses[0]), grads

    def _both_ways(
        self,
        base: Base,
        adapters: Tree,
        inputs: list[tuple[Batch, Any]],
        token_weight: Any,
        grads: Tree,
        recompute: bool,
    ) -> tuple[list[jax.Array], Tree]:
        last, saved = self._model.config.layers - 1, list[Any]()
        states = [self.embed(base.tables, batch) for batch, _ in inputs]
        with closing(base.layers.visit([*range(last), *range(last, -1, -1)])) as visits:
            for visit, (index, weights) in enumerate(visits):
                forward = partial(self.forward, weights, adapters, index)
                if visit <= last:
                    saved.append(list(states))
                    for place, each in enumerate(inputs):
                        if recompute:
                            states[place] = forward(*each, states[place])[0]
                        else:
                            states[place], saved[-1][place] = forward(*each, states[place])
                if visit == last:  # The last layer is at hand for both passes. From here `states` are gradients.
                    ends = [
                        self.head(base.tables, b, x, token_weight) for (b, _), x in zip(inputs, states, strict=True)
                    ]
                    losses, states = map(list, zip(*ends, strict=True))
                if visit >= last:
                    for place, kept in enumerate(saved.pop()):
                        kept = forward(*inputs[place], kept)[1] if recompute else kept
                        grads, states[place] = jax.block_until_ready(
                            self.backward(grads, weights, index, kept, states[place])
                        )
                jax.block_until_ready(states)
        return losses, grads

    def last_states(self, base: Base, adapters: Tree, rows: Sequence[Batch]) -> list[jax.Array]:
        states = [self.embed(base.tables, batch) for batch in rows]
        with closing(base.layers.visit(range(self._model.config.layers))) as visits:
            for index, weights in visits:
                through = partial(self._predict, weights, adapters, index)
                states = jax.block_until_ready([through(b, x) for b, x in zip(rows, states, strict=True)])
        return states

    def token_losses(self, base: Base, adapters: Tree, rows: Sequence[Batch]) -> list[jax.Array]:
        states = self.last_states(base, adapters, rows)
        return [self.score(base.tables, *each) for each in zip(rows, states, strict=True)]

    def logits(self, base: Base, adapters: Tree, batch: Batch) -> jax.Array:
        """Of all but the last token. They are held whole, so this is for checks."""
        [x_BTD] = self.last_states(base, adapters, [batch])
        return self._model.compute.ops.logits(*self._features(base.tables, x_BTD))

    def _first_sums(self, adapters: Tree, rows: Sequence[Batch], key: Any, loss_scale: Any) -> tuple[Any, ...]:
        keys = [None] * len(rows) if key is None else list(jax.random.split(key, len(rows)))
        whole = jax.tree.map(lambda *fields: jnp.stack(fields), *rows)
        return jax.tree.map(jnp.zeros_like, adapters), jnp.float32(loss_scale) / whole.total_weight, keys

    def _embed(self, tables: Tree, batch: Batch) -> Any:
        tokens_BT, document_start_BT = batch.inputs
        return self._model.apply(tables, tokens_BT, locate_rows(self._model.config, document_start_BT), method="embed")

    def _block(self, weights: Tree, index: int, batch: Batch, key: Any, own: Tree, x_BTD: jax.Array) -> jax.Array:
        variables = weights | {"adapters": adapter_variables(own, self._lora)}
        rngs = {} if key is None else {"dropout": jax.random.fold_in(key, index)}
        return self._model.run_block(x_BTD, variables, rngs, locate_rows(self._model.config, batch.inputs[1]))[0]

    def _prediction(self, weights: Tree, adapters: Tree, index: int, batch: Batch, x_BTD: jax.Array) -> jax.Array:
        return self._block(widened(weights), index, batch, None, layer_of(adapters, index), x_BTD)

    def _forward(
        self, weights: Tree, adapters: Tree, index: int, batch: Batch, key: Any, x_BTD: jax.Array
    ) -> tuple[jax.Array, Residuals]:
        weights = widened(weights)
        y_BTD, pull_back = jax.vjp(partial(self._block, weights, index, batch, key), layer_of(adapters, index), x_BTD)
        return y_BTD, Residuals.of(pull_back, weights)

    def _backward(self, grads: Tree, weights: Tree, index: int, kept: Residuals, d_BTD: Any) -> tuple[Tree, jax.Array]:
        d_own, d_BTD = kept.pull_back(widened(weights), d_BTD)

        def add(stacked: jax.Array, own: jax.Array) -> jax.Array:
            return self._model.placement.everywhere(
                jax.lax.dynamic_update_index_in_dim(stacked, stacked[index] + own, index, 0)
            )

        return jax.tree.map(add, grads, d_own), self._model.placement.activations(d_BTD)

    def _features(self, tables: Tree, x_BTD: jax.Array) -> Any:
        return self._model.apply(tables, method=lambda model: (model.finish(x_BTD), model.head_table()))

    def _head(self, tables: Tree, batch: Batch, x_BTD: jax.Array, token_weight: Any) -> tuple[jax.Array, jax.Array]:
        """This micro-batch's share of the loss, and the share's gradient."""

        def share(x_BTD: jax.Array) -> jax.Array:
            hidden_BTD, head_VD = self._features(tables, x_BTD)
            return self._loss(self._model, hidden_BTD, head_VD, self._as_scored(batch)) * token_weight

        loss, d_BTD = jax.value_and_grad(share)(x_BTD)
        return loss, self._model.placement.activations(d_BTD)

    def _token_losses(self, tables: Tree, batch: Batch, x_BTD: jax.Array) -> jax.Array:
        model = self._model
        return model.compute.ops.cross_entropy(
            *self._features(tables, x_BTD), *self._as_scored(batch).targets, model.placement.batch_shards
        )[1]
