"""The training loop. Metrics are read a step late, so the device always has its next step queued."""

import dataclasses
import logging
import math
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, Literal

import jax
import jax.numpy as jnp

from bitnet_jax.core.model import Tree
from bitnet_jax.core.objectives import Batch
from bitnet_jax.core.step import StepMetrics, TrainState
from bitnet_jax.errors import StepInputError
from bitnet_jax.runs.checkpoints import CheckpointWriter
from bitnet_jax.runs.lock import Lock
from bitnet_jax.runs.metrics_log import Row
from bitnet_jax.system.devices import peak_memory
from bitnet_jax.system.signals import StopRequest
from bitnet_jax.system.storage import Location
from bitnet_jax.training.examples.text import TextExamples
from bitnet_jax.training.feed import Feed
from bitnet_jax.training.hosts import Vote
from bitnet_jax.training.monitoring.profiling import StepProfiler
from bitnet_jax.training.monitoring.progress import Interval, Progress, take_training_row
from bitnet_jax.training.monitoring.rates import peak_flops, training_flops
from bitnet_jax.training.monitoring.statistics import Statistics, measure, quantized, statistics_row
from bitnet_jax.training.objectives import rows_per_step

log = logging.getLogger(__name__)

MAX_FINAL_BAD_STEPS = 5
# When a busy host sees one step's end late, the queued step seems to take no time. Over this many, that evens out.
FEWEST_TIMED_STEPS = 10

Status = Literal["completed", "early_stopped", "interrupted", "diverged"]


@jax.jit
def _all_finite(tree: Any) -> jax.Array:
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()


