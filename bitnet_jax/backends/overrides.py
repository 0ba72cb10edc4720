"""Kernels in place of the methods of a block's modules, each only where it agrees with the Python."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from bitnet_jax.architectures.delta_net import LinearAttention
from bitnet_jax.architectures.experts import Experts, GroupedLinear
from bitnet_jax.backends import flash, gpu, native
from bitnet_jax.backends.checking import (
    LONG_PROBE_TOKENS,
    agrees,
    attention_probe,
    draw,
)
from bitnet_jax.backends.choosing import Compute
from bitnet_jax.backends.linear import Linear, Pair, Prologue, RawInput
from bitnet_jax.backends.packed import Dense
from bitnet_jax.backends.placement import Placement
from bitnet_jax.backends.tensors import block_tensors
from bitnet_jax.config import ModelConfig
from bitnet_jax.core.model import (
    Arithmetic,
    Attention,
    BitLinear,
    FeedForward,
    KVCache,
    Positions,
    RMSNorm,
    Tree,
    Weights,
    entries,
    projections,
)
from bitnet_jax.errors import warn_once

log = logging.getLogger(__name__)


class Overrides:
    """Intercepts the methods of one block's modules.

    The gate and the norms run in Python, and what made each result is noted. A kernel redoes that work as it reads
    its input, and the compiler then drops the Python's result unless something else uses it.
    """

    def __init__(
        self, config: ModelConfig, compute: Compute, placement: Placement, params: Tree, positions: Any
    ) -> None:
        self._compute, self._placement, self._params, self._positions = compute, placement, params, positions
        self._tensors = block_tensors(config, "projection")
        projections(config)  # Traced now, while nothing is intercepted.
        # Keyed by the ids of arrays, which each entry keeps alive.
        self._prologues: dict[int, tuple[jax.Array, Prologue]] = {}
        self._products: dict[tuple[int, ...], tuple[jax.Array, Any]] = {}
        self._is_probing = False

    def __call__(self, call: Callable[..., Any], arguments: Any, options: Any, context: Any) -> Any:
        overrides: Any = (
            (FeedForward, "gated", 2, self._gated),
            (RMSNorm, "__call__", 1, self._norm),
            (BitLinear, "multiply", 2, self._multiply),
            (Attention, "attend", 5, self._attend),
            (GroupedLinear, "multiply_groups", 3, self._multiply_groups),
            (Experts, "groups", 0, lambda *_: self._placement.batch_shards),
            (LinearAttention, "recur", 7, self._recur),
        )
        for cls, method, count, override in overrides:
            if isinstance(context.module, cls) and context.method_name == method and not self._is_probing:
                if len(arguments) == count and not options:
                    return override(context.module, call, *arguments)
                warn_once(log, f"Running the Python for {cls.__name__}.{method}, as no kernel takes its arguments.")
        return call(*arguments, **options)

    def _alone(self, module: Any, method: str) -> Callable[..., Any]:
        """The method as a function of its module's parameters and its inputs, for probes."""
        clone, mutable = module.clone(parent=None), module.scope.mutable

        def run(params: Tree, *inputs: Any) -> Any:
            self._is_probing = True
            try:
                result, sown = clone.apply({"params": params}, *inputs, method=method, mutable=mutable or [])
            finally:
                self._is_probing = False
            if sown:
                raise ValueError(f"{method} sows a value")
            return result

        return run

    def _gated(self, module: FeedForward, call: Any, *inputs: jax.Array) -> jax.Array:
        y, gated = call(*inputs), self._alone(module, "gated")
        self._prologues[id(y)] = y, Prologue(lambda _, own: gated({}, *own), {}, inputs, module.config.activation)
        return y

    def _norm(self, module: RMSNorm, call: Any, x: jax.Array) -> jax.Array:
        y, norm, (_, first) = call(x), self._alone(module, "__call__"), self._prologues.get(id(x), (x, None))
        first = first if first and not first.params else Prologue(lambda _, inputs: inputs[0], {}, [x])
        self._prologues[id(y)] = (
            y,
            first._replace(
                function=lambda params, inputs: norm(params, first.function({}, inputs)),
                params=dict(module.variables.get("params", {})),
                eps=module.eps,
            ),
        )
        return y

    def _linear(self, module: BitLinear, python: Any, arithmetic: Arithmetic) -> Linear:
        compute = self._compute
        linear = Linear(
            python,
            compute.ternary_path,
            arithmetic.dtype,
            module.result_dtype(arithmetic),
            arithmetic.activation_bits,
        )
        if variant := compute.native:
            kernel = partial(native.linear, variant, compute.unrounded_bits)
            linear = replace(linear, back_end=variant, kernel=kernel, times_dense=partial(native.dense_matmul, variant))
        elif compute.matmul == "fused":
            linear = replace(linear, back_end="fused", kernel=gpu.linear)
        return linear

    def _multiply(self, module: BitLinear, call: Any, x: jax.Array, weights: Weights) -> jax.Array:
        alone = partial(self._alone(module, "multiply"), {})
        linear = self._linear(
            module, lambda given, own: (call if given is x else alone)(given, own), weights.arithmetic
        )
        if not linear.suits_kernel(x.shape[-1], weights.rounded):
            return linear.unfused(x, weights.kernel, weights.rounded)
        return self._fused(module, linear, x, weights)

    def _multiply_groups(self, module: BitLinear, call: Any, x: jax.Array, weights: Weights, sizes: Any) -> jax.Array:
        """Off the native kernels, the Python makes tiles, and each comes back to `_multiply`."""
        if not (variant := self._compute.native):
            return call(x, weights, sizes)
        linear = self._linear(module, partial(self._alone(module, "multiply"), {}), weights.arithmetic)
        python, exact = self._alone(module, "multiply_groups"), replace(linear, dtype="float32")
        is_right = agrees(
            variant,
            "the experts",
            lambda x, kernel, sizes: exact.kernel(exact, RawInput([x], sizes=sizes), [(kernel, None)])[0],
            lambda x, kernel, sizes: python({}, x, Weights(kernel, None, Arithmetic()), sizes),
            *(draw(1, 19, 16), draw(4, 16, 8, seed=1), np.array([[5, 0, 13, 1]], np.int32)),
            gradients=2,
        )
        if is_right and isinstance(weights.rounded, Dense):
            return native.dense_matmul(variant, x, weights.rounded, sizes)
        if is_right and linear.suits_kernel(x.shape[-1], jax.tree.map(lambda stack: stack[0], weights.rounded)):
            return self._fused(module, linear, x, weights, sizes)
        return call(x, weights, sizes)

    def _fused(self, module: BitLinear, linear: Linear, x: jax.Array, weights: Weights, sizes: Any = None) -> jax.Array:
        if _ids(x, pair := weights[:2]) not in self._products:
            beside = self._beside(module, weights, sizes)[:2]  # A kernel takes three.
            pairs = [(weights.kernel, weights.rounded), *beside]
            products = linear.fused(x, pairs, self._prologues.get(id(x), (x, None))[1], sizes)
            self._products |= {_ids(x, own): (y, (x, own)) for own, y in zip(pairs, products, strict=True)}
        return self._products[_ids(x, pair)][0]

    def _beside(self, module: BitLinear, weights: Weights, sizes: Any) -> list[Pair]:
        """The later projections that read the same input, and whose weights have the same form."""
        rank = 2 + (sizes is not None)  # An expert on its own has no neighbours.
        own = next((each for each in self._tensors if each.path[:-1] == module.path and len(each.shape) == rank), None)
        later = self._tensors[self._tensors.index(own) + 1 :] if own else []
        names = [
            each.name
            for each in later
            if own
            and (each.input, each.writes_residual) == (own.input, own.writes_residual)
            and each.path[0] in self._params
        ]
        pairs = [((held := entries(self._params, name)).get("kernel"), held.get("rounded")) for name in names]
        return [pair for pair in pairs if _form(pair) == _form(weights[:2])]

    def _attend(self, module: Attention, call: Any, *inputs: Any) -> Any:
        (q, k, v, positions, cache), given, name = inputs, self._positions, self._compute.attention
        if name == "dense" or (cache is not None and name != "native"):
            return call(*inputs)
        has_usual_rope = cache is not None or len(positions.cos_BTE) == 1
        if not (positions.index_BT is given.index_BT and has_usual_rope and isinstance(cache, KVCache | None)):
            warn_once(log, f"Running the Python for attention, as the {name} code takes no such positions or cache.")
            return call(*inputs)
        python = partial(self._alone(module, "attend"), {})
        kernel = partial(native.attention, self._compute.kernels) if name == "native" else flash.standard_attention
        # A few tokens with the real heads, and then enough tokens to show a window.
        pairs = positions.cos_BTE.shape[-1]
        probes = [(attention_probe(q.shape[2], k.shape[2], k.shape[3], pairs=pairs), 3)]
        probes += [(attention_probe(1, 1, k.shape[3], LONG_PROBE_TOKENS, None, pairs), 0)]
        for probe, gradients in probes:
            arguments = (*probe, None) if cache is None else _with_empty_cache(*probe)
            results = (lambda *each, attend=attend: attend(*each)[0] for attend in (kernel, python))
            what, gradients = ("attention", gradients) if cache is None else ("cached attention", 0)
            if not agrees(self._compute.kernels or name, what, *results, *arguments, gradients=gradients):
                return call(*inputs)
        if name == "native":
            return kernel(*inputs)
        # cuDNN and splash take a fixed window, and documents that start where a token sees only itself.
        is_usual = isinstance(positions.window, int | None) and positions.document_start_BT is given.document_start_BT
        is_usual &= (positions.document_start_BT is not None) == module.config.document_mask
        if name != "blockwise" and not is_usual:
            warn_once(log, f"Running blockwise attention, as {name} doesn't take the edited mask.")
        return flash.attention(name if is_usual else "blockwise", q, k, v, positions, self._placement), None

    def _recur(self, module: LinearAttention, call: Any, *inputs: Any) -> Any:
        if not (variant := self._compute.native) or inputs[-1] is None:
            return call(*inputs)
        kernel, python = partial(native.delta_rule, variant), partial(self._alone(module, "recur"), {})
        return kernel(*inputs) if agrees(variant, "the delta rule", kernel, python, *_delta_probe()) else call(*inputs)


