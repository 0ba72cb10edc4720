"""How fast `prepare` turns conversations into tokens, here and in another checkout of this project, taking turns.

    python -m experiments.benchmarks.conversations chats.jsonl --against ../older tokenizer.kind=byte

Each measurement is a fresh process with an empty cache, and includes its start.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def seconds_to_prepare(checkout: Path, data: Path, settings: list[str]) -> float:
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-m", "bitnet_jax", "prepare", f"data.train={data}", f"data.cache_dir={cache}"]
        start = time.perf_counter()
        subprocess.run([*command, *settings], cwd=checkout, check=True, stdout=subprocess.DEVNULL)
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("settings", nargs="*", metavar="key=value")
    parser.add_argument("--against", type=Path, required=True, help="a checkout whose extensions are built in place")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_intermixed_args()
    data, checkouts = arguments.data.resolve(), (Path(__file__).parents[2], arguments.against)
    rounds = [
        [seconds_to_prepare(each, data, arguments.settings) for each in checkouts] for _ in range(arguments.rounds)
    ]
    for checkout, seconds in zip(checkouts, zip(*rounds, strict=True), strict=True):
        print(f"{checkout}: {data.stat().st_size / 1e6 / statistics.median(seconds):.2f} MB/s")
    print(f"Our speed over theirs: {statistics.median(theirs / ours for ours, theirs in rounds):.2f}")


if __name__ == "__main__":
    main()
