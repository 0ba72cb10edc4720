"""The two layers that everything else is made of."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from bitnet_jax.ops import reference
from bitnet_jax.ops.interface import Arithmetic, Weights
from bitnet_jax.quant import Quantized, quantize_weights
from bitnet_jax.quant.products import einsum32

INIT_STD = 0.02
LEARNED = "quantizer"
"""Where a quantizer's own parameters lie, beside their projection's kernel."""


class RMSNorm(nn.Module):
    """Computes and returns float32: squares overflow float16."""

    eps: float = 1e-5

    @nn.compact
    def weights(self, width: int) -> jax.Array:
        return self.param("gain", nn.initializers.ones, (width,), jnp.float32)

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = x.astype(jnp.float32)
        x = x * jax.lax.rsqrt(jnp.mean(jnp.square(x), axis=-1, keepdims=True) + self.eps)
        return x * self.weights(x.shape[-1])


class BitLinear(nn.Module):
    """A bias-free linear layer with ternary weights and int8 activations: a stand-in for `nn.Dense`.

    `matmul` is a path of `quant.ternary_matmul`, or "float" for no quantization. If the collection "quantized" holds
    this layer's `kernel` ready for use, that is used, and the float parameter is needed only for gradients.
    """

    features: int
    matmul: str = "int8"
    dtype: DTypeLike = jnp.float32
    kernel_init: nn.initializers.Initializer = nn.initializers.normal(INIT_STD)
    quantize: Callable[[jax.Array], Quantized] = quantize_weights
    activation_bits: int | None = 8

    @nn.compact
    def __call__(self, x: jax.Array, multiply: Callable[[jax.Array, Weights], jax.Array] | None = None) -> jax.Array:
        """A block passes `multiply`, which runs on its back end."""
        weights = self.weights(x.shape[-1])
        y = multiply(x, weights) if multiply else reference.linear(self.arithmetic, x, [weights])[0]
        return self.adapt(x, y)

    @nn.compact
    def weights(self, inputs: int) -> Weights:
        ready: Any = self.get_variable("quantized", "kernel")
        if ready is not None and not self.has_variable("params", "kernel"):
            return Weights(None, ready)
        return Weights(self.param("kernel", self.kernel_init, (inputs, self.features), jnp.float32), ready)

    @property
    def arithmetic(self) -> Arithmetic:
        return Arithmetic(self.matmul, self.dtype, self.dtype, self.quantize, self.activation_bits)

    @property
    def is_adapted(self) -> bool:
        return self.has_variable("adapters", "a")

    def adapt(self, x: jax.Array, y: jax.Array) -> jax.Array:
        """LoRA: `y + x @ a @ b`, if the collection "adapters" holds the two. As in PEFT, `x` isn't quantized."""
        if not self.is_adapted:
            return y
        a_IR, b_RO = (self.variables["adapters"][name].astype(self.dtype) for name in "ab")
        narrow = einsum32("...i,ir->...r", x.astype(self.dtype), a_IR).astype(self.dtype)
        return (y + einsum32("...r,ro->...o", narrow, b_RO)).astype(y.dtype)
