"""The compiled part of inference: prefill, scoring and decode."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bitnet_jax.backends.attach import Accelerated
from bitnet_jax.backends.choosing import Compute
from bitnet_jax.backends.programs import program
from bitnet_jax.backends.routes import empty_caches
from bitnet_jax.config import ModelConfig
from bitnet_jax.core.model import Positions, Tree, locate
from bitnet_jax.inference.sampling import NOT_FINITE, Sampler, choose_tokens

LONGEST_BURST = 16
UNWRITTEN = -2
_END_IDS = 8


class Chunk(NamedTuple):
    """The next tokens of each row. Only the first `count_B` are real."""

    tokens_BT: Any
    document_start_BT: Any
    start_B: Any
    count_B: Any
    cache_row_B: Any = None


class Burst(NamedTuple):
    """The decode steps between two host syncs. An accelerator takes all N; a CPU stops where it is told to."""

    draws_NB: Any
    steps: Any
    end_ids: Any

    @staticmethod
    def of(draws_NB: np.ndarray, steps: int = LONGEST_BURST, end_ids: Collection[int] = ()) -> "Burst":
        # One shape, so that nothing compiles again. An id that doesn't fit only costs some needless steps.
        padded = np.resize(np.array([NOT_FINITE, *end_ids], np.int32), _END_IDS)
        return Burst(draws_NB, np.int32(min(steps, len(draws_NB))), padded)


class Written(NamedTuple):
    tokens: Any
    logprobs: Any = None
    """The model's log-probabilities, before temperature and truncation."""


@dataclass(frozen=True)
class Decoder:
    model: Accelerated
    cache_dtype: str
    writable_tokens: int
    """The tokenizer's vocabulary size. The embedding may have more rows."""
    on_cpu: bool = True

    @property
    def config(self) -> ModelConfig:
        return self.model.config

    @property
    def compute(self) -> Compute:
        return self.model.compute

    def empty_caches(self, batch: int, slots: int) -> tuple[Any, ...]:
        return empty_caches(self.config, batch, slots, self.cache_dtype)

    @program
    def read(self, variables: Tree, chunk: Chunk, caches: Any) -> Any:
        """The last hidden states [B, T, D], and the caches with the chunk added."""
        return self.model.apply(variables, chunk.tokens_BT, self._positions(chunk), caches, method="read")

    @program
    def prefill(self, variables: Tree, chunk: Chunk, caches: Any) -> Any:
        """Only the caches, so the compiler drops most of the last layer."""
        return self.read(variables, chunk, caches)[1]

    @partial(program, static=(0, 7), results=(Written,))
    def write(
        self,
        variables: Tree,
        last: Chunk,
        sampler: Sampler,
        burst: Burst,
        caches: Any,
        is_seen_BV: jax.Array | None,
        with_logprobs: bool,
    ) -> tuple[Written, Any]:
        """The tokens [N, B] that follow each row's `last`, or UNWRITTEN, and the caches with all but the newest."""

        def step(state: tuple[Chunk, Any, Any], draws_B: jax.Array) -> Any:
            chunk, caches, is_seen_BV = state
            hidden_B1D, caches = self.read(variables, chunk, caches)
            chunk, is_seen_BV, written = self.choose(
                variables, hidden_B1D, chunk, sampler, draws_B, is_seen_BV, with_logprobs
            )
            return (chunk, caches, is_seen_BV), written

        if not self.on_cpu:  # To stop early, a GPU would have to wait for the host at every step.
            (_, caches, _), written = jax.lax.scan(step, (last, caches, is_seen_BV), burst.draws_NB)
            return written, caches

        def goes_on(loop: tuple[jax.Array, Any, Written]) -> jax.Array:
            done, _, written = loop
            has_ended_B = (written.tokens[..., None] == burst.end_ids).any((0, 2)) & (last.count_B > 0)
            return (done < burst.steps) & ~has_ended_B.any()

        def advance(loop: tuple[jax.Array, Any, Written]) -> tuple[jax.Array, Any, Written]:
            done, state, written = loop
            state, new = step(state, burst.draws_NB[done])
            return done + 1, state, jax.tree.map(lambda so_far, each: so_far.at[done].set(each), written, new)

        blank = Written(
            jnp.full(burst.draws_NB.shape, UNWRITTEN), jnp.zeros_like(burst.draws_NB) if with_logprobs else None
        )
        _, (_, caches, _), written = jax.lax.while_loop(
            goes_on, advance, (jnp.int32(0), (last, caches, is_seen_BV), blank)
        )
        return written, caches

    @partial(program, static=(0, 7), results=(Written,))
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
            tokens_B = self.sample(sampler, writable_BV, draws_B)
        else:
            tokens_B = self.sample(sampler, sampler.penalized(writable_BV, is_seen_BV), draws_B)
            is_seen_BV |= tokens_B[:, None] == jnp.arange(self.writable_tokens)
        tokens_B1, start_B = tokens_B[:, None], chunk.start_B + chunk.count_B
        document_start_B1 = jnp.where(tokens_B1 == self.model.eos_id, start_B[:, None], chunk.document_start_BT)
        chunk = chunk._replace(tokens_BT=tokens_B1, document_start_BT=document_start_B1, start_B=start_B)
        written = Written(tokens_B, _logprobs(logits_BV, tokens_B) if with_logprobs else None)
        return chunk, is_seen_BV, written

    @program
    def sample(self, sampler: Sampler, logits_BV: jax.Array, draws_B: jax.Array) -> jax.Array:
        return choose_tokens(self.compute.native, sampler, logits_BV, draws_B)

    def specialized(self, sampler: Sampler) -> Sampler:
        """The native kernel branches by itself, so one program serves all its options."""
        return sampler if self.compute.native else sampler.specialized()

    @partial(jax.jit, static_argnums=0, donate_argnames="caches")
    def copy_row(self, source: int, target: int, caches: Any) -> Any:
        return jax.tree.map(lambda array: array.at[target].set(array[source]), caches)

    @program
    def likelihoods(self, variables: Tree, hidden_TD: jax.Array, targets_T: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Each target's log-probability, and whether it is the likeliest token."""
        logits_TV = self.logits(variables, hidden_TD)
        return _logprobs(logits_TV, targets_T), logits_TV.argmax(-1) == targets_T

    @program
    def logits(self, variables: Tree, hidden: jax.Array) -> jax.Array:
        return self.model.bind(variables).head().logits(hidden)

    @program
    def losses(self, variables: Tree, hidden_BTD: jax.Array, targets_BT: jax.Array) -> jax.Array:
        return self.model.bind(variables).head().cross_entropy(hidden_BTD, targets_BT, jnp.ones(targets_BT.shape))[1]

    def _positions(self, chunk: Chunk) -> Positions:
        index_BT = chunk.start_B[:, None] + jnp.arange(chunk.tokens_BT.shape[1])
        positions = locate(self.config, chunk.document_start_BT, index_BT)
        return positions.replace(count_B=chunk.count_B, cache_row_B=chunk.cache_row_B)


def _logprobs(logits_BV: jax.Array, tokens_B: jax.Array) -> jax.Array:
    return jnp.take_along_axis(logits_BV, tokens_B[:, None], -1)[:, 0] - jax.nn.logsumexp(logits_BV, axis=-1)
