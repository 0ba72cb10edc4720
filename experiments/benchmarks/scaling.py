"""How a step's memory and time grow with the context and the depth, and what remat trades.

    python -m experiments.benchmarks.scaling [--parts attention remat depth] [--json]

Memory is the compiled step's temporary memory: all but the weights and the optimizer's state.
"""

import argparse
import json
import statistics
import time
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from bitnet_jax import load_config
from bitnet_jax.training.plan import TrainingPlan
from experiments.benchmarks.printing import print_table

NARROW = "model.width=128 model.heads=2 model.ffn=256 model.layers=1 tokenizer.kind=byte train.batch_size=1"
DEEP = "model.width=256 model.heads=4 model.ffn=768 model.layers=12 model.context=256 train.batch_size=16"
ROUNDS = 2
Table = dict[str, dict[str, Any]]


def compare(arms: Mapping[str, str], timed: bool = True) -> Table:
    """Compile every arm, then time their steps in turns."""
    results: Table = {}
    runs = {}
    for name, settings in arms.items():
        config = load_config("quickstart", ["mesh.data=1", "optimizer.name=adamw", *settings.split()])
        plan, start = TrainingPlan.planned(config, jax.devices()), time.perf_counter()
        step = plan.compile_step()
        memory: Any = step.memory_analysis()
        results[name] = {
            "compile_s": round(time.perf_counter() - start, 1),
            "memory_mib": round(memory.temp_size_in_bytes / 2**20, 1),
        }
        if timed:
            tokens = np.random.default_rng(0).integers(256, size=plan.abstract_batch.tokens.shape[1:], dtype=np.int32)
            runs[name] = step, plan.new_state(), plan.put_batch(tokens), list[float]()
    for _ in range(ROUNDS + 1):
        for name, (step, state, batch, times) in runs.items():
            start = time.perf_counter()
            state, _ = jax.block_until_ready(step(state, batch))
            runs[name] = step, state, batch, [*times, time.perf_counter() - start]
    for name, (*_, times) in runs.items():
        results[name]["step_ms"] = round(1000 * statistics.median(times[1:]))
    return results


def attention() -> Table:
    arms = {
        f"{back_end}, {'window ' + window if window else 'causal'}, {context}": (
            f"{NARROW} model.attention={back_end} model.context={context} model.window={window}"
        )
        for back_end in ("auto", "blockwise")
        for window in ("", "512")
        for context in (2048, 4096, 8192, 16384)
    }
    dense = {f"dense, causal, {n}": f"{NARROW} model.attention=dense model.context={n}" for n in (2048, 16384)}
    return compare(arms) | compare(dense, timed=False)


def remat() -> Table:
    """Activations are the memory that doubling the batch adds, which leaves the gradients out."""
    arms = {policy: f"{DEEP} model.remat={policy}" for policy in ("none", "matmuls", "full")}
    results = compare(arms)
    doubled = compare({policy: f"{settings} train.batch_size=32" for policy, settings in arms.items()}, timed=False)
    for policy, row in results.items():
        row["activations_mib"] = round(doubled[policy]["memory_mib"] - row["memory_mib"], 1)
    return results


def depth() -> Table:
    return compare({f"{layers} layers": f"{DEEP} model.layers={layers}" for layers in (2, 6, 12, 48, 192)}, timed=False)


def main() -> None:
    parts = {"attention": attention, "remat": remat, "depth": depth}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    report = {name: parts[name]() for name in arguments.parts}
    if arguments.json:
        print(json.dumps(report))
        return
    for name, table in report.items():
        print_table(name, table)


if __name__ == "__main__":
    main()
