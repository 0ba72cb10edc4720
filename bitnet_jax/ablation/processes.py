"""Checking and training in child processes, so that this one never holds the accelerator."""

import logging
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from bitnet_jax.ablation.outcomes import ArmFacts
from bitnet_jax.ablation.plan import Trial
from bitnet_jax.errors import BitnetError, OutOfMemoryError
from bitnet_jax.system.signals import stopping_on_signals
from bitnet_jax.system.storage import Location, reporting_write_errors

log = logging.getLogger(__name__)


@contextmanager
def helper_process(command: Sequence[str], **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    """A child with nothing to save, killed at the block's end. The terminal's Ctrl-C stops it only by way of that."""
    with ExitStack() as running:
        with stopping_on_signals(), stopping_on_signals(defers=True):
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])  # The child inherits it.
            try:
                process = running.enter_context(subprocess.Popen(command, stdin=subprocess.DEVNULL, **options))
                running.callback(process.kill)
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        yield process


def check_in_child(trials: Sequence[Trial]) -> dict[str, ArmFacts]:
    with tempfile.TemporaryDirectory() as work:
        file = Path(work) / "trials.pickle"
        file.write_bytes(pickle.dumps(trials))
        command = [sys.executable, "-m", "bitnet_jax.ablation.checking", str(file)]
        with helper_process(command, env=child_environment()) as process:
            status = process.wait()
        if status:
            raise BitnetError(f"Checking the arms failed with status {status}, and nothing was trained.")
        answer = pickle.loads(file.read_bytes())
    if isinstance(answer, BitnetError):
        raise answer
    return answer


class Child:
    """A trial's `bitnet-jax train`. Its output goes to a log beside the run folder."""

    def __init__(self, trial: Trial) -> None:
        self.trial, self.log_file = trial, Location(f"{trial.run_dir}.log")
        with reporting_write_errors(self.log_file):
            local = self.log_file.local
            self._output = local.open("a+b") if local else tempfile.TemporaryFile()  # noqa: SIM115
        self._start = self._output.tell()
        command = [sys.executable, "-m", "bitnet_jax", "train", f"--config={trial.base}", *trial.overrides]
        self.process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=self._output, stderr=subprocess.STDOUT, env=child_environment()
        )

    def finish(self) -> tuple[str | None, str]:
        """Wait for it. Returns the kind of its failure, if any, and the reason."""
        status = self.process.wait()
        with self._output:
            self._output.seek(self._start)
            output = self._output.read()
        if self.log_file.local is None:
            self.log_file.write((self.log_file.read() if self.log_file.exists() else b"") + output)
        if status in (0, 128 + signal.SIGINT, 128 + signal.SIGTERM, -signal.SIGINT, -signal.SIGTERM):
            return None, ""
        if status == -signal.SIGKILL:
            return "killed", "The process was killed, as the system does when it runs out of memory."
        reason = failure_reason(output.decode(errors="replace")) or f"Exit status {status}."
        return "out_of_memory" if status == OutOfMemoryError.exit_status else "failed", reason


def stop(children: Sequence[Child]) -> None:
    """Let each child save. It gets SIGTERM, because it may have seen the terminal's Ctrl-C and a second would abort."""
    try:
        for child in children:
            child.process.terminate()
        if children:
            log.info("Saving %d run(s). Press Ctrl-C to stop without saving.", len(children))
        for child in children:
            child.finish()
    finally:
        for child in children:
            child.process.kill()
            child.process.wait()


def failure_reason(output: str) -> str:
    """Our own error message, or else the last traceback's exception."""
    _, is_ours, message = f"\n{output}".rpartition("\nError: ")
    if is_ours:
        return message.strip()
    _, has_traceback, frames = output.rpartition("Traceback (most recent call last):\n")
    return next((line for line in frames.splitlines() if line[:1].strip()), "") if has_traceback else ""


def child_environment() -> dict[str, str]:
    """A notebook may have found the package through a change to sys.path, which a child wouldn't inherit."""
    home = Path(__file__).resolve().parents[2]
    if home.name in ("site-packages", "dist-packages"):
        return dict(os.environ)
    return dict(os.environ) | {"PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(home)]))}
