"""Choosing the next token, on the device. The settings are values, so changing one compiles nothing."""

import sys
from contextlib import suppress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bitnet_jax.config.fields import brief, convert
from bitnet_jax.errors import InputError

NOT_FINITE = -1
"""Chosen in place of a token where a logit is NaN or infinite."""
_EVERY_TOKEN = np.iinfo(np.int32).max
_CHUNK_TOKENS = 256
_SELECTED_TOKENS = 256
"""A top-k up to this is found by selection. A larger one sorts the vocabulary."""
_HOTTEST = float(np.finfo(np.float32).max)


def count_of(name: str, value: Any, at_least: int) -> int:
    """The option `name` as a whole number. One that is too large to be reached is as good as any other such."""
    with suppress(TypeError, ValueError):
        if (count := min(value, sys.maxsize)) >= at_least and count == int(count):
            return int(count)
    raise InputError(f"{name} must be a whole number, {at_least} or more, not {brief(value)}.")


def seeded(seed: int | None) -> np.random.Generator:
    try:
        return np.random.default_rng(seed)
    except (TypeError, ValueError):
        raise InputError(f"seed must be a whole number, 0 or more, not {brief(seed)}.") from None


class Sampler(NamedTuple):
    temperature: Any
    top_k: Any
    top_p: Any
    min_p: Any
    repetition_penalty: Any

    @staticmethod
    def of(
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
    ) -> "Sampler":
        min_p = convert(min_p, float | None, "min_p")
        penalty = convert(repetition_penalty, float | None, "repetition_penalty")
        temperature, top_p = convert(temperature, float, "temperature"), convert(top_p, float | None, "top_p")
        top_k = _EVERY_TOKEN if top_k is None else min(count_of("top_k", top_k, 1), _EVERY_TOKEN)
        if temperature < 0:
            raise InputError(f"temperature must be 0 (always the likeliest token) or more, not {temperature}.")
        if top_p is not None and not 0 < top_p <= 1:
            raise InputError(f"top_p must be above 0 and at most 1, not {top_p}.")
        if min_p is not None and not 0 <= min_p <= 1:
            raise InputError(f"min_p must be between 0 and 1, not {min_p}.")
        if penalty is not None and not 0.01 <= penalty <= 100:
            raise InputError(f"repetition_penalty must be between 0.01 and 100, where 1 is none, not {penalty}.")
        floats = np.array([min(temperature, _HOTTEST), top_p or 1, min_p or 0, penalty or 1], np.float32)
        return Sampler(floats[0], np.int32(top_k), *floats[1:])

    def penalized(self, logits_BV: jax.Array, is_seen_BV: jax.Array) -> jax.Array:
        """As in transformers: the logit of each token that the row holds is divided, or if negative multiplied."""
        factor = jnp.where(logits_BV > 0, 1 / self.repetition_penalty, self.repetition_penalty)
        return jnp.where(is_seen_BV, logits_BV * factor, logits_BV)

    def choose(self, logits_BV: jax.Array, draws_B: jax.Array) -> jax.Array:
        """Temperature, top-k, top-p over what is left, and min-p. The draws are uniform between 0 and 1."""
        vocabulary = logits_BV.shape[1]
        ways = [
            lambda: logits_BV.argmax(-1),
            lambda: self._pick(self._odds(logits_BV), draws_B),
            lambda: self._from_nucleus(logits_BV, draws_B),
            lambda: self._among_likeliest(logits_BV, draws_B, min(_SELECTED_TOKENS, vocabulary)),
            lambda: self._among_likeliest(logits_BV, draws_B, vocabulary),
        ]
        way = jnp.where(self.top_k < vocabulary, 3 + (self.top_k > _SELECTED_TOKENS), 1 + (self.top_p < 1))
        tokens_B = jax.lax.switch(jnp.where(self.temperature == 0, 0, way), ways)
        return jnp.where(jnp.isfinite(logits_BV).all(-1), tokens_B, NOT_FINITE)

    def _odds(self, logits_BV: jax.Array) -> jax.Array:
        """The likeliest token's are 1."""
        return jnp.exp((logits_BV - logits_BV.max(-1, keepdims=True)) / self.temperature)

    def _pick(self, odds_BV: jax.Array, draws_B: jax.Array) -> jax.Array:
        return _drawn(odds_BV * (odds_BV >= self.min_p), draws_B)[0]

    def _among_likeliest(self, logits_BV: jax.Array, draws_B: jax.Array, count: int) -> jax.Array:
        logits_BK, tokens_BK = jax.lax.top_k(logits_BV, count)
        odds_BK = self._odds(logits_BK) * (jnp.arange(count) < self.top_k)
        sums_BK = jnp.cumsum(odds_BK, axis=-1)
        odds_BK *= sums_BK - odds_BK < self.top_p * sums_BK[:, -1:]
        return jnp.take_along_axis(tokens_BK, self._pick(odds_BK, draws_B)[:, None], -1)[:, 0]

    def _from_nucleus(self, logits_BV: jax.Array, draws_B: jax.Array) -> jax.Array:
        """Rejection sampling. A token outside the nucleus rules out all that rank below it, so rounds are few."""
        odds_BV, rows_B = self._odds(logits_BV), jnp.arange(len(logits_BV))
        first_B, total_B = _drawn(odds_BV, draws_B)
        keys_B = jax.vmap(jax.random.key)(jax.lax.bitcast_convert_type(jnp.float32(draws_B), jnp.uint32))

        def redraw(state: Any) -> Any:
            tokens_B, _, attempt = state
            own_B1, is_earlier_BV = (
                logits_BV[rows_B, tokens_B][:, None],
                jnp.arange(odds_BV.shape[1]) < tokens_B[:, None],
            )
            ranks_higher_BV = (logits_BV > own_B1) | ((logits_BV == own_B1) & is_earlier_BV)
            fresh_B = jax.vmap(lambda key: jax.random.uniform(jax.random.fold_in(key, attempt)))(keys_B)
            others_B, higher_B = _drawn(jnp.where(ranks_higher_BV, odds_BV, 0), fresh_B)
            is_outside_B = (higher_B >= self.top_p * total_B) | (odds_BV[rows_B, tokens_B] < self.min_p)
            is_outside_B &= higher_B > 0
            return jnp.where(is_outside_B, others_B, tokens_B), is_outside_B.any(), attempt + 1

        return jax.lax.while_loop(lambda state: state[1], redraw, (first_B, True, 0))[0]


