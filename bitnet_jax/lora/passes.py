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
from bitnet_jax.data.prompts import scored_targets, split_flags
from bitnet_jax.lora.adapters import adapter_variables, layer_of
from bitnet_jax.lora.base import Base
from bitnet_jax.lora.tables import Tables, head_losses, widen
from bitnet_jax.model import Block, RMSNorm, Transformer, Tree
from bitnet_jax.model.loss import project
from bitnet_jax.model.positions import locate_rows

Rows = Sequence[jax.Array]
"""For each micro-batch, its tokens [rows, context + 1]."""


class Passes:
    def __init__(self, model: Transformer, lora: LoraConfig, jit: Callable[..., Any] = jax.jit) -> None:
        self._model, self._lora = model, lora
        self.embed, self.forward, self.head = jit(self._embed), jit(self._forward), jit(self._head)
        self.backward = jit(self._backward, donate_argnums=0)
        self._begin = jit(self._first_sums)

    def loss_and_gradients(
        self, base: Base, adapters: Tree, rows: Rows, key: jax.Array | None = None, loss_scale: Any = 1.0
    ) -> tuple[jax.Array, Tree]:
        """The mean loss and the adapters' gradients, both times `loss_scale`. `key` turns dropout on."""
        last = self._model.config.layers - 1
        grads, token_weight, keys = self._begin(adapters, rows, key, loss_scale)
        states, saved_inputs = [self.embed(base.tables, tokens) for tokens in rows], []
        with closing(base.layers.visit([*range(last), *range(last, -1, -1)])) as visits:
            for visit, (index, weights) in enumerate(visits):
                layer = weights, adapters, index
                if visit <= last:
                    saved_inputs.append(states)
                    states = [self.forward(*layer, *each) for each in zip(rows, keys, states, strict=True)]
                if visit == last:  # The last layer is at hand for both passes. From here `states` are gradients.
                    ends = [self.head(base.tables, *each, token_weight) for each in zip(rows, states, strict=True)]
                    losses, states = [end[0] for end in ends], [end[2] for end in ends]
                if visit >= last:
                    for place, each in enumerate(zip(rows, keys, saved_inputs.pop(), states, strict=True)):
                        grads, states[place] = self.backward(grads, *layer, *each)
                jax.block_until_ready((states, grads))
        return sum(losses[1:], losses[0]), grads

    def last_states(self, base: Base, adapters: Tree, rows: Rows) -> list[jax.Array]:
        states = [self.embed(base.tables, tokens) for tokens in rows]
        with closing(base.layers.visit(range(self._model.config.layers))) as visits:
            for index, weights in visits:
                through = partial(self.forward, weights, adapters, index)
                states = jax.block_until_ready([through(t, None, x) for t, x in zip(rows, states, strict=True)])
        return states

    def token_losses(self, base: Base, adapters: Tree, rows: Rows) -> list[jax.Array]:
        ends = zip(rows, self.last_states(base, adapters, rows), strict=True)
        unweighted = jax.device_put(jnp.float32(1), base.tables.final_gain.sharding)
        return [self.head(base.tables, tokens, x_BTD, unweighted)[1] for tokens, x_BTD in ends]

    def logits(self, base: Base, adapters: Tree, tokens_BT: jax.Array) -> jax.Array:
        """Of all but the last token. They are held whole, so this is for checks."""
        [x_BTD] = self.last_states(base, adapters, [tokens_BT])
        return project(self._final_norm(base.tables, x_BTD), widen(base.tables.head_VD))

    def _first_sums(self, adapters: Tree, rows: Rows, key: jax.Array | None, loss_scale: Any) -> tuple[Any, ...]:
        keys = [None] * len(rows) if key is None else list(jax.random.split(key, len(rows)))
        return jax.tree.map(jnp.zeros_like, adapters), jnp.float32(loss_scale) / scored_targets(jnp.stack(rows)), keys

    def _embed(self, tables: Tables, tokens_BT: jax.Array) -> jax.Array:
        return self._model.placement.activations(widen(tables.embedding_VD[split_flags(tokens_BT)[0][:, :-1]]))

    def _block(self, weights: Tree, index: int, tokens_BT: jax.Array, key: Any, own: Tree, x_BTD: jax.Array) -> Any:
        model = self._model
        variables = weights | {"adapters": adapter_variables(own, self._lora)}
        positions = locate_rows(model.config, split_flags(tokens_BT)[0][:, :-1], model.eos_id)
        rngs = {} if key is None else {"dropout": jax.random.fold_in(key, index)}
        outputs: Any = Block(model.config, model.compute, model.placement).apply(variables, x_BTD, positions, rngs=rngs)
        return model.placement.activations(outputs[0])

    def _forward(self, weights: Tree, adapters: Tree, index: int, tokens_BT: Any, key: Any, x_BTD: jax.Array) -> Any:
        return self._block(weights, index, tokens_BT, key, layer_of(adapters, index), x_BTD)

    def _backward(
        self, grads: Tree, weights: Tree, adapters: Tree, index: int, tokens_BT: Any, key: Any, x_BTD: Any, d_BTD: Any
    ) -> tuple[Tree, jax.Array]:
        _, pull_back = jax.vjp(partial(self._block, weights, index, tokens_BT, key), layer_of(adapters, index), x_BTD)
        d_own, d_BTD = pull_back(d_BTD)

        def add(stacked: jax.Array, own: jax.Array) -> jax.Array:
            return self._model.placement.everywhere(
                jax.lax.dynamic_update_index_in_dim(stacked, stacked[index] + own, index, 0)
            )

        return jax.tree.map(add, grads, d_own), self._model.placement.activations(d_BTD)

    def _head(self, tables: Tables, tokens_BT: jax.Array, x_BTD: jax.Array, token_weight: Any) -> tuple[Any, ...]:
        """This micro-batch's share of the loss, each token's loss, and the share's gradient."""
        targets_BT, scored_BT = split_flags(tokens_BT[:, 1:])
        hidden_BTD, pull_back = jax.vjp(partial(self._final_norm, tables), x_BTD)
        losses_BT, d_hidden_BTD = head_losses(hidden_BTD, tables.head_VD, targets_BT)
        weights_BT = scored_BT * token_weight
        [d_BTD] = pull_back((d_hidden_BTD * weights_BT[..., None]).astype(hidden_BTD.dtype))
        return (losses_BT * weights_BT).sum(), losses_BT, self._model.placement.activations(d_BTD)

    def _final_norm(self, tables: Tables, x_BTD: jax.Array) -> jax.Array:
        normed: Any = RMSNorm(self._model.config.norm_eps).apply({"params": {"gain": tables.final_gain}}, x_BTD)
        return normed.astype(self._model.compute.precision)
