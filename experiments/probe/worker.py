"""The probe's child processes: `check` readies the layouts, and `arm` times one. Each takes a job and a result file."""

import dataclasses
import hashlib
import itertools
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from bitnet_jax.backends.placement import make_mesh
from bitnet_jax.config import Config, dump_config, load_config, parse_config
from bitnet_jax.core.objectives import Batch
from bitnet_jax.core.step import TrainState
from bitnet_jax.data.corpus import Corpus
from bitnet_jax.data.flags import PROMPT_FLAG
from bitnet_jax.data.sources import check_sources
from bitnet_jax.errors import BitnetError, InputError, OutOfMemoryError
from bitnet_jax.lora.base import Base
from bitnet_jax.system.compile_cache import caching_compiles
from bitnet_jax.system.console import console_logging
from bitnet_jax.system.devices import describe_devices, explain_out_of_memory, find_devices, peak_memory
from bitnet_jax.system.host import resident_bytes
from bitnet_jax.training.feed import Feed
from bitnet_jax.training.lora_runner import open_frozen_base
from bitnet_jax.training.plan import TrainingPlan
from bitnet_jax.training.runner import Runner, make_runner
from bitnet_jax.training.startup import warm_start
from bitnet_jax.training.startup.planning import first_state, plan_run
from experiments.probe import records
from experiments.probe.plan import arm_config
from experiments.probe.records import Record


class Opened(NamedTuple):
    start: warm_start.WarmStart
    plan: TrainingPlan
    corpus: Corpus
    base: Base | None

    @property
    def path(self) -> Record:
        """What really runs."""
        config, devices = self.plan.config, list(self.plan.mesh.devices.flat)
        where = {"platform": devices[0].platform, "devices": describe_devices(devices)}
        layers = self.base.path if self.base else {"tier": config.streaming.tier if config.lora.rank else "ordinary"}
        return where | self.plan.compute.summary | layers


def check(job: Record) -> Record:
    """Build the token cache and the store, verify every layer, and say what each layout resolves to."""
    found = {}
    for layout, overrides in job["overrides"].items():
        with ExitStack() as resources:
            opened = _open(load_config(job["base"], overrides), resources, may_not_fit=True)
            config = opened.start.config
            largest = dataclasses.replace(opened.plan, config=arm_config(config, job["largest_batch"], None))
            largest.batches(opened.corpus)
            for _ in opened.base.layers.visit(range(config.model.layers)) if opened.base else ():
                pass
            found[layout] = {"config": dump_config(config), "path": opened.path, "row_tokens": config.model.context}
    return {"layouts": found}


def arm(job: Record) -> Record:
    config = arm_config(parse_config(job["config"], "The arm"), job["batch"], job["micro_batch"])
    warmup, count = job["warmup_steps"], job["warmup_steps"] + job["timed_steps"]
    with ExitStack() as resources:
        resources.enter_context(caching_compiles(config.run.compile_cache))
        opened = _open(config, resources)
        start, plan, corpus, base = opened
        runner, state = make_runner(plan, base), first_state(plan, start)
        state = state._replace(step=state.step + config.steps_until_ternary)  # Most of a run comes after its ramp.
        feed = resources.enter_context(closing(Feed(plan.batches(corpus))))
        state, steps = _take_steps(plan, runner, state, (feed.take(None)[0] for _ in range(count)))
        last_batch, floor = steps[-1]["batch"], list[Record]()
        if job["floor"]:
            runner = make_runner(plan, base.without_reads(plan.config.model)) if base else runner
            _, floor = _take_steps(plan, runner, state, itertools.repeat(last_batch, count))
    for index, step in enumerate(steps):
        tokens, weights, *_ = jax.device_get(step.pop("batch"))
        rows = np.asarray(np.where(weights > 0, tokens, tokens | PROMPT_FLAG), "<i4").reshape(job["batch"], -1)
        step |= {"timed": index >= warmup, "row_sha256": [hashlib.sha256(row.data).hexdigest() for row in rows]}
    return {"path": opened.path, "steps": steps, "floor_seconds": [step["seconds"] for step in floor[warmup:]]}


def _open(config: Config, resources: ExitStack, may_not_fit: bool = False) -> Opened:
    if config.train.objective != "next_token":
        raise InputError(
            f"The probe times next-token training, not train.objective={config.train.objective}. Unset it."
        )
    check_sources(config.data)
    start = warm_start.resolve(config)
    plan, corpus, _ = plan_run(start, make_mesh(start.config, find_devices(config.run.device)))
    try:
        base = (
            resources.enter_context(closing(open_frozen_base(plan, warm_start.source_of(start))))
            if config.lora.rank
            else None
        )
    except OutOfMemoryError:
        if not may_not_fit or config.streaming.tier == "disk":
            raise
        base = None  # That it doesn't fit is a result, which its first arm will give.
    return Opened(start, plan, corpus, base)


def _take_steps(
    plan: TrainingPlan, runner: Runner, state: TrainState, batches: Iterator[Batch]
) -> tuple[TrainState, list[Record]]:
    """A step lasts from the end of the one before, so that no reading ahead happens off the clock."""
    steps: list[dict[str, Any]] = []
    began, clock = time.time(), time.perf_counter()
    for batch in batches:
        state, _ = jax.block_until_ready(runner.step(state, batch))
        ended, now = time.time(), time.perf_counter()
        memory = {"resident_bytes": resident_bytes(), "peak_bytes": peak_memory(plan.mesh.local_devices[0])}
        steps.append({"start": began, "seconds": now - clock, "batch": batch, **memory, **runner.take_metrics()})
        began, clock = ended, now
    return state, steps


def main(kind: str, job: str, result: str) -> int:
    try:
        with console_logging(), explain_out_of_memory():
            records.write(Path(result), {"check": check, "arm": arm}[kind](records.read(Path(job))))
    except BitnetError as error:
        print(f"Error: {error}", file=sys.stderr)
        # Such as a damaged layer: the reason is known, so the arm isn't void, and the user must put it right.
        return (error if isinstance(error, OutOfMemoryError) else InputError).exit_status
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
