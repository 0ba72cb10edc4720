"""Decoding a model that doesn't fit in memory: each chunk of tokens goes through one layer at a time."""

from contextlib import closing
from functools import partial
from typing import Any

import jax

from bitnet_jax.core.model import Layer, Positions, Tree, layer_at, with_entries
from bitnet_jax.inference.decoder import Burst, Chunk, Decoder, Written
from bitnet_jax.inference.sampling import Sampler
from bitnet_jax.lora.streaming.layout import widened
from bitnet_jax.lora.streaming.sources import Layers


class StreamedWeights(dict[str, Any]):
    """The variables of the model without its blocks, which is all that a compiled function sees."""

    def __init__(self, outer: Tree, layers: Layers, adapters: list[Tree]) -> None:
        """Each layer's `adapters` stay in memory."""
        super().__init__(params=outer)
        self.layers, self.adapters = layers, adapters


jax.tree_util.register_pytree_node(StreamedWeights, lambda weights: ([dict(weights)], None), lambda _, held: held[0])


class StreamedDecoder(Decoder):
    def empty_caches(self, batch: int, slots: int) -> Any:
        """A list, updated in place, so that it stays whole if a read fails between two layers."""
        return list(super().empty_caches(batch, slots))

    def read(self, variables: StreamedWeights, chunk: Chunk, caches: Any) -> Any:
        x_BTD, positions = self._embed(variables, chunk)
        with closing(variables.layers.visit(range(self.config.layers))) as visits:
            for index, weights in visits:
                params = with_entries(weights, "adapter", variables.adapters[index])
                x_BTD, caches[index] = self._layer(
                    params, layer_at(self.config, index), x_BTD, positions, caches[index]
                )
                jax.block_until_ready((x_BTD, caches[index]))
        return self._finish(variables, x_BTD), caches

    def prefill(self, variables: StreamedWeights, chunk: Chunk, caches: Any) -> Any:
        return self.read(variables, chunk, caches)[1]

    def write(
        self,
        variables: StreamedWeights,
        last: Chunk,
        sampler: Sampler,
        burst: Burst,
        caches: Any,
        is_seen_BV: jax.Array | None = None,
        with_logprobs: bool = False,
    ) -> tuple[Written, Any]:
        """One decode step only, as a step takes far longer than a host sync."""
        hidden_B1D, caches = self.read(variables, last, caches)
        *_, written = self.choose(variables, hidden_B1D, last, sampler, burst.draws_NB[0], is_seen_BV, with_logprobs)
        return jax.tree.map(lambda each: each[None], written), caches

    @partial(jax.jit, static_argnums=0)
    def _embed(self, variables: Tree, chunk: Chunk) -> tuple[Any, Positions]:
        positions = self._positions(chunk)
        return self.model.apply(variables, chunk.tokens_BT, positions, method="embed"), positions

    @partial(jax.jit, static_argnums=0, donate_argnames="cache")
    def _layer(self, params: Tree, layer: Layer, x_BTD: jax.Array, positions: Positions, cache: Any) -> Any:
        with self.compute.exact_floats():
            return self.model.run_layer(widened(params), layer, x_BTD, positions, cache)[:2]

    @partial(jax.jit, static_argnums=0)
    def _finish(self, variables: Tree, x_BTD: jax.Array) -> Any:
        return self.model.apply(variables, x_BTD, method="finish")
