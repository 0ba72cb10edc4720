"""Each native kernel as a JAX function, with its gradient."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import custom_vjp_primal_tree_values

from bitnet_jax.backends.int8 import split_scales, without_groups
from bitnet_jax.backends.kernels.library import call, like
from bitnet_jax.backends.linear import Linear, Pair, RawInput
from bitnet_jax.backends.one_pass import filled, is_differentiated, scale_gradients
from bitnet_jax.backends.packed import Base3, Dense, Packed, PackedTable
from bitnet_jax.core.model import KVCache, Positions, Tree
from bitnet_jax.core.quant import Quantized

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


def linear(variant: str, unrounded_bits: int, how: Linear, raw: RawInput, pairs: Sequence[Pair]) -> list[jax.Array]:
    """A gate, a norm and up to three matmuls in one kernel."""
    dtype, int8_backward = jnp.dtype(how.dtype).name, how.path.startswith("all_int8")
    fusion = Fusion(variant, raw.eps, raw.activation, dtype, int8_backward, how.activation_bits, unrounded_bits)
    latent, ready = ([item for item in column if item is not None] for column in zip(*pairs, strict=True))
    operands = fusion, list(raw.arrays), no_gain() if raw.gain is None else raw.gain
    if ready and isinstance(ready[0], Packed):
        return project_packed(*operands, ready, raw.sizes)
    return project(*operands, latent, ready, raw.sizes)


def _call(variant: str, kernel: str, sizes: Any, inputs: Any, outputs: Any, attributes: Any) -> list[jax.Array]:
    """With `sizes`, the weights are stacked by expert, and those say how many rows each expert has."""
    return call(variant, kernel, jax.tree.leaves([sizes, inputs]), outputs, attributes | {"experts": sizes is not None})


def _each_expert(function: Any, sizes: Any) -> Any:
    return function if sizes is None else jax.vmap(function)


def _as_vector(numbers: Sequence[Any]) -> jax.Array:
    """Traced scalars can't be a kernel's attributes."""
    return jnp.stack([*map(jnp.float32, numbers)])


def no_gain() -> jax.Array:
    """Stands for the gain where there is no norm."""
    return jnp.zeros(0, jnp.float32)


def per_output(scale: jax.Array, outputs: int) -> jax.Array:
    """[outputs], or [groups, outputs]."""
    return scale if scale.size > outputs else jnp.broadcast_to(scale.reshape(-1).astype(jnp.float32), (outputs,))


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def project(
    fusion: Fusion, inputs: Arrays, gain: jax.Array, kernels: Arrays, codes: Codes, sizes: Any = None
) -> list[jax.Array]:
    """Multiplies by the (codes, scale) pairs, or by the float32 `kernels` if there are none.

    The kernels receive the gradients. Frozen codes come without them.
    """
    weights = _weights(kernels, codes, sizes)
    outputs = [like((*inputs[0].shape[:-1], matrix.shape[-1]), fusion.dtype) for matrix, _ in weights]
    attributes = fusion.attributes | {"matrices": len(outputs)}
    return _call(fusion.variant, "projection", sizes, [inputs, gain, weights], outputs, attributes)


def _weights(kernels: Arrays, codes: Codes, sizes: Any) -> Codes:
    scales = (_each_expert(partial(per_output, outputs=values.shape[-1]), sizes)(scale) for values, scale in codes)
    return [(values, scale) for (values, _), scale in zip(codes, scales, strict=True)] or [
        (w, no_gain()) for w in kernels
    ]


def _forward(fusion: Fusion, *operands: Any) -> Any:
    inputs, gain, kernels, codes, sizes = custom_vjp_primal_tree_values(operands)
    trained = [None] * len(kernels) * is_differentiated(operands[2])  # Only their number, not the latent weights.
    residuals = inputs, gain, _weights(kernels, codes, sizes), trained, sizes
    return project(fusion, inputs, gain, kernels, codes, sizes), residuals


def _ungrouped(fusion: Fusion, values: jax.Array, scale: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The backward pass takes one scale for each output."""
    if scale.ndim == 1:
        return values, scale
    if not fusion.int8_backward:
        return Quantized(values, scale).dequantize(), jnp.ones_like(scale[0])
    codes, scale_1O = without_groups(Quantized(values, scale))
    return codes, scale_1O[0]


def _backward(fusion: Fusion, residuals: Any, d_outputs: Arrays) -> tuple[Any, ...]:
    inputs, gain, weights, trained, sizes = residuals
    weights = [_each_expert(partial(_ungrouped, fusion), sizes)(*pair) if pair[1].size else pair for pair in weights]
    d_gains = like((1 if sizes is None else sizes.size, gain.size))
    is_integer = fusion.int8_backward and weights[0][0].dtype == jnp.int8
    gradients = _call(
        fusion.variant,
        "projection_backward",
        sizes,
        [inputs, gain, weights, filled(d_outputs)],
        [*inputs, d_gains, *(like(matrix.shape) for matrix, _ in weights if trained)],
        fusion.attributes | {"matrices": len(weights), "integer": is_integer},
    )
    return gradients[: len(inputs)], gradients[len(inputs)].sum(0), gradients[len(inputs) + 1 :] or None, None, None


