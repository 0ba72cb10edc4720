"""The forward and backward passes over a frozen base, with one layer's weights at hand at a time.

All the micro-batches go through a layer while it is there. Only the layers' inputs are kept, so the backward pass
takes each layer again and recomputes it. Every tier runs the same programs, so their results are equal bit for bit.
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
from bitnet_jax.model import Transformer, Tree, routes
from bitnet_jax.model.positions import locate_rows
from bitnet_jax.quant import Floats

# (the model, its last hidden states, its head, a micro-batch) -> the loss, summed over the tokens
Loss = Callable[[Transformer, jax.Array, Any, Batch], jax.Array]


class LayerwisePasses:
    def __init__(self, model: Transformer, lora: LoraConfig, loss: Loss, jit: Callable[..., Any] = jax.jit) -> None:
        routes.check_layerwise(model.config)
        self._model, self._lora, self._loss = model, lora, loss
        self.embed, self.forward, self.head = jit(self._embed), jit(self._forward), jit(self._head)
        self.backward = jit(self._backward, donate_argnums=0)
        self._begin, self._score = jit(self._first_sums), jit(self._token_losses)

    def loss_and_gradients(
        self, base: Base, adapters: Tree, rows: Sequence[Batch], key: jax.Array | None = None, loss_scale: Any = 1.0
    ) -> tuple[jax.Array, Tree]:
        """The micro-batches' mean loss and the adapters' gradients, both times `loss_scale`. `key` turns dropout on."""
        last = self._model.config.layers - 1
        grads, token_weight, keys = self._begin(adapters, rows, key, loss_scale)
        states, saved_inputs = [self.embed(base.tables, batch) for batch in rows], []
        with closing(base.layers.visit([*range(last), *range(last, -1, -1)])) as visits:
            for visit, (index, weights) in enumerate(visits):
                layer = weights, adapters, index
                if visit <= last:
                    saved_inputs.append(states)
                    states = [self.forward(*layer, *each) for each in zip(rows, keys, states, strict=True)]
                if visit == last:  # The last layer is at hand for both passes. From here `states` are gradients.
                    ends = [self.head(base.tables, *each, token_weight) for each in zip(rows, states, strict=True)]
                    losses, states = map(list, zip(*ends, strict=True))
                if visit >= last:
                    for place, each in enumerate(zip(rows, keys, saved_inputs.pop(), states, strict=True)):
                        grads, states[place] = self.backward(grads, *layer, *each)
                jax.block_until_ready((states, grads))
        return sum(losses[1:], losses[0]), grads

    def last_states(self, base: Base, adapters: Tree, rows: Sequence[Batch]) -> list[jax.Array]:
        states = [self.embed(base.tables, batch) for batch in rows]
        with closing(base.layers.visit(range(self._model.config.layers))) as visits:
            for index, weights in visits:
                through = partial(self.forward, weights, adapters, index)
                states = jax.block_until_ready([through(b, None, x) for b, x in zip(rows, states, strict=True)])
        return states

    def token_losses(self, base: Base, adapters: Tree, rows: Sequence[Batch]) -> list[jax.Array]:
        states = self.last_states(base, adapters, rows)
        return [self._score(base.tables, *each) for each in zip(rows, states, strict=True)]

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
        weights = jax.tree.map(_widened, weights, is_leaf=lambda node: isinstance(node, Floats))
        variables = weights | {"adapters": adapter_variables(own, self._lora)}
        rngs = {} if key is None else {"dropout": jax.random.fold_in(key, index)}
        return self._model.run_block(x_BTD, variables, rngs, locate_rows(self._model.config, batch.inputs[1]))[0]

    def _forward(self, weights: Tree, adapters: Tree, index: int, batch: Batch, key: Any, x_BTD: jax.Array) -> Any:
        return self._block(weights, index, batch, key, layer_of(adapters, index), x_BTD)

    def _backward(
        self, grads: Tree, weights: Tree, adapters: Tree, index: int, batch: Batch, key: Any, x_BTD: Any, d_BTD: Any
    ) -> tuple[Tree, jax.Array]:
        _, pull_back = jax.vjp(partial(self._block, weights, index, batch, key), layer_of(adapters, index), x_BTD)
        d_own, d_BTD = pull_back(d_BTD)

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
            return self._loss(self._model, hidden_BTD, head_VD, batch) * token_weight

        loss, d_BTD = jax.value_and_grad(share)(x_BTD)
        return loss, self._model.placement.activations(d_BTD)

    def _token_losses(self, tables: Tree, batch: Batch, x_BTD: jax.Array) -> jax.Array:
        model = self._model
        return model.compute.ops.cross_entropy(
            *self._features(tables, x_BTD), *batch.targets, model.placement.batch_shards
        )[1]


def _widened(weights: Any) -> Any:
    """A float base may be held in 16 bits, and the kernels take float32."""
    return Floats(weights.values_IO.astype(jnp.float32)) if isinstance(weights, Floats) else weights
