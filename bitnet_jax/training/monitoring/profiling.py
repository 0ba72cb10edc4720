"""A JAX profiler trace of the steps in `run.profile_steps`."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import jax

log = logging.getLogger(__name__)


class StepProfiler:
    def __init__(self, steps: Sequence[int], folder: str, done: int, total: int) -> None:
        self._steps = range(steps[0], steps[1] + 1) if steps else range(0)
        self._folder, self._tracing = folder, False
        if steps and (steps[1] <= done or steps[0] > total):
            log.warning("No step of run.profile_steps lies between %d and %d, so none is traced.", done + 1, total)

    def before(self, step: int, state: Any, finish_saving: Callable[[], None]) -> None:
        """Call before launching `step`, with what the step before it returned."""
        if (step in self._steps) == self._tracing:
            return
        jax.block_until_ready(state)
        if self._tracing:
            finish_saving()  # With JAX 0.7.2, stopping a trace beside a checkpoint's threads can crash the process.
            self.close()
        else:
            options = jax.profiler.ProfileOptions()
            options.python_tracer_level = 0  # Its hook in every new thread would slow what is being measured.
            jax.profiler.start_trace(self._folder, profiler_options=options)
            self._tracing = True

    def close(self) -> None:
        if self._tracing:
            self._tracing = False
            jax.profiler.stop_trace()
            log.info("Wrote a profile to %s. Open it with xprof or TensorBoard.", self._folder)
