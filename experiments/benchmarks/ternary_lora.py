"""What `lora.ternary` gains, as a share of what float adapters gain, from a GGUF export and at the default rates.

    python -m experiments.benchmarks.ternary_lora stories.txt train.batch_size=8

The quick start's model learns 24 made-up facts, and apart from that the text, of which some is held out.
"""

import argparse
import json
import logging
import tempfile
from pathlib import Path

import bitnet_jax
from experiments.benchmarks.tuning import Job, measure, toy_job


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="for every tune")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--factors", nargs="+", type=float, default=[1], help="times the ternary adapters' rate")
    parser.add_argument("--dir", type=Path, default=Path("runs/tuning"), help="for the data and the first models")
    arguments = parser.parse_intermixed_args()
    arguments.dir.mkdir(parents=True, exist_ok=True)
    logging.getLogger("bitnet_jax").setLevel(logging.ERROR)
    facts = toy_job("chat-lora", arguments.dir)
    chat, base = (
        bitnet_jax.export(arguments.dir / name, "gguf", arguments.dir / f"{name}.gguf") for name in ("hedging", "base")
    )
    jobs = {
        "facts": facts._replace(settings=[*facts.settings[1:], f"model.init_from={chat}"]),
        "text": Job([f"model.init_from={base}", f"data.train={arguments.text}"], lambda _: {}),
    }
    for name, job in jobs.items():
        for seed in arguments.seeds:
            for is_ternary, factor in ((False, 1), *((True, each) for each in arguments.factors)):
                settings = ["train.steps=200", f"run.seed={seed}", f"lora.ternary={is_ternary}", *arguments.overrides]
                with tempfile.TemporaryDirectory(dir=arguments.dir) as folder:
                    found = measure("chat-lora", job, factor, Path(folder), settings)
                print(json.dumps(found | {"job": name, "seed": seed, "ternary": is_ternary}), flush=True)


if __name__ == "__main__":
    main()
