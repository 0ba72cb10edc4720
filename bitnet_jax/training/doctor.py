"""`bitnet-jax doctor`: what this machine does, and whether a config fits it or a TPU slice."""

import importlib.util
import math
import os
import re
from collections import Counter
from dataclasses import replace
from typing import Any

import jax

from bitnet_jax.config import Config, ModelConfig, TrainConfig, override
from bitnet_jax.errors import InputError, OutOfMemoryError, first_line
from bitnet_jax.system.console import format_duration
from bitnet_jax.system.devices import (
    Device,
    all_gathers,
    bytes_per_device,
    describe_devices,
    devices_of,
    explain_out_of_memory,
    find_devices,
    memory_limit,
    program_bytes,
)
from bitnet_jax.training import exports
from bitnet_jax.training.lora_runner import compile_passes
from bitnet_jax.training.monitoring.rates import matmul_rates
from bitnet_jax.training.monitoring.result import versions
from bitnet_jax.training.plan import TrainingPlan
from bitnet_jax.training.startup import warm_start
from bitnet_jax.training.startup.context import MEMORY_SHARE
from bitnet_jax.training.timing import time_steps

Report = dict[str, Any]

TIMED_SECONDS = 2
_TPU_FAMILIES = {"v5e": "v5litepod"}


def examine_machine() -> Report:
    """Run one real step of a small model on every device, and time a matmul in each precision."""
    devices = find_devices("auto")
    # The context is one that every attention back end takes, so that the fastest is tried.
    config = Config(model=ModelConfig(layers=2, context=128), train=TrainConfig(batch_size=2 * len(devices)))
    plan = TrainingPlan.planned(config, devices)
    batch = plan.random_batch()
    state, metrics = plan.compile_step()(plan.new_state(), batch)
    arrays = {"parameters": state.params, "optimizer_state": state.optimizer, "batch": batch}
    return {
        **_describe(plan),
        "step_loss": float(metrics.loss),
        "placement": {name: describe_devices(devices_of(tree)) for name, tree in arrays.items()},
        "matmul_gops": matmul_rates(plan.mesh.local_devices[0]),
        "versions": versions(),
    }


def examine_config(config: Config, topology: str | None = None) -> Report:
    """Compile the config's step for this machine, or for a TPU slice. Reads no data.

    If it fits this machine, a few steps are timed.
    """
    devices = tpu_devices(topology) if topology else find_devices(config.run.device)
    start = warm_start.resolve(config)
    exports.check(start.config, start.tokenizer)
    plan = TrainingPlan.planned(start.config, devices, start.vocab_size)
    state = plan.abstract_state
    limit = memory_limit(devices[0], sharing=plan.mesh.size)
    needed, fits, gathers = _measure(plan, limit)
    return {
        **_describe(plan),
        "parameters": plan.parameter_count,
        "vocab_size": plan.vocab_size,
        "parameter_bytes_per_device": bytes_per_device(state.params),
        "optimizer_bytes_per_device": bytes_per_device(state.optimizer),
        "bytes_per_device": needed,
        "memory_limit_bytes": limit,
        "fits": fits,
        **({"advice": _advice(plan, limit)} if fits is False else {}),
        **(_duration(plan, needed, limit) if fits is not False and not topology else {}),
        "all_gathers": [{"dtype": dtype, "shape": shape, "count": n} for (dtype, shape), n in sorted(gathers.items())],
        "versions": versions(),
    }


def _duration(plan: TrainingPlan, needed: int | None, limit: int | None) -> Report:
    """One micro-batch is timed, so with several the optimizer's share is overstated. Validation is left out."""
    config, count = plan.config, plan.config.train.accumulate
    if config.lora.rank or plan.objective.data == "prompts":
        return {"duration": "unknown: LoRA's and GRPO's steps are timed only by a run, or by experiments.probe"}
    if (needed or 0) > MEMORY_SHARE * (limit or math.inf):
        return {"duration": "unknown: timing it would take nearly all the memory"}
    if count > 1:
        micro = {"train.batch_size": plan.micro_batch_size, "train.accumulate": 1}
        plan = replace(plan, config=config.with_settings(micro))
    try:
        with explain_out_of_memory():
            timing = time_steps(plan, TIMED_SECONDS)
    except OutOfMemoryError:
        return {"duration": "unknown: too little of the memory is free to time it"}
    timing = replace(timing, step_seconds=count * timing.step_seconds)
    seconds = config.known_steps and timing.duration(config, config.known_steps)
    return {
        "tokens_per_second": round(config.train.batch_size * config.model.context / timing.step_seconds),
        "duration_seconds": seconds and round(seconds),
        "duration": f"about {format_duration(seconds)}" if seconds else "unknown: train.epochs depends on the text",
    }


