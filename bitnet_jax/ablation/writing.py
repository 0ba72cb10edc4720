"""The files that sum an ablation up."""

import csv
import dataclasses
import io
import logging
from typing import Any

from bitnet_jax.ablation.outcomes import Outcome
from bitnet_jax.ablation.results import UNITS, AblationResult, ArmResult
from bitnet_jax.ablation.scaling import COSTS, Fit
from bitnet_jax.reporting.history import read_run
from bitnet_jax.reporting.markup import html_table
from bitnet_jax.reporting.page import render
from bitnet_jax.reporting.panels import grid
from bitnet_jax.reporting.report import REPORT_FILE
from bitnet_jax.reporting.scatter import Mark, Scatter, log_log_chart
from bitnet_jax.reporting.style import distinct_colour
from bitnet_jax.runs.folder import RunFolder
from bitnet_jax.system.storage import Location

log = logging.getLogger(__name__)

CSV_VERSION = 1
JSON_VERSION = 1

_FORMULA_STARTS = ("=", "+", "-", "@")


def write_results(result: AblationResult) -> None:
    root, arms = Location.of(result.dir), result.arms.values()
    arm_rows, run_rows = (
        [_arm_row(result, arm) for arm in arms],
        [_run_row(arm, run) for arm in arms for run in arm.runs],
    )
    (root / "results.csv").write(_csv(arm_rows))
    (root / "runs.csv").write(_csv(run_rows))
    content = {"name": result.name, "baseline": result.baseline, "arms": arm_rows, "runs": run_rows}
    (root / "results.json").write_json(content | {"fits": [*map(_fit_record, result.fits)]}, JSON_VERSION)
    try:
        (root / REPORT_FILE).write(_report(result).encode())
    except Exception as error:
        log.warning("Couldn't write %s (%s). The runs and the CSV files are intact.", root / REPORT_FILE, error)


def _report(result: AblationResult) -> str:
    outcomes = [(run, Location(run.run_dir)) for arm in result.arms.values() for run in arm.runs]
    runs = [
        read_run(root, f"{run.arm}, seed {run.seed}", run.arm) for run, root in outcomes if RunFolder(root).is_run()
    ]
    lead, *fits = (html_table(*table) for table in result.tables())
    if fits:
        lead += f"<h2>Scaling</h2>{grid((_scaling_chart(result, cost) for cost in COSTS), wide=True)}{fits[0]}"
    return render(result.name, runs, lead)


def _scaling_chart(result: AblationResult, cost: str) -> str:
    def scatter(index: int, fit: Fit) -> Scatter:
        marks = [
            Mark(p.arm, getattr(p, cost), p.loss.mean, p.loss.deviation or 0, hollow=p.arm not in fit.fitted_arms)
            for p in fit.points
        ]
        if (law := fit.law) is None:
            return Scatter(f"{fit.series} (no fit)", distinct_colour(index), marks)
        line = [(end, law.loss(end)) for end in (law.low, law.high)]
        return Scatter(f"{fit.series} (exponent {law.exponent:.3f})", distinct_colour(index), marks, line)

    scatters = [scatter(*pair) for pair in enumerate(fit for fit in result.fits if fit.cost == cost)]
    marks = [mark for each in scatters for mark in each.marks]
    notes = {
        "log scales": True,
        "bars are ± the seeds' deviation": any(mark.error for mark in marks),
        "○ isn't fitted": any(mark.hollow for mark in marks),
    }
    title = f"{result.compare.capitalize()} {UNITS[result.metric]} against {COSTS[cost]}"
    return log_log_chart(title, COSTS[cost], scatters, "; ".join(filter(notes.get, notes)))


def _arm_row(result: AblationResult, arm: ArmResult) -> dict[str, Any]:
    return {
        "arm": arm.name,
        "seeds": len(arm.runs),
        "scored_seeds": arm.scored,
        "troubles": arm.troubles,
        "metric": result.metric,
        "final_mean": arm.final and arm.final.mean,
        "final_deviation": arm.final and arm.final.deviation,
        "best_mean": arm.best and arm.best.mean,
        "best_deviation": arm.best and arm.best.deviation,
        "compared": result.compare,
        "difference": arm.difference and arm.difference.mean,
        "difference_margin": arm.difference and arm.difference.margin,
        "pairs": arm.difference and arm.difference.pairs,
        "verdict": arm.verdict,
        "tokens_per_second": arm.tokens_per_second,
        "shared_machine": arm.shared_machine,
        "packed_bytes": arm.packed_bytes,
        "settings": " ".join(f"{key}={value}" for key, value in arm.settings.items()),
        "series": arm.series,
        "parameters": arm.parameters,
        "tokens": arm.tokens,
        "flops": arm.flops,
    }


def _run_row(arm: ArmResult, run: Outcome) -> dict[str, Any]:
    flops = run.tokens and run.tokens * arm.flops_per_token
    return dataclasses.asdict(run) | {"flops": flops, "parameters": arm.parameters, "packed_bytes": arm.packed_bytes}


def _fit_record(fit: Fit) -> dict[str, Any]:
    return {name: value for name, value in dataclasses.asdict(fit).items() if name != "points"}


def _csv(rows: list[dict[str, Any]]) -> bytes:
    text = io.StringIO()
    # Quoting all text keeps a `;` in a name from starting a cell, where that is the spreadsheet's separator.
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow([*rows[0], "format_version"])
    writer.writerows([*map(_as_text, row.values()), CSV_VERSION] for row in rows)
    return text.getvalue().encode(errors="replace")


def _as_text(value: Any) -> Any:
    """A leading apostrophe tells a spreadsheet that what follows is no formula."""
    is_risky = isinstance(value, str) and (value.lstrip().startswith(_FORMULA_STARTS) or value[:1] in ("\t", "\r"))
    return f"'{value}" if is_risky else value
