"""The BitNet b1.58 block, shared by training and decoding. Axes: B batch, T tokens, D width, F FFN width."""

from collections.abc import Callable
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from bitnet_jax.config import ModelConfig
from bitnet_jax.model.attention import attend
from bitnet_jax.model.cache import KVCache, attend_with_cache
from bitnet_jax.model.compute import Compute, Placement
from bitnet_jax.model.fused import fused_projections
from bitnet_jax.model.layers import INIT_STD, BitLinear, RMSNorm
from bitnet_jax.model.positions import Positions
from bitnet_jax.ops.cpu import passes
from bitnet_jax.ops.cpu.projection import Fusion
from bitnet_jax.quant import Quantized, quantize_weights

ACTIVATIONS = {"silu": jax.nn.silu, "relu2": lambda x: jnp.square(jax.nn.relu(x))}
PROJECTION = "projection"


class Block(nn.Module):
    config: ModelConfig
    compute: Compute = Compute()
    placement: Placement = Placement()

    @nn.compact
    def __call__(
        self, x_BTD: jax.Array, positions: Positions, cache: KVCache | None = None
    ) -> tuple[jax.Array, KVCache | None]:
        config = self.config
        dropout = nn.Dropout(config.dropout, deterministic=not self.has_rng("dropout"))
        kv_width = config.kv_head_count * config.head_dim

        qkv = self._project([x_BTD], "attention_norm", query=config.width, key=kv_width, value=kv_width)
        qkv = [x.reshape(*x_BTD.shape[:2], -1, config.head_dim) for x in qkv]
        if cache is None:
            heads = attend(config, self.compute, self.placement, qkv, positions)
        else:
            heads, cache = attend_with_cache(self.compute, qkv, positions, cache)
        [attended_BTD] = self._project([heads.reshape(x_BTD.shape)], "attention_sub_norm", output=config.width)
        # The residual stream stays float32, so that small updates to it survive in any precision.
        x_BTD += dropout(attended_BTD)

        gate_and_up_BTF = self._project([x_BTD], "ffn_norm", gate=config.ffn, up=config.ffn)
        [fed_BTD] = self._project(gate_and_up_BTF, "ffn_sub_norm", down=config.width)
        return x_BTD + dropout(fed_BTD), cache

    @nn.nowrap
    def _project(self, inputs: list[jax.Array], norm_name: str, **features: int) -> list[jax.Array]:
        """A norm, then a linear layer for each name. Two inputs are the FFN's gate and up, to be combined first."""
        config, compute = self.config, self.compute
        gate = config.activation if len(inputs) == 2 else None
        has_norm = config.sub_norms or "sub" not in norm_name
        norm = RMSNorm(config.norm_eps, name=norm_name) if has_norm else None
        linears = [self._linear(name, size) for name, size in features.items()]

        def normed() -> jax.Array:
            # float32 until the sub-norm has shrunk the product: ReLU squared overflows float16.
            x = ACTIVATIONS[gate](inputs[0].astype(jnp.float32)) * inputs[1] if gate else inputs[0]
            return norm(x) if norm else x

        if compute.native:
            int8_backward, bits = compute.backward == "int8", config.activation_bits or 8
            fusion = Fusion(compute.native, config.norm_eps, gate, compute.precision, int8_backward, bits)
            outputs = fused_projections(fusion, inputs, norm, linears, normed)
        else:
            x = normed()
            outputs = [linear(x) for linear in linears]
        if any(linear.is_adapted for linear in linears):
            x = normed()
            outputs = [linear.adapt(x, y) for linear, y in zip(linears, outputs, strict=True)]
        return [checkpoint_name(y, PROJECTION) for y in outputs]

    @nn.nowrap
    def _linear(self, name: str, features: int) -> BitLinear:
        # What writes to the residual stream starts smaller, so that the stream's size doesn't grow with depth.
        std = INIT_STD / (2 * self.config.layers) ** 0.5 if name in ("output", "down") else INIT_STD
        matmul = "all_int8" if self.compute.backward == "int8" else self.compute.matmul
        path = "float" if self.config.weights == "float" else matmul
        dtype, quantize = jnp.dtype(self.compute.precision), weight_quantizer(self.config, self.compute)
        return BitLinear(
            features, path, dtype, nn.initializers.normal(std), quantize, self.config.activation_bits, name=name
        )


def weight_quantizer(config: ModelConfig, compute: Compute) -> Callable[[jax.Array], Quantized]:
    if (native := compute.native) and config.quantizer == "absmean" and not config.per_channel:
        return lambda kernel: Quantized(*passes.ternarize(native, kernel))
    return partial(quantize_weights, quantizer=config.quantizer, per_channel=config.per_channel)
