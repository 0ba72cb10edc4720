"""SIGINT and SIGTERM as requests to save and leave."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType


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
