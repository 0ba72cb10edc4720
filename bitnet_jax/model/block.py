"""The BitNet b1.58 block, shared by training and decoding. Axes: B batch, T tokens, D width, F FFN width."""

from dataclasses import dataclass

import flax.linen as nn
import jax
import jax.numpy as jnp

from bitnet_jax.config import ModelConfig
from bitnet_jax.model.attention import KVCache, attend, rotate
from bitnet_jax.model.layers import INIT_STD, BitLinear, RMSNorm

ACTIVATIONS = {"silu": jax.nn.silu, "relu2": lambda x: jnp.square(jax.nn.relu(x))}


@dataclass(frozen=True)
class Compute:
    """How a model is computed, as opposed to what it is: the settings that `auto` resolves to."""

    precision: str = "float32"
    matmul: str = "int8"


class Block(nn.Module):
    config: ModelConfig
    compute: Compute = Compute()

    @nn.compact
    def __call__(
        self, x_BTD: jax.Array, positions_T: jax.Array, cache: KVCache | None = None
    ) -> tuple[jax.Array, KVCache | None]:
        # The residual stream stays float32, so that small updates to it survive in any precision.
        dropout = nn.Dropout(self.config.dropout, deterministic=not self.has_rng("dropout"))
        attended_BTD, cache = self._attention(x_BTD, positions_T, cache)
        x_BTD += dropout(attended_BTD)
        return x_BTD + dropout(self._feed_forward(x_BTD)), cache

    @nn.nowrap
    def _attention(
        self, x_BTD: jax.Array, positions_T: jax.Array, cache: KVCache | None
    ) -> tuple[jax.Array, KVCache | None]:
        config = self.config
        normed_BTD = self._norm("attention_norm", x_BTD)
        q, k, v = (
            self._linear(name, heads * config.head_dim, normed_BTD).reshape(*x_BTD.shape[:2], heads, config.head_dim)
            for name, heads in (("query", config.heads), ("key", config.kv_head_count), ("value", config.kv_head_count))
        )
        q, k = rotate(q, positions_T, config.rope_base), rotate(k, positions_T, config.rope_base)
        if cache is not None:
            k, v = cache = cache.write(k, v, positions_T[0])
        joined_BTD = attend(q, k, v, positions_T).reshape(x_BTD.shape)
        return self._linear("output", config.width, self._norm("attention_sub_norm", joined_BTD)), cache

    @nn.nowrap
    def _feed_forward(self, x_BTD: jax.Array) -> jax.Array:
        config = self.config
        normed_BTD = self._norm("ffn_norm", x_BTD)
        # float32 until the sub-norm has shrunk the product: ReLU squared overflows float16.
        gate_BTF, up_BTF = (self._linear(name, config.ffn, normed_BTD).astype(jnp.float32) for name in ("gate", "up"))
        hidden_BTF = ACTIVATIONS[config.activation](gate_BTF) * up_BTF
        return self._linear("down", config.width, self._norm("ffn_sub_norm", hidden_BTF))

    @nn.nowrap
    def _norm(self, name: str, x: jax.Array) -> jax.Array:
        return RMSNorm(self.config.norm_eps, name=name)(x)

    @nn.nowrap
    def _linear(self, name: str, features: int, x: jax.Array) -> jax.Array:
        # What writes to the residual stream starts smaller, so that the stream's size doesn't grow with depth.
        std = INIT_STD / (2 * self.config.layers) ** 0.5 if name in ("output", "down") else INIT_STD
        matmul = "float" if self.config.weights == "float" else self.compute.matmul
        return BitLinear(features, matmul, jnp.dtype(self.compute.precision), nn.initializers.normal(std), name=name)(x)
