"""A gate, a norm and up to three matmuls in one kernel."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from bitnet_jax.kernels.library import call, like
from bitnet_jax.ops.fusing import RawInput
from bitnet_jax.ops.interface import Arithmetic, Weights
from bitnet_jax.quant import Dense, Packed, Quantized
from bitnet_jax.quant.matmul import split_scales, without_groups
from bitnet_jax.quant.packed_table import PackedTable

GATES = {None: 0, "silu": 1, "relu2": 2}

Arrays = Sequence[jax.Array]
Codes = Sequence[tuple[jax.Array, jax.Array]]


@dataclass(frozen=True)
class Fusion:
    """With a `gate` the inputs are (gate, up), and otherwise (x,). They are float32 or bfloat16."""

    variant: str
    eps: float
    gate: str | None = None
    dtype: str = "float32"
    int8_backward: bool = False
    activation_bits: int | None = 8
    """None, for activations that aren't rounded, suits only packed and float weights."""
    unrounded_bits: int = 32
    """What the packed kernel keeps of those: 16 or 32."""

    @property
    def attributes(self) -> dict[str, float]:
        return {"eps": self.eps, "gate": GATES[self.gate], "top_code": 2 ** ((self.activation_bits or 8) - 1) - 1}


def linear(
    variant: str, how: Arithmetic, raw: RawInput, layers: Sequence[Weights], unrounded_bits: int = 32
) -> list[jax.Array]:
    dtype, int8_backward = jnp.dtype(how.dtype).name, how.matmul.startswith("all_int8")
    fusion = Fusion(variant, raw.eps, raw.activation, dtype, int8_backward, how.activation_bits, unrounded_bits)
    latent, ready = ([item for item in column if item is not None] for column in zip(*layers, strict=True))
    gain = no_gain() if raw.gain is None else raw.gain
    if ready and isinstance(ready[0], Packed):
        return project_packed(fusion, list(raw.arrays), gain, ready)
    return project(fusion, list(raw.arrays), gain, latent, ready)


def no_gain() -> jax.Array:
    """Stands for the gain where there is no norm."""
    return jnp.zeros(0, jnp.float32)


def per_output(scale: jax.Array, outputs: int) -> jax.Array:
    """[outputs], or [groups, outputs]."""
    return scale if scale.size > outputs else jnp.broadcast_to(scale.reshape(-1).astype(jnp.float32), (outputs,))


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def project(fusion: Fusion, inputs: Arrays, gain: jax.Array, kernels: Arrays, codes: Codes) -> list[jax.Array]:
    """Multiplies by the (codes, scale) pairs, or by the float32 `kernels` if there are none.

    The kernels receive the gradients. Frozen codes come without them.
    """
    weights = _weights(kernels, codes)
    outputs = [like((*inputs[0].shape[:-1], matrix.shape[1]), fusion.dtype) for matrix in weights[::2]]
    operands = [*inputs, gain, *weights]
    return call(fusion.variant, "projection", operands, outputs, fusion.attributes | {"matrices": len(outputs)})


def _weights(kernels: Arrays, codes: Codes) -> list[jax.Array]:
    pairs = [(values, per_output(scale, values.shape[1])) for values, scale in codes]
    return [array for pair in pairs or [(kernel, no_gain()) for kernel in kernels] for array in pair]


def _forward(fusion: Fusion, inputs: Arrays, gain: jax.Array, kernels: Arrays, codes: Codes) -> tuple[Any, Any]:
    trained = [None] * len(kernels)  # Keeps their number without keeping ternary layers' float weights alive.
    return project(fusion, inputs, gain, kernels, codes), (inputs, gain, _weights(kernels, codes), trained)


def _ungrouped(fusion: Fusion, values: jax.Array, scale: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The backward pass takes one scale for each output."""
    if scale.ndim == 1:
        return values, scale
    if not fusion.int8_backward:
        return Quantized(values, scale).dequantize(), jnp.ones_like(scale[0])
    codes, scale_1O = without_groups(Quantized(values, scale))
    return codes, scale_1O[0]


def _backward(fusion: Fusion, residuals: Any, d_outputs: Arrays) -> tuple[Any, ...]:
    inputs, gain, weights, trained = residuals
    weights = [array for pair in zip(weights[::2], weights[1::2], strict=True) for array in _ungrouped(fusion, *pair)]
    matrices = weights[::2]
    gradients = call(
        fusion.variant,
        "projection_backward",
        [*inputs, gain, *weights, *d_outputs],
        [*inputs, gain, *(like(matrix.shape) for matrix in matrices if trained)],
        fusion.attributes
        | {"matrices": len(matrices), "integer": fusion.int8_backward and matrices[0].dtype == jnp.int8},
    )
    return gradients[: len(inputs)], gradients[len(inputs)], gradients[len(inputs) + 1 :], None


project.defvjp(_forward, _backward)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def project_packed(fusion: Fusion, inputs: Arrays, gain: jax.Array, packed: Codes) -> list[jax.Array]:
    """Like `project`, for (words, scales) at two bits a weight. Only the inputs have gradients."""
    outputs = [like((*inputs[0].shape[:-1], scale.shape[-1]), fusion.dtype) for _, scale in packed]
    attributes = fusion.attributes | {"parts": 1 if fusion.activation_bits else fusion.unrounded_bits // 8}
    return call(fusion.variant, "packed_projection", jax.tree.leaves([inputs, gain, packed]), outputs, attributes)


def _packed_backward(fusion: Fusion, operands: Any, d_outputs: Arrays) -> tuple[Any, ...]:
    (inputs, gain, packed), factors = operands, []
    if packed[0][1].ndim > 1:  # As in `_ungrouped`, but the kernel applies the factors while it unpacks.
        split = [split_scales(jnp.float32(scale), 2) for _, scale in packed]
        factors = [factors_GO for factors_GO, _ in split]
        packed = [(words, scale_1O[0]) for (words, _), (_, scale_1O) in zip(packed, split, strict=True)]
    flags = {"matrices": len(d_outputs), "integer": fusion.int8_backward, "grouped": bool(factors)}
    arrays = jax.tree.leaves([inputs, gain, packed, d_outputs, factors])
    return call(fusion.variant, "packed_projection_backward", arrays, inputs, fusion.attributes | flags), None, None


project_packed.defvjp(lambda fusion, *operands: (project_packed(fusion, *operands), operands), _packed_backward)


def dense_matmul(variant: str, x: jax.Array, weights: Dense) -> jax.Array:
    [y] = call(variant, "dense_matmul", [x.astype(jnp.float32), *weights], [like((*x.shape[:-1], weights.shape[0]))])
    return y


def packed_table_matmul(variant: str, x: jax.Array, table: PackedTable, unrounded_bits: int = 32) -> jax.Array:
    fusion = Fusion(variant, 0, activation_bits=None, unrounded_bits=unrounded_bits)
    [y] = project_packed(fusion, [x.astype(jnp.float32)], no_gain(), [table.matrix])
    return y
