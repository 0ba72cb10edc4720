"""The language model: an embedding, a stack of blocks, a norm and a head.

In each collection of variables, "blocks" holds the layers' arrays stacked on a first axis, so that they can run as a
scan. In a loaded model it is a tuple with each layer's own: slicing a stack would copy the weights for every token.
"""

from collections.abc import Sequence
from typing import Any

import flax.core
import flax.linen as nn
import jax
import jax.numpy as jnp

from bitnet_jax.config import ModelConfig
from bitnet_jax.model.block import Block
from bitnet_jax.model.layers import INIT_STD, RMSNorm
from bitnet_jax.model.positions import document_starts, locate_rows
from bitnet_jax.model.quantizing import quantize, ready_blocks, with_learned, with_surrogates
from bitnet_jax.model.sublayer import PROJECTIONS
from bitnet_jax.model.tracing import init_block
from bitnet_jax.ops.cache import KVCache
from bitnet_jax.ops.compute import Compute
from bitnet_jax.ops.interface import Placement, Positions, Tree

REMAT_POLICIES = {
    "full": jax.checkpoint_policies.nothing_saveable,
    "matmuls": jax.checkpoint_policies.save_only_these_names(PROJECTIONS),
}
_WEIGHT_COLLECTIONS = ("params", "quantized", "adapters")


