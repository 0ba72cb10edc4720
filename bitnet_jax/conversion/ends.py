"""The parts of the model before and after its blocks. They stay float."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from bitnet_jax.conversion.blocks import BlockRunner, Hidden
from bitnet_jax.data.batch import Batch
from bitnet_jax.model.layers import RMSNorm
from bitnet_jax.weights.stored import StoredModel


class Ends(NamedTuple):
    embedding_VD: jax.Array
    gain_D: jax.Array
    head_VD: jax.Array

    @staticmethod
    def of(stored: StoredModel) -> "Ends":
        rows = slice(0, stored.vocab_size)
        embedding_VD = jnp.asarray(stored.table("embedding", rows))
        head_VD = embedding_VD if stored.config.tie_head else jnp.asarray(stored.table("head", rows))
        return Ends(embedding_VD, jnp.asarray(stored.gain(None, "final_norm")), head_VD)

    def embed(self, batch: Batch) -> Hidden:
        tokens_BT, document_start_BT = batch.inputs
        return Hidden(self.embedding_VD[tokens_BT], jnp.asarray(document_start_BT))

    def finish(self, runner: BlockRunner, x_BTD: jax.Array) -> jax.Array:
        return jnp.asarray(RMSNorm(runner.config.norm_eps).apply({"params": {"gain": self.gain_D}}, x_BTD))

    def loss(self, runner: BlockRunner, outputs: Sequence[Hidden], batches: Sequence[Batch]) -> float:
        """Given the last block's outputs for these batches."""
        total = sum(_summed_loss(runner, self, *pair) for pair in zip(outputs, batches, strict=True))
        return float(total / max(sum(batch.targets[1].sum() for batch in batches), 1))


@partial(jax.jit, static_argnums=0)
def _summed_loss(runner: BlockRunner, ends: Ends, hidden: Hidden, batch: Batch) -> jax.Array:
    return runner.compute.ops.cross_entropy(ends.finish(runner, hidden.x_BTD), ends.head_VD, *batch.targets)[0]
