"""The core's Transformer on a back end and a mesh. A method is overridden only where the results agree."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from bitnet_jax.backends import flash, gpu, native
from bitnet_jax.backends.checking import (
    LONG_PROBE_TOKENS,
    ROW_SCALES,
    agrees,
    attention_probe,
    choose,
    draw,
    loss_probe,
)
from bitnet_jax.backends.choosing import Compute
from bitnet_jax.backends.linear import Linear, Pair, Prologue
from bitnet_jax.backends.packed import Dense, FrozenTable, PackedTable, pack_table, times_table
from bitnet_jax.backends.placement import Placement
from bitnet_jax.backends.tensors import block_tensors
from bitnet_jax.config import ModelConfig
from bitnet_jax.core.model import (
    Attention,
    BitLinear,
    FeedForward,
    KVCache,
    Layer,
    RMSNorm,
    Transformer,
    Tree,
    Weights,
    entries,
    projections,
)
from bitnet_jax.core.objectives import Head
from bitnet_jax.core.quant import FINISHED, Quantizer
from bitnet_jax.errors import warn_once

log = logging.getLogger(__name__)


class Accelerated(Transformer):
    compute: Compute = Compute()
    placement: Placement = Placement()

    def embed(self, tokens_BT: jax.Array, positions: Any) -> jax.Array:
        return self.placement.activations(super().embed(tokens_BT, positions))

    def head(self) -> Head:
        head, shards = super().head(), self.placement.batch_shards
        if hasattr(head.table_VD, "rows"):
            return replace(head, max_logits=head.max_logits * shards)
        table_VD = self.placement.head(head.table_VD)
        return _FusedHead(table_VD, head.logits_of, head.max_logits * shards, self.compute, shards)

    @nn.nowrap
    def unembed(self, hidden: jax.Array, head_VD: Any) -> jax.Array:
        def python(hidden: jax.Array, table: Any) -> jax.Array:
            floats_VD = table.rows(jnp.arange(table.shape[0])) if hasattr(table, "rows") else table
            return Transformer.unembed(self, hidden, floats_VD)

        if hidden.dtype == jnp.float32 and not hasattr(head_VD, "rows"):
            return python(hidden, head_VD)
        (hidden_BTD, floats_VD, *_), variant = loss_probe(width=32), self.compute.native
        fast, table = times_table, FrozenTable(floats_VD) if isinstance(head_VD, FrozenTable) else floats_VD
        if isinstance(head_VD, Dense):
            fast, table = partial(native.dense_matmul, variant) if variant else fast, Dense(floats_VD, floats_VD[:, 0])
        if isinstance(head_VD, PackedTable):
            fast = partial(native.packed_table_matmul, variant, self.compute.unrounded_bits) if variant else fast
            table = pack_table([np.sign(floats_VD)], floats_VD.shape, 16)
        gradients = int(not isinstance(head_VD, Dense))
        return choose(variant or "XLA", "the logits", fast, python, hidden_BTD, table, gradients=gradients)(
            hidden, head_VD
        )

    @nn.nowrap
    def quantize(self, kernel: jax.Array, learned: Tree, progress: Any = FINISHED) -> Any:
        python = partial(Transformer.quantize, self, learned=learned)
        if not (variant := self.compute.native) or Quantizer.of(self.config) != Quantizer():
            return python(kernel, progress=progress)
        fast, probe = partial(native.ternarize, variant), draw(len(ROW_SCALES), 16, 16) * ROW_SCALES[:, None, None]
        # An edit may act only early in a run, or only late.
        is_right = all(
            agrees(variant, "the weights' quantizer", fast, partial(python, progress=at), probe)
            for at in (0.0, FINISHED)
        )
        return fast(kernel) if is_right else python(kernel, progress=progress)

    @nn.nowrap
    def run_layer(self, params: Tree, layer: Layer, *inputs: Any, key: Any = None, mutable: Any = False) -> Any:
        params = self.placement.layer(params)
        with nn.intercept_methods(_Overrides(self, params, inputs[1])):
            x_BTD, *rest = Transformer.run_layer(self, params, layer, *inputs, key=key, mutable=mutable)
        return self.placement.activations(x_BTD), *rest


def attach(
    config: ModelConfig,
    vocab_size: int,
    compute: Compute,
    placement: Placement = Accelerated.placement,
    eos_id: int = 0,
) -> Accelerated:
    config = replace(config, remat=compute.remat(config.remat))
    return Accelerated(config, vocab_size, eos_id, compute.precision, compute.unroll, compute, placement)


@dataclass(frozen=True)
class _FusedHead(Head):
    compute: Compute = Compute()
    shards: int = 1

    def cross_entropy(self, hidden_BTD: jax.Array, targets_BT: Any, weights_BT: Any) -> tuple[jax.Array, jax.Array]:
        def python(hidden_BTD: jax.Array, table_VD: jax.Array, *scored: Any) -> Any:
            return Head(table_VD, self.logits_of, self.max_logits).cross_entropy(hidden_BTD, *scored)

        inputs, variant = (hidden_BTD, self.table_VD, targets_BT, weights_BT), self.compute.native
        if not (variant or self.compute.matmul == "fused"):
            return python(*inputs)
        fast = partial(native.cross_entropy, variant) if variant else partial(gpu.cross_entropy, shards=self.shards)
        if not agrees(variant or "fused", "the loss", fast, python, *loss_probe(), gradients=2):
            return python(*inputs)
        total, nll_BT = fast(*inputs, sixteen_bits=True) if self.compute.backward == "int8" else fast(*inputs)
        return total, jax.lax.stop_gradient(nll_BT)


class _Overrides:
    """Intercepts the methods of one block's modules.

    The gate and the norms run in Python, and what made each result is noted. A kernel redoes that work as it reads
    its input, and the compiler then drops the Python's result unless something else uses it.
    """

    def __init__(self, model: Accelerated, params: Tree, positions: Any) -> None:
        self._model, self._compute, self._params, self._positions = model, model.compute, params, positions
        self._tensors = block_tensors(model.config, "projection")
        projections(model.config)  # Traced now, while nothing is intercepted.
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

    def _multiply(self, module: BitLinear, call: Any, x: jax.Array, weights: Weights) -> jax.Array:
        compute, alone, (*pair, arithmetic) = self._compute, self._alone(module, "multiply"), weights
        linear = Linear(
            lambda given, own: call(given, own) if given is x else alone({}, given, own),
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
        if not linear.suits_kernel(x.shape[-1], weights.rounded):
            return linear.unfused(x, *pair)
        if _ids(x, pair) not in self._products:
            pairs = [(weights.kernel, weights.rounded), *self._beside(module, weights)][:3]  # A kernel takes three.
            products = linear.fused(x, pairs, self._prologues.get(id(x), (x, None))[1])
            self._products |= {_ids(x, own): (y, (x, own)) for own, y in zip(pairs, products, strict=True)}
        return self._products[_ids(x, pair)][0]

    def _beside(self, module: BitLinear, weights: Weights) -> list[Pair]:
        """The later projections that read the same input, and whose weights have the same form."""
        own = next((each for each in self._tensors if each.path[:-1] == module.path and len(each.shape) == 2), None)
        later = self._tensors[self._tensors.index(own) + 1 :] if own else []
        names = [
            each.name
            for each in later
            if own and (each.input, each.writes_residual) == (own.input, own.writes_residual)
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
        probes = [(attention_probe(q.shape[2], *k.shape[2:]), 3)]
        probes += [(attention_probe(1, 1, k.shape[3], LONG_PROBE_TOKENS, None), 0)]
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
        return flash.attention(name if is_usual else "blockwise", q, k, v, positions, self._model.placement), None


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
