"""The files that sum an ablation up."""

import csv
import dataclasses
import io
import logging
from typing import Any

from bitnet_jax.ablation.results import AblationResult, ArmResult
from bitnet_jax.reporting.page import render
from bitnet_jax.reporting.recorded import read_run
from bitnet_jax.reporting.report import REPORT_FILE
from bitnet_jax.runs.folder import RunFolder
from bitnet_jax.system.storage import Location

log = logging.getLogger(__name__)

CSV_VERSION = 1

_FORMULA_STARTS = ("=", "+", "-", "@")


def write_results(result: AblationResult) -> None:
    root, arms = Location.of(result.dir), result.arms.values()
    (root / "results.csv").write(_csv([_arm_row(result, arm) for arm in arms]))
    (root / "runs.csv").write(_csv([dataclasses.asdict(run) for arm in arms for run in arm.runs]))
    try:
        (root / REPORT_FILE).write(_report(result).encode())
    except Exception as error:
        log.warning("Couldn't write %s (%s). The runs and the CSV files are intact.", root / REPORT_FILE, error)


def _report(result: AblationResult) -> str:
    outcomes = [(run, Location(run.run_dir)) for arm in result.arms.values() for run in arm.runs]
    runs = [
        read_run(root, f"{run.arm}, seed {run.seed}", run.arm) for run, root in outcomes if RunFolder(root).is_run()
    ]
    return render(result.name, runs, lead=result._repr_html_())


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
    }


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
