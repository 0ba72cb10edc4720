"""Fitting loss = coefficient * cost^exponent, and saying why when the points don't support that."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bitnet_jax.ablation.noise import student_quantile

FEWEST_COSTS = 3
LEAST_SPAN = 2.0
LARGEST_MISS = 0.15
"""As a share of the law's fall over all the points."""


class NoFitError(Exception):
    pass


@dataclass(frozen=True)
class PowerLaw:
    """It describes costs from `low` to `high`. A loss has a floor, which this form lacks, so don't extrapolate it."""

    coefficient: float
    exponent: float
    exponent_margin: float
    """Half the width of Student's confidence interval."""
    low: float
    high: float
    center: float
    """The costs' geometric mean, where the law is known best."""
    center_margin: float
    """Of the logarithm of the loss there."""

    def loss(self, cost: float) -> float:
        return self.coefficient * cost**self.exponent

    def margin(self, cost: float) -> float:
        return self.loss(cost) * math.hypot(self.center_margin, self.exponent_margin * math.log(cost / self.center))


def fit_power_law(costs: Sequence[float], losses: Sequence[float]) -> PowerLaw:
    """Least squares on the logarithms. Give each arm's mean: more seeds say nothing more about the curve's shape."""
    if (distinct := len(set(costs))) < FEWEST_COSTS:
        raise NoFitError(
            f"it takes {FEWEST_COSTS} different costs, and there {'is' if distinct == 1 else 'are'} {distinct}"
        )
    if max(costs) < LEAST_SPAN * min(costs):
        raise NoFitError(f"the costs span less than a factor of {LEAST_SPAN:g}")
    if min(losses) <= 0:
        raise NoFitError("a loss is zero")
    x, y = np.log(np.asarray(costs, float)), np.log(losses)
    exponent, intercept = np.polyfit(x, y, 1)
    misses, freedom = y - (intercept + exponent * x), len(x) - 2
    center_margin = student_quantile(freedom) * math.sqrt(np.square(misses).sum() / freedom / len(x))
    exponent_margin = center_margin / x.std()
    if exponent >= 0 or not np.ptp(y):
        raise NoFitError("the loss doesn't fall")
    if exponent + exponent_margin >= 0:
        raise NoFitError(f"the exponent, {exponent:.3f} ± {exponent_margin:.3f}, can't be told from zero")
    if (miss := np.abs(misses).max() / (-exponent * np.ptp(x))) > LARGEST_MISS:
        raise NoFitError(f"the points aren't on a line: one misses it by {miss:.0%} of its whole fall")
    values = math.exp(intercept), exponent, exponent_margin, min(costs), max(costs), math.exp(x.mean()), center_margin
    return PowerLaw(*map(float, values))
