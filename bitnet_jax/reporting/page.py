"""report.html: one file, with no script and nothing to fetch."""

import itertools
import json
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from bitnet_jax.reporting import panels
from bitnet_jax.reporting.charts import Chart, Sections, Style, Table
from bitnet_jax.reporting.drawing import inline_svg
from bitnet_jax.reporting.history import RecordedRun, number
from bitnet_jax.reporting.markup import escape, html_table
from bitnet_jax.reporting.ternary import ternary_statistics

FORMAT_VERSION = 1
GENERATOR = '<meta name="generator" content="bitnet_jax report'

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
# Every rule is scoped, so that a notebook can show a chart too.
CHART_STYLE = """
.bitnet .charts{display:grid;grid-template-columns:repeat(auto-fill,minmax(min(400px,100%),1fr));gap:14px}
.bitnet figure{margin:0;padding:10px 12px;border:1px solid #8884;border-radius:8px;min-width:0;
background:#fff;color:#111}
.bitnet figcaption{font-weight:600;margin-bottom:6px;overflow-wrap:anywhere}
.bitnet small,.bitnet .note{font-size:12.5px;font-weight:400;opacity:.7}
.bitnet svg{display:block;width:100%;height:auto}
.bitnet .legend{display:flex;flex-wrap:wrap;gap:2px 14px;font-size:13px;margin-top:6px;overflow-wrap:anywhere}
.bitnet .legend i{display:inline-block;width:24px;margin:0 6px 3px 0}
"""
_PAGE_STYLE = """
body{font:14px/1.45 system-ui,sans-serif;max-width:1320px;margin:0 auto;padding:20px 24px 60px}
h1{font-size:24px;margin:0 0 12px;overflow-wrap:anywhere}
h2{font-size:18px;margin:28px 0 10px}
p.note{margin:5px 0 0}
.scroll{overflow-x:auto}
.charts+.scroll{margin-top:14px}
table{border-collapse:collapse;font-variant-numeric:tabular-nums}
th,td{padding:4px 20px 4px 0;text-align:left;border-bottom:1px solid #8884;vertical-align:top}
td{max-width:28em;overflow-wrap:break-word}
pre{margin:0;padding:10px 12px;background:#8881;border-radius:8px;white-space:pre-wrap;overflow-wrap:anywhere}
pre.config{column-width:280px}
details{margin:8px 0}
summary{cursor:pointer;padding:3px 0;overflow-wrap:anywhere}
.bitnet .legend.runs{position:sticky;top:0;z-index:1;margin-top:16px;padding:8px 0;background:#fff;
border-bottom:1px solid #8884;max-height:22vh;overflow-y:auto;cursor:default}
.bitnet:has(.runs span:is(:hover,:focus)) [id^=group]{opacity:.1}
"""
_POINTING = "body.bitnet:has(.runs span.k{0}:is(:hover,:focus)) [id^=group{0}-]{{opacity:1}}"


def run_sections(runs: Sequence[RecordedRun]) -> Sections:
    if not runs:
        return {}
    return {
        "Loss": [] if _are_rewarded(runs) else panels.losses(runs),
        "Further metrics": panels.further_metrics(runs),
        "Tasks": panels.tasks(runs),
        "Optimization and speed": panels.optimization(runs),
        "Ternary weights": ternary_statistics(runs),
    }


def run_tables(runs: Sequence[RecordedRun]) -> Sections:
    return {"Runs": [_overview(runs)], "Config": [_differences(runs)]} if runs else {}


def render(title: str, runs: Sequence[RecordedRun], lead: Sections | None = None) -> str:
    """`lead` opens the page. With one, the table of runs moves below the charts."""
    groups, tables = panels.groups_of(runs), {name: items_html(items) for name, items in run_tables(runs).items()}
    opening = _headed({name: items_html(items) for name, items in lead.items()}) if lead else tables.pop("Runs")
    key = _legend(((group, Style.at(at), f"k{at}") for group, at in groups.items()), "runs") * (len(runs) > 1)
    if len(groups) < len(runs):
        key += f'<p class="note">In these charts {escape(panels.BAND_NOTE)}.</p>'
    charts = _headed({name: items_html(items) for name, items in run_sections(runs).items()})
    texts = {
        "Runs": tables.get("Runs", ""),
        "Samples": _samples(runs),
        "Config": tables.get("Config", "") + _configs(runs),
    }
    body = f"{opening}\n<div>{key}{charts or '<p>No metrics have been logged yet.</p>'}</div>{_headed(texts)}"
    return document(title, body, "".join(map(_POINTING.format, groups.values())))


