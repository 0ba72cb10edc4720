"""The charts of losses, optimization and speed, for one run or several."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from bitnet_jax.reporting.charts import Line, legend, line_chart
from bitnet_jax.reporting.history import Curve, RecordedRun
from bitnet_jax.reporting.style import distinct_colour

_FIRST, _SECOND = distinct_colour(0), distinct_colour(1)
_LEAST_POINTS_TO_ZOOM = 3
_ELEMENT = re.compile(r"(metrics/.*)/\d+")
_USUAL = re.compile(
    r"step|loss|learning_rate|grad_norm|loss_scale|skipped_updates|tokens_seen|mfu|peak_memory_bytes|weight_bytes_read"
    r"|(tokens|model_flops)_per_second|(step_time|data_wait|weight_wait)\w*_ms|(ternary|task)/.*"
    r"|val_(loss|bits_per_byte|tokens|reference_chosen_nll)(/.*)?"
)


def grid(charts: Iterable[str], wide: bool = False) -> str:
    content = "".join(charts)
    return content and f'<div class="charts{" wide" * wide}">{content}</div>'


def groups_of(runs: Sequence[RecordedRun]) -> list[str]:
    return list(dict.fromkeys(run.group for run in runs))


def run_lines(runs: Sequence[RecordedRun], key: str, dashed: bool = False) -> list[Line]:
    groups = groups_of(runs)
    return [
        Line(run.name, run.curves[key], distinct_colour(group), dashed, group, run.best.get(key), run.first_step)
        for run in runs
        if key in run.curves
        for group in [groups.index(run.group)]
    ]


def single_run_loss_charts(
    curves: Mapping[str, Curve], best: tuple[float, float] | None, last_step: float = 0, first_step: float = 0
) -> list[str]:
    """One run's training and validation loss together. The steps go on to `last_step`, if that is later."""
    kinds = (("loss", "training", _FIRST, None), ("val_loss", "validation", _SECOND, best))
    lines = [
        Line(label, curves[key], colour, best=mark, first_step=first_step)
        for key, label, colour, mark in kinds
        if key in curves
    ]
    note = f"○ is the best: {best[1]:.4f} at step {best[0]:,.0f}" if best else ""
    return _loss_charts("Loss", lines, legend([(line.label, line.colour) for line in lines]), last_step, note)


def losses(runs: Sequence[RecordedRun]) -> str:
    if len(runs) == 1:
        charts = single_run_loss_charts(runs[0].curves, runs[0].best.get("val_loss"), first_step=runs[0].first_step)
    else:
        charts = _loss_charts("Validation loss", run_lines(runs, "val_loss"), note="○ is the best step")
        charts += _loss_charts("Training loss", run_lines(runs, "loss"))
    sources = dict.fromkeys(key for run in runs for key in run.curves if key.startswith("val_loss/"))
    titles = {"val_bits_per_byte": "Validation bits per byte"}
    titles |= {key: f"Validation loss on {key.partition('/')[2]}" for key in sources}
    for key, title in titles.items():
        charts += _loss_charts(title, run_lines(runs, key))
    return grid(charts, wide=True)


def tasks(runs: Sequence[RecordedRun]) -> str:
    keys = dict.fromkeys(key for run in runs for key in run.curves if key.startswith("task/"))
    titles = {key: ": ".join(key.removeprefix("task/").rsplit("/", 1)) for key in keys}
    return grid((line_chart(title, run_lines(runs, key)) for key, title in titles.items()), wide=True)


def further_metrics(runs: Sequence[RecordedRun]) -> str:
    """Whatever an objective returned or a block sowed. One without a title here goes by its key."""
    titles = {
        "val_accuracy": "Validation pairs ranked right",
        "val_chosen_reward": "Chosen answers: beta × log-probability gained",
        "val_rejected_reward": "Rejected answers: beta × log-probability gained",
        "val_chosen_nll": "Chosen answers: NLL a token",
        "val_reward": "Validation reward",
        "reward": "Training reward",
        "tied_groups": "Groups whose rewards are all equal",
        "answer_tokens": "Tokens in an answer",
        "cut_off": "Answers cut off",
        "accuracy": "Training pairs ranked right",
        "losses/feed_forward/balance": "Balance loss",
        "metrics/feed_forward/busiest_load": "Load of a layer's busiest expert",
        "metrics/feed_forward/load": "Each expert's load, averaged over the layers",
    }
    keys = dict.fromkeys(key for run in runs for key in run.curves if not _USUAL.fullmatch(key))
    # A single run draws the elements of an array together.
    arrays = {key: found[1] for key in keys if len(runs) == 1 and (found := _ELEMENT.fullmatch(key))}
    shown = [key for key in dict.fromkeys([*titles, *keys]) if key not in arrays]
    charts = [line_chart(titles.get(key, key), run_lines(runs, key)) for key in shown]
    for array in dict.fromkeys(arrays.values()):
        charts.append(
            _elements_chart(titles.get(array, array), runs[0], [key for key in arrays if arrays[key] == array])
        )
    return grid(charts, wide=True)


