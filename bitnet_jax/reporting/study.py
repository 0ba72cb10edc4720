"""An ablation's own charts and tables, from the content of its results.json."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from bitnet_jax.reporting.charts import COLOURS, Chart, Line, Sections, Style, Table
from bitnet_jax.reporting.history import Curve
from bitnet_jax.reporting.panels import BAND_NOTE

FORMAT_VERSION = 1
RESULTS_FILE = "results.json"
METRICS = {"val_loss": "validation loss", "val_bits_per_byte": "validation bits per byte"}
COSTS = {"flops": "training FLOPs", "packed_bytes": "packed bytes"}
_COST_LABELS = {"flops": "training compute (FLOPs)", "packed_bytes": "file size, tables included (bytes)"}
_LOGARITHMIC_RATIO = 3.5
_MOST_TICKS = 7

Row = dict[str, Any]


def arm_colours(results: Row) -> dict[str, int]:
    """An arm has its series' colour, and among several sizes its own dashes."""
    arms = results["arms"]
    series = [*dict.fromkeys(arm["series"] for arm in arms)]
    if not (results["fits"] and 1 < len(series) <= len(COLOURS)):
        return {arm["arm"]: index for index, arm in enumerate(arms)}
    turns = {name: itertools.count(index, len(COLOURS)) for index, name in enumerate(series)}
    return {arm["arm"]: next(turns[arm["series"]]) for arm in arms}


def study_sections(results: Row) -> Sections:
    tables = {table["title"]: Table(**table) for table in results["tables"]}
    costs = COSTS if results["fits"] else ()
    return {
        "": [tables.get("Arms")],
        "Sweeps": [*_grid_charts(results), *_tuning_charts(results), tables.get("Tuning")],
        "Scaling": [*(_scaling_chart(results, cost) for cost in costs), tables.get("Power laws")],
    }


def _loss(results: Row) -> tuple[str, str, str]:
    """Which loss is compared, its name in a title, and its axis's label."""
    compared, metric = (results["arms"][0][key] for key in ("compared", "metric"))
    unit = " (bits per byte)" if metric != "val_loss" else " (nats per token)" * results["is_next_token"]
    return compared, f"{compared.capitalize()} {METRICS[metric]}", f"validation loss{unit}"


def _curve(x: Sequence[float], rows: Sequence[Row], compared: str) -> Curve:
    """In the order of x. A row without a score is NaN."""
    order = np.argsort(x, kind="stable")
    mean = np.array([row[f"{compared}_mean"] for row in rows], float)[order]
    deviation = np.nan_to_num(np.array([row[f"{compared}_deviation"] for row in rows], float))[order]
    band = (mean - deviation, mean + deviation) if deviation.any() else ()
    return Curve(np.array(x, float)[order], mean, *band)


def _scaling_chart(results: Row, cost: str) -> Chart | None:
    (compared, name, y_label), lines = _loss(results), []
    arms, colours = {arm["arm"]: arm for arm in results["arms"]}, arm_colours(results)
    fits = [fit for fit in results["fits"] if fit["cost"] == cost]
    for index, fit in enumerate(fits):
        own = [arm for arm in arms.values() if arm["series"] == fit["series"]]
        style = Style.at(colours[own[0]["arm"]] if len(fits) <= len(COLOURS) else index)
        fitted = [arms[arm] for arm in fit["fitted_arms"]]
        others = [arms[arm] for arm in fit["other_arms"]]
        for rows, is_fitted in ((fitted, True), (others, False)):
            if rows:
                curve = _curve([row[cost] for row in rows], rows, compared)
                lines.append(Line(fit["series"], curve, style, in_legend=is_fitted, joined=is_fitted, marked=True))
        if law := fit["law"]:
            ends = np.array([law["low"], law["high"]])
            curve = Curve(ends, law["coefficient"] * ends ** law["exponent"])
            lines.append(Line(fit["series"], curve, style._replace(dashes="dotted"), in_legend=False))
    notes = {
        BAND_NOTE: any(line.curve.low is not None for line in lines),
        "a dotted line is the power law": any(fit["law"] for fit in fits),
        "a point off its line isn't fitted": not all(line.joined for line in lines),
    }
    is_positive = all((line.curve.values > 0).all() for line in lines)
    title, note = f"{name} against {COSTS[cost]}", "; ".join(filter(notes.get, notes))
    return Chart(title, _COST_LABELS[cost], y_label, lines, note, log_x=True, log_y=is_positive) if lines else None


def _grid_charts(results: Row) -> list[Chart]:
    """For each key of a `grid`, a line for each combination of the other keys."""
    keys, charts = results["grid"], []
    for key in keys:
        lines: dict[str, list[Row]] = {}
        for arm in results["arms"]:
            others = [f"{other}={arm[other]}" for other in keys if other != key]
            lines.setdefault(" ".join(filter(None, [*others, arm["size"]])), []).append(arm)
        charts.append(_sweep_chart(results, key, [(*pair, index) for index, pair in enumerate(lines.items())]))
    return charts


def _tuning_charts(results: Row) -> list[Chart]:
    """For each tuned key, a line for each arm, through the best cell of the grid that has that key."""
    rows, colours = results["tuning"], arm_colours(results)
    charts = []
    for key in dict.fromkeys(key for row in rows for key in row["swept"]):
        own = [row | {key: row["swept"][key]} for row in rows if key in row["swept"]]
        lines = [(arm, [row for row in own if row["arm"] == arm], colour) for arm, colour in colours.items()]
        charts.append(_sweep_chart(results, key, [line for line in lines if line[1]]))
    return charts


def _sweep_chart(results: Row, key: str, sweeps: list[tuple[str, list[Row], int]]) -> Chart:
    compared, name, y_label = _loss(results)
    values = [*dict.fromkeys(row[key] for _, rows, _ in sweeps for row in rows)]
    is_numeric = all(isinstance(value, int | float) and not isinstance(value, bool) for value in values)
    place = {value: value if is_numeric else index for index, value in enumerate(values)}
    lines = []
    for label, rows, colour in sweeps:
        curve = _curve([place[row[key]] for row in rows], rows, compared)
        lines.append(Line(label, curve, Style.at(colour), best=curve.lowest(), marked=True))
    log_x = is_numeric and 0 < _LOGARITHMIC_RATIO * min(values) <= max(values)
    has_ticks = not is_numeric or len(values) <= _MOST_TICKS
    ticks = [(at, f"{value:g}" if is_numeric else str(value)) for value, at in place.items()] * has_ticks
    notes = {
        "○ is the best": True,
        BAND_NOTE: any(line.curve.low is not None for line in lines),
        "× has no score": any(math.isnan(value) for line in lines for value in line.curve.values),
    }
    limits = (None, None) if is_numeric else (-0.5, len(values) - 0.5)
    note = "; ".join(filter(notes.get, notes))
    return Chart(f"{name} against {key}", key, y_label, lines, note, limits, log_x=log_x, x_ticks=ticks)
