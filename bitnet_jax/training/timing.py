"""How long a config's run takes here, from a few of its real steps on random tokens."""

import itertools
import statistics
import time
from dataclasses import dataclass

import jax
import numpy as np

from bitnet_jax.config import Config
from bitnet_jax.training.plan import TrainingPlan

FEWEST_STEPS = 3
# Importing, opening the token cache, saving, sampling and drawing the report, in units of the time to compile a step.
OVERHEAD_COMPILES = 3.0
EVALUATION_SHARE = 0.4
"""A validation token's time, over a training token's."""


@dataclass(frozen=True)
class Timing:
    step_seconds: float
    compile_seconds: float

    @property
    def overhead_seconds(self) -> float:
        return (1 + OVERHEAD_COMPILES) * self.compile_seconds

    def validation_seconds(self, config: Config, tokens: float) -> float:
        return self.step_seconds * EVALUATION_SHARE * tokens / (config.train.batch_size * config.model.context)

    def duration(self, config: Config, steps: int, validation_tokens: float = 0) -> float:
        validation = -(-steps // (config.eval.every or steps)) * self.validation_seconds(config, validation_tokens)
        return self.overhead_seconds + steps * self.step_seconds + validation


def time_steps(plan: TrainingPlan, seconds: float) -> Timing:
    """The steps are spread over the run, as its phases differ in speed."""
    step, compile_seconds = plan.timed_compile
    state, teacher = plan.new_state(), plan.teacher_arguments()
    batch = plan.random_batch()
    times: list[float] = []
    for index in itertools.count():
        place = np.int32(plan.total_steps * (index * 0.618034 % 1))
        state = state._replace(step=jax.device_put(place, state.step.sharding))
        start = time.perf_counter()
        state, _ = jax.block_until_ready(step(state, batch, *teacher))
        times.append(time.perf_counter() - start)
        # The first step only warms up, unless it alone uses up the time.
        if sum(times) > seconds * (1 if len(times) > FEWEST_STEPS else 4):
            break
    return Timing(statistics.fmean(times[1:] or times), compile_seconds)
