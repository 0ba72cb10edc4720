"""The charts of losses, optimization and speed, for one run or several."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from bitnet_jax.reporting.charts import Chart, Line, Style, line_chart
from bitnet_jax.reporting.history import Curve, RecordedRun

Charts = list[Chart | None]

BAND_NOTE = "a band is the seeds' mean ± standard deviation"
_LEAST_POINTS_TO_ZOOM = 3
_ELEMENT = re.compile(r"(metrics/.*)/\d+")
_USUAL = re.compile(
    r"step|loss|learning_rate|grad_norm|loss_scale|skipped_updates|tokens_seen|mfu|peak_memory_bytes|weight_bytes_read"
    r"|(tokens|model_flops)_per_second|(step_time|data_wait|weight_wait)\w*_ms|(ternary|task)/.*"
    r"|val_(loss|bits_per_byte|tokens|reference_chosen_nll)(/.*)?"
)
_FURTHER = {
    "val_accuracy": ("Validation pairs ranked right", "share of pairs"),
    "val_chosen_reward": ("Chosen answers: beta × log-probability gained", "reward (nats)"),
    "val_rejected_reward": ("Rejected answers: beta × log-probability gained", "reward (nats)"),
    "val_chosen_nll": ("Chosen answers: NLL a token", "NLL (nats per token)"),
    "val_reward": ("Validation reward", "mean reward"),
    "reward": ("Training reward", "mean reward"),
    "tied_groups": ("Groups whose rewards are all equal", "share of groups"),
    "answer_tokens": ("Tokens in an answer", "mean length (tokens)"),
    "cut_off": ("Answers cut off", "share of answers"),
    "accuracy": ("Training pairs ranked right", "share of pairs"),
    "losses/feed_forward/balance": ("Balance loss", "balance loss"),
    "metrics/feed_forward/busiest_load": ("Load of a layer's busiest expert", "share of the routing"),
    "metrics/feed_forward/load": ("Each expert's load, averaged over the layers", "share of the routing"),
}


def groups_of(runs: Sequence[RecordedRun]) -> dict[str, int]:
    """Each group's place in the palette."""
    return {run.group: run.colour for run in runs}


def line_of(run: RecordedRun, curve: Curve, label: str, style: Style, best: Any = None) -> Line:
    """With the steps in the run's unit."""
    scaled = replace(curve, steps=curve.steps * run.x_per_step)
    return Line(
        label, scaled, style, None, best and (best[0] * run.x_per_step, best[1]), run.first_step * run.x_per_step
    )


def group_lines(runs: Sequence[RecordedRun], key: str) -> list[Line]:
    """A group's seeds become their mean with a band. A seed that has other steps, as after diverging, is dotted."""
    lines = []
    for group, colour in groups_of(runs).items():
        seeds = [run for run in runs if run.group == group and key in run.curves]
        own = [
            replace(line_of(run, run.curves[key], group, Style.at(colour), run.best.get(key)), group=colour)
            for run in seeds
        ]
        if not own:
            continue
        longest = max(own, key=lambda line: (np.isfinite(line.curve.values).sum(), line.curve.steps[-1]))
        is_whole = [_has_steps_of(line.curve, longest.curve) for line in own]
        values = np.array([line.curve.values for line, whole in zip(own, is_whole, strict=True) if whole])
        if len(values) > 1:
            mean, deviation = values.mean(0), values.std(0, ddof=1)
            curve = Curve(longest.curve.steps, mean, mean - deviation, mean + deviation)
            longest = replace(longest, curve=curve, best=longest.best and curve.lowest())
        elif len(runs) > 1:  # Among several runs, a band only ever means seeds.
            longest = replace(longest, curve=Curve(longest.curve.steps, longest.curve.values))
        lines.append(longest)
        for line in (line for line, whole in zip(own, is_whole, strict=True) if not whole):
            curve, style = Curve(line.curve.steps, line.curve.values), line.style._replace(dashes="dotted")
            lines.append(replace(line, curve=curve, style=style, best=None, in_legend=False))
    return lines


def _has_steps_of(curve: Curve, other: Curve) -> bool:
    return np.array_equal(curve.steps, other.steps) and np.array_equal(np.isnan(curve.values), np.isnan(other.values))


def metric_chart(runs: Sequence[RecordedRun], key: str, title: str, y_label: str, **options: Any) -> Chart | None:
    return line_chart(title, (runs[0].x_label, y_label), group_lines(runs, key), **options)


def _lines_of_one(run: RecordedRun, labels: dict[str, str]) -> list[Line]:
    return [
        line_of(run, run.curves[key], label, Style.at(index), run.best.get(key))
        for index, (key, label) in enumerate(labels.items())
        if key in run.curves
    ]


def single_run_losses(run: RecordedRun, last_step: float = 0) -> Charts:
    """Training and validation loss together. The steps go on to `last_step`, if that is later."""
    lines, best = _lines_of_one(run, {"loss": "training", "val_loss": "validation"}), run.best.get("val_loss")
    note = f"○ is the best: {best[1]:.4f} at step {best[0]:,.0f}" if best else ""
    return _loss_charts("Loss", (run.x_label, f"loss{_unit([run])}"), lines, note, last_step)


def _unit(runs: Sequence[RecordedRun]) -> str:
    return " (nats per token)" * all(run.settings.get("train.objective", "next_token") == "next_token" for run in runs)


