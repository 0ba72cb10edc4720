"""A Chart through matplotlib: for a page, where the legend is HTML, or as a paper's figure."""

import io
import math
import textwrap
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib import ticker
from matplotlib.figure import Figure

from bitnet_jax.reporting.charts import Chart, Line
from bitnet_jax.reporting.markup import escape, one_line, short

COLUMN_INCHES = 3.3
_LABEL_CHARACTERS = 44
_MOST_MARKERS = 16
_STYLE = {
    **{"font.size": 8, "lines.linewidth": 1.2, "lines.markersize": 3.2, "legend.frameon": False},
    **{"axes.spines.top": False, "axes.spines.right": False, "axes.linewidth": 0.6, "axes.axisbelow": True},
    **{"axes.grid": True, "grid.color": "#e4e4e4", "grid.linewidth": 0.5, "path.simplify": False},
    # Users' text stays text: a $ starts no formula, and an SVG holds characters, not outlines.
    **{"text.parse_math": False, "svg.fonttype": "none", "pdf.fonttype": 42, "svg.hashsalt": "bitnet_jax"},
}


def inline_svg(chart: Chart) -> str:
    with _own_style():
        figure = Figure((4.4, 2.4))
        _draw(chart, figure.add_axes((0.135, 0.165, 0.83, 0.81)))  # A layout engine would take twice as long.
        svg = _saved(figure, "svg", dict.fromkeys(("Creator", "Date", "Format", "Type"))).decode()
    body = svg[svg.index(">", svg.index("<svg")) + 1 :]
    return f'<svg viewBox="0 0 {72 * 4.4:g} {72 * 2.4:g}" role="img" aria-label="{escape(chart.title)}">{body}'


def paper_figure(chart: Chart) -> dict[str, bytes]:
    """By file extension. It is one column wide, and has no title, which a paper puts in the caption."""
    with _own_style():
        entries = [line for line in chart.lines if line.in_legend] if len(chart.lines) > 1 else []
        labels = [_wrapped(line.label) for line in entries]
        longest = max((len(part) for label in labels for part in label.split("\n")), default=0)
        columns = max(1, min(3, 56 // (longest + 7)))
        rows = math.ceil(sum(label.count("\n") + 1 for label in labels) / columns)
        figure = Figure((COLUMN_INCHES, 2.4 + 0.16 * rows), layout="constrained")
        handles = _draw(chart, figure.add_subplot())
        if entries:
            shown = [handle for handle, line in zip(handles, chart.lines, strict=True) if line.in_legend]
            figure.legend(shown, labels, loc="outside lower center", ncols=columns, columnspacing=1.2, borderpad=0)
        title = {"Title": one_line(chart.title)}
        dates = {"svg": "Date", "pdf": "CreationDate"}  # Without one, the same chart gives the same bytes.
        return {kind: _saved(figure, kind, title | {date: None}) for kind, date in dates.items()}


@contextmanager
def _own_style() -> Iterator[None]:
    """Whatever the user's matplotlibrc says: with text.usetex, a run's name would go to LaTeX."""
    with mpl.rc_context():
        mpl.rcdefaults()
        mpl.rcParams.update(_STYLE)  # type: ignore[arg-type]
        yield


def _saved(figure: Figure, kind: str, metadata: dict[str, Any]) -> bytes:
    with warnings.catch_warnings():
        if kind == "svg":  # Its viewer has more fonts.
            warnings.filterwarnings("ignore", "Glyph .* missing from font|Matplotlib currently does not support")
        figure.savefig(file := io.BytesIO(), format=kind, metadata=metadata)
    return file.getvalue()


def _wrapped(text: str) -> str:
    return textwrap.fill(one_line(text), _LABEL_CHARACTERS, max_lines=3, placeholder="…")


def _draw(chart: Chart, axes: Any) -> list[Any]:
    """Returns each line's handle for a legend."""
    axes.set(xscale="log" if chart.log_x else "linear", yscale="log" if chart.log_y else "linear")
    if chart.stacked:
        handles = _bars(chart, axes)
    else:
        handles = [_line(line, index, axes, len(chart.lines) <= 2) for index, line in enumerate(chart.lines)]
    axes.set(xlim=chart.x_limits, ylim=chart.y_limits, xlabel=_wrapped(chart.x_label), ylabel=_wrapped(chart.y_label))
    _ticks(axes.xaxis, chart.log_x, whole=chart.stacked or chart.x_label == "step")
    _ticks(axes.yaxis, chart.log_y)
    if chart.x_ticks:
        axes.set_xticks([at for at, _ in chart.x_ticks], [_wrapped(label) for _, label in chart.x_ticks])
    return handles


def _ticks(axis: Any, is_logarithmic: bool, whole: bool = False) -> None:
    low, high = axis.get_view_interval()
    if is_logarithmic and high > 4 * low:
        locator: Any = ticker.LogLocator(subs=(1, 2, 5) if high < 150 * low else (1,), numticks=7)
    else:
        locator = ticker.MaxNLocator(6, steps=[1, 2, 5, 10], integer=whole)
    axis.set_major_locator(locator)
    axis.set_minor_locator(ticker.NullLocator())
    axis.set_major_formatter(lambda value, _: short(value, None if is_logarithmic else max(-low, high)))


def _line(line: Line, index: int, axes: Any, is_sparse: bool) -> Any:
    (x, y, low, high), (colour, dashes, marker) = vars(line.curve).values(), line.style
    group = "" if line.group is None else f"group{line.group}-"
    is_finite = np.isfinite(y)
    is_alone = is_finite & ~np.r_[False, is_finite[:-1]] & ~np.r_[is_finite[1:], False]
    is_marked = is_finite if line.marked or (is_sparse and len(x) <= _MOST_MARKERS and line.in_legend) else is_alone
    points = {"marker": marker, "markevery": is_marked.tolist()} if is_marked.any() else {}
    if low is not None and line.joined:
        axes.fill_between(x, low, high, color=colour, alpha=0.2, linewidth=0, gid=f"{group}band{index}")
    elif low is not None:
        axes.vlines(x, low, high, colour, linewidth=0.8, gid=f"{group}band{index}")
    [handle] = axes.plot(x, y, color=colour, ls=dashes if line.joined else "", gid=f"{group}line{index}", **points)
    if len(lost := x[np.isnan(y)]):
        top = {"transform": axes.get_xaxis_transform(), "gid": f"{group}lost{index}"}
        axes.plot(lost, np.full(len(lost), 0.97), "x", color=colour, markersize=5, **top)
    if line.best:
        axes.plot(*line.best, "o", color=colour, mfc="none", markersize=7, clip_on=False, gid=f"{group}best{index}")
    return handle


def _bars(chart: Chart, axes: Any) -> list[Any]:
    heights = np.nan_to_num([line.curve.values for line in chart.lines])
    axes.grid(False, axis="x")
    return [
        axes.bar(line.curve.steps, own, bottom=top - own, color=line.style.colour)
        for line, own, top in zip(chart.lines, heights, heights.cumsum(0), strict=True)
    ]
