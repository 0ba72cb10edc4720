"""report.html: one file, with no script and nothing to fetch."""

import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from bitnet_jax.reporting import panels
from bitnet_jax.reporting.charts import figure, legend
from bitnet_jax.reporting.history import RecordedRun, number
from bitnet_jax.reporting.markup import escape, html_table
from bitnet_jax.reporting.style import CHART_STYLE, PAGE_STYLE, distinct_colour, pointing_style
from bitnet_jax.reporting.ternary import ternary_statistics

FORMAT_VERSION = 1
GENERATOR = '<meta name="generator" content="bitnet_jax report'

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


def render(title: str, runs: Sequence[RecordedRun], lead: str = "") -> str:
    """`lead` is HTML that opens the page. With one, the table of runs moves below the charts."""
    groups, overview = panels.groups_of(runs), _overview(runs) if runs else ""
    entries = [(group, distinct_colour(index)) for index, group in enumerate(groups)]
    charts = {
        "Loss": ""
        if _are_rewarded(runs)
        else panels.losses(runs) or '<p class="note">No metrics have been logged yet.</p>',
        "Further metrics": panels.further_metrics(runs),
        "Tasks": panels.tasks(runs),
        "Optimization and speed": panels.optimization(runs),
        "Ternary weights": ternary_statistics(runs),
    }
    texts = {"Runs": overview if lead else "", "Samples": _samples(runs), "Config": _configs(runs)}
    key = legend(entries, pointable=True) if len(runs) > 1 else ""
    body = f"{lead or overview}\n<div>{key}{_sections(charts)}</div>{_sections(texts)}"
    return document(title, body, pointing_style(len(groups)))


def document(title: str, body: str, style: str = "") -> str:
    return (
        f'<!doctype html>\n<html lang="en"><head><meta charset="utf-8">{GENERATOR} {FORMAT_VERSION}">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        f'<meta name="viewport" content="width=device-width,initial-scale=1"><title>{escape(title)}</title>'
        f"<style>{CHART_STYLE}{PAGE_STYLE}{style}</style></head>\n"
        f'<body class="bitnet"><h1>{escape(title)}</h1>{body}</body></html>\n'
    )


def _are_rewarded(runs: Sequence[RecordedRun]) -> bool:
    """GRPO's training loss stays near 0, however well the run goes."""
    return bool(runs) and all("reward" in run.curves for run in runs)


def _sections(sections: dict[str, str]) -> str:
    return "".join(f"<h2>{heading}</h2>{content}\n" for heading, content in sections.items() if content)


def _overview(runs: Sequence[RecordedRun]) -> str:
    header = ["run", "status", "step", "parameters", "final loss", "best loss", "at step", "best bits/byte", "tokens/s"]
    setups = dict.fromkeys(_setup(run.summary) for run in runs if run.summary)
    branches = [
        f"{run.name} is a branch from {run.settings.get('run.branch_from')}, and its curves begin there."
        for run in runs
        if run.first_step
    ]
    meaning = "A loss is minus the validation reward." if _are_rewarded(runs) else "Losses are on the validation text."
    return html_table([header, *map(_overview_row, runs)], [meaning, *branches, *setups])


def _overview_row(run: RecordedRun) -> list[str]:
    def last(key: str) -> float:
        return float(run.curves[key].values[-1]) if key in run.curves else math.nan

    best_step, best_loss = run.best.get("val_loss") or (math.nan, math.nan)
    speeds = run.curves["tokens_per_second"].values if "tokens_per_second" in run.curves else np.array([])
    speeds = speeds[np.isfinite(speeds)]
    return [
        run.name,
        str(run.summary.get("status", "unfinished")).replace("_", " "),
        _formatted(run.summary.get("step", last("step")), ",.0f"),
        _formatted(run.summary.get("parameters"), ",.0f"),
        _formatted(None if run.summary.get("status") == "diverged" else last("val_loss"), ".4f"),
        _formatted(best_loss, ".4f"),
        _formatted(best_step, ",.0f"),
        _formatted((run.best.get("val_bits_per_byte") or (0, None))[1], ".4f"),
        _formatted(float(np.median(speeds)) if len(speeds) else None, ",.0f"),
    ]


def _formatted(value: Any, spec: str) -> str:
    if math.isnan(number(value)):
        return "-"
    return format(value, ".4g" if spec == ".4f" and abs(value) >= 1e4 else spec)


def _setup(summary: dict[str, Any]) -> str:
    devices = summary.get("devices") or ["unknown"]
    paths = ", ".join(f"{key} {summary[key]}" for key in ("precision", "matmul", "attention") if key in summary)
    return f"{len(devices)} × {str(devices[0]).partition(' ')[2] or devices[0]}; {paths}."


def _samples(runs: Sequence[RecordedRun]) -> str:
    # A parser drops one line break after <pre>, which must not be the sample's own.
    cards = [
        figure(
            run.name,
            f"<pre>\n{escape(run.sample.get('text', ''))}</pre>",
            note=f"at step {_formatted(run.sample.get('step'), ',.0f')}",
        )
        for run in runs
        if run.sample
    ]
    return cards[0] if len(cards) == 1 else panels.grid(cards)


def _configs(runs: Sequence[RecordedRun]) -> str:
    opened = " open" * (len(runs) == 1)
    return _differences(runs) + "".join(
        f"<details{opened}><summary>{escape(run.name)}: config.yaml</summary>"
        f'<pre class="config">{escape(run.config_text)}</pre></details>'
        for run in runs
    )


def _differences(runs: Sequence[RecordedRun]) -> str:
    def shown(run: RecordedRun, key: str) -> str:
        value = run.settings.get(key, "-")
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

    every_key = dict.fromkeys(key for run in runs for key in run.settings if key != "run.dir")
    keys = [key for key in every_key if len({shown(run, key) for run in runs}) > 1]
    rows = [[run.name, *(shown(run, key) for key in keys)] for run in runs]
    return html_table([["run", *keys], *rows], ["Only the settings that differ."]) if keys else ""
