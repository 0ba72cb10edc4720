"""What the package shows on standard error: its log, and its progress through long jobs."""

import logging
import sys
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from bitnet_jax.errors import showable

log = logging.getLogger(__name__)

_FIRST_LOG_SECONDS, _LOG_EVERY_SECONDS = 3, 30

T = TypeVar("T")


class _StandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        # Looked up each time: a live progress bar swaps sys.stderr to keep lines above itself.
        print(prefix + showable(record.getMessage()), file=sys.stderr, flush=True)


@contextmanager
def console_logging(quiet: bool = False) -> Iterator[None]:
    """Show the package's log, unless the user has given the `bitnet_jax` logger a handler of their own."""
    logger, orbax = logging.getLogger("bitnet_jax"), logging.getLogger("absl")
    before = logger.handlers, logger.level, logger.propagate, orbax.level
    if not logger.handlers:
        logger.handlers, logger.propagate = [_StandardError()], False
        # Orbax logs a traceback for each failure that it also raises.
        orbax.setLevel(logging.CRITICAL)
    logger.setLevel(logging.WARNING if quiet else logger.level or logging.INFO)
    try:
        yield
    finally:
        logger.handlers, logger.propagate = before[0], before[2]
        logger.setLevel(before[1])
        orbax.setLevel(before[3])


def format_bytes(count: float) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"


def format_duration(seconds: float) -> str:
    units = (("days", 86400), ("hours", 3600), ("minutes", 60))
    return next(
        (f"{seconds / size:,.1f} {name}" for name, size in units if seconds >= 1.5 * size), f"{seconds:.0f} seconds"
    )


@contextmanager
def showing_progress(label: str, total: int | None, unit: str = "bytes") -> Iterator[Callable[[int], None]]:
    """Yield a function to call with the amount done so far. It draws a bar on a terminal, and elsewhere logs a line."""
    if sys.stderr is not None and sys.stderr.isatty():
        from rich import console, progress

        amounts = [progress.MofNCompleteColumn(), progress.TextColumn(unit)]
        amounts = [progress.DownloadColumn(), progress.TransferSpeedColumn()] if unit == "bytes" else amounts
        columns: tuple[Any, ...] = label, progress.BarColumn(), *amounts, progress.TimeRemainingColumn()
        terminal = console.Console(stderr=True)
        with progress.Progress(*columns, console=terminal, transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(label, total=total)
            yield lambda done: bar.update(task, completed=done)
        return
    due = time.monotonic() + _FIRST_LOG_SECONDS
    size, unit = (1e6, "MB") if unit == "bytes" else (1, unit)

    def report(done: int) -> None:
        nonlocal due
        if time.monotonic() >= due:
            due = time.monotonic() + _LOG_EVERY_SECONDS
            log.info(f"{label}: {done / size:,.0f}{f' of {total / size:,.0f}' if total else ''} {unit}")

    yield report


def with_progress(label: str, items: Collection[T], unit: str) -> Iterator[T]:
    with showing_progress(label, len(items), unit) as report:
        for done, item in enumerate(items, 1):
            yield item
            report(done)
