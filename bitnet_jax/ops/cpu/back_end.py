"""Each operation on its native kernel where that agrees with the reference, and on the reference where it doesn't."""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bitnet_jax.config import OptimizerConfig
from bitnet_jax.ops import reference
from bitnet_jax.ops.cache import KVCache
from bitnet_jax.ops.checking import ROW_SCALES, agrees, attention_probe, draw, loss_probe
from bitnet_jax.ops.cpu import attention, linear, passes
from bitnet_jax.ops.fusing import fused_linear
from bitnet_jax.ops.interface import Ops, Positions, Tree, Update
from bitnet_jax.quant import Dense, Quantized, Quantizer
from bitnet_jax.quant.packed_table import PackedTable, pack_table


@dataclasses.dataclass(frozen=True)
class Native:
    variant: str
    unrounded_bits: int = 32
    sixteen_bits: bool = False
    """Whether the head's and Muon's products may use int16, on a CPU that has no bfloat16."""

    def ops(self) -> Ops:
        """All but attention, which `model.attention` chooses."""
        kernel = partial(linear.linear, self.variant, unrounded_bits=self.unrounded_bits)
        return dataclasses.replace(
            reference.ops(),
            quantize=self.quantize,
            linear=partial(fused_linear, self.variant, kernel, self.dense_linear),
            logits=self.logits,
            cross_entropy=self.cross_entropy,
            gradient_norm=self.gradient_norm,
            orthogonalize=self.orthogonalize,
            update=self.update,
        )

    def _choose(self, what: str, kernel: Any, python: Any, *probe: Any, gradients: int = 0) -> Any:
        kernel = partial(kernel, self.variant)
        return kernel if agrees(self.variant, what, kernel, python, *probe, gradients=gradients) else python

    def quantize(self, kernel_IO: jax.Array, quantizer: Quantizer, *state: Any) -> Quantized:
        if quantizer != Quantizer():
            return reference.quantize(kernel_IO, quantizer, *state)
        python = partial(reference.quantize, quantizer=quantizer)
        probe = draw(len(ROW_SCALES), 16, 16) * ROW_SCALES[:, None, None]
        return self._choose("the weights' quantizer", passes.ternarize, python, probe)(kernel_IO)

    def attention(self, q: jax.Array, k: jax.Array, v: jax.Array, positions: Positions, _: Any = None) -> jax.Array:
        chosen = self._choose(
            "attention", attention.attention, reference.attention, *attention_probe(q, k), gradients=3
        )
        return chosen(q, k, v, positions)

    def cached_attention(self, q: jax.Array, k: jax.Array, v: jax.Array, positions: Positions, cache: KVCache) -> Any:
        *qkv, places = attention_probe(q, k)
        batch, length, kv_heads, size = qkv[1].shape
        places = jax.tree.map(lambda x: np.repeat(x, batch, axis=0), places)
        places = dataclasses.replace(places, count_B=np.full(batch, length, np.int32))
        vectors = np.zeros((batch, kv_heads, length, size), np.float32)
        empty = [vectors, vectors[..., 0]] * 2

        def result_of(attend: Any) -> Any:
            return lambda *probe: attend(*probe[:4], KVCache(*probe[4]))[0]

        kernel, python = partial(attention.cached_attention, self.variant), reference.cached_attention
        is_right = agrees(self.variant, "cached attention", result_of(kernel), result_of(python), *qkv, places, empty)
        return (kernel if is_right else python)(q, k, v, positions, cache)

    def dense_linear(self, x: jax.Array, weights: Dense) -> jax.Array:
        return self._times_dense("the float linear layers", lambda x, weights: weights.multiply(x), x, weights)

    def logits(self, hidden: jax.Array, head_VD: Any) -> jax.Array:
        if isinstance(head_VD, PackedTable):
            hidden_BTD, floats_VD, *_ = loss_probe(width=32)
            probe = hidden_BTD, pack_table([np.sign(floats_VD)], floats_VD.shape, 16)
            kernel = partial(linear.packed_table_matmul, unrounded_bits=self.unrounded_bits)
            return self._choose("the logits", kernel, reference.logits, *probe, gradients=1)(hidden, head_VD)
        if not isinstance(head_VD, Dense):
            return reference.logits(hidden, head_VD)
        return self._times_dense("the logits", reference.logits, hidden, head_VD)

    def _times_dense(self, what: str, python: Any, x: jax.Array, weights: Dense) -> jax.Array:
        hidden_BTD, head_VD, *_ = loss_probe()
        return self._choose(what, linear.dense_matmul, python, hidden_BTD, Dense(head_VD, head_VD[:, 0]))(x, weights)

    def cross_entropy(self, hidden_BTD: jax.Array, head_VD: Any, targets: Any, weights: Any, shards: int = 1) -> Any:
        if isinstance(head_VD, tuple):  # A frozen table.
            return reference.cross_entropy(hidden_BTD, head_VD, targets, weights, shards, self.logits)
        chosen = self._choose("the loss", passes.cross_entropy, reference.cross_entropy, *loss_probe(), gradients=2)
        options = {} if chosen is reference.cross_entropy else {"sixteen_bits": self.sixteen_bits}
        total, losses = chosen(hidden_BTD, head_VD, targets, weights, **options)
        return total, jax.lax.stop_gradient(losses)

    def gradient_norm(self, grads: Tree) -> jax.Array:
        probe = _miniature(grads)
        return self._choose("the gradients' norm", passes.gradient_norm, reference.gradient_norm, probe)(grads)

    def orthogonalize(self, x_LIO: jax.Array, precision: str = "float32") -> jax.Array:
        probe = draw(2, 8, 24) * np.array([1e-6, 1], np.float32)[:, None, None]
        chosen = self._choose("Muon", passes.orthogonalize, reference.orthogonalize, probe)
        options = {} if chosen is reference.orthogonalize else {"sixteen_bits": self.sixteen_bits}
        return chosen(x_LIO, precision, **options)

    def update(self, make: Any, config: OptimizerConfig, step: Update, params: Tree, moments: Any) -> tuple[Tree, Any]:
        if config.name == "adamw":
            fixed, probe = (
                dataclasses.replace(config, weight_decay=0.5),
                [_miniature(params, seed) for seed in range(3)],
            )

            def two_steps(update: Any, params: Tree, *grads: Tree) -> Any:
                state = params, make(fixed, jnp.float32(0.3)).init(params)
                for own in grads:  # Clipped so hard that epsilon counts.
                    state = update(fixed, Update(own, jnp.float32(1e-7), jnp.float32(0.3), jnp.bool(True)), *state)
                return jax.tree.map(jnp.ravel, state)

            kernel, python = partial(passes.adamw, self.variant), partial(reference.update, make)
            if agrees(self.variant, "AdamW", partial(two_steps, kernel), partial(two_steps, python), *probe):
                return kernel(config, step, params, moments)
        return reference.update(make, config, step, params, moments)


def _miniature(params: Tree, seed: int = 0) -> Tree:
    """With the same names and number of layers, as an edit may treat those differently."""
    return jax.tree.map(
        lambda leaf: draw(
            *(size if size <= 128 and not axis else 3 for axis, size in enumerate(leaf.shape)), seed=seed
        ),
        params,
    )
