"""What every chart shares: its size, its frame, and the way from values to pixels."""

import numpy as np

from bitnet_jax.reporting.axes import Axis
from bitnet_jax.reporting.markup import escape

WIDTH, HEIGHT = 520, 280
LEFT, RIGHT, TOP, BOTTOM = 62, 22, 10, 38
INNER_WIDTH, INNER_HEIGHT = WIDTH - LEFT - RIGHT, HEIGHT - TOP - BOTTOM


def svg(title: str, content: str) -> str:
    return f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{escape(title)}">{content}</svg>'


def x_pixels(x: Axis, values: np.ndarray | float) -> np.ndarray:
    return LEFT + INNER_WIDTH * x.fraction(values)


def y_pixels(y: Axis, values: np.ndarray | float) -> np.ndarray:
    """A value above the axis is drawn just outside the picture."""
    return TOP + INNER_HEIGHT * (1 - np.clip(y.fraction(values), 0, 1.1))


def text_at(x: float, y: float, text: str, anchor: str, kind: str = "tick") -> str:
    return f'<text class="{kind}" x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def frame(x: Axis, y: Axis, x_name: str) -> str:
    floor = TOP + INNER_HEIGHT
    parts = [f'<path class="axis" d="M{LEFT} {floor}h{INNER_WIDTH}"/>']
    for value, label in y.ticks():
        down = float(y_pixels(y, value))
        parts += [
            f'<path class="grid" d="M{LEFT} {down:.1f}h{INNER_WIDTH}"/>',
            text_at(LEFT - 7, down + 4, label, "end"),
        ]
    for value, label in x.ticks():
        across = float(x_pixels(x, value))
        parts += [f'<path class="axis" d="M{across:.1f} {floor}v4"/>', text_at(across, floor + 17, label, "middle")]
    return "".join([*parts, text_at(LEFT + INNER_WIDTH / 2, HEIGHT - 4, x_name, "middle")])


def coordinates(across: np.ndarray, down: np.ndarray) -> str:
    return " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(across.tolist(), down.tolist(), strict=True))


def circle(x: float, y: float, kind: str, radius: float, hint: str) -> str:
    return f'<circle class="{kind}" cx="{x:.1f}" cy="{y:.1f}" r="{radius}"><title>{escape(hint)}</title></circle>'
