"""Choosing the next token. It runs on the host, so that changing a setting compiles nothing."""

import math
from dataclasses import dataclass

import numpy as np

from bitnet_jax.errors import BitnetError, InputError


@dataclass(frozen=True)
class Sampler:
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise InputError(f"temperature must be 0 (always the likeliest token) or more, not {self.temperature}.")
        if self.top_k is not None and self.top_k < 1:
            raise InputError(f"top_k must be at least 1, not {self.top_k}.")
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise InputError(f"top_p must be above 0 and at most 1, not {self.top_p}.")

    def choose(self, logits: np.ndarray, rng: np.random.Generator) -> int:
        """Temperature, then top-k, then top-p over what is left."""
        if not np.isfinite(logits).all():
            raise BitnetError("The model's logits aren't finite. If it ran in float16, load it in float32.")
        if self.temperature == 0:
            return int(logits.argmax())
        weights = np.exp((logits.astype(np.float64) - logits.max()) / self.temperature)
        truncated = self.top_k is not None or self.top_p is not None
        candidates = np.argsort(-logits, kind="stable")[: self.top_k] if truncated else np.arange(len(logits))
        cumulative = np.cumsum(weights[candidates])
        if self.top_p is not None:
            cumulative = cumulative[: np.searchsorted(cumulative, self.top_p * cumulative[-1]) + 1]
        return int(candidates[np.searchsorted(cumulative, rng.random() * cumulative[-1], side="right")])
