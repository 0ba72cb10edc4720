"""The files that sum an ablation up."""

import csv
import dataclasses
import io
from typing import Any

from bitnet_jax.ablation.results import AblationResult, ArmResult
from bitnet_jax.runs.storage import Location

CSV_VERSION = 1

_FORMULA_STARTS = ("=", "+", "-", "@")


def write_results(result: AblationResult) -> None:
    root, arms = Location.of(result.dir), result.arms.values()
    (root / "results.csv").write(_csv([_arm_row(result, arm) for arm in arms]))
    (root / "runs.csv").write(_csv([dataclasses.asdict(run) for arm in arms for run in arm.runs]))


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
