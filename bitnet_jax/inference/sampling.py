"""Choosing the next token, on the device, without a sort."""

import sys
from contextlib import suppress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bitnet_jax.backends import native
from bitnet_jax.backends.checking import agrees, draw
from bitnet_jax.config.fields import brief, convert
from bitnet_jax.errors import InputError

NOT_FINITE = -1
"""Chosen in place of a token where a logit is NaN or infinite."""
_EVERY_TOKEN = np.iinfo(np.int32).max
_CHUNK_TOKENS = 256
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

    def specialized(self) -> "Sampler":
        """With None for each stage that is off. XLA would run it anyway, and a GPU waits for the host at a branch."""
        if self.temperature == 0:
            return Sampler(None, None, None, None, self.repetition_penalty)
        top_k, top_p = None if self.top_k == _EVERY_TOKEN else self.top_k, None if self.top_p == 1 else self.top_p
        return self._replace(top_k=top_k, top_p=top_p)

    def choose(self, logits_BV: jax.Array, draws_B: jax.Array) -> jax.Array:
        """Temperature, top-k, top-p over what is left, and min-p. The draws are uniform between 0 and 1."""
        tokens_B = logits_BV.argmax(-1)
        if self.temperature is not None:
            odds_BV = jnp.exp((logits_BV - logits_BV.max(-1, keepdims=True)) / self.temperature)  # At most 1.
            if self.top_k is not None:
                odds_BV *= _are_likeliest(logits_BV, jnp.ones_like(odds_BV), jnp.float32(self.top_k))
            if self.top_p is not None:
                goal_B1 = jnp.where(self.top_p < 1, self.top_p * odds_BV.sum(-1, keepdims=True), jnp.inf)
                odds_BV *= _are_likeliest(logits_BV, odds_BV, jnp.maximum(goal_B1, 1))
            tokens_B = jnp.where(self.temperature == 0, tokens_B, _drawn(odds_BV * (odds_BV >= self.min_p), draws_B))
        return jnp.where(jnp.isfinite(logits_BV).all(-1), tokens_B, NOT_FINITE)


def choose_tokens(variant: str | None, sampler: Sampler, logits_BV: jax.Array, draws_B: jax.Array) -> jax.Array:
    """On a build of the native kernels, where that agrees with `Sampler.choose`."""
    if variant is None:
        return sampler.choose(logits_BV, draws_B)

    def kernel(sampler: Sampler, *arrays: jax.Array) -> jax.Array:
        return native.choose_tokens(variant, *arrays, *sampler[:4])

    def on_probe(function: Any) -> Any:
        return lambda samplers, *arrays: jax.lax.map(lambda each: function(each, *arrays), samplers)

    probes = Sampler.of(0), Sampler.of(0.7), Sampler.of(2, 9), Sampler.of(1, 30, 0.8), Sampler.of(3, min_p=0.2)
    probe = Sampler(*map(np.stack, zip(*probes, strict=True))), 3 * draw(32, 40), np.float32(np.arange(0.5, 32) / 32)
    is_right = agrees(variant, "the sampler", on_probe(kernel), on_probe(Sampler.choose), *probe)
    return (kernel if is_right else Sampler.choose)(sampler, logits_BV, draws_B)


def _are_likeliest(logits_BV: jax.Array, weights_BV: jax.Array, goal: jax.Array) -> jax.Array:
    """The tokens that a stable sort would take until their weights reach `goal`.

    The last one's logit is found two bits at a time, in a loop of fixed length, so a GPU never waits for the host.
    """
    bits_BV = jax.lax.bitcast_convert_type(jnp.where(logits_BV == 0, 0, jnp.float32(logits_BV)), jnp.uint32)
    keys_BV = jnp.where(logits_BV < 0, ~bits_BV, bits_BV | np.uint32(1 << 31))  # Ordered as the floats are.

    def weight_of(chosen_BV: jax.Array) -> jax.Array:
        return jnp.where(chosen_BV, weights_BV, 0).sum(-1, keepdims=True)

    def settle(last_B1: jax.Array, unit: jax.Array) -> tuple[jax.Array, None]:
        reached = (weight_of(keys_BV >= last_B1 + digit * unit) >= goal for digit in (1, 2, 3))
        return last_B1 + unit * sum(map(jnp.uint32, reached)), None

    last_B1, _ = jax.lax.scan(
        settle, jnp.zeros_like(keys_BV[:, :1]), jnp.asarray(4 ** np.arange(16, dtype=np.uint32)[::-1])
    )
    is_above_BV, is_tied_BV = keys_BV > last_B1, keys_BV == last_B1
    earlier_ties_BV = jnp.cumsum(is_tied_BV, axis=-1) - 1
    return is_above_BV | is_tied_BV & (weight_of(is_above_BV) + earlier_ties_BV * weights_BV < goal)


def _drawn(odds_BV: jax.Array, draws_B: jax.Array) -> jax.Array:
    """It finds a chunk and then a token in it, as a whole cumulative sum is slow."""

    def search(odds_BN: jax.Array, goal_B: jax.Array) -> tuple[jax.Array, jax.Array]:
        sums_BN = jnp.cumsum(odds_BN, axis=-1)
        # Rounding may put the goal past the last sum, or give a token with no odds a larger sum.
        is_past_BN = (sums_BN > goal_B[:, None]) & (odds_BN > 0)
        found_B = jnp.where(is_past_BN.any(-1), is_past_BN.argmax(-1), odds_BN.argmax(-1))
        return found_B, goal_B - (sums_BN - odds_BN)[rows_B, found_B]

    rows_B, padding = jnp.arange(len(odds_BV)), -odds_BV.shape[1] % _CHUNK_TOKENS
    odds_BCN = jnp.pad(odds_BV, ((0, 0), (0, padding))).reshape(len(odds_BV), -1, _CHUNK_TOKENS)
    chunk_B, rest_B = search(totals_BC := odds_BCN.sum(-1), draws_B * totals_BC.sum(-1))
    return chunk_B * _CHUNK_TOKENS + search(odds_BCN[rows_B, chunk_B], rest_B)[0]