def document(title: str, body: str, style: str = "") -> str:
    return (
        f'<!doctype html>\n<html lang="en"><head><meta charset="utf-8">{GENERATOR} {FORMAT_VERSION}">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        f'<meta name="viewport" content="width=device-width,initial-scale=1"><title>{escape(title)}</title>'
        f"<style>{CHART_STYLE}{_PAGE_STYLE}{style}</style></head>\n"
        f'<body class="bitnet"><h1>{escape(title)}</h1>{body}</body></html>\n'
    )


def items_html(items: Iterable[Chart | Table | None]) -> str:
    """Neighbouring charts share a grid."""
    parts = []
    for kind, alike in itertools.groupby(filter(None, items), type):
        html = "".join(
            _chart(each) if isinstance(each, Chart) else html_table(each.cells, each.notes) for each in alike
        )
        parts.append(f'<div class="charts">{html}</div>' if kind is Chart else html)
    return "".join(parts)


def _chart(chart: Chart) -> str:
    """The page has one legend for all the lines that stand for groups of runs."""
    entries = [(line.label, line.style, "") for line in chart.lines if line.in_legend and line.group is None]
    return _figure(chart.title, inline_svg(chart) + _legend(entry for entry in entries if entry[0]), chart.note)


def _figure(title: str, body: str, note: str) -> str:
    aside = f" <small>{escape(note)}</small>" if note else ""
    return f"<figure><figcaption>{escape(title)}{aside}</figcaption>{body}</figure>"


def _legend(entries: Iterable[tuple[str, Style, str]], kind: str = "") -> str:
    """Each entry is a label, a style, and a class if it can be pointed at."""
    items = "".join(
        (f'<span class="{name}" tabindex="0">' if name else "<span>")
        + f'<i style="border-top:4px {style.dashes} {style.colour}"></i>{escape(label)}</span>'
        for label, style, name in entries
    )
    return items and f'<div class="legend {kind}">{items}</div>'


def _are_rewarded(runs: Sequence[RecordedRun]) -> bool:
    """GRPO's training loss stays near 0, however well the run goes."""
    return all("reward" in run.curves for run in runs)


def _headed(sections: dict[str, str]) -> str:
    return "".join(f"<h2>{name}</h2>" * bool(name) + f"{html}\n" for name, html in sections.items() if html)


def _overview(runs: Sequence[RecordedRun]) -> Table:
    header = ["run", "status", "step", "parameters", "final loss", "best loss", "at step", "best bits/byte", "tokens/s"]
    setups = dict.fromkeys(_setup(run.summary) for run in runs if run.summary)
    branches = [
        f"{run.name} is a branch from {run.settings.get('run.branch_from')}, and its curves begin there."
        for run in runs
        if run.first_step
    ]
    meaning = "A loss is minus the validation reward." if _are_rewarded(runs) else "Losses are on the validation text."
    return Table("Runs", [header, *map(_overview_row, runs)], [meaning, *branches, *setups])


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
        _figure(
            run.name,
            f"<pre>\n{escape(run.sample.get('text', ''))}</pre>",
            f"at step {_formatted(run.sample.get('step'), ',.0f')}",
        )
        for run in runs
        if run.sample
    ]
    return f'<div class="charts">{"".join(cards)}</div>' if len(cards) > 1 else "".join(cards)


def _configs(runs: Sequence[RecordedRun]) -> str:
    opened = " open" * (len(runs) == 1)
    return "".join(
        f"<details{opened}><summary>{escape(run.name)}: config.yaml</summary>"
        f'<pre class="config">{escape(run.config_text)}</pre></details>'
        for run in runs
    )


def _differences(runs: Sequence[RecordedRun]) -> Table | None:
    def shown(run: RecordedRun, key: str) -> str:
        value = run.settings.get(key, "-")
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

    every_key = dict.fromkeys(key for run in runs for key in run.settings if key != "run.dir")
    keys = [key for key in every_key if len({shown(run, key) for run in runs}) > 1]
    rows = [[run.name, *(shown(run, key) for key in keys)] for run in runs]
    return Table("Settings", [["run", *keys], *rows], ["Only the settings that differ."]) if keys else None