def _drawn(odds_BV: jax.Array, draws_B: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The tokens, and the sums of the odds. It finds a chunk and then a token in it: a whole cumulative sum is slow."""

    def search(odds_BN: jax.Array, goal_B: jax.Array) -> tuple[jax.Array, jax.Array]:
        sums_BN = jnp.cumsum(odds_BN, axis=-1)
        # Rounding may put the goal past the last sum, or give a token with no odds a larger sum.
        is_past_BN = (sums_BN > goal_B[:, None]) & (odds_BN > 0)
        found_B = jnp.where(is_past_BN.any(-1), is_past_BN.argmax(-1), odds_BN.argmax(-1))
        return found_B, goal_B - (sums_BN - odds_BN)[rows_B, found_B]

    rows_B, padding = jnp.arange(len(odds_BV)), -odds_BV.shape[1] % _CHUNK_TOKENS
    odds_BCN = jnp.pad(odds_BV, ((0, 0), (0, padding))).reshape(len(odds_BV), -1, _CHUNK_TOKENS)
    chunk_B, rest_B = search(totals_BC := odds_BCN.sum(-1), draws_B * totals_BC.sum(-1))
    return chunk_B * _CHUNK_TOKENS + search(odds_BCN[rows_B, chunk_B], rest_B)[0], totals_BC.sum(-1)
