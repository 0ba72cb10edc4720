"""The `bitnet-jax` process: its signals and its exit. All else is imported only once Ctrl-C is handled."""

import os
import sys
import threading
from collections.abc import Sequence

from bitnet_jax.system.signals import die_of_stray_signals, run_command

__all__ = ["main", "run"]

# After a failure or a signal, JAX's exit would wait minutes for hosts that may be waiting for this one.
WAIT_FOR_HOSTS_SECONDS = 10
# New objects. At Python's own rate, the collector takes a tenth of the time of importing and tracing.
COLLECT_EVERY = 50_000


def run(argv: Sequence[str] | None = None) -> int:
    """Carry out a command, and return its exit status."""

    def command() -> int:
        from bitnet_jax.cli.commands import carry_out

        return carry_out(argv)

    return run_command(command)


def _silence_abandoned_writes() -> None:
    """When one write of a save fails and is reported, Orbax abandons the others, and each complains until the exit."""
    import logging
    import warnings

    def report_unraisable(problem: "sys.UnraisableHookArgs") -> None:
        if str(problem.exc_value) != "Event loop is closed":
            sys.__unraisablehook__(problem)

    sys.unraisablehook = report_unraisable
    logging.getLogger("absl").setLevel(logging.CRITICAL)
    warnings.filterwarnings("ignore", "coroutine .* was never awaited")


def main(argv: Sequence[str] | None = None) -> None:
    die_of_stray_signals()
    import gc
    import traceback

    from bitnet_jax.system.recall import begin_command

    begin_command()
    gc.set_threshold(COLLECT_EVERY)
    _silence_abandoned_writes()
    try:
        status = run(argv)
    except SystemExit as stop:
        if not isinstance(stop.code, int):
            raise
        status = stop.code
    except Exception:
        traceback.print_exc()
        status = 1
    distributed = sys.modules.get("jax.distributed")
    if status and distributed is not None and distributed.is_initialized():
        sys.stdout.flush()
        timer = threading.Timer(WAIT_FOR_HOSTS_SECONDS, os._exit, [status])
        timer.daemon = True
        timer.start()
    gc.freeze()  # Or the exit spends a third of a second collecting JAX's objects.
    sys.exit(status)
