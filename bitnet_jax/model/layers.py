"""The two layers that everything else is made of."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

from bitnet_jax.quant import ternary_matmul

INIT_STD = 0.02
PROJECTION = "projection"


class BitLinear(nn.Module):
    """A bias-free linear layer with ternary weights and int8 activations: a stand-in for `nn.Dense`.

    `matmul` is "int8", "fake", or "float" for no quantization. If the collection "ternary" holds this layer's
    `kernel` already quantized, that is used, and the float parameter is needed only for gradients.
    """

    features: int
    matmul: str = "int8"
    dtype: DTypeLike = jnp.float32
    kernel_init: nn.initializers.Initializer = nn.initializers.normal(INIT_STD)

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = x.astype(self.dtype)
        weights = self.get_variable("ternary", "kernel")
        kernel = None
        if weights is None or self.has_variable("params", "kernel"):
            kernel = self.param("kernel", self.kernel_init, (x.shape[-1], self.features), jnp.float32)
        if self.matmul == "float" and kernel is not None:
            y = jnp.matmul(x, kernel.astype(self.dtype), preferred_element_type=jnp.float32).astype(self.dtype)
        else:
            y = ternary_matmul(x, kernel, weights, self.matmul)
        return checkpoint_name(y, PROJECTION)


class RMSNorm(nn.Module):
    """Computes and returns float32: squares overflow float16."""

    eps: float = 1e-5

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        gain = self.param("gain", nn.initializers.ones, (x.shape[-1],), jnp.float32)
        x = x.astype(jnp.float32)
        return x * jax.lax.rsqrt(jnp.mean(jnp.square(x), axis=-1, keepdims=True) + self.eps) * gain
