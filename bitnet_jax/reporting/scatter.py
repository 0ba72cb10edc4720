"""Points on logarithmic axes, where a power law is a straight line."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bitnet_jax.reporting.axes import Axis, rounded
from bitnet_jax.reporting.canvas import circle, coordinates, frame, svg, x_pixels, y_pixels
from bitnet_jax.reporting.charts import figure, legend
from bitnet_jax.reporting.markup import escape


@dataclass(frozen=True)
class Mark:
    label: str
    x: float
    y: float
    error: float = 0.0
    hollow: bool = False


@dataclass(frozen=True)
class Scatter:
    label: str
    colour: str
    marks: Sequence[Mark]
    line: Sequence[tuple[float, float]] = ()


def log_log_chart(title: str, x_name: str, scatters: Sequence[Scatter], note: str = "") -> str:
    """Empty if there is nothing to draw. Such axes have no place for zero."""
    marks = [mark for scatter in scatters for mark in scatter.marks if mark.y > 0]
    if not marks:
        return ""
    heights = [mark.y + sign * mark.error for mark in marks for sign in (-1, 0, 1)]
    heights += [height for scatter in scatters for _, height in scatter.line]
    x, y = _axis([mark.x for mark in marks]), _axis([height for height in heights if height > 0])
    drawn = "".join(_scatter(scatter, x, y) for scatter in scatters)
    key = legend([(scatter.label, scatter.colour) for scatter in scatters])
    return figure(title, svg(title, frame(x, y, x_name) + drawn), key, note)


def _axis(values: Sequence[float]) -> Axis:
    room = max((max(values) / min(values)) ** 0.06, 1.005)
    return Axis(min(values) / room, max(values) * room, logarithmic=True)


def _scatter(scatter: Scatter, x: Axis, y: Axis) -> str:
    parts = [f"<title>{escape(scatter.label)}</title>"]
    if scatter.line:
        costs, heights = np.transpose(scatter.line)
        parts.append(f'<polyline points="{coordinates(x_pixels(x, costs), y_pixels(y, heights))}"/>')
    for mark in scatter.marks:
        across = float(x_pixels(x, mark.x))
        top, middle, bottom = y_pixels(y, mark.y + np.array([mark.error, 0, -mark.error])).tolist()
        if mark.error:
            parts.append(f'<path stroke="currentColor" d="M{across:.1f} {top:.1f}V{bottom:.1f}"/>')
        hint = f"{mark.label}: {mark.y:.4f} at {rounded(mark.x)}"
        parts.append(circle(across, middle, "best" if mark.hollow else "dot", 3.2, hint))
    return f'<g class="line" color="{scatter.colour}">{"".join(parts)}</g>'
