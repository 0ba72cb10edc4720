"""The charts of the quantized layers: their codes, scales, flips and rounding errors, and their inputs' outliers."""

import dataclasses
import re
from collections.abc import Sequence

import numpy as np

from bitnet_jax.reporting.charts import Line, legend, line_chart, stacked_bars
from bitnet_jax.reporting.history import Curve, RecordedRun
from bitnet_jax.reporting.markup import escape
from bitnet_jax.reporting.panels import grid, run_lines
from bitnet_jax.reporting.style import ramp_colour

_KEY = re.compile(r"ternary/(\w+)/([0-9]+)")
_SHARES = {"negative": ("below 0", "#d6334a"), "zero": ("0", "#7b8494"), "positive": ("above 0", "#2f6fde")}
_TITLES = {
    "zero": "Share of zeros",
    "scale": "Scale",
    "flip_rate": "Flip rate",
    "rounding_error": "Relative rounding error",
    "activation_outliers": "Activation outliers (peak / RMS)",
}
_MOST_LAYERS_NAMED = 8
# Points for one statistic, over all the layers of all the runs. It bounds the size of the file.
_POINT_BUDGET, _LEAST_POINTS = 20_000, 20

Layers = dict[int, Curve]


def ternary_statistics(runs: Sequence[RecordedRun]) -> str:
    found = [(run, statistics) for run in runs if (statistics := _by_statistic(run))]
    if not found:
        return ""
    if len(runs) == 1:
        return _layer_charts(found[0][1], _POINT_BUDGET, runs[0].first_step)
    means = [
        dataclasses.replace(run, curves={name: _mean(layers) for name, layers in _by_statistic(run).items()})
        for run in runs
    ]
    overview = grid(
        _chart(f"{title}, mean of the layers", name, run_lines(means, name))
        for name, title in _TITLES.items()
        if any(name in run.curves for run in means)
    )
    return overview + "".join(
        f"<details><summary>{escape(run.name)}, layer by layer</summary>"
        f"{_layer_charts(statistics, _POINT_BUDGET // len(found), run.first_step)}</details>"
        for run, statistics in found
    )


def _by_statistic(run: RecordedRun) -> dict[str, Layers]:
    found: dict[str, Layers] = {}
    for key, curve in run.curves.items():
        if match := _KEY.fullmatch(key):
            found.setdefault(match[1], {})[int(match[2])] = curve
    return {name: dict(sorted(layers.items())) for name, layers in found.items()}


def _mean(layers: Layers) -> Curve:
    steps = next(iter(layers.values())).steps
    return Curve(steps, np.mean([np.interp(steps, curve.steps, curve.values) for curve in layers.values()], axis=0))


def _chart(title: str, name: str, lines: list[Line], key: str = "") -> str:
    is_rate = name == "flip_rate"
    return line_chart(title, lines, key=key, from_zero=is_rate, may_be_logarithmic=name != "zero")


def _layer_charts(statistics: dict[str, Layers], budget: int, first_step: int) -> str:
    charts = []
    if _SHARES.keys() <= statistics.keys():
        zeros = statistics["zero"]
        shared = [layer for layer in zeros if all(layer in statistics[name] for name in _SHARES)]
        parts = [
            (label, colour, [float(statistics[name][layer].values[-1]) for layer in shared])
            for name, (label, colour) in _SHARES.items()
        ]
        if shared:
            charts.append(stacked_bars(f"Codes at step {zeros[shared[0]].steps[-1]:,.0f}", shared, parts))
        lines = [
            Line(label, _mean(statistics[name]), colour, first_step=first_step)
            for name, (label, colour) in _SHARES.items()
        ]
        charts.append(line_chart("Codes, mean of the layers", lines, key=legend(list(_SHARES.values()))))
    for name, title in _TITLES.items():
        if layers := statistics.get(name):
            points, deepest = max(budget // len(layers), _LEAST_POINTS), max(*layers, 1)
            lines = [
                Line(f"layer {layer}", curve.thinned(points), ramp_colour(layer / deepest), first_step=first_step)
                for layer, curve in layers.items()
            ]
            charts.append(_chart(title, name, lines, _layer_legend(lines)))
    return grid(charts)


def _layer_legend(lines: list[Line]) -> str:
    picked = np.linspace(0, len(lines) - 1, len(lines) if len(lines) <= _MOST_LAYERS_NAMED else 5).round()
    return legend([(lines[int(index)].label, lines[int(index)].colour) for index in picked])
