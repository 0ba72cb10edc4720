"""The seconds of a warm `generate`, from the start of its process to the end, beside another checkout's.

python -m experiments.benchmarks.start_up MODEL [--beside FOLDER]
"""

import argparse
import statistics
import subprocess
import sys
import time
from pathlib import Path

from experiments.benchmarks.printing import print_table


def seconds(checkout: Path, model: Path) -> float:
    command = [sys.executable, "-m", "bitnet_jax", "generate", str(model), "--prompt", "def main(", "--seed", "0"]
    start = time.perf_counter()
    subprocess.run(command, cwd=checkout, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, metavar="MODEL")
    parser.add_argument("--beside", type=Path, metavar="FOLDER", help="a checkout whose kernels are built")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    checkouts = [Path(__file__).parents[2], *filter(None, [arguments.beside])]
    # The first round fills the caches.
    _, *rounds = ([seconds(each, arguments.model.resolve()) for each in checkouts] for _ in range(arguments.rounds + 1))
    rows = {
        str(checkout): {
            "seconds": round(statistics.median(times[index] for times in rounds), 2),
            "our_share_of_that": round(statistics.median(times[0] / times[index] for times in rounds), 2),
        }
        for index, checkout in enumerate(checkouts)
    }
    print_table("checkout", rows)


if __name__ == "__main__":
    main()
