"""Telling a difference from the noise of seeds."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

CONFIDENCE = 0.95


@dataclass(frozen=True)
class Spread:
    mean: float
    deviation: float | None
    """The sample standard deviation, which one seed doesn't have."""


@dataclass(frozen=True)
class Difference:
    """An arm's score minus the baseline's, seed by seed. Negative is better."""

    mean: float
    margin: float | None
    """Half the width of Student's confidence interval."""
    pairs: int

    @property
    def verdict(self) -> str:
        if self.margin is None:
            return "noise unknown"
        if abs(self.mean) <= self.margin:
            return "within noise"
        return "better" if self.mean < 0 else "worse"


def spread(values: Sequence[float]) -> Spread | None:
    if not values:
        return None
    return Spread(statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else None)


def paired_difference(arm: Mapping[int, float], baseline: Mapping[int, float]) -> Difference | None:
    """Uses the seeds that both have. A seed fixes the first weights and the batches, so pairs cancel much noise."""
    differences = [value - baseline[seed] for seed, value in arm.items() if seed in baseline]
    found, count = spread(differences), len(differences)
    if found is None:
        return None
    if found.deviation is None:
        return Difference(found.mean, None, count)
    return Difference(found.mean, student_quantile(count - 1) * found.deviation / math.sqrt(count), count)


def student_quantile(degrees_of_freedom: int) -> float:
    """How many standard errors the confidence interval reaches to each side."""
    from scipy.special import stdtrit  # Slow to load, and a mistake in a file should be reported at once.

    return float(stdtrit(degrees_of_freedom, (1 + CONFIDENCE) / 2))
