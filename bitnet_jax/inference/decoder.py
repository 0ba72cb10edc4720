"""The compiled part of inference: reading tokens into the caches, scoring them, and writing new ones."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from bitnet_jax.config import ModelConfig
from bitnet_jax.inference.sampling import Sampler
from bitnet_jax.model import Compute, KVCache, Transformer, Tree
from bitnet_jax.model.positions import locate
from bitnet_jax.ops.interface import Positions


class Chunk(NamedTuple):
    """The next tokens of each row. Only the first `count_B` are real."""

    tokens_BT: Any
    document_start_BT: Any
    start_B: Any
    count_B: Any
    cache_row_B: Any = None


class Written(NamedTuple):
    tokens: Any
    logprobs: Any = None
    """The model's own, whatever the sampler made of them."""


@dataclass(frozen=True)
class Decoder:
    model: Transformer
    cache_dtype: str
    writable_tokens: int
    """The tokenizer's. The embedding may have more rows."""
    on_cpu: bool = True

    @property
    def config(self) -> ModelConfig:
        return self.model.config

    @property
    def compute(self) -> Compute:
        return self.model.compute

    def empty_caches(self, batch: int, slots: int) -> tuple[KVCache, ...]:
        return tuple(KVCache.empty(self.config, batch, slots, self.cache_dtype) for _ in range(self.config.layers))

    @partial(jax.jit, static_argnums=0, donate_argnames="caches")
    def read(self, variables: Tree, chunk: Chunk, caches: Any) -> Any:
        """The last hidden states [B, T, D], and the caches with the chunk added."""
        with self._exact_floats():
            return self.model.apply(variables, chunk.tokens_BT, self._positions(chunk), caches, method="read")

    @partial(jax.jit, static_argnums=0, static_argnames="with_logprobs", donate_argnames="caches")
    def write(
        self,
        variables: Tree,
        last: Chunk,
        sampler: Sampler,
        draws_NB: jax.Array,
        caches: Any,
        is_seen_BV: jax.Array | None = None,
        with_logprobs: bool = False,
    ) -> tuple[Written, Any]:
        """The N tokens [N, B] that follow each row's `last`, and the caches with all but the newest added."""

        def step(state: tuple[Chunk, Any, Any], draws_B: jax.Array) -> Any:
            chunk, caches, is_seen_BV = state
            hidden_B1D, caches = self.read(variables, chunk, caches)
            chunk, is_seen_BV, written = self.choose(
                variables, hidden_B1D, chunk, sampler, draws_B, is_seen_BV, with_logprobs
            )
            return (chunk, caches, is_seen_BV), written

        (_, caches, _), written = jax.lax.scan(step, (last, caches, is_seen_BV), draws_NB)
        return written, caches

    @partial(jax.jit, static_argnums=(0, 7))
    def choose(
        self,
        variables: Tree,
        hidden_B1D: jax.Array,
        chunk: Chunk,
        sampler: Sampler,
        draws_B: jax.Array,
        is_seen_BV: Any,
        with_logprobs: bool,
    ) -> tuple[Chunk, Any, Written]:
        """The token that follows `chunk`, as the next chunk."""
        logits_BV = self.logits(variables, hidden_B1D[:, 0])
        writable_BV = logits_BV[:, : self.writable_tokens]
        if is_seen_BV is None:
            tokens_B = sampler.choose(writable_BV, draws_B)
        else:
            tokens_B = sampler.choose(sampler.penalized(writable_BV, is_seen_BV), draws_B)
            is_seen_BV |= tokens_B[:, None] == jnp.arange(self.writable_tokens)
        tokens_B1, start_B = tokens_B[:, None], chunk.start_B + chunk.count_B
        document_start_B1 = jnp.where(tokens_B1 == self.model.eos_id, start_B[:, None], chunk.document_start_BT)
        chunk = chunk._replace(tokens_BT=tokens_B1, document_start_BT=document_start_B1, start_B=start_B)
        written = Written(tokens_B, _logprobs(logits_BV, tokens_B) if with_logprobs else None)
        return chunk, is_seen_BV, written

    @partial(jax.jit, static_argnums=0, donate_argnames="caches")
    def copy_row(self, source: int, target: int, caches: Any) -> Any:
        return jax.tree.map(lambda array: array.at[target].set(array[source]), caches)

    @partial(jax.jit, static_argnums=0)
    def likelihoods(self, variables: Tree, hidden_TD: jax.Array, targets_T: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Each target's log-probability, and whether it is the likeliest token."""
        logits_TV = self.logits(variables, hidden_TD)
        return _logprobs(logits_TV, targets_T), logits_TV.argmax(-1) == targets_T

    @partial(jax.jit, static_argnums=0)
    def logits(self, variables: Tree, hidden: jax.Array) -> jax.Array:
        with self._exact_floats():
            return self.compute.ops.logits(hidden, self.model.apply(variables, method="head_table"))

    @partial(jax.jit, static_argnums=0)
    def losses(self, variables: Tree, hidden_BTD: jax.Array, targets_BT: jax.Array) -> jax.Array:
        head_VD = self.model.apply(variables, method="head_table")
        with self._exact_floats():
            return self.compute.ops.cross_entropy(hidden_BTD, head_VD, targets_BT, jnp.ones(targets_BT.shape))[1]

    def _positions(self, chunk: Chunk) -> Positions:
        index_BT = chunk.start_B[:, None] + jnp.arange(chunk.tokens_BT.shape[1])
        positions = locate(self.config, index_BT, chunk.document_start_BT, chunk.count_B)
        return replace(positions, cache_row_B=chunk.cache_row_B)

    def _exact_floats(self) -> Any:
        """Accelerators round float32 operands unless told not to."""
        return jax.default_matmul_precision("highest" if self.compute.precision == "float32" else "default")


def _logprobs(logits_BV: jax.Array, tokens_B: jax.Array) -> jax.Array:
    return jnp.take_along_axis(logits_BV, tokens_B[:, None], -1)[:, 0] - jax.nn.logsumexp(logits_BV, axis=-1)