project.defvjp(_forward, _backward, symbolic_zeros=True)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def project_packed(fusion: Fusion, inputs: Arrays, gain: Any, packed: Codes, sizes: Any = None) -> list[jax.Array]:
    """Like `project`, for packed (words, scales). Only the inputs have gradients."""
    outputs = [like((*inputs[0].shape[:-1], scale.shape[-1]), fusion.dtype) for _, scale in packed]
    attributes = fusion.attributes | {"parts": 1 if fusion.activation_bits else fusion.unrounded_bits // 8}
    attributes |= {"base_3": isinstance(packed[0], Base3)}
    return _call(fusion.variant, "packed_projection", sizes, [inputs, gain, packed], outputs, attributes)


def _packed_backward(fusion: Fusion, operands: Any, d_outputs: Arrays) -> tuple[Any, ...]:
    (inputs, gain, packed, sizes), factors = operands, []
    if isinstance(packed[0], Base3):
        raise NotImplementedError("The kernel for weights in base 3 has no gradient. Differentiate `as_flax`.")
    if packed[0][1].ndim > 1 + (sizes is not None):  # As in `_ungrouped`, but the kernel applies the factors.
        split = [_each_expert(partial(split_scales, largest_code=2), sizes)(jnp.float32(each)) for _, each in packed]
        factors = [factors_GO for factors_GO, _ in split]
        packed = [(words, scale_1O) for (words, _), (_, scale_1O) in zip(packed, split, strict=True)]
    flags = fusion.attributes | {"matrices": len(d_outputs), "integer": fusion.int8_backward, "grouped": bool(factors)}
    arrays = inputs, gain, packed, d_outputs, factors
    return _call(fusion.variant, "packed_projection_backward", sizes, arrays, inputs, flags), None, None, None


project_packed.defvjp(lambda fusion, *operands: (project_packed(fusion, *operands), operands), _packed_backward)


def dense_matmul(variant: str, x: jax.Array, weights: Dense, sizes: Any = None, bits: int = 32) -> jax.Array:
    """`bits` is the least that is kept of x: 16 or 32."""
    output = like((*x.shape[:-1], weights.shape[-2]))
    return _call(
        variant, "dense_matmul", sizes, [x.astype(jnp.float32), weights], [output], {"sixteen_bits": bits == 16}
    )[0]


def packed_table_matmul(variant: str, unrounded_bits: int, x: jax.Array, table: PackedTable) -> jax.Array:
    fusion = Fusion(variant, 0, activation_bits=None, unrounded_bits=unrounded_bits)
    [y] = project_packed(fusion, [x.astype(jnp.float32)], no_gain(), [table.matrix])
    return y


def attention(variant: Any, q: Any, k: Any, v: Any, positions: Positions, cache: KVCache | None = None) -> Any:
    """Flash attention with RoPE, as `Attention.attend` returns it."""
    if cache is not None:
        return _cached_attention(variant, q, k, v, positions, cache)
    qkv = [x.astype(v.dtype) for x in (q, k, v)]
    return _attention(variant, qkv, [positions.cos_BTE[0], positions.sin_BTE[0]], positions.first_visible_BT), None


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attention(variant: str, qkv: Arrays, rotation: Arrays, first_visible_BT: jax.Array) -> jax.Array:
    """`rotation` is the cosines and sines [T, E / 2]. `first_visible_BT` must not decrease along a row."""
    return _attention_forward(variant, qkv, rotation, first_visible_BT)[0]


def _attention_forward(
    variant: str, qkv: Arrays, rotation: Arrays, first_visible_BT: jax.Array
) -> tuple[jax.Array, Any]:
    batch, length, heads, _ = qkv[0].shape
    inputs = [*qkv, *rotation, jnp.broadcast_to(first_visible_BT, (batch, length)).astype(jnp.int32)]
    outputs = call(variant, "attention", inputs, [qkv[0], like((batch, heads, length))])
    return outputs[0], inputs + outputs


def _attention_backward(variant: str, residuals: Any, d_out: jax.Array) -> tuple[Any, ...]:
    return call(variant, "attention_backward", [*residuals, d_out], residuals[:3]), None, None


_attention.defvjp(_attention_forward, _attention_backward)


def _cached_attention(
    variant: str, q: jax.Array, k: jax.Array, v: jax.Array, positions: Positions, cache: KVCache
) -> tuple[jax.Array, KVCache]:
    row_B = jnp.arange(len(q)) if positions.cache_row_B is None else positions.cache_row_B
    spans: Any = positions.first_visible_BT, positions.index_BT[:, 0], positions.count_B, row_B
    inputs = [*cache, q, k, v, positions.cos_BTE, positions.sin_BTE, *(x.astype(jnp.int32) for x in spans)]
    in_place = {index: index + 1 for index in range(4)}
    out, *arrays = call(variant, "cached_attention", inputs, [like(q.shape), *cache], in_place=in_place)
    return out, KVCache(*arrays)


def delta_rule(variant: str, q: Any, k: Any, v: Any, log_decay: Any, beta: Any, positions: Any, states: Any) -> Any:
    """On cached states, as `LinearAttention.recur` returns it."""
    is_first_BT = positions.index_BT == (0 if positions.document_start_BT is None else positions.document_start_BT)
    row_B = jnp.arange(len(q)) if positions.cache_row_B is None else positions.cache_row_B
    floats = map(jnp.float32, (q, k, v, jnp.where(is_first_BT[..., None], 0, jnp.exp(log_decay)), beta))
    inputs = [states, *floats, jnp.int32(positions.count_B), jnp.int32(row_B)]
    return tuple(call(variant, "delta_rule", inputs, [like(v.shape), states], in_place={0: 1}))


def choose_tokens(variant: str, logits_BV: jax.Array, draws_B: jax.Array, *options: Any) -> jax.Array:
    """The `options` are in the order of csrc/sampling.h."""
    inputs = [jnp.float32(logits_BV), jnp.float32(draws_B), _as_vector(options)]
    return call(variant, "choose_tokens", inputs, [like(draws_B.shape, jnp.int32)])[0]


def cross_entropy(variant: str, *operands: jax.Array, sixteen_bits: bool = False) -> Any:
    """Of hidden states, the head, targets and weights. `sixteen_bits` lets a pass with gradients use int16."""
    return _cross_entropy(variant, sixteen_bits, *operands)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _cross_entropy(variant: str, sixteen_bits: bool, *operands: jax.Array) -> Any:
    return _head_losses(variant, sixteen_bits, operands, gradients=0)[0]


def _head_losses(variant: str, sixteen_bits: bool, operands: Any, gradients: int) -> Any:
    """With the gradients for the first `gradients` operands."""
    hidden, head_VD, targets, weights = operands
    inputs, outputs = (
        [hidden, head_VD, targets.astype(jnp.int32), weights],
        [like(targets.shape), *operands[:gradients]],
    )
    losses, *found = call(variant, "head_losses", inputs, outputs, {"sixteen_bits": sixteen_bits})
    return ((losses * weights).sum(), losses), found + [None] * (len(operands) - gradients)


def _head_forward(variant: str, sixteen_bits: bool, *operands: Any) -> Any:
    gradients = 1 + is_differentiated(operands[1])
    return _head_losses(variant, sixteen_bits, custom_vjp_primal_tree_values(operands), gradients)


_cross_entropy.defvjp(
    _head_forward, lambda _, __, found, d: (*scale_gradients(found, filled(d[0])),), symbolic_zeros=True
)


def ternarize(variant: str, w_IO: jax.Array) -> Quantized:
    """By the mean magnitude of each matrix."""
    outputs = [like(w_IO.shape, jnp.int8), like((*w_IO.shape[:-2], 1, 1))]
    return Quantized(*call(variant, "ternarize", [jax.lax.stop_gradient(w_IO).astype(jnp.float32)], outputs))


def sum_of_squares(variant: str, x: jax.Array) -> jax.Array:
    return call(variant, "sum_of_squares", [x.astype(jnp.float32)], [like(())])[0]


def gradient_norm(variant: str, grads: Tree) -> jax.Array:
    return jnp.sqrt(sum(sum_of_squares(variant, leaf) for leaf in jax.tree.leaves(grads)))


def adamw(variant: str, state: Arrays, grad: jax.Array, *numbers: Any) -> list[jax.Array]:
    """Updates the weights and their two moments in place. The `numbers` are in the order of csrc/update.h."""
    return call(variant, "adamw", [*state, grad, _as_vector(numbers)], state, in_place={0: 0, 1: 1, 2: 2})


@dataclass(frozen=True)
class NewtonSchulz:
    steps: int
    coefficients: Sequence[float]
    precision: str = "float32"
    sixteen_bits: bool = False
    """Whether the products may use int16, on a CPU that has no bfloat16."""

    @property
    def attributes(self) -> dict[str, float]:
        arithmetic = {"bfloat16": self.precision == "bfloat16", "sixteen_bits": self.sixteen_bits}
        return dict(zip("abc", self.coefficients, strict=True), steps=self.steps) | arithmetic


def orthogonalize(variant: str, how: NewtonSchulz, x_LIO: jax.Array) -> jax.Array:
    return call(variant, "orthogonalize", [x_LIO], [x_LIO], how.attributes)[0]


def muon(variant: str, how: NewtonSchulz, state: Arrays, grad: jax.Array, *numbers: Any) -> list[jax.Array]:
    """Updates the weights, their momentum and NorMuon's mean squares in place. See csrc/muon.h for the `numbers`."""
    inputs = [*state, grad, _as_vector(numbers)]
    return call(variant, "muon", inputs, state, how.attributes, in_place={0: 0, 1: 1, 2: 2})
