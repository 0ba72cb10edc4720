"""The charts of the quantized layers: their codes, scales, flips and rounding errors, and their inputs' outliers."""

import re
from collections.abc import Sequence
from dataclasses import replace

import matplotlib as mpl
import numpy as np

from bitnet_jax.reporting.charts import COLOURS, Chart, Line, Style, line_chart
from bitnet_jax.reporting.history import Curve, RecordedRun
from bitnet_jax.reporting.panels import Charts, group_lines, line_of

_KEY = re.compile(r"ternary/(\w+)/([0-9]+)")
_SHARES = {
    "negative": ("below 0", Style(COLOURS[1], marker="v")),
    "zero": ("0", Style("#999999")),
    "positive": ("above 0", Style(COLOURS[0], marker="^")),
}
_TITLES = {
    "zero": ("Share of zeros", "share of the codes that are 0"),
    "scale": ("Scale", "mean scale"),
    "flip_rate": ("Flip rate", "flips per code and step"),
    "rounding_error": ("Relative rounding error", "‖W - Q(W)‖ / ‖W‖"),
    "activation_outliers": ("Activation outliers", "input's peak / RMS"),
}
_MOST_LAYERS_NAMED = 8
# Points for one statistic, over all the layers. It bounds the size of the file.
_POINT_BUDGET, _LEAST_POINTS = 4000, 20

Layers = dict[int, Curve]


def ternary_statistics(runs: Sequence[RecordedRun]) -> Charts:
    """One run layer by layer, and several as means over the layers."""
    if len(runs) == 1:
        statistics = _by_statistic(runs[0])
        return [*_codes(runs[0], statistics), *(_by_layer(runs[0], name, statistics.get(name, {})) for name in _TITLES)]
    means = [replace(run, curves={name: _mean(layers) for name, layers in _by_statistic(run).items()}) for run in runs]
    return [_chart(runs[0], name, group_lines(means, name), ", mean of the layers") for name in _TITLES]


def _by_statistic(run: RecordedRun) -> dict[str, Layers]:
    found: dict[str, Layers] = {}
    for key, curve in run.curves.items():
        if match := _KEY.fullmatch(key):
            found.setdefault(match[1], {})[int(match[2])] = curve
    return {name: dict(sorted(layers.items())) for name, layers in found.items()}


def _mean(layers: Layers) -> Curve:
    steps = next(iter(layers.values())).steps
    return Curve(steps, np.mean([np.interp(steps, curve.steps, curve.values) for curve in layers.values()], axis=0))


def _chart(run: RecordedRun, name: str, lines: list[Line], suffix: str = "") -> Chart | None:
    (title, y_label), is_rate = _TITLES[name], name == "flip_rate"
    return line_chart(
        title + suffix, (run.x_label, y_label), lines, from_zero=is_rate, may_be_logarithmic=name != "zero"
    )


def _codes(run: RecordedRun, statistics: dict[str, Layers]) -> Charts:
    layers = [
        layer for layer in statistics.get("zero", ()) if all(layer in statistics.get(name, ()) for name in _SHARES)
    ]
    if not layers:
        return []
    bars = [
        Line(label, Curve(np.array(layers), np.array([statistics[name][layer].values[-1] for layer in layers])), style)
        for name, (label, style) in _SHARES.items()
    ]
    title = f"Codes at step {statistics['zero'][layers[0]].steps[-1]:,.0f}"
    lines = [line_of(run, _mean(statistics[name]), *look) for name, look in _SHARES.items()]
    return [
        Chart(title, "layer", "share of the codes", bars, y_limits=(0, 1), stacked=True),
        line_chart("Codes, mean of the layers", (run.x_label, "share of the codes"), lines),
    ]


def _by_layer(run: RecordedRun, name: str, layers: Layers) -> Chart | None:
    count, lines = len(layers), []
    named = np.linspace(0, count - 1, count if count <= _MOST_LAYERS_NAMED else 5).round()
    for index, (layer, curve) in enumerate(layers.items()):
        style = Style(mpl.colors.to_hex(mpl.colormaps["viridis"](0.85 * layer / max(*layers, 1))))
        thinned = curve.thinned(max(_POINT_BUDGET // count, _LEAST_POINTS))
        line = line_of(run, Curve(thinned.steps, thinned.values), f"layer {layer}", style)
        lines.append(replace(line, in_legend=index in named))
    return _chart(run, name, lines)
