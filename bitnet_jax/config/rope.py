"""`model.rope_scaling`: slowing RoPE's slow waves, so that a model reads more tokens than it was first trained on."""

import math
from dataclasses import dataclass, fields
from typing import Any, Literal

from bitnet_jax.config.fields import setting
from bitnet_jax.errors import InputError

_OPTIONS = {
    "linear": (),
    "llama3": ("original_max_position_embeddings", "low_freq_factor", "high_freq_factor"),
    "yarn": ("original_max_position_embeddings", "beta_fast", "beta_slow", "attention_factor"),
}
ROPE_TYPES = tuple(_OPTIONS)


@dataclass(frozen=True)
class RopeScaling:
    """The names are transformers', so a published model's settings can be pasted in."""

    rope_type: Literal["linear", "llama3", "yarn"]
    factor: float
    original_max_position_embeddings: int | None = setting(None, at_least=1, below=2**31)
    low_freq_factor: float = setting(1.0, above=0)
    high_freq_factor: float = setting(4.0, above=0)
    beta_fast: float = setting(32.0, above=0)
    beta_slow: float = setting(1.0, above=0)
    attention_factor: float | None = setting(None, above=0)

    @property
    def settings(self) -> dict[str, Any]:
        """Those that its type has a use for."""
        names = ("rope_type", "factor", *_OPTIONS[self.rope_type])
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    @property
    def amplitude(self) -> float:
        """YaRN also lengthens the queries and the keys, which sharpens attention over the longer text."""
        return self.attention_factor or (1 + 0.1 * math.log(self.factor) if self.rope_type == "yarn" else 1.0)

    def slowdowns(self, head_dim: int, base: float) -> list[float]:
        """What each wave's frequency is divided by: from 1 for the fastest to `factor` for the slowest."""
        shares = (min(max(self._slowed_share(wave, head_dim, base), 0), 1) for wave in range(head_dim // 2))
        return [1 / (1 - share + share / self.factor) for share in shares]

    def _slowed_share(self, wave: int, head_dim: int, base: float) -> float:
        if self.rope_type == "linear":
            return 1
        assert self.original_max_position_embeddings
        fastest_turns = self.original_max_position_embeddings / math.tau
        if self.rope_type == "llama3":
            turns = fastest_turns * base ** (-2 * wave / head_dim)
            return (self.high_freq_factor - turns) / (self.high_freq_factor - self.low_freq_factor)
        # The waves that turn beta_fast and beta_slow times within the original context.
        fast, slow = (head_dim / 2 * math.log(fastest_turns / beta, base) for beta in (self.beta_fast, self.beta_slow))
        first, last = max(math.floor(fast), 0), min(math.ceil(slow), head_dim - 1)
        return (wave - first) / (last - first or 0.001)


def check_rope_scaling(scaling: RopeScaling) -> None:
    key, kind = "model.rope_scaling", scaling.rope_type
    if not 1 <= scaling.factor <= 2**31:
        raise InputError(f"{key}.factor is how many times longer the context gets, so it can't be {scaling.factor}.")
    if kind != "linear" and not scaling.original_max_position_embeddings:
        raise InputError(f"{key} of the type {kind} needs original_max_position_embeddings, the context before it.")
    for option in fields(scaling):
        if option.name not in scaling.settings and getattr(scaling, option.name) != option.default:
            raise InputError(f"{key}.{option.name} has no effect with the type {kind}. Remove it.")
    for low, high in (("low_freq_factor", "high_freq_factor"), ("beta_slow", "beta_fast")):
        if getattr(scaling, low) >= getattr(scaling, high):
            raise InputError(f"{key}.{low} must be below {high}. Lower it.")
