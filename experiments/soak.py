"""Stop runs with SIGKILL, SIGTERM and Ctrl-C in every phase, and check that each ends exactly as an unbroken one.

python -m experiments.soak [--kills 50] [--seed 0] [--json] [key=value ...]
"""

import argparse
import hashlib
import itertools
import json
import random
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from bitnet_jax.system.signals import run_command

# Saves follow one another closely, so that many kills land inside one. Dropout and float16 add state to lose.
SETTINGS = """model.width=64 model.layers=2 model.ffn=128 model.context=32 model.dropout=0.1 tokenizer.kind=byte
    data.max_tokens=50000 train.precision=float16 train.steps=60 train.batch_size=4 train.log_every=3 eval.every=10
    eval.patience=9 checkpoint.every_steps=7 mesh.data=1 run.sample_tokens=0 run.export=[hf,gguf]"""
TIMED = ("time", "wait", "per_second", "memory", "mfu")
PHASES = ("imports", "data", "start-up", "training", "export")
SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT)
SIGNALS_PER_RUN = 15
COLD_SHARE = 0.3
MOST_ROWS_AFTER_A_SIGNAL = 4  # Of the steps and the evaluation that were under way.
PATIENCE_SECONDS = 300

Record = dict[str, Any]


class Launch:
    """One process of the run in `scratch`."""

    def __init__(self, scratch: Path, overrides: Sequence[str], is_cold: bool = False) -> None:
        self.folder, self._log = scratch / "run", scratch / "log"
        if is_cold:
            shutil.rmtree(scratch / "tokens", ignore_errors=True)
        settings = [*SETTINGS.split(), *overrides, f"run.dir={self.folder}", f"data.cache_dir={scratch / 'tokens'}"]
        command = [sys.executable, "-u", "-m", "experiments.run", "--config", "quickstart", *settings]
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log)
        self.began, self._phase = time.monotonic(), 0

    def output(self) -> str:
        return self._log.read_text(errors="replace")

    def phase(self) -> int:
        output, holder = self.output(), None
        with suppress(OSError, ValueError):
            holder = json.loads((self.folder / "lease.json").read_text())["pid"]
        has_started = "Run folder:" in output
        has_trained = "has already finished" in output or (has_started and (self.folder / "summary.json").exists())
        signs = (True, holder == self.process.pid, has_started, "Devices:" in output, has_trained)
        self._phase = max(self._phase, *(phase for phase, sign in enumerate(signs) if sign))
        return self._phase

    def wait_for(self, condition: Callable[[], bool]) -> None:
        while self.process.poll() is None and not condition():
            time.sleep(0.01)

    def reach(self, phase: int) -> float:
        self.wait_for(lambda: self.phase() >= phase)
        return time.monotonic()

    def handles_signals(self) -> bool:
        """Before the package's first lines have run, Ctrl-C is up to the interpreter, which prints a traceback."""
        with suppress(OSError):
            caught = Path(f"/proc/{self.process.pid}/status").read_text().partition("SigCgt:")[2].split()[0]
            return bool(int(caught, 16) >> (signal.SIGTERM - 1) & 1) or self.phase() > 0
        return time.monotonic() > self.began + 1

    def outcome(self) -> Record:
        if self.process.wait() != 0 or "Traceback" in self.output():
            raise RuntimeError(f"The run exited with {self.process.returncode}:\n{self.output()}")
        rows = map(json.loads, (self.folder / "metrics.jsonl").read_text().splitlines())
        untimed = [{key: value for key, value in row.items() if not any(part in key for part in TIMED)} for row in rows]
        summary = json.loads((self.folder / "summary.json").read_text())
        return {**summary, "rows": untimed, "exports": checksums(self.folder / "exports")}

    def close(self) -> None:
        self.process.kill()
        self.process.wait()


def checksums(folder: Path) -> dict[str, str]:
    """Not of hidden files: a kill leaves the draft of an export."""
    files = {str(file.relative_to(folder)): file for file in folder.rglob("*") if file.is_file()}
    return {name: hashlib.sha256(file.read_bytes()).hexdigest() for name, file in files.items() if name[0] != "."}


def interrupt(launch: Launch, phase: int, delay: float, number: signal.Signals) -> Record | None:
    """Send the signal `delay` seconds into the phase, and judge the exit. None if the run had ended by then."""
    due = launch.reach(phase) + delay
    launch.wait_for(lambda: time.monotonic() >= due and (number != signal.SIGINT or launch.handles_signals()))
    phase_name, sent = PHASES[launch.phase()], time.monotonic()
    if launch.process.poll() is not None:
        return None
    launch.process.send_signal(number)
    before = launch.output()
    with suppress(subprocess.TimeoutExpired):
        launch.process.wait(PATIENCE_SECONDS)
    status, output = launch.process.returncode, launch.output()
    if status == 0 and "Best validation" in before:  # The kernel was already taking the process down.
        return None
    rows_after = len(re.findall(r"^step +\d+/", output[len(before) :], re.MULTILINE))
    # Before and after the command, the signal itself ends the process. A shell shows the same status for that.
    may_die = number == signal.SIGKILL or phase_name == "imports" or "Best validation" in output
    trial = {
        "signal": number.name,
        "phase": phase_name,
        "killed_after_s": round(sent - launch.began, 3),
        "mid_save": any((launch.folder / "checkpoints").glob("*.partial")),
        "status": status,
        "lost": status in (0, None) or rows_after > MOST_ROWS_AFTER_A_SIGNAL,
        "wrong_status": status != 128 + number and not (may_die and status == -number),
        "traceback": "Traceback" in output,
    }
    return trial | ({"output": output} if trial["lost"] or trial["wrong_status"] or trial["traceback"] else {})


