"""The batch-control rule, as arithmetic on step times. After MakazhanAlpamys/Soup, pull request 1714."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

NEAR_FREE, PARTIAL, NONE = "NEAR-FREE", "PARTIAL", "NONE"


@dataclass(frozen=True)
class Thresholds:
    near_free_efficiency: float = 0.95
    no_gain: float = 1.05
    full_memory_share: float = 0.95
    suspend_seconds: float = 2.0
    worthwhile_drive_gain: float = 1.15


class Floor(NamedTuple):
    """B(S): the seconds that S tokens take with no reads."""

    intercept: float
    slope: float

    def at(self, tokens: float) -> float:
        return self.intercept + self.slope * tokens


def fit_floor(points: Sequence[tuple[int, float]]) -> Floor | None:
    """The least-squares line through (tokens, seconds). It takes two sizes."""
    if len({tokens for tokens, _ in points}) < 2:
        return None
    slope, intercept = statistics.linear_regression(*zip(*points, strict=True))
    return Floor(intercept, slope)


@dataclass(frozen=True)
class Batch:
    batch: int
    tokens: int
    round_seconds: list[float]
    seconds: float
    spread: float
    """The rounds' range, as a share of their mean."""
    efficiency: float
    label: str | None
    """None for batch 1, which the others are compared with."""
    rounds_disagree: bool
    model_seconds: float | None
    model_label: str | None
    agreement: str | None


@dataclass(frozen=True)
class Judgement:
    read_seconds: float
    """R: the mean step at batch 1."""
    batches: list[Batch]
    model_crossover_tokens: float | None
    measured_crossover_tokens: tuple[int, int | None]
    """The crossover is above the first and at most the second, which is None beyond the largest batch that ran."""


def classify(batch: int, efficiency: float, limits: Thresholds) -> str:
    if efficiency >= limits.near_free_efficiency:
        return NEAR_FREE
    return NONE if batch * efficiency <= limits.no_gain else PARTIAL


def judge(steps: Mapping[int, Sequence[float]], row_tokens: int, floor: Floor | None, limits: Thresholds) -> Judgement:
    """`steps` holds one layout's step time in each round, by batch size."""
    read_seconds = statistics.fmean(steps[1])

    def judge_batch(batch: int) -> Batch:
        rounds, tokens = list(steps[batch]), batch * row_tokens
        ratios = [first / own for first, own in zip(steps[1], rounds, strict=True)]
        seconds, efficiency = statistics.fmean(rounds), statistics.fmean(ratios)
        label = classify(batch, efficiency, limits) if batch > 1 else None
        model_seconds = model_label = agreement = None
        if floor:
            model_seconds = max(read_seconds, floor.at(tokens))
            if label:
                model_label = classify(batch, max(read_seconds, floor.at(row_tokens)) / model_seconds, limits)
                agreement = "AGREES" if model_label == label else "DISAGREES"
        spread, disagree = (max(rounds) - min(rounds)) / seconds, len({classify(batch, e, limits) for e in ratios}) > 1
        return Batch(
            batch, tokens, rounds, seconds, spread, efficiency, label, disagree, model_seconds, model_label, agreement
        )

    batches = [judge_batch(batch) for batch in sorted(steps)]
    end = next((place for place, each in enumerate(batches) if each.label not in (None, NEAR_FREE)), len(batches))
    measured = batches[end - 1].tokens, batches[end].tokens if end < len(batches) else None
    crossover = max((read_seconds - floor.intercept) / floor.slope, 0) if floor and floor.slope > 0 else None
    return Judgement(read_seconds, batches, crossover, measured)


def striped_seconds(single: Judgement, floor: Floor, tokens: int, drives: int) -> float:
    """The step that one drive's figures predict for several drives like it."""
    return max(single.read_seconds / drives, floor.at(tokens))
