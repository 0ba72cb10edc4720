"""What a chart or a table holds. drawing.py draws a chart, and page.py and figures.py put it in a file."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from bitnet_jax.reporting.history import Curve

# Okabe and Ito's palette for the colour-blind, without its yellow, which is faint on white.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
DASHES = ("solid", "dashed", "dotted")
_LOGARITHMIC_RATIO = 30
_LARGEST = 1e300  # Leaves room for an axis's margins.


class Style(NamedTuple):
    colour: str
    dashes: str = "solid"
    marker: str = "o"

    @staticmethod
    def at(index: int) -> "Style":
        turn, place = divmod(index, len(COLOURS))
        return Style(COLOURS[place], DASHES[turn % len(DASHES)], "os^Dv<>"[place])


@dataclass(frozen=True)
class Line:
    """The curve's `low` and `high` are drawn as a band, or without `joined` as error bars."""

    label: str
    curve: Curve
    style: Style
    group: int | None = None
    """Pointing at a group in the page's legend dims the lines of the others."""
    best: tuple[float, float] | None = None
    start: float = 0
    in_legend: bool = True
    joined: bool = True
    marked: bool = False

    def since(self, x: float) -> "Line":
        return replace(self, curve=self.curve.since(x), best=self.best if self.best and self.best[0] >= x else None)


@dataclass(frozen=True)
class Chart:
    title: str
    x_label: str
    y_label: str
    lines: Sequence[Line]
    note: str = ""
    x_limits: tuple[float | None, float | None] = (None, None)
    y_limits: tuple[float | None, float | None] = (None, None)
    log_x: bool = False
    log_y: bool = False
    stacked: bool = False
    """Each line is a part of stacked bars."""
    x_ticks: Sequence[tuple[float, str]] = ()


@dataclass(frozen=True)
class Table:
    title: str
    cells: Sequence[Sequence[str]]
    """The first row is the header."""
    notes: Sequence[str] = ()


Sections = dict[str, Sequence[Chart | Table | None]]


def line_chart(
    title: str,
    labels: tuple[str, str],
    lines: Sequence[Line],
    *,
    note: str = "",
    from_zero: bool = False,
    may_be_logarithmic: bool = False,
    ceiling: float = math.inf,
    span: tuple[float, float] | None = None,
) -> Chart | None:
    """None if there is nothing to draw. Values above `ceiling` leave the chart, rather than flatten the rest."""
    if not (lines := [line for line in lines if len(line.curve.steps)]):
        return None
    curves = [line.curve for line in lines]
    parts = [part for curve in curves for part in (curve.values, curve.low, curve.high) if part is not None]
    values = np.concatenate([*parts, [line.best[1] for line in lines if line.best]])
    values = values[np.isfinite(values)].clip(-_LARGEST, _LARGEST)
    notes = [note, "× is not finite" * any(np.isnan(curve.values).any() for curve in curves)]
    first, last = span or (min(line.start for line in lines), max(float(curve.steps.max()) for curve in curves))
    low, high = (float(values.min()), float(values.max())) if len(values) else (0.0, 1.0)
    if low < ceiling < high:
        notes.append(f"cut off at the top; the highest is {high:.4g}")
        high = float(values[values <= ceiling].max())
    least_positive = float(values[values > 0].min(initial=high))
    if log_y := may_be_logarithmic and low >= 0 and high > _LOGARITHMIC_RATIO * least_positive:
        limits = least_positive / 1.15, high * 1.15
    else:
        low = min(low, 0) if from_zero else low
        margin = 0.06 * (high - low) if high - low > 1e-9 * abs(high) else 0.05 * abs(high) or 1.0
        limits = max(low - margin, 0.0) if low >= 0 else low - margin, high + margin
    x_limits = first, first + 1.02 * max(last - first, 1)
    return Chart(title, *labels, lines, "; ".join(filter(None, notes)), x_limits, limits, log_y=log_y)