def _measure(plan: TrainingPlan, limit: int | None) -> tuple[int | None, bool | None, Counter[Any]]:
    """A step's bytes on each device, whether they fit, and its all-gathers."""
    gathers: Counter[Any] = Counter()
    try:
        if plan.config.lora.rank:
            needed = compile_passes(plan).step_bytes
        else:
            compiled = plan.compile_step()
            needed, gathers = program_bytes(compiled), Counter(all_gathers(compiled))
    except RuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):  # The TPU compiler refuses a program that doesn't fit.
            raise
        used = re.search(r"(?:Used|required for HLO temporaries \() ?([\d.]+)G", str(error))
        return math.ceil(float(used[1]) * 2**30) if used else None, False, gathers
    return needed, None if limit is None else needed <= limit, gathers


def _advice(plan: TrainingPlan, limit: int | None) -> str:
    """Settings that give the same result and are compiled to fit: smaller micro-batches, and at last remat too."""
    config = plan.config
    rows = config.train.batch_size // plan.placement.batch_shards
    counts = [count for count in range(2 * config.train.accumulate, rows + 1) if rows % count == 0]
    trials = [f"train.accumulate={count}" for count in counts] + [f"train.accumulate={rows} model.remat=full"]
    could_fit = bytes_per_device(plan.abstract_state) < (limit or math.inf)
    for trial in trials if could_fit else ():
        changed = TrainingPlan.planned(override(config, trial.split()), list(plan.mesh.devices.flat), plan.vocab_size)
        if _measure(changed, limit)[1]:
            return f"It fits with {trial}."
    return "Use more devices with mesh.fsdp=-1, or a smaller model or model.context."


def tpu_devices(topology: str) -> list[Device]:
    """Devices to compile for, of a slice such as v5e:4x4, on a machine that has no TPU."""
    parts = re.fullmatch(r"(v\d+[a-z]?):(\d+(?:x\d+){1,2})", topology)
    if parts is None:
        raise InputError(f"A TPU topology is a generation and a shape, such as v5e:4x4 or v4:2x2x2, not {topology!r}.")
    if importlib.util.find_spec("libtpu") is None:
        raise InputError(
            'Compiling for a TPU needs its compiler. Run, in an environment of its own: pip install "jax[tpu]"'
        )
    from jax._src import cloud_tpu_init
    from jax.experimental import topologies

    # Without these, libtpu looks for a real TPU and asks a cloud metadata server about it.
    os.environ["TPU_SKIP_MDS_QUERY"] = "true"
    os.environ.setdefault("TPU_ACCELERATOR_TYPE", f"{_TPU_FAMILIES.get(parts[1], parts[1])}-4")
    os.environ.setdefault("TPU_WORKER_HOSTNAMES", "localhost")
    jax.config.update("jax_platforms", "cpu")
    # JAX writes kernels in a form that the installed libtpu reads only if it believes itself on a TPU machine.
    if hasattr(cloud_tpu_init, "is_libtpu_at_least"):
        cloud_tpu_init.running_in_cloud_tpu_vm = True
    try:
        return list(topologies.get_topology_desc(platform="tpu", topology_name=topology).devices)
    except RuntimeError as error:
        raise InputError(f"libtpu can't describe {topology} ({first_line(error)}). Try v5e:4x4.") from error


def _describe(plan: TrainingPlan) -> Report:
    devices = list(plan.mesh.devices.flat)
    return {
        "platform": devices[0].platform,
        "devices": describe_devices(devices),
        "mesh": dict(plan.mesh.shape),
        **plan.compute.summary,
    }
