"""A gate, a norm, the quantizer and the matmuls that share an input, as one operation with its own backward pass.

It keeps only its input and int8 codes, where JAX's own backward pass would keep several float32 arrays as wide.
"""

from collections.abc import Sequence
from functools import partial
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bitnet_jax.ops.fusing import RawInput
from bitnet_jax.ops.gpu.plain import Fusion, as_floats, barrier
from bitnet_jax.ops.interface import Arithmetic, Weights
from bitnet_jax.quant import Packed, Quantized
from bitnet_jax.quant.products import einsum32

MAX_PACKED_TOKENS = 8
"""For more, unpacking one layer's weights for the tensor cores is faster."""


def linear(pieces: ModuleType, how: Arithmetic, raw: RawInput, layers: Sequence[Weights]) -> list[jax.Array]:
    """`pieces` is `plain` or `triton`."""
    ready: list[Any] = [weights.ready for weights in layers if weights.ready is not None]
    latent = [weights.latent for weights in layers if weights.latent is not None]
    fusion = Fusion(raw.activation, raw.eps, how.activation_bits if ready else None, how.dtype, how.result_dtype)
    # Gate and up were split from one array, so the compiler joins them for free.
    x = jnp.concatenate(list(raw.arrays), axis=-1)
    outputs = _linear(pieces, fusion, x.reshape(-1, x.shape[-1]), raw.gain, latent, ready)
    return [y.reshape(*x.shape[:-1], -1) for y in outputs]


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _linear(pieces: ModuleType, how: Fusion, x_TI: jax.Array, gain: Any, latent: Any, ready: Any) -> list[jax.Array]:
    if ready and isinstance(ready[0], Packed) and len(x_TI) <= MAX_PACKED_TOKENS:
        h_TI = pieces.prepare(how, x_TI, gain)
        return [pieces.packed_matmul(how, h_TI, weights) for weights in ready]
    return _forward(pieces, how, x_TI, gain, latent, ready)[0]


def _forward(pieces: ModuleType, how: Fusion, x_TI: jax.Array, gain: Any, latent: Any, ready: Any) -> Any:
    h_TI, weights = pieces.prepare(how, x_TI, gain), ready or [w.astype(how.dtype) for w in latent]
    w_IO, edges = _joined(weights, jax.tree.leaves(h_TI)[0].shape[1])
    y_TO = barrier(pieces.matmul(how, h_TI, w_IO))
    return jnp.split(y_TO, edges, axis=1), (x_TI, gain, h_TI if latent else None, weights)


def _backward(pieces: ModuleType, how: Fusion, saved: Any, d_outputs: list[jax.Array]) -> Any:
    # Tied to the gradient, so that nothing is recomputed early, or shared with the forward pass and so kept.
    (x_TI, gain, h_TI, weights), dy_TO = saved, jnp.concatenate(d_outputs, axis=1).astype(how.dtype)
    x_TI, weights, dy_TO = barrier((x_TI, weights, dy_TO))
    w_IO, edges = _joined(weights, x_TI.shape[1] // (2 if how.activation else 1))
    dh_TI = barrier(einsum32("to,io->ti", dy_TO, as_floats(w_IO, how.dtype)).astype(how.dtype))
    dx_TI, d_gain, remade_TI = pieces.prepare_backward(how, x_TI, gain, dh_TI)
    if h_TI is None:
        return dx_TI, d_gain, [], None
    floats_TI = as_floats(barrier((h_TI, dy_TO))[0], how.dtype) if remade_TI is None else remade_TI
    # Both are finished before the next layer's, or the compiler may put this matmul off and keep its operands.
    dx_TI, dw_IO = barrier((dx_TI, einsum32("ti,to->io", floats_TI, dy_TO)))
    return dx_TI, d_gain, jnp.split(dw_IO, edges, axis=1), None


_linear.defvjp(_forward, _backward)


def _joined(weights: Sequence[Any], inputs: int) -> tuple[Any, list[int]]:
    """The matrices side by side, and where one ends and the next begins."""
    weights = [w.unpack(inputs) if isinstance(w, Packed) else w for w in weights]
    matrices = [w.codes if isinstance(w, Quantized) else w for w in weights]
    joined, edges = jnp.concatenate(matrices, axis=1), np.cumsum([w.shape[1] for w in matrices])[:-1].tolist()
    if not isinstance(weights[0], Quantized):
        return joined, edges
    return Quantized(
        joined, jnp.concatenate([jnp.broadcast_to(w.scale, (1, w.codes.shape[1])) for w in weights], 1)
    ), edges
