"""Handling SIGINT and SIGTERM so that a run can save and clean up before it exits."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType


def exit_on_sigterm() -> None:
    """Make SIGTERM raise SystemExit, so that `finally` blocks release leases and stop child processes."""
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))


@dataclass
class StopRequest:
    signal_number: int = 0


@contextmanager
def deferring_signals() -> Iterator[StopRequest]:
    """Note a signal and carry on, so that the loop can stop between steps. A second Ctrl-C interrupts at once."""
    request = StopRequest()
    if threading.current_thread() is not threading.main_thread():  # Signals never reach other threads.
        yield request
        return

    def note(number: int, frame: FrameType | None) -> None:
        if number == request.signal_number == signal.SIGINT:
            raise KeyboardInterrupt
        request.signal_number = number

    previous = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield request
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