def _delta_probe() -> tuple[Any, ...]:
    """Two chunks' tokens, on top of cached states. The second row has a new document among them."""
    q, k, v = (draw(2, 40, heads, 8, seed=seed) / 3 for seed, heads in enumerate((2, 2, 4)))
    index_BT: Any = np.arange(3, 43) + np.zeros((2, 1), np.int32)
    spans: Any = (index_BT >= 20) * np.array([[0], [20]]), np.array([40, 40]), np.array([2, 0])
    gates = -abs(draw(2, 40, 4, seed=3)) / 8, abs(np.sin(draw(2, 40, 4, seed=4)))
    return q, k, v, *gates, Positions(index_BT, index_BT, index_BT, *spans), draw(3, 4, 8, 8, seed=5)


def _form(pair: Pair) -> Any:
    return pair[0] is None, type(pair[1]), getattr(pair[1], "groups", 1)


def _ids(*arrays: Any) -> tuple[int, ...]:
    return tuple(map(id, jax.tree.leaves(arrays)))


def _with_empty_cache(q: Any, k: Any, v: Any, positions: Any) -> tuple[Any, ...]:
    batch, length, kv_heads, size = k.shape
    positions = jax.tree.map(lambda x: np.repeat(x, batch, axis=0), positions)
    vectors: Any = np.zeros((batch, kv_heads, length, size), np.float32)
    return (
        q,
        k,
        v,
        positions.replace(count_B=np.full(batch, length, np.int32)),
        KVCache(*[vectors, vectors[..., 0]] * 2),
    )
