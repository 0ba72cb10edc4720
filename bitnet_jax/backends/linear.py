"""BitLinear's matmul: in integers on XLA, or in one kernel with the gate, the norm and the projections beside it."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from bitnet_jax.backends.checking import ROW_SCALES, agrees, draw, tie_free_rows
from bitnet_jax.backends.int8 import integer_matmul
from bitnet_jax.backends.packed import WORD_INPUTS, Dense, Packed, pack
from bitnet_jax.core.model import Arithmetic, Tree, Weights
from bitnet_jax.core.quant import Quantized, quantize_activations, straight_through
from bitnet_jax.errors import warn_once

log = logging.getLogger(__name__)

_PROBE_OUTPUTS = 32
_WIDEST_PROBE = 1 << 15

Pair = tuple[Any, Any]
"""A projection's latent kernel and its rounded form. Either may be None."""


class Prologue(NamedTuple):
    """How a projection's input was made: it is `function(params, inputs)`. A kernel may redo that as it reads."""

    function: Callable[[Tree, Sequence[jax.Array]], jax.Array]
    params: Tree
    inputs: Sequence[jax.Array]
    """(x,), or (gate, up)."""
    activation: str | None = None
    """This and `eps` are from the config. An edited function may not follow them."""
    eps: float = 0.0


class RawInput(NamedTuple):
    """What a kernel reads: (x,), or (gate, up) with an activation. With a gain it applies an RMS norm."""

    arrays: Sequence[jax.Array]
    gain: jax.Array | None = None
    activation: str | None = None
    eps: float = 0.0
    sizes: jax.Array | None = None
    """For weights that are stacked by expert: how many of the rows each expert has."""


