"""A run's metrics on standard error: a progress bar on a terminal, and plain lines anywhere else."""

import logging
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rich import progress
from rich.console import Console

log = logging.getLogger(__name__)


def format_speed(tokens_per_second: float) -> str:
    return f"{tokens_per_second:,.0f}" if tokens_per_second >= 10 else f"{tokens_per_second:.2f}"


def format_row(row: dict[str, Any], total_steps: int) -> str:
    start = f"step {row['step']:>{len(str(total_steps))}}/{total_steps}"
    if "loss" not in row:
        shown = [key for key in row if key not in ("step", "val_tokens") and not key.startswith("val_bits_per_byte/")]
        return "  ".join([start, *(f"{key} {row[key]:z.4f}" for key in shown)])
    times = (
        f"{key.removesuffix('_ms')} {row[key]:.2f} ms"
        for key in ("step_time_ms", "step_time_average_ms", "data_wait_time_ms", "weight_wait_time_ms")
        if key in row
    )
    return "  ".join(
        [
            f"{start}  loss {row['loss']:z.4f}  lr {row['learning_rate']:.2e}  grad_norm {row['grad_norm']:.2f}",
            *(f"{key} {row[key]:.3f}" for key in ("reward", "cut_off") if key in row),
            f"{format_speed(row['tokens_per_second'])} tokens/s",
            *times,
            *([f"mfu {row['mfu']:.1%}"] if "mfu" in row else []),
        ]
    )


@contextmanager
def show_progress(first_step: int, total_steps: int) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Yield a function to call with each row of metrics, and with {"step": n} for the steps between."""
    console = Console(stderr=True)
    if not (sys.stderr.isatty() and console.is_interactive and log.isEnabledFor(logging.INFO)):
        yield lambda row: log.info(format_row(row, total_steps)) if len(row) > 1 else None
        return
    columns = (
        progress.MofNCompleteColumn(),
        progress.BarColumn(bar_width=None),
        progress.TextColumn("ETA"),
        progress.TimeRemainingColumn(),
        progress.TextColumn("{task.description}", markup=False),
    )
    with progress.Progress(
        *columns, console=console, refresh_per_second=2, speed_estimate_period=300, redirect_stdout=False
    ) as bar:
        task = bar.add_task("", total=total_steps, completed=first_step)

        def show(row: dict[str, Any]) -> None:
            bar.update(task, completed=row["step"])
            if len(row) > 1 and "loss" not in row:
                log.info(format_row(row, total_steps))
            elif not math.isnan(row.get("loss", math.nan)):
                speed = f"{format_speed(row['tokens_per_second'])} tok/s  data_wait {row['data_wait_time_ms']:.2f} ms"
                key = "reward" if "reward" in row else "loss"
                bar.update(task, description=f"{key} {row[key]:.3f}  {speed}")

        yield show
