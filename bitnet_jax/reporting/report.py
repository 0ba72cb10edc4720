"""Writing report.html: on request, and whenever a run ends."""

import logging
import os
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from bitnet_jax.errors import InputError
from bitnet_jax.reporting import study
from bitnet_jax.reporting.figures import write_figures
from bitnet_jax.reporting.history import X_AXES, RecordedRun, find_runs, grouped_by_seed, read_run, store_sample
from bitnet_jax.reporting.page import GENERATOR, render, run_sections, run_tables
from bitnet_jax.runs.folder import RunFolder
from bitnet_jax.system.storage import Location

log = logging.getLogger(__name__)

REPORT_FILE = "report.html"
# These take about a second to read. A machine that is being preempted may not have longer.
MOST_ROWS_IN_A_HURRY = 50_000

PathLike = str | os.PathLike[str]


def write_report(
    runs: PathLike | Iterable[PathLike],
    output: PathLike | None = None,
    figures: PathLike | None = None,
    x_axis: str | None = None,
) -> str:
    """Draw runs, folders of runs or an ablation in one file, and return its path.

    By default that is report.html, in the run's folder for one run and in the working directory for several.
    `figures` is a folder for each chart and table as a paper needs them. `x_axis` is step, tokens or flops: by default
    step for one run, and tokens for several.
    """
    if x_axis not in (None, *X_AXES):
        raise InputError(f"The x axis must be one of {', '.join(X_AXES)}, not {x_axis!r}.")
    paths = [runs] if isinstance(runs, str | os.PathLike) else [*runs]
    roots, lead = [*map(Location.of, paths)], None
    if len(roots) == 1 and (results := _read_study(roots[0])):
        title, lead, recorded = results["name"], study.study_sections(results), _runs_of_study(roots[0], results)
        default = Location.of(REPORT_FILE)
    else:
        found = find_runs(paths)
        name, root = next(iter(found.items()))
        title, default = (
            (name, root / REPORT_FILE) if len(found) == 1 else (f"{len(found)} runs", Location.of(REPORT_FILE))
        )
        recorded = grouped_by_seed([read_run(root, name) for name, root in found.items()])
    target = default if output is None else Location.of(output)
    _refuse_other_content(target)
    recorded = [run.against(x_axis or ("step" if len(recorded) == 1 else "tokens")) for run in recorded]
    if figures is not None:
        write_figures({**(lead or {}), **run_sections(recorded), **run_tables(recorded)}, Location.of(figures))
    target.write(render(title, recorded, lead).encode())
    return target.url


def _read_study(root: Location) -> dict[str, Any] | None:
    """An ablation that has no results yet, or whose results have no tables, is drawn as a folder of runs."""
    if not all((root / name).exists() for name in ("runs.csv", study.RESULTS_FILE)):
        return None
    results = (root / study.RESULTS_FILE).read_json(study.FORMAT_VERSION)
    return results if "tables" in results else None


def _runs_of_study(root: Location, results: dict[str, Any]) -> list[RecordedRun]:
    """They are found from `root`, as the folder may have moved."""
    colours, runs = study.arm_colours(results), []
    for row in results["runs"]:
        arm_folder, seed_folder = row["run_dir"].split("/")[-2:]
        if RunFolder(folder := root / arm_folder / seed_folder).is_run():
            run = read_run(folder, f"{row['arm']}, seed {row['seed']}")
            runs.append(replace(run, group=row["arm"], colour=colours[row["arm"]]))
    return runs


def report_on_ending(folder: RunFolder, summary: dict[str, Any], rows: int = 0, sample: str | None = None) -> None:
    """Keep the sample and write the report. The run is safe already, so a failure here only warns."""
    advice = "Write it with: bitnet-jax report RUN"
    if summary["status"] == "interrupted" and rows > MOST_ROWS_IN_A_HURRY:
        log.info("To stop quickly, report.html is left as it was. %s", advice)
        return
    try:
        if sample is not None:
            store_sample(folder, summary["step"], sample)
        log.info("Report: %s", write_report(folder.root.url))
    except Exception as error:
        log.warning("Couldn't write the report (%s). The run itself is intact. %s", error, advice)


def _refuse_other_content(target: Location) -> None:
    if target.local and target.local.is_dir():
        raise InputError(f"{target} is a folder. Give --output a file, such as {target / REPORT_FILE}.")
    if not target.exists():
        return
    with target.open() as file:
        start = file.read(1024)
    if start and GENERATOR.encode() not in start:
        raise InputError(f"{target} exists and is not a report. Nothing was changed. Give --output another file.")
