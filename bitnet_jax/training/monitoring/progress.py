"""What the host knows about a run. It is saved with each checkpoint, so a resume logs and stops as if unbroken."""

import math
from dataclasses import dataclass, field

import numpy as np

from bitnet_jax.config import EvalConfig
from bitnet_jax.core.step import StepMetrics
from bitnet_jax.errors import InputError
from bitnet_jax.runs.metrics_log import Row

# A finite loss this many times that of guessing at random is as dead as a NaN.
BLOWN_UP_FACTOR = 10


@dataclass
class Progress:
    step: int = 0
    metrics_rows: int = 0
    metrics_crc32: int | None = None
    skipped_updates: int = 0
    bad_streak: int = 0

    # Since the last row of metrics.
    loss_sum: float = 0.0
    loss_count: float = 0
    grad_norm: float | None = None
    step_values: dict[str, list[float]] = field(default_factory=dict)
    """Each step's further metrics: the objective's, what the blocks sowed, and the reward."""

    timed_steps: int = 0
    timed_seconds: float = 0.0

    evaluated_step: int = 0
    val_loss: float | None = None
    val_bits_per_byte: float | None = None
    best_step: int | None = None
    best_val_loss: float | None = None
    best_val_bits_per_byte: float | None = None
    loss_to_beat: float | None = None
    evaluations_without_gain: int = 0
    stopped_early: bool = False

    def add_step(self, metrics: StepMetrics, seconds: float, vocab_size: int, values: Row) -> None:
        for name, array in metrics.others.items() if metrics.applied else ():
            values = values | {"/".join([name, *map(str, at)]): float(value) for at, value in np.ndenumerate(array)}
        for name, value in values.items():
            self.step_values.setdefault(name, []).append(value)
        loss, applied = float(metrics.loss), bool(metrics.applied)
        self.step += 1
        self.timed_steps += 1
        self.timed_seconds += seconds
        self.skipped_updates += not applied
        healthy = applied and loss < BLOWN_UP_FACTOR * math.log(vocab_size)
        self.bad_streak = 0 if healthy else self.bad_streak + 1
        if math.isfinite(loss):
            self.loss_sum += loss * float(metrics.scored_share)
            self.loss_count += float(metrics.scored_share)
        if applied:
            self.grad_norm = float(metrics.grad_norm)

    def add_evaluation(
        self, loss: float, bits_per_byte: float | None, config: EvalConfig, has_collapsed: bool = False
    ) -> None:
        """Any lower loss is the new best, but only a gain above `min_delta` renews the patience."""
        self.evaluated_step, self.val_loss, self.val_bits_per_byte = self.step, loss, bits_per_byte
        if has_collapsed:
            self.evaluations_without_gain += 1
            return
        if self.best_val_loss is None or loss < self.best_val_loss:
            self.best_step, self.best_val_loss, self.best_val_bits_per_byte = self.step, loss, bits_per_byte
        if self.loss_to_beat is None or loss < self.loss_to_beat - config.min_delta:
            self.loss_to_beat, self.evaluations_without_gain = loss, 0
        else:
            self.evaluations_without_gain += 1


@dataclass
class Interval:
    """The timings, in seconds, of this process's steps since the last row."""

    step_times: list[float] = field(default_factory=list)
    data_waits: list[float] = field(default_factory=list)
    earlier_times: list[float] = field(default_factory=list)
    """Of some steps before those."""


def take_training_row(
    progress: Progress, interval: Interval, latest: StepMetrics, tokens_per_step: int, fewest_timed: int
) -> Row:
    """Summarize the steps since the last row, and begin the next. The speed is over at least `fewest_timed` steps."""
    steps = len(interval.step_times)
    times = [*interval.earlier_times, *interval.step_times][-max(steps, fewest_timed) :]
    step_seconds = sum(times) / len(times)
    row = {
        "step": progress.step,
        "loss": progress.loss_sum / progress.loss_count if progress.loss_count else math.nan,
        "learning_rate": float(latest.learning_rate),
        "grad_norm": math.nan if progress.grad_norm is None else progress.grad_norm,
        "loss_scale": float(latest.loss_scale),
        "skipped_updates": progress.skipped_updates,
        "tokens_seen": progress.step * tokens_per_step,
        "tokens_per_second": tokens_per_step / step_seconds,
        "step_time_ms": 1000 * step_seconds,
        "step_time_average_ms": 1000 * progress.timed_seconds / progress.timed_steps,
        "data_wait_time_ms": 1000 * sum(interval.data_waits) / steps,
        "data_wait_max_ms": 1000 * max(interval.data_waits),
    }
    if taken := [name for name in progress.step_values if name in row or name.startswith("val_")]:
        raise InputError(f"The objective returns the metric {taken[0]}, a name that the run uses itself. Rename it.")
    row |= {name: sum(values) / len(values) for name, values in progress.step_values.items()}
    progress.loss_sum, progress.loss_count, progress.grad_norm, progress.step_values = 0.0, 0, None, {}
    interval.step_times, interval.data_waits, interval.earlier_times = [], [], times[-fewest_timed:]
    return row
