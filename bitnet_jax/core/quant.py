"""BitNet's quantizers, the straight-through estimator and the plain matmul. docs/recipes.md shows how to add one."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from bitnet_jax.config import ModelConfig
from bitnet_jax.config.plugins import Registry, with_options

MIN_SCALE = 1e-5
FINISHED = 1.0
"""The progress at which a quantizer gives its final form, which is validated, loaded and exported."""


class Quantized(NamedTuple):
    """The values `codes * scale`. The scale broadcasts, or is [groups, outputs] for groups of consecutive inputs."""

    codes: jax.Array
    scale: jax.Array

    @property
    def groups(self) -> int:
        return jnp.shape(self.scale)[-2] if jnp.ndim(self.scale) > 1 else 1

    def dequantize(self) -> jax.Array:
        values = self.codes.astype(jnp.float32)
        if self.groups == 1 or self.groups == values.shape[-2]:
            return values * self.scale
        by_group = values.reshape(*values.shape[:-2], self.groups, -1, values.shape[-1])
        return (by_group * self.scale[..., None, :]).reshape(values.shape)


def absmean(w_IO: jax.Array, axes: tuple[int, ...]) -> Quantized:
    return round_to_ternary(w_IO, jnp.mean(jnp.abs(w_IO), axes, keepdims=True))


def round_to_ternary(w_IO: jax.Array, scale: jax.Array) -> Quantized:
    scale = jnp.maximum(scale, MIN_SCALE)
    return Quantized(jnp.clip(jnp.round(w_IO / scale), -1, 1).astype(jnp.int8), scale)


def quantize_activations(x_TI: jax.Array, bits: int = 8, min_peak: float = MIN_SCALE) -> Quantized:
    """Signed codes of `bits` bits, held in int8, with one absmax scale for each token."""
    x_TI, top = jax.lax.stop_gradient(x_TI).astype(jnp.float32), 2 ** (bits - 1) - 1
    peak = jnp.maximum(jnp.max(jnp.abs(x_TI), axis=-1, keepdims=True), min_peak)
    # In this order it rounds as transformers does: PyTorch computes 127 / peak through the reciprocal.
    return Quantized(jnp.clip(jnp.round(x_TI * (1 / peak * top)), -top - 1, top).astype(jnp.int8), peak / top)


@jax.custom_jvp
def straight_through(latent: jax.Array, quantized: jax.Array) -> jax.Array:
    """The value of `quantized` with the gradient of `latent`, which is never read, so FSDP gathers no floats."""
    return quantized


straight_through.defjvp(lambda primals, tangents: (primals[1], tangents[0].astype(primals[1].dtype)))


def einsum32(subscripts: str, left: jax.Array, right: jax.Array, result: Any = jnp.float32) -> jax.Array:
    """Sums in float32, whatever the operands' precision."""
    if jax.__version_info__ < (0, 10) and jax.default_backend() == "cpu":  # These fail on some bfloat16 products.
        return jnp.einsum(subscripts, left.astype(jnp.float32), right.astype(jnp.float32)).astype(result)
    return jnp.einsum(subscripts, left, right, preferred_element_type=result)


def ternary_matmul(x: jax.Array, kernel: Any, weights: Quantized | None = None, bits: int | None = 8) -> jax.Array:
    """`x @ kernel` with both sides quantized. `weights` is the kernel, already quantized. Frozen weights need none."""
    rounded_IO = (weights or Quantizer().rounded(kernel)).dequantize().astype(x.dtype)
    rounded_IO = rounded_IO if kernel is None else straight_through(kernel, rounded_IO)
    if bits:
        x = straight_through(x, quantize_activations(x, bits).dequantize().astype(x.dtype))
    return einsum32("...i,io->...o", x, rounded_IO).astype(x.dtype)


QUANTIZERS = Registry("model.quantizer", "register_quantizer", absmean, shipped="bitnet_jax.quantizers")
register_quantizer = QUANTIZERS.add


@dataclass(frozen=True)
class Quantizer:
    """Runs a registered quantizer on each matrix of [..., inputs, outputs]. `learned` is the quantizer's parameters."""

    name: str = "absmean"
    per_channel: bool = False
    scale_group: int | None = None
    options: tuple[str, ...] = ()

    @staticmethod
    def of(config: ModelConfig) -> "Quantizer":
        return Quantizer(config.quantizer, config.per_channel, config.scale_group, config.quantizer_options)

    def init(self, w: jax.Array, key: jax.Array) -> dict[str, Any]:
        if not isinstance(module := self.definition, nn.Module):
            return {}
        keys = jax.random.split(key, w.shape[:-2])
        return each_matrix(lambda w_IO, key: module.init(key, *self.arguments(w_IO, 0.0)).get("params", {}), w, keys)

    def __call__(self, w: jax.Array, learned: Any = None, progress: Any = FINISHED) -> Quantized:
        """As the quantizer gives them, so the codes may be floats."""

        def of_matrix(w_IO: jax.Array, learned: Any) -> Quantized:
            run = partial(own.apply, {"params": learned}) if isinstance(own := self.definition, nn.Module) else own
            codes, scale = run(*self.arguments(w_IO, progress))
            return Quantized(codes.reshape(w_IO.shape), jnp.float32(scale).reshape(self.scale_shape(*w_IO.shape)))

        return each_matrix(of_matrix, w, self.init(w, jax.random.key(0)) if learned is None else learned)

    def rounded(self, w: jax.Array, learned: Any = None, progress: Any = FINISHED) -> Quantized:
        """With int8 codes, and no gradient."""
        codes, scale = self(*jax.lax.stop_gradient((w, learned)), progress)
        return Quantized(codes if codes.dtype == jnp.int8 else jnp.round(codes).astype(jnp.int8), scale)

    def surrogate(self, w: jax.Array, learned: Any, progress: Any) -> jax.Array:
        """Receives the matmul's gradient, and passes it on as the quantizer defines. Its value is never used."""
        if jax.eval_shape(self, w, learned).codes.dtype != jnp.int8:
            return self(w, learned, progress).dequantize()
        # With int8 codes the weights' gradient passes straight through, and `learned` gets its gradient by the scale.
        return w + self(jax.lax.stop_gradient(w), learned, progress).dequantize() if learned else w

    @property
    def definition(self) -> Any:
        """The function with its options bound, or the Flax module made with them."""
        bound = with_options(QUANTIZERS.named(self.name), self.options, self.name)
        return bound(parent=None) if isinstance(bound.func, type) else bound

    @property
    def sees_progress(self) -> bool:
        return "progress" in inspect.signature(self.definition).parameters

    def scale_shape(self, inputs: int, outputs: int) -> tuple[int, int]:
        return inputs // (self.scale_group or inputs), outputs if self.per_channel or self.scale_group else 1

    def arguments(self, w_IO: jax.Array, progress: Any) -> tuple[Any, ...]:
        """Groups become a leading axis, so that a quantizer needn't know of them."""
        w = w_IO.reshape(-1, self.scale_group, w_IO.shape[1]) if self.scale_group else w_IO
        axes = (-2,) if self.per_channel or self.scale_group else (-2, -1)
        return w, axes, *([jnp.float32(progress)] if self.sees_progress else [])


def each_matrix(function: Callable[..., Any], w: jax.Array, *others: Any) -> Any:
    for _ in w.shape[:-2]:
        function = jax.vmap(function)
    return function(jnp.float32(w), *others)
