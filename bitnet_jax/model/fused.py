"""A block's norm and linear layers handed to one native kernel, which reads their input only once."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from bitnet_jax.model.layers import BitLinear, RMSNorm
from bitnet_jax.ops.cpu.projection import Fusion, dense_matmul, no_gain, project, project_packed
from bitnet_jax.quant import Dense, Packed, straight_through


def fused_projections(
    fusion: Fusion,
    inputs: Sequence[jax.Array],
    norm: RMSNorm | None,
    linears: Sequence[BitLinear],
    unfused_input: Callable[[], jax.Array],
) -> list[jax.Array]:
    width = inputs[0].shape[-1]
    pairs: list[Any] = [linear.weights(width) for linear in linears]
    kernels, ready = ([item for item in column if item is not None] for column in zip(*pairs, strict=True))
    if ready and isinstance(ready[0], Dense):
        x = unfused_input()
        return [dense_matmul(fusion.variant, x, *weights) for weights in ready]
    gain = norm.weights(width) if norm else no_gain()
    if ready and isinstance(ready[0], Packed):
        if linears[0].activation_bits:
            return project_packed(fusion, list(inputs), gain, ready)
        ready = [weights.unpack(width) for weights in ready]
    if not ready and linears[0].matmul != "float":
        ready = [linear.quantize(kernel) for linear, kernel in zip(linears, kernels, strict=True)]
    if ready and linears[0].activation_bits is None:
        rounded = [weights.dequantize() for weights in ready]
        kernels, ready = list(map(straight_through, kernels, rounded)) or rounded, []
    return project(fusion, list(inputs), gain, kernels, ready)
