"""The files that sum an ablation up."""

import dataclasses
import json
import logging
from typing import Any

from bitnet_jax.ablation.outcomes import Outcome
from bitnet_jax.ablation.results import AblationResult, ArmResult, CellResult
from bitnet_jax.ablation.scaling import Fit
from bitnet_jax.reporting import study
from bitnet_jax.reporting.markup import csv_table
from bitnet_jax.reporting.report import REPORT_FILE, write_report
from bitnet_jax.system.storage import Location

log = logging.getLogger(__name__)

CSV_VERSION = 1


def write_results(result: AblationResult) -> None:
    root, arms = Location.of(result.dir), result.arms.values()
    arm_rows = [_arm_row(result, arm) for arm in arms]
    run_rows = [_run_row(arm, run) for arm in arms for run in arm.runs]
    tuning_rows = [_tuning_row(result, cell) for cell in result.tuning]
    for name, rows in {"results": arm_rows, "runs": run_rows, "tuning": tuning_rows}.items():
        if rows:
            (root / f"{name}.csv").write(
                csv_table([[*rows[0], "format_version"], *([*row.values(), CSV_VERSION] for row in rows)])
            )
    content = {
        **{"name": result.name, "baseline": result.baseline, "arms": arm_rows, "runs": run_rows},
        "fits": [*map(_fit_record, result.fits)],
        "tuning": [row | {"swept": _plain(cell.swept)} for row, cell in zip(tuning_rows, result.tuning, strict=True)],
        "grid": result.grid,
        "is_next_token": result.is_next_token,
        "tables": [*map(dataclasses.asdict, result.tables())],
    }
    (root / study.RESULTS_FILE).write_json(content, study.FORMAT_VERSION)
    try:
        write_report(root.url, (root / REPORT_FILE).url)
    except Exception as error:
        log.warning("Couldn't write %s (%s). The runs and the CSV files are intact.", root / REPORT_FILE, error)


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
        "size": arm.size,
        "tuned": arm.tuned,
        **_plain(arm.values),
    }


def _tuning_row(result: AblationResult, cell: CellResult) -> dict[str, Any]:
    return {
        "arm": cell.arm,
        "cell": cell.name,
        "statuses": " ".join(run.status for run in cell.runs),
        "metric": result.metric,
        f"{result.compare}_mean": cell.loss and cell.loss.mean,
        f"{result.compare}_deviation": cell.loss and cell.loss.deviation,
        "winner": cell.has_won,
        "folder": cell.runs[0].run_dir.rpartition("/")[0],
        "message": next(filter(None, (run.message for run in cell.runs)), ""),
        **_plain(cell.values),
    }


def _plain(values: dict[str, Any]) -> dict[str, Any]:
    """A list or a mapping becomes JSON text."""
    return {
        key: json.dumps(each, ensure_ascii=False) if isinstance(each, tuple | dict) else each
        for key, each in values.items()
    }


def _run_row(arm: ArmResult, run: Outcome) -> dict[str, Any]:
    flops = run.tokens and run.tokens * arm.flops_per_token
    return dataclasses.asdict(run) | {"flops": flops, "parameters": arm.parameters, "packed_bytes": arm.packed_bytes}


def _fit_record(fit: Fit) -> dict[str, Any]:
    others = [point.arm for point in fit.points if point.arm not in fit.fitted_arms]
    return {name: value for name, value in dataclasses.asdict(fit).items() if name != "points"} | {"other_arms": others}
