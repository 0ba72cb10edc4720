"""Each series' loss against its compute and against its size, with the power laws that the points support."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from bitnet_jax.ablation.noise import CONFIDENCE, Spread, student_quantile
from bitnet_jax.config import Config, flatten
from bitnet_jax.config.schema import LENGTH_KEYS
from bitnet_jax.config.studies import Settings
from bitnet_jax.reporting.markup import rounded
from bitnet_jax.reporting.study import COSTS
from bitnet_jax.runs.parent import parent_and_step

SIZE_KEYS = tuple(f"model.{name}" for name in ("width", "layers", "heads", "kv_heads", "head_dim", "ffn"))
# A larger arm often needs other values of these, and learns the same with them.
_INCIDENTAL = (
    "run.sample",
    "run.export",
    "checkpoint.",
    "mesh.",
    "eval.every",
    "train.log_every",
    "train.accumulate",
    "model.remat",
)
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


def infer_series(arms: dict[str, Settings], configs: dict[str, Config], size_keys: Iterable[str]) -> dict[str, str]:
    """Each arm's series, named by the settings that set it apart."""
    # Branches of one run differ in their length alone.
    parents = {arm: parent_and_step(config.run.branch_from or "")[0] for arm, config in configs.items()}
    values = {arm: flatten(config) | {"run.branch_from": parents[arm]} for arm, config in configs.items()}
    scaled = {*SIZE_KEYS, *LENGTH_KEYS, *size_keys}
    keys = [
        key
        for key in dict.fromkeys(key for settings in arms.values() for key in settings)
        if key not in scaled
        and not key.startswith(_INCIDENTAL)
        and len({repr(own[key]) for own in values.values()}) > 1
    ]
    return {arm: " ".join(f"{key}={own[key]}" for key in keys) or "all arms" for arm, own in values.items()}


@dataclass(frozen=True)
class Point:
    """An arm that has a score."""

    arm: str
    loss: Spread
    flops: float
    packed_bytes: int
    tokens: float


@dataclass(frozen=True)
class Gap:
    """One law's loss minus that of the baseline's series, at the same cost. Negative is better."""

    cost: float
    difference: float
    margin: float


@dataclass(frozen=True)
class Fit:
    """A series against one of COSTS. Without a `law`, `problem` says why."""

    series: str
    cost: str
    points: tuple[Point, ...]
    fitted_arms: tuple[str, ...]
    law: PowerLaw | None
    problem: str | None
    gaps: tuple[Gap, ...] = ()
    """At both ends of the costs that this law and the baseline's share."""


def fit_series(series: Mapping[str, Sequence[Point]]) -> tuple[Fit, ...]:
    """The first series is the baseline's."""
    found, baseline = [], next(iter(series))
    for cost in COSTS:
        fits = {name: _fit(name, cost, points) for name, points in series.items()}
        found += [
            fit if name == baseline else replace(fit, gaps=_gaps(fit.law, fits[baseline].law))
            for name, fit in fits.items()
        ]
    return tuple(found)


def _fit(series: str, cost: str, points: Sequence[Point]) -> Fit:
    used = _best_for_their_cost(points, cost) if _crosses_sizes_with_lengths(points) else points
    law = problem = None
    try:
        law = fit_power_law([getattr(point, cost) for point in used], [point.loss.mean for point in used])
    except NoFitError as error:
        problem = str(error)
    return Fit(series, cost, tuple(points), tuple(point.arm for point in used), law, problem)


def _crosses_sizes_with_lengths(points: Sequence[Point]) -> bool:
    """Elsewhere a beaten point is evidence against the law, and leaving it out would make a trend of noise."""
    return 1 < len({point.packed_bytes for point in points}) < len({(p.packed_bytes, p.tokens) for p in points})


def _best_for_their_cost(points: Sequence[Point], cost: str) -> list[Point]:
    def is_beaten(point: Point) -> bool:
        # A smaller model is no rival by size: each size is to be judged at its best length.
        rivals = [
            other
            for other in points
            if (other.flops <= point.flops if cost == "flops" else other.packed_bytes == point.packed_bytes)
        ]
        return any(other.loss.mean < point.loss.mean for other in rivals)

    return [point for point in points if not is_beaten(point)]


def _gaps(law: PowerLaw | None, baseline: PowerLaw | None) -> tuple[Gap, ...]:
    if law is None or baseline is None or (low := max(law.low, baseline.low)) > (high := min(law.high, baseline.high)):
        return ()
    return tuple(
        Gap(cost, law.loss(cost) - baseline.loss(cost), math.hypot(law.margin(cost), baseline.margin(cost)))
        for cost in dict.fromkeys((low, high))
    )


def fit_cells(fits: Sequence[Fit]) -> list[list[str]]:
    baseline = fits[0].series
    fitted = {fit.cost for fit in fits if fit.series == baseline and fit.law}

    def row(fit: Fit) -> list[str]:
        start = [fit.series, COSTS[fit.cost], f"{len(fit.fitted_arms)}/{len(fit.points)}"]
        if (law := fit.law) is None:
            return [*start, "no fit", "-", "-", "-"]
        gaps = "; ".join(f"{gap.difference:+.3f} ± {gap.margin:.3f} at {rounded(gap.cost)}" for gap in fit.gaps)
        lacking = "baseline" if fit.series == baseline else "no cost in common" if fit.cost in fitted else "-"
        return [
            *start,
            f"{law.exponent:.4f} ± {law.exponent_margin:.4f}",
            f"{law.coefficient:.4g}",
            f"{rounded(law.low)} to {rounded(law.high)}",
            gaps or lacking,
        ]

    return [["series", "cost", "points", "exponent", "coefficient", "holds for", "at equal cost"], *map(row, fits)]


def fit_notes(fits: Sequence[Fit]) -> list[str]:
    notes = [
        f"loss = coefficient × cost^exponent, fitted to the arms' means, ± a {CONFIDENCE:.0%} confidence interval."
    ]
    if any(fit.gaps for fit in fits):
        notes.append(
            f"at equal cost: the fitted loss minus that of {fits[0].series}, at each end of the costs that both cover."
        )
    if any(len(fit.fitted_arms) < len(fit.points) for fit in fits):
        notes.append("points: where a series crosses sizes with lengths, only the best arms for their cost are fitted.")
    return notes + [f"No fit for {fit.series} against {COSTS[fit.cost]}: {fit.problem}." for fit in fits if fit.problem]
