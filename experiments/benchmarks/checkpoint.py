"""How long a save holds training up, against a blocking save of the same state.

python -m experiments.benchmarks.checkpoint [--json] [--folder DIR]
"""

import argparse
import json
import statistics
import tempfile
import time
from typing import Any

import jax
import numpy as np

from bitnet_jax import load_config
from bitnet_jax.config import CheckpointConfig
from bitnet_jax.runs.checkpoints import CheckpointWriter
from bitnet_jax.runs.manifest import CheckpointFolder
from bitnet_jax.system.devices import describe_devices
from bitnet_jax.system.storage import Location
from bitnet_jax.training.plan import TrainingPlan

SHAPE = "model.width=1024 model.heads=8 model.ffn=3072 model.context=64 tokenizer.vocab_size=4096 mesh.data=1"


def measure(layers: int, rounds: int, folder: str) -> dict[str, Any]:
    config = load_config(
        "quickstart", [*SHAPE.split(), f"model.layers={layers}", "train.batch_size=2", "optimizer.name=adamw"]
    )
    plan = TrainingPlan.planned(config, jax.devices())
    step, state = plan.compile_step(), plan.new_state()
    batch = plan.put_batch(np.random.default_rng(0).integers(4096, size=(2, 65), dtype=np.int32))
    checkpoints = CheckpointFolder(Location.of(folder))
    writer = CheckpointWriter(checkpoints, CheckpointConfig(keep=1), latest_step=None, before_commit=lambda: None)

    def timed_step() -> float:
        nonlocal state
        start = time.perf_counter()
        state, _ = jax.block_until_ready(step(state, batch))
        return time.perf_counter() - start

    def timed_save(block: bool) -> float:
        start = time.perf_counter()
        progress = {"step": int(state.step), "best_step": None}
        writer.save(progress, weights=state.params, trainer=state._replace(params={}))
        if block:
            writer.wait()
        return time.perf_counter() - start

    timed_step()
    timed_save(block=True)
    samples = []
    for _ in range(rounds):
        plain = statistics.median(timed_step() for _ in range(3))
        blocking = timed_save(block=True)
        timed_step()
        # On a CPU the steps beside a save also lose the cores that it uses.
        stall, slowdown, saving = timed_save(block=False), 0.0, int(state.step)
        while checkpoints.steps() != [saving]:
            slowdown += timed_step() - plain
        writer.wait()
        samples.append({"step_s": plain, "blocking_save_s": blocking, "stall_s": stall, "slowdown_s": slowdown})
    writer.close()
    medians = {key: round(statistics.median(sample[key] for sample in samples), 3) for key in samples[0]}
    return {
        "devices": describe_devices(list(plan.mesh.devices.flat)),
        "state_bytes": sum(leaf.nbytes for leaf in jax.tree.leaves(state)),
        **medians,
        "stall_share": round(medians["stall_s"] / medians["blocking_save_s"], 3),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=7, help="each adds 164 MB of state")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", help="a folder on the disk to measure; by default the temporary one")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        report = measure(arguments.layers, arguments.rounds, folder)
    print(json.dumps(report) if arguments.json else "\n".join(f"{key:<16} {value}" for key, value in report.items()))


if __name__ == "__main__":
    main()
