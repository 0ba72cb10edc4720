"""What `Attention` and `FeedForward` are written with: norms and projections that run on the model's back end."""

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from bitnet_jax.config import ModelConfig
from bitnet_jax.model.layers import INIT_STD, LEARNED, BitLinear, RMSNorm
from bitnet_jax.ops.compute import Compute
from bitnet_jax.ops.interface import Placement, Prologue, Tree, Weights
from bitnet_jax.quant import Floats, Quantizer

PROJECTIONS = "projections"
"""The name of a projection's output for remat, and of the collection in which each declares itself."""


class Sublayer(nn.Module):
    """The layers that it makes belong to its block, so their weights have short names such as blocks/query/kernel."""

    config: ModelConfig
    compute: Compute
    placement: Placement

    @nn.nowrap
    def norm(self, name: str) -> nn.Module:
        return RMSNorm(self.config.norm_eps, name=name, parent=self.parent)

    @nn.nowrap
    def sub_norm(self, name: str) -> nn.Module | None:
        return self.norm(name) if self.config.sub_norms else None

    @nn.nowrap
    def project(
        self, x: jax.Array | partial[jax.Array], norm: nn.Module | None, writes_residual: bool = False, **features: int
    ) -> list[jax.Array]:
        """`BitLinear(size, name=name)(norm(x))` for each name, as one operation.

        Give `x` as `partial(function, *arrays)`, and a kernel may compute that function too.
        """
        function, inputs = (partial(x.func, **x.keywords), x.args) if isinstance(x, partial) else (lambda x: x, [x])
        normed = norm(function(*inputs)) if norm else function(*inputs)

        def redo(params: Tree, inputs: Sequence[jax.Array]) -> Any:
            return norm.clone(parent=None).apply({"params": params}, function(*inputs)) if norm else function(*inputs)

        params = dict(norm.variables.get("params", {})) if norm else {}
        prologue = Prologue(redo, params, inputs, self.config.activation, self.config.norm_eps)
        linears = [self._linear(name, size, writes_residual) for name, size in features.items()]
        how, ops = linears[0].arithmetic, self.compute.ops
        if writes_residual and how.dtype == jnp.float16:  # A trained model's residual stream outgrows float16.
            how = how._replace(result_dtype=jnp.float32)
        weights = [linear.weights(normed.shape[-1]) for linear in linears]
        products = ops.linear(how, normed, weights, prologue)

        def multiply(index: int, x: jax.Array, own: Weights) -> jax.Array:
            # An edited BitLinear may have changed its operands. The compiler drops whatever goes unused.
            given, expected = jax.tree.leaves((x, own)), jax.tree.leaves((normed, weights[index]))
            is_unchanged = len(given) == len(expected) and all(map(operator.is_, given, expected))
            return products[index] if is_unchanged else ops.linear(how, x, [own])[0]

        return [checkpoint_name(linear(normed, partial(multiply, i)), PROJECTIONS) for i, linear in enumerate(linears)]

    @nn.nowrap
    def _linear(self, name: str, features: int, writes_residual: bool) -> BitLinear:
        config, compute = self.config, self.compute
        # What writes to the residual stream starts smaller, so that the stream's size doesn't grow with depth.
        init = nn.initializers.normal(INIT_STD / (2 * config.layers) ** 0.5 if writes_residual else INIT_STD)
        matmul = "float" if config.weights == "float" else compute.ternary_path

        def quantize(kernel_IO: jax.Array) -> Any:
            """For a block that runs alone. A Transformer hands its blocks their weights ready."""
            if name in config.float_projections:
                return Floats(kernel_IO)
            return compute.ops.quantize(kernel_IO, Quantizer.of(config), linear.get_variable("params", LEARNED))

        dtype, bits = jnp.dtype(compute.precision), config.activation_bits
        linear = BitLinear(features, matmul, dtype, init, quantize, bits, name=name, parent=self.parent)
        if self.is_initializing():
            linear.sow(PROJECTIONS, "writes_residual", writes_residual)
        return linear