@dataclass(frozen=True)
class Linear:
    """One BitLinear on a back end. `python(x, weights)` is its `multiply`, with which all else must agree."""

    python: Callable[[jax.Array, Weights], jax.Array]
    path: str
    """One of `int8.PATHS`, or "fake" for the Python."""
    dtype: Any
    result_dtype: Any
    activation_bits: int | None
    back_end: str = "XLA"
    kernel: Any = None
    """`kernel(self, raw, pairs)`, whose weights are all float, all Quantized to int8 or all Packed."""
    times_dense: Callable[[jax.Array, Dense], jax.Array] = lambda x, weights: weights.multiply(x)

    def unfused(self, x: jax.Array, kernel: Any, rounded: Any) -> jax.Array:
        if isinstance(rounded, Dense):
            probe = draw(4, 16), Dense(draw(8, 16, seed=1), draw(8, seed=2))
            if agrees(self.back_end, "the float linear layers", self.times_dense, self._exact._widened, *probe):
                return self.times_dense(x.astype(self.result_dtype), rounded).astype(self.result_dtype)
            return self._widened(x, rounded)
        rounded = rounded.unpack(x.shape[-1]) if isinstance(rounded, Packed) else rounded
        if rounded and rounded.codes.dtype == np.int8 and self._is_integer and self._integer_path_is_right():
            return integer_matmul(self.path, x.astype(self.result_dtype), kernel, rounded, self.activation_bits or 8)
        return self._in_python(x, kernel, rounded)

    def suits_kernel(self, width: int, rounded: Any) -> bool:
        if self.kernel is None or isinstance(rounded, Dense):
            return False
        if rounded and self._is_integer and not self._integer_path_is_right():
            return False
        linear = replace(self._exact, activation_bits=None) if _is_soft(rounded) else self._exact
        sees_codes = rounded and (linear.activation_bits or isinstance(rounded, Packed))
        group = width // rounded.groups if sees_codes and rounded.groups > 1 else None
        if group and group % WORD_INPUTS:
            advice = f"that needs a model.scale_group that is a multiple of {WORD_INPUTS}."
            warn_once(log, f"Running the Python for the linear layers, not the faster {self.back_end} code: {advice}")
            return False
        return linear._multiplies_right(min(width, _WIDEST_PROBE), group, rounded)

    def fused(
        self, x: jax.Array, pairs: Sequence[Pair], prologue: Prologue | None, sizes: Any = None
    ) -> list[jax.Array]:
        """Gives the kernel as much of the work as it does right."""
        linear = self
        if _is_soft(pairs[0][1]) and self.activation_bits:  # The float kernel doesn't round the activations itself.
            x = straight_through(x, quantize_activations(x, self.activation_bits).dequantize().astype(x.dtype))
            linear, prologue = replace(self, activation_bits=None), None
        is_fusable = prologue and self._exact._prepares_right(prologue)
        raw = _raw(prologue, prologue.params, prologue.inputs) if prologue and is_fusable else RawInput([x])
        return self.kernel(linear, raw._replace(sizes=sizes), [linear._for_kernel(*pair) for pair in pairs])

    @property
    def _exact(self) -> "Linear":
        return replace(self, dtype="float32", result_dtype="float32")

    @property
    def _is_integer(self) -> bool:
        return self.path != "fake" and bool(self.activation_bits)

    def _in_python(self, x: jax.Array, kernel: Any, rounded: Any) -> jax.Array:
        return self.python(x, Weights(kernel, rounded, Arithmetic(self.dtype, self.activation_bits)))

    def _widened(self, x: jax.Array, weights: Dense) -> jax.Array:
        return self._in_python(x, weights.values_OI.T * weights.scale_O, None)

    def _for_kernel(self, kernel: Any, rounded: Any) -> Pair:
        if rounded is None or self.activation_bits or isinstance(rounded, Packed):
            return kernel, rounded
        floats = rounded.dequantize()  # Unquantized activations meet the rounded weights as floats.
        return floats if kernel is None else straight_through(kernel, floats), None

    def _probe(self, width: int, group: int | None = None) -> tuple[Any, Any, Any]:
        scale: Any = 0.5 + abs(draw(width // group, _PROBE_OUTPUTS, seed=2)) if group else np.full((1, 1), 0.5, "f4")
        kernel, top = draw(width, _PROBE_OUTPUTS, seed=1), 2 ** ((self.activation_bits or 8) - 1) - 1
        return tie_free_rows(width, top), kernel, Quantized(np.sign(np.rint(kernel)).astype(np.int8), scale)

    def _integer_path_is_right(self) -> bool:
        """Its backward pass is written by hand, so it doesn't follow an edit to the straight-through estimator."""
        integer = partial(integer_matmul, "int8", bits=self.activation_bits or 8)
        return agrees("int8", "the ternary matmul", integer, self._exact._in_python, *self._probe(32), gradients=2)

    def _multiplies_right(self, width: int, group: int | None, like: Any) -> bool:
        x, kernel, rounded = self._probe(width - width % (group or 1), group)
        pair = (None, pack(rounded)) if isinstance(like, Packed) else (kernel, rounded if like else None)

        def fused(x: jax.Array, *pair: Any) -> jax.Array:
            return self.kernel(self, RawInput([x]), [self._for_kernel(*pair)])[0]

        return agrees(self.back_end, "the linear layers", fused, self.unfused, x, *pair, gradients=2)

    def _prepares_right(self, prologue: Prologue) -> bool:
        scales = ROW_SCALES[:, None, None]
        inputs = [draw(len(scales), 1, x.shape[-1], seed=seed) * scales for seed, x in enumerate(prologue.inputs)]
        params = jax.tree.map(lambda leaf: 1 + draw(*leaf.shape, seed=2) / 4, prologue.params)
        return agrees(
            self.back_end,
            "the FFN's activation and norm" if len(inputs) == 2 else "the norms",
            lambda params, inputs, w: self.kernel(self, _raw(prologue, params, inputs), [(w, None)])[0],
            lambda params, inputs, w: prologue.function(params, inputs) @ w,
            *(params, inputs, draw(inputs[0].shape[-1], 8, seed=3)),
            gradients=2,
        )


def _is_soft(rounded: Any) -> bool:
    return isinstance(rounded, Quantized) and rounded.codes.dtype != np.int8


def _raw(prologue: Prologue, params: Tree, inputs: Sequence[jax.Array]) -> RawInput:
    return RawInput(inputs, params.get("gain"), prologue.activation, prologue.eps)
