"""`linear` for a back end whose kernel does the gate, the norm, the quantizer and the matmuls in one pass."""

import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from bitnet_jax.errors import warn_once
from bitnet_jax.ops import reference
from bitnet_jax.ops.checking import ROW_SCALES, agrees, draw, tie_free_rows
from bitnet_jax.ops.interface import Arithmetic, Prologue, Tree, Weights
from bitnet_jax.quant import Dense, Floats, Packed, Quantized, pack, quantize_activations, straight_through
from bitnet_jax.quant.packing import WORD_INPUTS

log = logging.getLogger(__name__)

_PROBE_OUTPUTS = 32
_WIDEST_PROBE = 1 << 15
_GROUP_ADVICE = f"that needs a model.scale_group that is a multiple of {WORD_INPUTS}."


class RawInput(NamedTuple):
    """What a kernel reads: (x,), or (gate, up) with an activation. With a gain it applies an RMS norm."""

    arrays: Sequence[jax.Array]
    gain: jax.Array | None = None
    activation: str | None = None
    eps: float = 0.0


# Its weights are all float with no `ready` form, or all Quantized to int8, or all Packed. Groups are whole words.
Kernel = Callable[[Arithmetic, RawInput, Sequence[Weights]], list[jax.Array]]


def fused_linear(
    back_end: str,
    kernel: Kernel,
    times_dense: Callable[[jax.Array, Any], jax.Array],
    how: Arithmetic,
    x: jax.Array,
    layers: Sequence[Weights],
    prologue: Prologue | None = None,
) -> list[jax.Array]:
    """Gives the kernel as much of the work as it does right."""
    layers, width = [how.made_ready(weights) for weights in layers], x.shape[-1]
    if len({type(weights.ready) for weights in layers}) > 1:
        return [fused_linear(back_end, kernel, times_dense, how, x, [weights], prologue)[0] for weights in layers]
    form: Any = layers[0].ready
    if isinstance(form, Dense):
        return [times_dense(x.astype(how.dtype), ready).astype(how.result_dtype) for _, ready in layers]
    if isinstance(form, Floats) or how.matmul == "float":
        how, layers = how._replace(matmul="float"), [Weights(weights.floats, None) for weights in layers]
    elif isinstance(form, Quantized) and form.codes.dtype != np.int8 and how.activation_bits:
        # Soft codes take the float kernel, which doesn't round the activations itself.
        x = straight_through(x, quantize_activations(x, how.activation_bits).dequantize().astype(x.dtype))
        how, prologue = how._replace(activation_bits=None), None
    sees_codes = how.matmul != "float" and (how.activation_bits or isinstance(form, Packed))
    group = width // form.groups if sees_codes and form.groups > 1 else None
    if group and group % WORD_INPUTS:
        warn_once(log, f"Running the Python for the linear layers, not the faster {back_end} code: {_GROUP_ADVICE}")
        return reference.linear(how, x, layers)
    if not _multiplies_right(back_end, kernel, how, min(width, _WIDEST_PROBE), group, layers[0]):
        return reference.linear(how, x, layers)
    is_fusable = prologue is not None and _prepares_right(back_end, kernel, how, prologue)
    raw = _raw(prologue, prologue.params, prologue.inputs) if prologue and is_fusable else RawInput([x])
    return kernel(how, raw, [_for_kernel(how, weights) for weights in layers])


def _raw(prologue: Prologue, params: Tree, inputs: Sequence[jax.Array]) -> RawInput:
    return RawInput(inputs, params.get("gain"), prologue.activation if len(inputs) == 2 else None, prologue.eps)


def _for_kernel(how: Arithmetic, weights: Weights) -> Weights:
    latent: Any = weights.latent
    if how.matmul == "float":
        return Weights(latent, None)
    ready: Any = weights.ready
    if how.activation_bits or isinstance(ready, Packed):
        return Weights(latent, ready)
    rounded = ready.dequantize()  # Unquantized activations meet the rounded weights as floats.
    return Weights(rounded if latent is None else straight_through(latent, rounded), None)


def _multiplies_right(
    back_end: str, kernel: Kernel, how: Arithmetic, width: int, group: int | None, like: Weights
) -> bool:
    how, top = how._replace(dtype="float32", result_dtype="float32"), 2 ** ((how.activation_bits or 8) - 1) - 1
    scale: Any = np.full((1, 1), 0.5, np.float32)
    if group:
        width -= width % group
        scale = 0.5 + abs(draw(width // group, _PROBE_OUTPUTS, seed=2))
    latent = draw(width, _PROBE_OUTPUTS, seed=1)
    ready: Any = Quantized(np.sign(np.rint(latent)).astype(np.int8), scale)
    latent, ready = (None, pack(ready)) if isinstance(like.ready, Packed) else (latent, ready)
    return agrees(
        back_end,
        "the linear layers",
        lambda x, *weights: kernel(how, RawInput([x]), [_for_kernel(how, Weights(*weights))]),
        lambda x, *weights: reference.linear(how, x, [Weights(*weights)]),
        *(tie_free_rows(width, top), latent, ready),
        gradients=2,
    )


def _prepares_right(back_end: str, kernel: Kernel, how: Arithmetic, prologue: Prologue) -> bool:
    how = how._replace(matmul="float", dtype="float32", result_dtype="float32")
    inputs = [
        draw(len(ROW_SCALES), 1, x.shape[-1], seed=seed) * ROW_SCALES[:, None, None]
        for seed, x in enumerate(prologue.inputs)
    ]
    params = jax.tree.map(lambda leaf: 1 + draw(*leaf.shape, seed=2) / 4, prologue.params)
    return agrees(
        back_end,
        "the FFN's activation and norm" if len(inputs) == 2 else "the norms",
        lambda params, inputs, w: kernel(how, _raw(prologue, params, inputs), [Weights(w, None)])[0],
        lambda params, inputs, w: prologue.function(params, inputs) @ w,
        *(params, inputs, draw(inputs[0].shape[-1], 8, seed=3)),
        gradients=2,
    )
