"""A progress bar on a terminal, and an occasional log line elsewhere."""

import contextlib
import logging
import sys
import time
from collections.abc import Callable, Iterator

log = logging.getLogger(__name__)

_LOG_EVERY_SECONDS = 30


@contextlib.contextmanager
def byte_progress(label: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with the number of bytes done so far."""
    if sys.stderr is not None and sys.stderr.isatty():
        from rich import console, progress

        columns = (progress.BarColumn(), progress.DownloadColumn(), progress.TransferSpeedColumn())
        terminal = console.Console(stderr=True)
        with progress.Progress(
            label, *columns, progress.TimeRemainingColumn(), console=terminal, transient=True, redirect_stdout=False
        ) as bar:
            task = bar.add_task(label, total=total)
            yield lambda done: bar.update(task, completed=done)
        return
    due = time.monotonic() + _LOG_EVERY_SECONDS

    def report(done: int) -> None:
        nonlocal due
        if time.monotonic() >= due:
            due = time.monotonic() + _LOG_EVERY_SECONDS
            log.info(f"{label}: {done / 1e6:,.0f}{f' of {total / 1e6:,.0f}' if total else ''} MB")

    yield report