@dataclass
class Loop:
    examples: TextExamples
    state: TrainState
    progress: Progress
    feed: Feed
    checkpoints: CheckpointWriter
    lock: Lock
    stop_request: StopRequest
    report: Callable[[Row], None]
    after_first_step: Callable[[TrainState, Batch], None]
    score_tasks: Callable[[Tree, Callable[[], bool]], Row | None] = lambda *_: {}

    stop_signal: int = 0
    _broken: bool = False
    _save_due: bool = False
    _has_warned_of_prompts: bool = False
    _running: tuple[StepMetrics, float, Row] | None = None
    _interval: Interval = field(default_factory=Interval)
    _statistics: dict[int, Statistics] = field(default_factory=dict)
    _clock: float = field(default_factory=time.perf_counter)

    def __post_init__(self) -> None:
        self.plan, self.corpus, self.runner = self.examples.plan, self.examples.corpus, self.examples.runner
        self.config, self.total_steps = self.plan.config, self.plan.total_steps
        folder = Location.of(self.config.run.dir) / "profile"
        self._profiler = StepProfiler(self.config.run.profile_steps, folder.url, self.progress.step, self.total_steps)
        self._waits = (
            self.runner.waits or self.plan.objective.data == "prompts"
        )  # GRPO samples from each step's weights.
        self._vote = Vote(self.plan.mesh)
        self._saved_at, self._saved_step = time.monotonic(), self.progress.step

    def run(self) -> Status:
        with closing(self._profiler):
            try:
                return self._run()
            except StepInputError:  # The state is whole: a step changes it only once all its input has been read.
                self._finish_running_step()
                is_alone = jax.process_count() == 1  # Other hosts haven't seen the error, and wouldn't join in.
                if is_alone and self.progress.step > self._saved_step and not self.progress.bad_streak:
                    self._save()
                    self.checkpoints.wait()
                    log.info("Saved step %d.", self.progress.step)
                raise

    def _run(self) -> Status:
        first_step = step = self.progress.step
        if self._has_statistics(self.total_steps):  # Compiled now, so that no step's time includes it.
            model, params = self.plan.model, self.state.params
            jax.block_until_ready(measure(model, params, quantized(model, params), self.plan.blank_batch()))
        self._pause_if_due(step)  # A tune's start, or an evaluation that an interrupt has put off.
        while (status := self._status()) is None:
            self._profiler.before(step + 1, self.state, self.checkpoints.wait)
            item, data_wait = self.feed.take(self._running)
            step += 1
            batch, values = self.examples.batch(item, self.state.params, step)
            metrics = self._launch(step, batch)
            self._finish_running_step()
            self._running = metrics, data_wait, values
            if self._waits:
                self._finish_running_step()
            if step == first_step + 1:
                self.after_first_step(self.state, batch)
            self._poll()
            self._save_due |= self._is_checkpoint_step(step)
            self._pause_if_due(step)
        self._finish_running_step()
        self._log_training()
        self.checkpoints.wait()
        return status

    def _launch(self, step: int, batch: Batch) -> StepMetrics:
        model = self.plan.model
        codes = quantized(model, self.state.params) if self._has_statistics(step) else None
        self.state, metrics = self.runner.step(self.state, batch)
        if codes is not None:
            self._statistics[step] = measure(model, self.state.params, codes, batch)
        return metrics

    def _has_statistics(self, step: int) -> bool:
        """The first row has them, the last, and the first at or after each multiple of train.statistics_every."""
        every, log_every = self.config.train.statistics_every, self.config.train.log_every
        if not every or self.config.model.weights == "float" or self.config.lora.rank:
            return False
        is_due = step == log_every or step // every > (step - log_every) // every
        return step == self.total_steps or (step % log_every == 0 and is_due)

    def _status(self) -> Status | None:
        progress, limit = self.progress, self.config.train.max_bad_steps
        if progress.step == self.total_steps:  # No later step can end the streak.
            limit = min(limit, MAX_FINAL_BAD_STEPS)
        if self._broken or progress.bad_streak >= limit:
            return "diverged"
        if progress.stopped_early:
            return "early_stopped"
        if progress.evaluated_step == self.total_steps:
            return "completed"
        return "interrupted" if self.stop_signal else None

    def _poll(self) -> bool:
        """Agree with the other hosts on signals and the clock. Returns whether to stop."""
        self.lock.check()
        self.checkpoints.check()
        minutes = self.config.checkpoint.every_minutes
        overdue = bool(minutes and time.monotonic() - self._saved_at > 60 * minutes)
        # Votes arrive a step late. Send the last saved step, so that a stale vote causes no second save.
        signal, overdue_after = self._vote(self.stop_request.signal_number, self._saved_step + 1 if overdue else 0)
        self.stop_signal = self.stop_signal or signal
        self._save_due |= overdue_after == self._saved_step + 1
        return bool(self.stop_signal)

    def _is_checkpoint_step(self, step: int) -> bool:
        every_steps, every_epochs = self.config.checkpoint.every_steps, self.config.checkpoint.every_epochs
        if (every_steps and step % every_steps == 0) or step in self.config.checkpoint.keep_steps:
            return True
        if not every_epochs:
            return False
        samples, batch = (
            every_epochs * self.corpus.samples_per_epoch(self.config.model.context),
            rows_per_step(self.config),
        )
        return step * batch // samples > (step - 1) * batch // samples

    def _pause_if_due(self, step: int) -> None:
        """Evaluate and save, if it is time. Neither counts towards the step time."""
        every, progress = self.config.eval.every, self.progress
        evaluate = step > progress.evaluated_step and (step == self.total_steps or bool(every and step % every == 0))
        evaluate |= bool(self.config.model.init_from) and not (step or progress.metrics_rows)
        if not (evaluate or self._save_due or self.stop_signal or self._running is None):
            return
        self._finish_running_step()
        if evaluate and self._status() is None:
            self._evaluate()
        status = self._status()
        # Routine saves wait out a bad streak, so that they don't get the last good checkpoint pruned.
        routine = self._save_due and (not progress.bad_streak or step in self.config.checkpoint.keep_steps)
        if status != "diverged" and (status or routine or (evaluate and progress.best_step == step)):
            self._save()
        self._clock = time.perf_counter()

    def _finish_running_step(self) -> None:
        if self._running is None:
            return
        (metrics, data_wait, values), self._running = jax.device_get(self._running), None
        self._latest, now = metrics, time.perf_counter()
        seconds, self._clock = now - self._clock, now
        self.progress.add_step(metrics, seconds, self.plan.vocab_size, values)
        if metrics.scored_share < 1e-6 and not self._has_warned_of_prompts:
            self._has_warned_of_prompts = True
            log.warning(
                "A batch held nothing but prompts, so it taught nothing. Raise model.context or the batch size."
            )
        self._interval.step_times.append(seconds)
        self._interval.data_waits.append(float(data_wait))
        self.report({"step": self.progress.step})
        if self.progress.step % self.config.train.log_every == 0 or self.progress.step == self.total_steps:
            self._log_training(even_if_interrupted=True)

    def _log_training(self, even_if_interrupted: bool = False) -> None:
        # An interrupted interval is finished by the resume, which keeps the rows those of an unbroken run.
        if not self._interval.step_times or (self._status() == "interrupted" and not even_if_interrupted):
            return
        train = self.config.train
        tokens, fewest = train.batch_size * self.config.model.context, 1 if self._waits else FEWEST_TIMED_STEPS
        row = take_training_row(self.progress, self._interval, self._latest, tokens, fewest)
        if self.progress.step in self._statistics:
            row |= statistics_row(self._statistics.pop(self.progress.step))
        self._log(row | self.runner.take_metrics() | self._utilization(row["tokens_per_second"]))
        if row["data_wait_max_ms"] > train.data_wait_warning_ms:
            log.warning(
                "The device waited %.2f ms for one batch (%.2f ms a step on average). Put data.cache_dir on a fast "
                "local disk, not a network drive, and leave a CPU core free for the loader.",
                row["data_wait_max_ms"],
                row["data_wait_time_ms"],
            )

    def _utilization(self, tokens_per_second: float) -> Row:
        mesh = self.plan.mesh
        flops = training_flops(self.config, self.plan.vocab_size) * tokens_per_second
        row = {"model_flops_per_second": flops, "peak_memory_bytes": peak_memory(mesh.local_devices[0])}
        peak = peak_flops(mesh.local_devices[0])
        return row | {"mfu": flops / (peak * mesh.size)} if peak else row

    def _log(self, row: Row) -> None:
        self.report(row)
        self.progress.metrics_rows += 1

    def _evaluate(self) -> None:
        if (tasks := self.score_tasks(self.state.params, self._poll)) is None:
            return
        if not self.corpus.validation_tokens:
            if tasks:
                self._log({"step": self.progress.step} | tasks)
            self.progress.evaluated_step = self.progress.step
            return
        if (row := self.examples.validate(self.state.params, self._poll)) is None:
            return
        progress = self.progress
        self._log({"step": progress.step} | row | tasks)
        if not math.isfinite(row["val_loss"]):
            self._broken = True
            return
        has_collapsed = self.examples.has_collapsed(row)
        progress.add_evaluation(row["val_loss"], row.get("val_bits_per_byte"), self.config.eval, has_collapsed)
        patience = self.config.eval.patience
        if progress.step <= self.config.steps_until_ternary:  # The ternary model isn't being trained yet.
            progress.evaluations_without_gain = 0
        if patience and progress.evaluations_without_gain >= patience and progress.step < self.total_steps:
            progress.stopped_early = True
            self._log_training()

    def _save(self) -> None:
        if not _all_finite(self.state.params):
            self._broken = True
            return
        self.lock.confirm()
        state = self.state
        self.checkpoints.save(
            dataclasses.asdict(self.progress), weights=state.params, trainer=state._replace(params={})
        )
        self._saved_at, self._saved_step, self._save_due = time.monotonic(), self.progress.step, False