class Transformer(nn.Module):
    """Token ids [batch, tokens] to float32 logits. Dropout is on when `apply` is given a "dropout" key."""

    config: ModelConfig
    vocab_size: int
    compute: Compute = Compute()
    placement: Placement = Placement()
    eos_id: int = 0
    """The token that opens a document, for `config.document_mask`."""

    def setup(self) -> None:
        self.embedding = self._table("embedding")
        self.head = self.embedding if self.config.tie_head else self._table("head")
        self.blocks = self.variable("params", "blocks", self._init_blocks)
        self.final_norm = RMSNorm(self.config.norm_eps)

    def __call__(self, tokens_BT: jax.Array) -> jax.Array:
        return self.compute.ops.logits(*self.features(tokens_BT))

    def features(self, tokens_BT: jax.Array, document_start_BT: jax.Array | None = None) -> tuple[jax.Array, Any]:
        """The last hidden states and the head, for a loss that never holds all the logits."""
        starts_BT = document_starts(tokens_BT, self.eos_id) if document_start_BT is None else document_start_BT
        return self.read(tokens_BT, locate_rows(self.config, starts_BT))[0], self.head_table()

    def read(
        self, tokens_BT: jax.Array, positions: Positions, caches: Sequence[KVCache] | None = None
    ) -> tuple[jax.Array, Any]:
        """The last hidden states, and the layers' caches with these tokens added."""
        x_BTD, caches = self.run_blocks(self.embed(tokens_BT, positions), positions, caches)
        return self.finish(x_BTD), caches

    def embed(self, tokens_BT: jax.Array, positions: Positions) -> jax.Array:
        """`positions` is here for an edit that adds position embeddings."""
        is_frozen = isinstance(self.embedding, tuple)
        return self.placement.activations(self.embedding.rows(tokens_BT) if is_frozen else self.embedding[tokens_BT])

    def finish(self, x_BTD: jax.Array) -> jax.Array:
        return self.final_norm(x_BTD).astype(self.compute.precision)

    def head_table(self) -> Any:
        return self.head if isinstance(self.head, tuple) else self.placement.head(self.head)

    @nn.nowrap
    def run_block(
        self,
        x_BTD: jax.Array,
        variables: Tree,
        rngs: Tree,
        positions: Positions,
        cache: Any = None,
        mutable: Any = False,
    ) -> tuple[jax.Array, KVCache | None, Tree]:
        """One layer, as a pure function of its own variables. It also returns what the layer has sown."""
        variables = variables | {"quantized": self.placement.layer(variables.get("quantized", {}))}
        block = Block(self.config, self.compute, self.placement, parent=None)
        # `apply` would switch off the caller's capture_intermediates.
        block = block.bind(variables, rngs=rngs, mutable=mutable)
        x_BTD, cache = block(x_BTD, positions, cache)
        sown = {name: values for name, values in block.variables.items() if name not in (*variables, PROJECTIONS)}
        return self.placement.activations(x_BTD), cache, sown

    def run_blocks(
        self, x_BTD: jax.Array, positions: Positions, caches: Sequence[KVCache] | None
    ) -> tuple[jax.Array, Any]:
        config, scope = self.config, self.scope
        assert scope
        mutable = flax.core.scope.subtract_filters(scope.mutable, _WEIGHT_COLLECTIONS)

        def run(x_BTD: jax.Array, layer: tuple[Tree, Tree, Any]) -> tuple[jax.Array, Any]:
            variables, keys, cache = layer
            x_BTD, cache, sown = self.run_block(x_BTD, variables, keys, positions, cache, mutable)
            return x_BTD, (cache, sown)

        held = [name for name in _WEIGHT_COLLECTIONS if self.has_variable(name, "blocks")]
        weights: Tree = {name: self.get_variable(name, "blocks") for name in held}
        if config.weights == "ternary" and "quantized" not in weights:
            blocks = flax.core.unfreeze(weights["params"])
            weights["quantized"] = ready_blocks(blocks, config, quantize(blocks, config, self.compute.ops))
            weights["params"] = with_surrogates(blocks, config)
        is_loop = bool(self.compute.unroll or caches or any(isinstance(each, tuple) for each in weights.values()))
        if (remat := self.compute.remat(config.remat)) != "none":
            # Outside a scan the compiler would merge each repeated computation with the first.
            run = jax.checkpoint(run, policy=REMAT_POLICIES[remat], prevent_cse=is_loop)
        rngs = {"dropout": jax.random.split(self.make_rng("dropout"), config.layers)} if self.has_rng("dropout") else {}
        if is_loop:
            run, outputs = jax.jit(run), []  # Jitted, so that it is traced once for all the layers.
            layers = zip(_unstack(weights, config.layers), _unstack(rngs, config.layers), strict=True)
            for index, (variables, keys) in enumerate(layers):
                x_BTD, output = run(x_BTD, (variables, keys, caches and caches[index]))
                outputs.append(output)
            caches, by_layer = zip(*outputs, strict=True)
            sown = jax.tree.map(lambda *values: jnp.stack(values), *by_layer)
        else:
            x_BTD, (_, sown) = jax.lax.scan(run, x_BTD, (weights, rngs, None))
        for collection, values in sown.items():
            self.put_variable(collection, "blocks", values)
        return x_BTD, caches

    @nn.nowrap
    def _table(self, name: str) -> Any:
        """A loaded model has it in a compact form."""
        shape = self.vocab_size, self.config.width
        return self.get_variable("quantized", name) or self.param(
            name, nn.initializers.normal(INIT_STD), shape, jnp.float32
        )

    @nn.nowrap
    def _init_blocks(self) -> Tree:
        keys = jax.random.split(self.make_rng("params"), self.config.layers)
        blocks = jax.vmap(lambda key: init_block(self.config, key)["params"])(keys)
        return with_learned(blocks, self.config, keys[0])


def _unstack(collections: Tree, count: int) -> list[Tree]:
    def layers_of(stacked: Any) -> Sequence[Any]:
        if isinstance(stacked, tuple):
            return stacked
        leaves, structure = jax.tree.flatten(stacked)
        sliced = [jnp.unstack(leaf) for leaf in leaves]
        return [jax.tree.unflatten(structure, [leaf[index] for leaf in sliced]) for index in range(count)]

    split = {name: layers_of(stacked) for name, stacked in collections.items()}
    return [{name: layers[index] for name, layers in split.items()} for index in range(count)]
