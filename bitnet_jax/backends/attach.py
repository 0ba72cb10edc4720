"""The core's Transformer on a back end and a mesh. A method is overridden only where the results agree."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from bitnet_jax.backends import gpu, native, segments
from bitnet_jax.backends.checking import (
    ROW_SCALES,
    agrees,
    choose,
    draw,
    loss_probe,
)
from bitnet_jax.backends.choosing import Compute
from bitnet_jax.backends.one_pass import OnePassHead
from bitnet_jax.backends.overrides import Overrides
from bitnet_jax.backends.packed import Dense, FrozenTable, PackedTable, pack_table, times_table
from bitnet_jax.backends.placement import Placement
from bitnet_jax.config import ModelConfig
from bitnet_jax.core.model import (
    Layer,
    Transformer,
    Tree,
)
from bitnet_jax.core.objectives import Head
from bitnet_jax.core.quant import FINISHED


class Accelerated(Transformer):
    compute: Compute = Compute()
    placement: Placement = Placement()

    def embed(self, tokens_BT: jax.Array, positions: Any) -> jax.Array:
        return self.placement.activations(super().embed(tokens_BT, positions))

    def look_up(self, table_VD: Any, tokens_BT: jax.Array) -> jax.Array:
        python = partial(Transformer.look_up, self)
        if not self.compute.repeatable or hasattr(table_VD, "rows"):
            return python(table_VD, tokens_BT)
        probe = draw(9, 4), np.array([[7, 2, 7, 0], [2, 2, 5, 7]], np.int32)
        if not agrees("sorting", "the embedding", segments.look_up, python, *probe, gradients=1):
            return python(table_VD, tokens_BT)
        return segments.look_up(table_VD, tokens_BT.reshape(self.placement.batch_shards, -1)).reshape(
            *tokens_BT.shape, -1
        )

    def head(self) -> Head:
        head, shards = super().head(), self.placement.batch_shards
        sorts = self.compute.repeatable and head.segment_sum is jax.ops.segment_sum
        parts = head.logits_of, head.max_logits * shards, segments.segment_sum if sorts else head.segment_sum
        if hasattr(head.table_VD, "rows"):
            return OnePassHead(head.table_VD, *parts)
        return _FusedHead(self.placement.head(head.table_VD), *parts, self.compute, shards)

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
            fast = partial(native.dense_matmul, variant, bits=self.compute.unrounded_bits) if variant else fast
            table = Dense(floats_VD, floats_VD[:, 0])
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
        has_one_scale = not (self.config.per_channel or self.config.scale_group)
        if not (
            (variant := self.compute.native) and has_one_scale and self.config.quantizer in ("absmean", "trust_mask")
        ):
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
        with nn.intercept_methods(Overrides(self.config, self.compute, self.placement, params, inputs[1])):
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
class _FusedHead(OnePassHead):
    compute: Compute = Compute()
    shards: int = 1

    def cross_entropy(self, hidden_BTD: jax.Array, targets_BT: Any, weights_BT: Any) -> tuple[jax.Array, jax.Array]:
        def python(hidden_BTD: jax.Array, table_VD: jax.Array, *scored: Any) -> Any:
            return OnePassHead(table_VD, self.logits_of, self.max_logits).cross_entropy(hidden_BTD, *scored)

        inputs, variant = (hidden_BTD, self.table_VD, targets_BT, weights_BT), self.compute.native
        if not (variant or self.compute.matmul == "fused"):
            return python(*inputs)
        fast = partial(native.cross_entropy, variant) if variant else partial(gpu.cross_entropy, shards=self.shards)
        if not agrees(variant or "fused", "the loss", fast, python, *loss_probe(), gradients=2):
            return python(*inputs)
        total, nll_BT = fast(*inputs, sixteen_bits=True) if self.compute.backward == "int8" else fast(*inputs)
        return total, jax.lax.stop_gradient(nll_BT)
