"""The compiled part of inference: a few tokens through the blocks and their caches, and the head.

Each layer keeps arrays of its own. Slicing a stacked array would copy a layer's weights for every token.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bitnet_jax.config import ModelConfig
from bitnet_jax.model import Block, Compute, KVCache, RMSNorm, Tree
from bitnet_jax.model.loss import cross_entropy
from bitnet_jax.model.positions import Positions, locate
from bitnet_jax.ops.cpu.projection import dense_matmul
from bitnet_jax.quant import Dense


class Weights(NamedTuple):
    embedding: Dense
    layers: list[Tree]
    final_gain: jax.Array
    untied_head: Dense | None


class Chunk(NamedTuple):
    """The next tokens of each row. Only the first `count_B` are real."""

    tokens_BT: np.ndarray
    document_start_BT: np.ndarray
    start_B: np.ndarray
    count_B: np.ndarray


@dataclass(frozen=True)
class Decoder:
    config: ModelConfig
    compute: Compute
    cache_dtype: str

    @partial(jax.jit, static_argnums=(0, 1, 2))
    def empty_caches(self, batch: int, slots: int) -> list[KVCache]:
        return [KVCache.empty(self.config, batch, slots, self.cache_dtype) for _ in range(self.config.layers)]

    @partial(jax.jit, static_argnums=0, donate_argnames="caches")
    def read(self, weights: Weights, chunk: Chunk, caches: list[KVCache]) -> tuple[jax.Array, list[KVCache]]:
        """The last hidden states [B, T, D], and the caches with the chunk added."""
        tokens_BT, document_start_BT, start_B, count_B = map(jnp.asarray, chunk)
        positions = locate(self.config, start_B[:, None] + jnp.arange(tokens_BT.shape[1]), document_start_BT, count_B)
        x_BTD, updated = weights.embedding.rows(tokens_BT), []
        with self._exact_floats():
            for variables, cache in zip(weights.layers, caches, strict=True):
                x_BTD, cache = self._block(variables, x_BTD, positions, cache)
                updated.append(cache)
        normed: Any = RMSNorm(self.config.norm_eps).apply({"params": {"gain": weights.final_gain}}, x_BTD)
        return normed, updated

    @partial(jax.jit, static_argnums=0)
    def logits(self, head: Dense, hidden: jax.Array) -> jax.Array:
        if self.compute.native:
            return dense_matmul(self.compute.native, hidden, *head)
        with self._exact_floats():
            return head.multiply(hidden.astype(self.compute.precision))

    @partial(jax.jit, static_argnums=0)
    def losses(self, head: Dense, hidden_BTD: jax.Array, targets_BT: jax.Array) -> jax.Array:
        """A row at a time, so that few logits exist at once."""
        return jax.lax.map(lambda row: cross_entropy(self.logits(head, row[0]), row[1]), (hidden_BTD, targets_BT))

    # Jitted so that it is traced once for all the layers.
    @partial(jax.jit, static_argnums=0)
    def _block(self, variables: Tree, x_BTD: jax.Array, positions: Positions, cache: KVCache) -> Any:
        return Block(self.config, self.compute).apply(variables, x_BTD, positions, cache)

    @contextmanager
    def _exact_floats(self) -> Iterator[None]:
        """Accelerators round float32 operands unless told not to."""
        with jax.default_matmul_precision("highest" if self.compute.precision == "float32" else "default"):
            yield