def _elements_chart(title: str, run: RecordedRun, keys: list[str]) -> str:
    by_index = sorted((int(key.rpartition("/")[2]), key) for key in keys)
    lines = [Line(str(at), run.curves[key], distinct_colour(at), first_step=run.first_step) for at, key in by_index]
    has_legend = len({line.colour for line in lines}) == len(lines)
    return line_chart(title, lines, key=legend([(line.label, line.colour) for line in lines]) * has_legend)


def optimization(runs: Sequence[RecordedRun]) -> str:
    charts = [
        line_chart("Learning rate", run_lines(runs, "learning_rate"), from_zero=True),
        line_chart("Gradient norm", run_lines(runs, "grad_norm"), from_zero=True, may_be_logarithmic=True),
        line_chart("Tokens per second", run_lines(runs, "tokens_per_second"), from_zero=True),
        _step_time(runs),
    ]
    skipped = run_lines(runs, "skipped_updates")
    if any((line.curve.values > 0).any() for line in skipped):
        charts.append(line_chart("Skipped updates so far", skipped, from_zero=True))
    return grid(charts, wide=True)


def _step_time(runs: Sequence[RecordedRun]) -> str:
    title = "Step time and data wait, in ms"
    times = run_lines(runs, "step_time_ms")
    # The first row may include compiling.
    ceiling = 2 * max((np.nan_to_num(line.curve.values[1:]).max(initial=0) for line in times), default=0)
    if len(runs) != 1:
        lines = [*times, *run_lines(runs, "data_wait_time_ms", dashed=True)]
        return line_chart(title, lines, note="the wait is dashed", from_zero=True, ceiling=ceiling or math.inf)
    kinds = [("step_time_ms", "step time", _FIRST), ("data_wait_time_ms", "data wait", _SECOND)]
    kinds.append(("weight_wait_time_ms", "weight wait", distinct_colour(2)))
    lines = [
        Line(label, runs[0].curves[key], colour, first_step=runs[0].first_step)
        for key, label, colour in kinds
        if key in runs[0].curves
    ]
    key = legend([(line.label, line.colour) for line in lines])
    return line_chart(title, lines, key=key, from_zero=True, ceiling=ceiling or math.inf)


def _loss_charts(title: str, lines: list[Line], key: str = "", last_step: float = 0, note: str = "") -> list[str]:
    """The first steps' steep fall hides the differences that matter, so the later steps get a chart of their own."""
    if not lines:
        return []
    first, end = min(line.first_step for line in lines), max(float(line.curve.steps.max()) for line in lines)
    middle = (first + end) / 2
    charts = [line_chart(title, lines, key=key, note=note, ceiling=_ceiling(lines), steps=(first, max(end, last_step)))]
    late = [line.since(middle) for line in lines]
    if max(len(line.curve.steps) for line in late) >= _LEAST_POINTS_TO_ZOOM:
        zoom = f"{title}, second half"
        charts.append(line_chart(zoom, late, key=key, ceiling=_ceiling(late), steps=(middle, end)))
    return charts


def _ceiling(lines: Sequence[Line]) -> float:
    """The top of a loss chart: 1.5 times the highest first value, ignoring runs that had already blown up."""
    starts = [float(finite[0]) for line in lines if len(finite := line.curve.values[np.isfinite(line.curve.values)])]
    if not starts or any((line.curve.values <= 0).any() for line in lines):  # GRPO's losses may have either sign.
        return math.inf
    is_one_run = all(line.group is None for line in lines)  # Its first validation may come after a steep fall.
    return 1.5 * max(start for start in starts if is_one_run or start <= 4 * min(starts))