def measure_unbroken(scratch: Path, overrides: Sequence[str]) -> tuple[Record, list[float]]:
    """Its outcome, and the length of each phase."""
    for _ in range(2):  # The first fills the compile cache.
        with closing(Launch(scratch, overrides, is_cold=True)) as launch:
            starts = [launch.reach(phase) for phase in range(len(PHASES) + 1)]
            expected = launch.outcome()
        shutil.rmtree(launch.folder)
    return expected, [end - start for start, end in itertools.pairwise(starts)]


def soak(kills: int, seed: int, overrides: Sequence[str], scratch: Path) -> Record:
    """Each run takes many signals, and is started again after each, before it may finish and is compared."""
    expected, lengths = measure_unbroken(scratch, overrides)
    rng, training, exports = random.Random(seed), PHASES.index("training"), scratch / "run/exports"
    # The two counts have no common factor, so each fifteen in a row pair every phase with every signal.
    pairs = zip(itertools.cycle(reversed(range(len(PHASES)))), itertools.cycle(SIGNALS))
    trials: list[Record] = []
    while len(trials) < kills:
        plan = list(itertools.islice(pairs, min(SIGNALS_PER_RUN, kills - len(trials))))
        plan.sort(key=lambda pair: (pair[0] > training, rng.random()))  # After the last step, only exports are left.
        stretches = sum(phase == training for phase, _ in plan)
        first = len(trials)
        for phase, number in plan:
            delay = rng.uniform(0, lengths[phase] / (stretches if phase == training else 1))
            is_cold = rng.random() < COLD_SHARE or PHASES[phase] == "data"
            if phase > training and checksums(exports) == expected["exports"]:  # So that there is work to interrupt.
                shutil.rmtree(exports, ignore_errors=True)
            with closing(Launch(scratch, overrides, is_cold)) as launch:
                if trial := interrupt(launch, phase, delay, number):
                    trials.append(trial | {"cold_cache": is_cold})
                    print(f"{len(trials)}/{kills} {trials[-1]}", file=sys.stderr, flush=True)
                else:
                    launch.outcome()  # It must have ended well.
        with closing(Launch(scratch, overrides)) as launch:
            identical = launch.outcome() == expected
        trials[first:] = [trial | {"identical": identical} for trial in trials[first:]]
        shutil.rmtree(launch.folder)
    facts = ("mid_save", "identical", "cold_cache", "lost", "wrong_status", "traceback")
    counts = {name: sum(trial[name] for trial in trials) for name in facts}
    sent = Counter((trial["phase"], trial["signal"]) for trial in trials)
    by_phase = {phase: {number.name: sent[phase, number.name] for number in SIGNALS} for phase in PHASES}
    return {
        "kills": kills,
        **counts,
        "by_phase": by_phase,
        "weights_sha256": expected["weights_sha256"],
        "trials": trials,
    }


def describe(report: Record) -> str:
    rows = [["", *(number.name for number in SIGNALS)]]
    rows += [[phase, *counts.values()] for phase, counts in report["by_phase"].items()]
    return "".join("{:<9}{:>9}{:>9}{:>9}\n".format(*row) for row in rows) + (
        "{identical} of {kills} signals were in runs that ended bit-identical; {mid_save} came in the middle of a "
        "save, and {cold_cache} to a process with a cold token cache.\n"
        "{lost} were lost, {wrong_status} gave a wrong exit status, and {traceback} a traceback."
    ).format(**report)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=50, help="how many signals to send")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    arguments = parser.parse_args()
    if arguments.kills < 1:
        parser.error("--kills must be at least 1")
    if taken := [word for word in arguments.overrides if word.startswith(("run.dir=", "data.cache_dir="))]:
        parser.error(f"leave out {taken[0]}: the soak deletes its folders, so it makes them itself, in TMPDIR")
    with tempfile.TemporaryDirectory() as scratch:
        report = soak(arguments.kills, arguments.seed, arguments.overrides, Path(scratch))
    print(json.dumps(report) if arguments.json else describe(report))
    return int(report["identical"] != report["kills"] or any("output" in trial for trial in report["trials"]))


if __name__ == "__main__":
    sys.exit(run_command(main))
