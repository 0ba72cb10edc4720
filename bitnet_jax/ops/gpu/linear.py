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
from bitnet_jax.ops.gpu.plain import FEW_TOKENS, Fusion, as_floats, barrier
from bitnet_jax.ops.interface import Arithmetic, Weights
from bitnet_jax.quant import Packed, Quantized
from bitnet_jax.quant.products import einsum32


def linear(pieces: ModuleType, how: Arithmetic, raw: RawInput, layers: Sequence[Weights]) -> list[jax.Array]:
    """`pieces` is `plain` or `triton`."""
    ready: list[Any] = [weights.ready for weights in layers if weights.ready is not None]
    latent = [weights.latent for weights in layers if weights.latent is not None]
    fusion = Fusion(raw.activation, raw.eps, how.activation_bits if ready else None, how.dtype, how.result_dtype)
    # Gate and up were split from one array, so in that array's shape the compiler joins them for free.
    x_TI = jnp.concatenate([x.reshape(-1, x.shape[-1]) for x in raw.arrays], axis=1)
    outputs = _linear(pieces, fusion, x_TI, raw.gain, latent, ready)
    return [y_TO.reshape(*raw.arrays[0].shape[:-1], -1) for y_TO in outputs]


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _linear(pieces: ModuleType, how: Fusion, x_TI: jax.Array, gain: Any, latent: Any, ready: Any) -> list[jax.Array]:
    if ready and isinstance(ready[0], Packed) and len(x_TI) <= FEW_TOKENS:
        codes, floats_TI = pieces.prepare(how, x_TI, gain)
        h_TI = codes or Quantized(floats_TI, jnp.ones((len(x_TI), 1)))
        return [pieces.packed_matmul(how, h_TI, weights) for weights in ready]
    return _forward(pieces, how, x_TI, gain, latent, ready)[0]


def _forward(pieces: ModuleType, how: Fusion, x_TI: jax.Array, gain: Any, latent: Any, ready: Any) -> Any:
    (codes, floats_TI), weights = pieces.prepare(how, x_TI, gain), ready or [w.astype(how.dtype) for w in latent]
    y_TO = barrier(pieces.matmul(how, codes, floats_TI, _joined(how, x_TI, weights)))
    return jnp.split(y_TO, _edges(weights), axis=1), (x_TI, gain, (codes or floats_TI) if latent else None, weights)


def _backward(pieces: ModuleType, how: Fusion, saved: Any, d_outputs: list[jax.Array]) -> Any:
    # Tied to the gradient, so that nothing is recomputed early, or shared with the forward pass and so kept.
    x_TI, gain, h_TI, weights = saved
    x_TI, weights, dy_TO = barrier((x_TI, weights, jnp.concatenate(d_outputs, axis=1).astype(how.dtype)))
    dh_TI = barrier(einsum32("to,io->ti", dy_TO, as_floats(_joined(how, x_TI, weights), how.dtype), how.dtype))
    dx_TI, d_gain, remade_TI = pieces.prepare_backward(how, x_TI, gain, dh_TI)
    if h_TI is None:
        return dx_TI, d_gain, [], None
    floats_TI = as_floats(barrier((h_TI, dy_TO))[0], how.dtype) if remade_TI is None else remade_TI
    # Both are finished before the next layer's, or the compiler may put this matmul off and keep its operands.
    dx_TI, dw_IO = barrier((dx_TI, einsum32("ti,to->io", floats_TI, dy_TO)))
    return dx_TI, d_gain, jnp.split(dw_IO, _edges(weights), axis=1), None


_linear.defvjp(_forward, _backward)


def _joined(how: Fusion, x_TI: jax.Array, weights: Sequence[Any]) -> Any:
    """The matrices side by side."""
    if not isinstance(weights[0], Packed | Quantized):
        return jnp.concatenate(list(weights), axis=1)
    weights = [w.unpack(x_TI.shape[1] // (2 if how.activation else 1)) if isinstance(w, Packed) else w for w in weights]
    scales = [jnp.broadcast_to(w.scale, (w.groups, w.codes.shape[1])) for w in weights]
    return Quantized(jnp.concatenate([w.codes for w in weights], axis=1), jnp.concatenate(scales, axis=1))


def _edges(weights: Sequence[Any]) -> list[int]:
    """Where one matrix's outputs end and the next one's begin."""
    sizes = [w.outputs if isinstance(w, Packed) else jax.tree.leaves(w)[0].shape[1] for w in weights]
    return np.cumsum(sizes)[:-1].tolist()
