"""The BitNet b1.58 block, for training and decoding alike. Axes: B batch, T tokens, D width, F the FFN's width."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp

from bitnet_jax.config import ModelConfig
from bitnet_jax.model.sublayer import Sublayer
from bitnet_jax.ops.cache import KVCache
from bitnet_jax.ops.compute import Compute
from bitnet_jax.ops.interface import Placement, Positions

ACTIVATIONS = {"silu": jax.nn.silu, "relu2": lambda x: jnp.square(jax.nn.relu(x))}


class Attention(Sublayer):
    @nn.compact
    def __call__(
        self, x_BTD: jax.Array, positions: Positions, cache: KVCache | None
    ) -> tuple[jax.Array, KVCache | None]:
        config, ops = self.config, self.compute.ops
        q_width, kv_width = config.attention_width, config.kv_head_count * config.head_dim
        qkv = self.project(x_BTD, self.norm("attention_norm"), query=q_width, key=kv_width, value=kv_width)
        q, k, v = (y.reshape(*x_BTD.shape[:2], -1, config.head_dim) for y in qkv)
        if config.qk_norm:
            q, k = self.norm("query_norm")(q).astype(v.dtype), self.norm("key_norm")(k).astype(v.dtype)
        if cache is None:
            heads = ops.attention(q, k, v, positions, self.placement)
        else:
            heads, cache = ops.cached_attention(q, k, v, positions, cache)
        sub_norm = self.sub_norm("attention_sub_norm")
        [out_BTD] = self.project(heads.reshape(qkv[0].shape), sub_norm, output=config.width, writes_residual=True)
        return out_BTD, cache


class FeedForward(Sublayer):
    @nn.compact
    def __call__(self, x_BTD: jax.Array) -> jax.Array:
        config = self.config

        def gated(gate_BTF: jax.Array, up_BTF: jax.Array) -> jax.Array:
            # float32 until the sub-norm has shrunk the product: ReLU squared overflows float16.
            return ACTIVATIONS[config.activation](gate_BTF.astype(jnp.float32)) * up_BTF

        gate_BTF, up_BTF = self.project(x_BTD, self.norm("ffn_norm"), gate=config.ffn, up=config.ffn)
        hidden_BTF = partial(gated, gate_BTF, up_BTF)
        [out_BTD] = self.project(hidden_BTF, self.sub_norm("ffn_sub_norm"), down=config.width, writes_residual=True)
        return out_BTD


class Block(nn.Module):
    config: ModelConfig
    compute: Compute = Compute()
    placement: Placement = Placement()

    @nn.compact
    def __call__(
        self, x_BTD: jax.Array, positions: Positions, cache: KVCache | None = None
    ) -> tuple[jax.Array, KVCache | None]:
        shared = self.config, self.compute, self.placement
        dropout = nn.Dropout(self.config.dropout, deterministic=not self.has_rng("dropout"))
        # The residual stream stays float32, so that small updates to it survive in any precision.
        attended_BTD, cache = Attention(*shared, name="attention")(x_BTD, positions, cache)
        x_BTD += dropout(attended_BTD)
        x_BTD += dropout(FeedForward(*shared, name="feed_forward")(x_BTD))
        return x_BTD, cache
