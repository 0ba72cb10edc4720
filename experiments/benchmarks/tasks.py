"""lm-evaluation-harness through our adapter, beside its own `hf` model: the answers, and the time for each task.

    python -m experiments.benchmarks.tasks MODEL --tasks A,B [--include-path DIR] [--limit N] [--apply-chat-template]

It needs the `peers` extra. Both run in float32, and take turns. The peer counts at its faster batch size.
"""

import argparse
import statistics
import time
from typing import Any

import lm_eval
import numpy as np
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from bitnet_jax import load
from bitnet_jax.inference.harness import HarnessModel
from experiments.benchmarks.printing import print_table


def run(model: Any, task: str, manager: TaskManager, arguments: argparse.Namespace) -> tuple[float, list[Any]]:
    """The seconds, and each example's responses."""
    options = {"limit": arguments.limit, "apply_chat_template": arguments.apply_chat_template, "bootstrap_iters": 0}
    start = time.perf_counter()
    found = lm_eval.simple_evaluate(model, tasks=[task], task_manager=manager, **options)
    return time.perf_counter() - start, [[each[0] for each in sample["resps"]] for sample in found["samples"][task]]


def agreement(ours: list[Any], theirs: list[Any]) -> dict[str, Any]:
    if isinstance(ours[0][0], str):
        return {"same_answers": sum(first == second for first, second in zip(ours, theirs, strict=True))}
    pairs = [[np.reshape(each, (len(each), -1))[:, 0] for each in pair] for pair in zip(ours, theirs, strict=True)]
    return {
        "same_answers": sum(int(first.argmax() == second.argmax()) for first, second in pairs),
        "largest_gap_in_nats": float(f"{max(abs(first - second).max() for first, second in pairs):.2g}"),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", metavar="MODEL", help="a float model that transformers loads too")
    parser.add_argument("--tasks", required=True, metavar="A,B")
    parser.add_argument("--include-path", metavar="DIR", help="look here, and not among the harness's own tasks")
    parser.add_argument("--limit", type=int)
    parser.add_argument("--apply-chat-template", action="store_true")
    parser.add_argument("--precision", default="float32", choices=["float32", "auto"], help="ours")
    parser.add_argument("--peer-batch-sizes", type=int, nargs="+", default=[8, 32])
    parser.add_argument("--rounds", type=int, default=3, help="our first one includes compiling")
    arguments = parser.parse_args()
    manager = TaskManager(include_path=arguments.include_path, include_defaults=not arguments.include_path)
    ours = HarnessModel(load(arguments.model, precision=arguments.precision))
    peers = [
        HFLM(arguments.model, device="cpu", dtype="float32", batch_size=size) for size in arguments.peer_batch_sizes
    ]
    results = {}
    for task in arguments.tasks.split(","):
        rounds = [[run(model, task, manager, arguments) for model in (ours, *peers)] for _ in range(arguments.rounds)]
        seconds = [(own[0], min(each[0] for each in others)) for own, *others in rounds]
        results[task] = {
            "examples": len(rounds[0][0][1]),
            **agreement(rounds[0][0][1], rounds[0][1][1]),
            "our_seconds": [round(own, 1) for own, _ in seconds],
            "peer_seconds": [round(peer, 1) for _, peer in seconds],
            "speed_up": round(statistics.median(peer / own for own, peer in seconds), 2),
        }
    print_table("", results)


if __name__ == "__main__":
    main()
