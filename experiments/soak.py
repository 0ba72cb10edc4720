"""Kill runs at random moments, and check that each ends exactly as an unbroken one.

python -m experiments.soak [--kills 50] [--seed 0] [--json] [key=value ...]
"""

import argparse
import json
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

# Saves follow one another closely, so that many kills land inside one. Dropout and float16 add state to lose.
SETTINGS = """model.width=64 model.layers=2 model.ffn=128 model.context=32 model.dropout=0.1 tokenizer.kind=byte
    data.max_tokens=50000 train.precision=float16 train.steps=60 train.batch_size=4 train.log_every=3 eval.every=10
    eval.patience=9 checkpoint.every_steps=7 mesh.data=1 run.sample_tokens=0"""
TIMED = ("time", "wait", "per_second", "memory", "mfu")


def start(folder: Path, overrides: Sequence[str]) -> subprocess.Popen[bytes]:
    """Launch a run, and return once it has made its folder: before that there is nothing to damage."""
    command = ["-m", "experiments.run", "--config", "quickstart", *SETTINGS.split(), *overrides, f"run.dir={folder}"]
    with folder.with_suffix(".log").open("ab") as log:
        process = subprocess.Popen([sys.executable, *command], stdout=log, stderr=log)
    while not folder.exists() and process.poll() is None:
        time.sleep(0.002)
    return process


def outcome(folder: Path, process: subprocess.Popen[bytes]) -> dict[str, Any]:
    if process.wait() != 0:
        raise RuntimeError(f"The run exited with {process.returncode}:\n{folder.with_suffix('.log').read_text()}")
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    untimed = [{key: value for key, value in row.items() if not any(part in key for part in TIMED)} for row in rows]
    return {**json.loads((folder / "summary.json").read_text()), "rows": untimed}


def soak(kills: int, seed: int, overrides: Sequence[str], scratch: Path) -> dict[str, Any]:
    outcome(scratch / "warm-up", start(scratch / "warm-up", overrides))  # Fills the caches.
    process = start(scratch / "unbroken", overrides)
    began = time.time()
    expected = outcome(scratch / "unbroken", process)
    duration = (scratch / "unbroken/summary.json").stat().st_mtime - began
    rng = random.Random(seed)
    trials: list[dict[str, Any]] = []
    while len(trials) < kills:
        folder, delay = scratch / "killed", rng.uniform(0, duration)
        process = start(folder, overrides)
        time.sleep(delay)
        process.kill()
        if process.wait() != 0:  # Otherwise it had already finished.
            mid_save = any((folder / "checkpoints").glob("*.partial"))
            identical = outcome(folder, start(folder, overrides)) == expected
            trials.append({"killed_after_s": round(delay, 3), "mid_save": mid_save, "identical": identical})
            print(f"{len(trials)}/{kills} {trials[-1]}", file=sys.stderr, flush=True)
        shutil.rmtree(folder)
    counts = {name: sum(trial[name] for trial in trials) for name in ("mid_save", "identical")}
    return {"kills": kills, **counts, "weights_sha256": expected["weights_sha256"], "trials": trials}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        report = soak(arguments.kills, arguments.seed, arguments.overrides, Path(scratch))
    summary = "{identical} of {kills} killed runs ended bit-identical; {mid_save} were killed in the middle of a save."
    print(json.dumps(report) if arguments.json else summary.format(**report))
    sys.exit(report["identical"] != report["kills"])


if __name__ == "__main__":
    main()
