"""Writing report.html: on request, and whenever a run ends."""

import logging
import os
from collections.abc import Iterable
from typing import Any

from bitnet_jax.errors import InputError
from bitnet_jax.reporting.history import find_runs, read_run, store_sample
from bitnet_jax.reporting.page import GENERATOR, render
from bitnet_jax.runs.folder import RunFolder
from bitnet_jax.system.storage import Location

log = logging.getLogger(__name__)

REPORT_FILE = "report.html"
# These take about a second to read. A machine that is being preempted may not have longer.
MOST_ROWS_IN_A_HURRY = 50_000

PathLike = str | os.PathLike[str]


def write_report(runs: PathLike | Iterable[PathLike], output: PathLike | None = None) -> str:
    """Draw runs, or folders of runs, in one file, and return its path.

    By default that is report.html, in the run's folder for one run and in the working directory for several.
    """
    found = find_runs([runs] if isinstance(runs, str | os.PathLike) else runs)
    name, root = next(iter(found.items()))
    default = root / REPORT_FILE if len(found) == 1 else Location.of(REPORT_FILE)
    target = default if output is None else Location.of(output)
    _refuse_other_content(target)
    title = name if len(found) == 1 else f"{len(found)} runs"
    target.write(render(title, [read_run(root, name) for name, root in found.items()]).encode())
    return target.url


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