def losses(runs: Sequence[RecordedRun]) -> Charts:
    validation, kinds = f"validation loss{_unit(runs)}", {}
    if len(runs) > 1:
        kinds = {"val_loss": ("Validation loss", validation), "loss": ("Training loss", f"training loss{_unit(runs)}")}
    kinds["val_bits_per_byte"] = "Validation bits per byte", "validation loss (bits per byte)"
    for key in (key for run in runs for key in run.curves if key.startswith("val_loss/")):
        kinds[key] = f"Validation loss on {key.partition('/')[2]}", validation
    charts = single_run_losses(runs[0]) if len(runs) == 1 else []
    for key, (title, y_label) in kinds.items():
        lines = group_lines(runs, key)
        charts += _loss_charts(
            title, (runs[0].x_label, y_label), lines, "○ is the best" * any(each.best for each in lines)
        )
    return charts


def tasks(runs: Sequence[RecordedRun]) -> Charts:
    keys = dict.fromkeys(key for run in runs for key in run.curves if key.startswith("task/"))
    names = {key: key.removeprefix("task/").rsplit("/", 1) for key in keys}
    return [metric_chart(runs, key, ": ".join(name), name[-1]) for key, name in names.items()]


def further_metrics(runs: Sequence[RecordedRun]) -> Charts:
    """Whatever an objective returned or a block sowed. One without a title here goes by its key."""
    keys = dict.fromkeys(key for run in runs for key in run.curves if not _USUAL.fullmatch(key))
    # A single run draws the elements of an array together.
    arrays = {key: found[1] for key in keys if len(runs) == 1 and (found := _ELEMENT.fullmatch(key))}
    shown = [key for key in dict.fromkeys([*_FURTHER, *keys]) if key not in arrays]
    charts = [metric_chart(runs, key, *_FURTHER.get(key, (key, key))) for key in shown]
    for array in dict.fromkeys(arrays.values()):
        indices = {key: key.rpartition("/")[2] for key in arrays if arrays[key] == array}
        lines = _lines_of_one(runs[0], dict(sorted(indices.items(), key=lambda item: int(item[1]))))
        are_distinct = len({line.style for line in lines}) == len(lines)
        title, y_label = _FURTHER.get(array, (array, array))
        charts.append(
            line_chart(title, (runs[0].x_label, y_label), [replace(each, in_legend=are_distinct) for each in lines])
        )
    return charts


def optimization(runs: Sequence[RecordedRun]) -> Charts:
    charts = [
        metric_chart(runs, "learning_rate", "Learning rate", "learning rate", from_zero=True),
        metric_chart(runs, "grad_norm", "Gradient norm", "gradient's L2 norm", from_zero=True, may_be_logarithmic=True),
        metric_chart(runs, "tokens_per_second", "Tokens per second", "speed (tokens/s)", from_zero=True),
    ]
    # The first row may include compiling.
    times = [run.curves["step_time_ms"].values[1:] for run in runs if "step_time_ms" in run.curves]
    ceiling = 2 * max((np.nan_to_num(values).max(initial=0) for values in times), default=0) or math.inf
    labels = {"step_time_ms": "step time", "data_wait_time_ms": "data wait", "weight_wait_time_ms": "weight wait"}
    if len(runs) == 1:
        lines, names = _lines_of_one(runs[0], labels), (runs[0].x_label, "time (ms)")
        charts.append(line_chart("Step time and data wait", names, lines, from_zero=True, ceiling=ceiling))
    else:
        for key, label in labels.items():
            charts.append(metric_chart(runs, key, label.capitalize(), f"{label} (ms)", from_zero=True, ceiling=ceiling))
    if any((run.curves["skipped_updates"].values > 0).any() for run in runs if "skipped_updates" in run.curves):
        charts.append(metric_chart(runs, "skipped_updates", "Skipped updates so far", "updates", from_zero=True))
    return charts


def _loss_charts(title: str, labels: tuple[str, str], lines: list[Line], note: str, last: float = 0) -> Charts:
    """The first steps' steep fall hides the differences that matter, so the later steps get a chart of their own."""
    if not lines:
        return []
    first, end = min(line.start for line in lines), max(float(line.curve.steps.max()) for line in lines)
    middle = (first + end) / 2
    charts = [line_chart(title, labels, lines, note=note, ceiling=_ceiling(lines), span=(first, max(end, last)))]
    late = [line.since(middle) for line in lines]
    if max(len(line.curve.steps) for line in late) >= _LEAST_POINTS_TO_ZOOM:
        charts.append(line_chart(f"{title}, second half", labels, late, ceiling=_ceiling(late), span=(middle, end)))
    return charts


def _ceiling(lines: Sequence[Line]) -> float:
    """The top of a loss chart: 1.5 times the highest first value, ignoring runs that had already blown up."""
    starts = [float(finite[0]) for line in lines if len(finite := line.curve.values[np.isfinite(line.curve.values)])]
    if not starts or any((line.curve.values <= 0).any() for line in lines):  # GRPO's losses may have either sign.
        return math.inf
    is_one_run = all(line.group is None for line in lines)  # Its first validation may come after a steep fall.
    return 1.5 * max(start for start in starts if is_one_run or start <= 4 * min(starts))
