"""Layer streaming: memory against depth, a step against its read and compute times, and a step of a 70B shape.

    python -m experiments.benchmarks.streaming [--parts depth overlap 70b] [--folder DIR] [--json]

The bases are generated, and their stores are deleted afterwards. The 70B shape needs 17 GB on the disk.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import jax

from bitnet_jax import load_config
from bitnet_jax.backends.placement import make_mesh
from bitnet_jax.config import Config, dump_config
from bitnet_jax.system.devices import bytes_per_device, find_devices
from bitnet_jax.training.lora_runner import AdapterRunner, open_frozen_base
from bitnet_jax.training.plan import TrainingPlan
from bitnet_jax.training.startup import warm_start
from bitnet_jax.training.startup.planning import first_state, plan_run
from experiments.benchmarks.printing import print_table

SHAPE = "random:width=2048,heads=16,kv_heads=4,ffn=5632,layers="
SHAPE_70B = "random:width=8192,ffn=28672,heads=64,kv_heads=8,vocab=32000,tie_head=false,layers="
# Tokens in a step, and a simulated drive's MB/s. The simulated one is bound by reads on any machine.
OVERLAP_CASES = {
    "real disk, 2 tokens": (2, None),
    "real disk, 256 tokens": (256, None),
    "simulated 50 MB/s, 16 tokens": (16, 50),
}

Rows = dict[str, dict[str, Any]]


def configure(base: str, tokens: int, folder: Path, *more: str) -> Config:
    paths = f"streaming.folders={json.dumps([str(folder / 'layers')])}", f"run.dir={tempfile.mkdtemp(dir=folder)}"
    shape = f"model.init_from={base}", f"model.context={tokens}", "train.batch_size=1", "mesh.data=1"
    rest = "train.log_every=1", "data.max_tokens=2000", "data.validation_fraction=0.01", "run.sample_tokens=0"
    return load_config("streaming_demo", [*paths, *shape, *rest, *more])


def whole_run(config: Config) -> dict[str, Any]:
    """The real command in a fresh process, from building the store to the last checkpoint and the summary."""
    file = Path(f"{config.run.dir}.yaml")
    file.write_text(dump_config(config))
    program = "from bitnet_jax import *; from bitnet_jax.system.host import *; import sys; "
    program += "train(load_config(sys.argv[1])); print(peak_resident_bytes())"
    peak = int(subprocess.run([sys.executable, "-c", program, file], stdout=subprocess.PIPE, check=True).stdout)
    rows = map(json.loads, Path(config.run.dir, "metrics.jsonl").read_text().splitlines())
    last = [row for row in rows if "loss" in row][-1]
    start = warm_start.resolve(config)
    state = TrainingPlan.planned(start.config, jax.devices("cpu")[:1], start.vocab_size).abstract_state
    model = start.config.model
    # With the optimizer's state, the adapters' gradients, and the layers' inputs.
    growing = bytes_per_device((state, state.params)) + 4 * model.layers * model.context * model.width
    return {
        "peak_mib": peak >> 20,
        "adapters_and_inputs_mib": growing >> 20,
        "the_rest_mib": (peak - growing) >> 20,
        "step_s": round(last["step_time_ms"] / 1000, 2),
        "weight_wait_s": round(last["weight_wait_time_ms"] / 1000, 2),
        "read_gb": round(last["weight_bytes_read"] / 1e9, 2),
        "loss": round(last["loss"], 3),
    }


def depth(folder: Path, arguments: argparse.Namespace) -> Rows:
    settings = "train.steps=3", "run.device=cpu"
    # What the allocator keeps differs by some 5% from run to run.
    rounds = [
        [whole_run(configure(f"{SHAPE}{layers}", 32, folder, *settings)) for layers in (8, 32)]
        for _ in range(arguments.rounds)
    ]
    rows = {
        name: {key: statistics.median_low(run[key] for run in runs) for key in runs[0]}
        for name, runs in zip(("8 layers", "32 layers"), zip(*rounds, strict=True), strict=True)
    }
    growths = [deep["the_rest_mib"] / shallow["the_rest_mib"] - 1 for shallow, deep in rounds]
    spread = f"{min(growths):.1%} to {max(growths):.1%}"
    rows["32 layers"] |= {"growth_of_the_rest": f"{statistics.median(growths):.1%}", "range": spread}
    return rows


def seventy_billion(folder: Path, arguments: argparse.Namespace) -> Rows:
    config = configure(f"{SHAPE_70B}{arguments.layers}", 32, folder, "train.steps=2", "run.device=cpu")
    return {f"{arguments.layers} layers, 32 tokens": whole_run(config)}


def overlap(folder: Path, arguments: argparse.Namespace) -> Rows:
    return {
        name: _overlap_of(
            configure(f"{SHAPE}8", tokens, folder, f"streaming.simulated_mb_per_second={rate or 'null'}"),
            arguments.rounds,
        )
        for name, (tokens, rate) in OVERLAP_CASES.items()
    }


def _overlap_of(config: Config, rounds: int) -> dict[str, Any]:
    """The step, its reads alone and its computing alone take turns."""
    start = warm_start.resolve(config)
    plan, corpus, _ = plan_run(start, make_mesh(start.config, find_devices(config.run.device)))
    layers, state = plan.config.model.layers, first_state(plan, start)
    batch = plan.batches(corpus)[0]
    floor = AdapterRunner(plan, open_frozen_base(plan, warm_start.source_of(start)).without_reads(plan.config.model))

    def step_of(runner: AdapterRunner) -> Callable[[], None]:
        def step() -> None:
            nonlocal state
            state, _ = runner.step(state, batch)

        return step

    with closing(open_frozen_base(plan, warm_start.source_of(start))) as base:
        order = [*range(layers - 1), *reversed(range(layers))]
        work = {
            "step": step_of(AdapterRunner(plan, base)),
            "read": lambda: sum(1 for _ in base.layers.visit(order)),
            "compute": step_of(floor),
        }
        times: dict[str, list[float]] = {name: [] for name in work}
        for _ in range(rounds):
            for name, action in work.items():
                action()  # Uses up what was read ahead during another's turn.
                began = time.perf_counter()
                action()
                times[name].append(time.perf_counter() - began)
    ratios = [step / max(read, compute) for step, read, compute in zip(*times.values(), strict=True)]
    medians = {f"{name}_s": round(statistics.median(seconds), 3) for name, seconds in times.items()}
    spread = [round(extreme(ratios), 2) for extreme in (min, max)]
    return medians | {
        "step_over_the_larger": round(statistics.median(ratios), 2),
        "range": spread,
        "io": base.path["io"],
    }


PARTS = {"depth": depth, "overlap": overlap, "70b": seventy_billion}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--folder", default=".", help="on the disk to measure; default: the working directory")
    parser.add_argument("--layers", type=int, default=80, help="of the 70B shape, for a smaller disk")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    results = {}
    for part in arguments.parts:
        with tempfile.TemporaryDirectory(prefix="streaming-benchmark-", dir=arguments.folder) as folder:
            results[part] = PARTS[part](Path(folder).resolve(), arguments)
    if arguments.json:
        print(json.dumps(results))
        return
    for part, rows in results.items():
        print_table(part, rows)


if __name__ == "__main__":
    main()
