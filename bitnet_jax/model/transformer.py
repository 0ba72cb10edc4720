"""The language model: an embedding, a stack of blocks, a norm and a head.

The blocks' variables are stacked on a leading axis of layers, so compile time doesn't grow with depth.
"""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from bitnet_jax.config import ModelConfig
from bitnet_jax.model.attention import KVCache
from bitnet_jax.model.block import Block, Compute
from bitnet_jax.model.layers import INIT_STD, PROJECTION, RMSNorm
from bitnet_jax.model.loss import project
from bitnet_jax.quant import quantize_weights

Tree = dict[str, Any]

REMAT_POLICIES = {
    "full": jax.checkpoint_policies.nothing_saveable,
    "matmuls": jax.checkpoint_policies.save_only_these_names(PROJECTION),
}


class Placement:
    """Where a mesh steers the compiler. This base class, for one device, changes nothing."""

    @property
    def batch_shards(self) -> int:
        return 1

    def activations(self, x_BTD: jax.Array) -> jax.Array:
        return x_BTD

    def layer(self, ternary: Tree) -> Tree:
        """One layer's quantized weights, about to be used."""
        return ternary

    def head(self, head_VD: jax.Array) -> jax.Array:
        return head_VD


class Transformer(nn.Module):
    """Token ids [batch, tokens] to float32 logits. Dropout is on when `apply` is given a "dropout" key."""

    config: ModelConfig
    vocab_size: int
    compute: Compute = Compute()
    placement: Placement = Placement()

    def setup(self) -> None:
        table = (nn.initializers.normal(INIT_STD), (self.vocab_size, self.config.width), jnp.float32)
        self.embedding = self.param("embedding", *table)
        self.head = self.embedding if self.config.tie_head else self.param("head", *table)
        self.blocks = self.variable("params", "blocks", self._init_blocks)
        self.final_norm = RMSNorm(self.config.norm_eps)

    def __call__(self, tokens_BT: jax.Array) -> jax.Array:
        return project(*self.features(tokens_BT))

    def features(self, tokens_BT: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The last hidden states and the head, for a loss that never holds all the logits."""
        hidden_BTD, _ = self._run(tokens_BT, jnp.arange(tokens_BT.shape[1]), None)
        return hidden_BTD, self.placement.head(self.head)

    def decode(
        self, tokens_BT: jax.Array, start: jax.Array, count: jax.Array, cache: KVCache
    ) -> tuple[jax.Array, KVCache]:
        """Append `count` tokens (the rest is padding) at position `start`; return the next token's logits."""
        hidden_BTD, cache = self._run(tokens_BT, start + jnp.arange(tokens_BT.shape[1]), cache)
        return project(hidden_BTD[:, count - 1], self.head), cache

    @nn.nowrap
    def empty_cache(self, batch: int) -> KVCache:
        config = self.config
        shape = (config.layers, batch, config.context, config.kv_head_count, config.head_dim)
        return KVCache(jnp.zeros(shape, self.compute.precision), jnp.zeros(shape, self.compute.precision))

    def _run(self, tokens_BT: jax.Array, positions_T: jax.Array, cache: KVCache | None) -> tuple[jax.Array, Any]:
        config, placement = self.config, self.placement
        block = Block(config, self.compute, parent=None)

        def run_block(x_BTD: jax.Array, layer: tuple[Tree, Tree, Tree, KVCache | None]) -> Any:
            params, ternary, rngs, layer_cache = layer
            variables = {"params": params, "ternary": placement.layer(ternary)}
            x_BTD, layer_cache = block.apply(variables, x_BTD, positions_T, layer_cache, rngs=rngs)
            return placement.activations(x_BTD), layer_cache

        if config.remat != "none":
            run_block = jax.checkpoint(run_block, policy=REMAT_POLICIES[config.remat], prevent_cse=False)
        rngs = {"dropout": jax.random.split(self.make_rng("dropout"), config.layers)} if self.has_rng("dropout") else {}
        layers = (self.blocks.value, self.get_variable("ternary", "blocks", {}), rngs, cache)
        x_BTD, cache = jax.lax.scan(run_block, placement.activations(self.embedding[tokens_BT]), layers)
        return self.final_norm(x_BTD).astype(self.compute.precision), cache

    @nn.nowrap
    def _init_blocks(self) -> Tree:
        block = Block(self.config, parent=None)
        inputs = jnp.zeros((1, 1, self.config.width)), jnp.arange(1)
        keys = jax.random.split(self.make_rng("params"), self.config.layers)
        return jax.vmap(lambda key: block.init(key, *inputs)["params"])(keys)


def init_params(model: Transformer, key: jax.Array) -> Tree:
    unplaced = Transformer(model.config, model.vocab_size)
    return dict(unplaced.init(key, jnp.zeros((1, 1), jnp.int32))["params"])


def ternarize(params: Tree, config: ModelConfig) -> Tree:
    """The "ternary" collection: every projection quantized once, for any number of forward passes."""
    if config.weights == "float":
        return {}
    kernels = {name: layer["kernel"] for name, layer in params["blocks"].items() if "kernel" in layer}
    return {"blocks": {name: {"kernel": quantize_weights(kernel)} for name, kernel in kernels.items()}}
