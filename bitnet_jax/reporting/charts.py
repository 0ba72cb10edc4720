"""Line and bar charts as inline SVG. style.py colours them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from bitnet_jax.reporting.axes import Axis
from bitnet_jax.reporting.canvas import (
    INNER_HEIGHT,
    INNER_WIDTH,
    TOP,
    circle,
    coordinates,
    frame,
    svg,
    text_at,
    x_pixels,
    y_pixels,
)
from bitnet_jax.reporting.history import Curve
from bitnet_jax.reporting.markup import escape

_MOST_DOTS = 16
_LOGARITHMIC_RATIO = 30


@dataclass(frozen=True)
class Line:
    label: str
    curve: Curve
    colour: str
    dashed: bool = False
    group: int | None = None
    """Pointing at a group in the page's legend dims the lines of the others."""
    best: tuple[float, float] | None = None
    first_step: float = 0

    def since(self, step: float) -> "Line":
        return replace(
            self, curve=self.curve.since(step), best=self.best if self.best and self.best[0] >= step else None
        )


def line_chart(
    title: str,
    lines: Sequence[Line],
    *,
    key: str = "",
    note: str = "",
    from_zero: bool = False,
    may_be_logarithmic: bool = False,
    ceiling: float = math.inf,
    steps: tuple[float, float] | None = None,
    x_name: str = "step",
) -> str:
    """Empty if there is nothing to draw. Values above `ceiling` leave the chart, rather than flatten the rest."""
    lines = [line for line in lines if len(line.curve.steps)]
    if not lines:
        return ""
    with_range = len(lines) <= 2
    parts = [part for line in lines for part in _extent(line, with_range)]
    values = np.concatenate(parts)
    values = values[np.isfinite(values)]
    if not len(values):
        return figure(title, '<p class="note">No value was finite.</p>')
    low, high = float(values.min()), float(values.max())
    notes = [note]
    if low < ceiling < high:
        notes.append(f"cut off at the top; the highest is {high:.4g}")
        high = float(values[values <= ceiling].max())
    least_positive = float(values[values > 0].min(initial=high))
    logarithmic = may_be_logarithmic and low >= 0 and high > _LOGARITHMIC_RATIO * least_positive
    if logarithmic:
        notes.append("log scale")
    if any(np.isnan(line.curve.values).any() for line in lines):
        notes.append("× is not finite")
    y = Axis.around(least_positive if logarithmic else min(low, 0) if from_zero else low, high, logarithmic)
    first, last = steps or (
        min(line.first_step for line in lines),
        max(float(line.curve.steps.max()) for line in lines),
    )
    x = Axis(first, max(last, first + 1), whole=True)
    drawn = "".join(_line(line, x, y, x_name, with_range, dotted=len(lines) <= 2) for line in lines)
    return figure(title, svg(title, frame(x, y, x_name) + drawn), key, "; ".join(filter(None, notes)))


def stacked_bars(title: str, positions: Sequence[int], parts: Sequence[tuple[str, str, Sequence[float]]]) -> str:
    """A bar for each layer. Each part is a label, a colour and its shares, which add up to 1."""
    x, y = Axis(min(positions) - 0.5, max(positions) + 0.5, whole=True), Axis(0, 1)
    width = min(0.8 * INNER_WIDTH / (x.high - x.low), 90)
    bars = []
    for index, position in enumerate(positions):
        base, middle = 0.0, float(x_pixels(x, position))
        for label, colour, shares in parts:
            if not math.isfinite(share := shares[index]):
                continue
            base += share
            top, height = float(y_pixels(y, base)), share * INNER_HEIGHT
            bars.append(
                f'<rect x="{middle - width / 2:.1f}" y="{top:.1f}" width="{width:.1f}" height="{height:.1f}" '
                f'fill="{colour}"><title>layer {position}, {escape(label)}: {share:.1%}</title></rect>'
            )
            if width > 34 and height > 14:
                bars.append(text_at(middle, top + height / 2 + 4, f"{share:.0%}", "middle", "inside"))
    key = legend([(label, colour) for label, colour, _ in parts])
    return figure(title, svg(title, frame(x, y, "layer") + "".join(bars)), key)


def figure(title: str, body: str, key: str = "", note: str = "") -> str:
    aside = f" <small>{escape(note)}</small>" if note else ""
    return f"<figure><figcaption>{escape(title)}{aside}</figcaption>{body}{key}</figure>"


def legend(entries: Sequence[tuple[str, str]], pointable: bool = False) -> str:
    """Each entry is a label and a CSS background."""
    items = [
        (f'<span class="k{index}" tabindex="0">' if pointable else "<span>")
        + f'<i style="background:{colour}"></i>{escape(label)}</span>'
        for index, (label, colour) in enumerate(entries)
    ]
    return f'<div class="legend{" runs" * pointable}">{"".join(items)}</div>'


def _extent(line: Line, with_range: bool) -> list[np.ndarray]:
    curve = line.curve
    ranges = [part for part in (curve.low, curve.high) if with_range and part is not None]
    return [curve.values, *ranges, np.array(line.best[1:] if line.best else [])]


def _line(line: Line, x: Axis, y: Axis, x_name: str, with_range: bool, dotted: bool) -> str:
    curve = line.curve
    across, down = x_pixels(x, curve.steps), y_pixels(y, curve.values)
    finite = np.flatnonzero(np.isfinite(curve.values))
    parts = [f"<title>{escape(line.label)}</title>"]
    for stretch in filter(len, np.split(finite, np.flatnonzero(np.diff(finite) > 1) + 1)):
        if with_range and curve.low is not None and curve.high is not None:
            upper = coordinates(across[stretch], y_pixels(y, curve.high[stretch]))
            lower = coordinates(across[stretch][::-1], y_pixels(y, curve.low[stretch])[::-1])
            parts.append(f'<polygon points="{upper} {lower}"/>')
        dashes = ' stroke-dasharray="5 4"' * line.dashed
        parts.append(f'<polyline points="{coordinates(across[stretch], down[stretch])}"{dashes}/>')
        for index in stretch if len(stretch) == 1 or (dotted and len(finite) <= _MOST_DOTS) else ():
            hint = f"{line.label}, {x_name} {curve.steps[index]:,.0f}: {curve.values[index]:.5g}"
            parts.append(circle(across[index], down[index], "dot", 2.4, hint))
    parts += [text_at(at, TOP + 6, "×", "middle", "lost") for at in across[np.isnan(curve.values)].tolist()]
    if line.best:
        at, height = float(x_pixels(x, line.best[0])), float(y_pixels(y, line.best[1]))
        words = f"best {line.best[1]:.4f} at step {line.best[0]:,.0f}"
        parts.append(circle(at, height, "best", 5, f"{line.label}: {words}"))
    group = "" if line.group is None else f" g g{line.group}"
    return f'<g class="line{group}" color="{line.colour}">{"".join(parts)}</g>'
