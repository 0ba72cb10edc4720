"""Each series' loss against its compute and against its size, with the power laws that the points support."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from bitnet_jax.ablation.noise import CONFIDENCE, Spread
from bitnet_jax.ablation.power_law import NoFitError, PowerLaw, fit_power_law
from bitnet_jax.reporting.axes import rounded

COSTS = {"flops": "training FLOPs", "packed_bytes": "packed bytes"}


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
