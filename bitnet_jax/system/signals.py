"""Ctrl-C and SIGTERM. The handler sets a flag, which the loop reads between steps. Other code is interrupted.

A command imports this before it can handle a signal, so it imports little.
"""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

from bitnet_jax.errors import StorageError, exit_status_of

RETRY_SECONDS = 0.1

_SIGNALS = (signal.SIGTERM, signal.SIGINT)


def stop_for(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)


def is_stop(error: BaseException | None) -> bool:
    return isinstance(error, KeyboardInterrupt) or (isinstance(error, SystemExit) and error.code == 143)


class StopRequest:
    """The signal that has come, if any. Nested blocks share one."""

    current: "StopRequest | None" = None

    def __init__(self) -> None:
        self.signal_number, self.is_deferred, self.interrupts = 0, False, False
        self._imports_around, self._is_retry = _imports_in(sys._getframe()), False

    def note(self, number: int, frame: FrameType | None) -> None:
        # An ablation's runs get both the terminal's Ctrl-C and a SIGTERM, in either order, and must still save.
        insists = number == signal.SIGINT and (self.signal_number == number or self.interrupts) and not self._is_retry
        self.signal_number, self._is_retry = number, False
        if insists or not (self.is_deferred or self.interrupts):
            if not insists and _imports_in(frame) > self._imports_around:  # An interrupted extension module may abort.
                return self.retry()
            self.interrupts = True
            raise stop_for(number)

    def retry(self) -> None:
        def send() -> None:
            if StopRequest.current is self and not self.interrupts:
                self._is_retry = True
                signal.pthread_kill(threading.main_thread().ident or 0, self.signal_number)

        self.interrupts = False
        threading.Timer(RETRY_SECONDS, send).start()


@contextmanager
def stopping_on_signals(defers: bool = False) -> Iterator[StopRequest]:
    """In this block or function, Ctrl-C raises KeyboardInterrupt and SIGTERM raises SystemExit(143).

    With `defers` a signal only sets the flag, unless it is a second Ctrl-C. The block around this one then raises it.
    """
    if threading.current_thread() is not threading.main_thread():  # Signals never reach other threads.
        yield StopRequest()
        return
    outer, hook, request = StopRequest.current, sys.unraisablehook, StopRequest.current or StopRequest()
    was_deferred, handlers = request.is_deferred, {number: signal.getsignal(number) for number in _SIGNALS}
    try:
        StopRequest.current, request.is_deferred, request.interrupts = request, defers or was_deferred, False
        # Python drops an exception that is raised in a garbage collector's callback, and JAX has one.
        sys.unraisablehook = lambda problem: request.retry() if is_stop(problem.exc_value) else hook(problem)
        for number in _SIGNALS:
            signal.signal(number, request.note)
        yield request
        if request.signal_number and not request.is_deferred and not is_stop(sys.exception()):
            request.interrupts = True
            raise stop_for(request.signal_number)
    except SystemExit as error:  # Such as argparse's, before a retry could arrive.
        if request.signal_number and not error.code:
            raise stop_for(request.signal_number) from None
        raise
    except Exception as error:
        # A library may have turned the interrupt into an error of its own. A failed save, though, must be heard of.
        if request.interrupts and not isinstance(error, StorageError):
            raise stop_for(request.signal_number) from None
        raise
    finally:
        StopRequest.current, request.is_deferred, sys.unraisablehook = outer, was_deferred, hook
        for number, handler in handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def run_command(command: Callable[[], int], *, resumable: bool = False) -> int:
    """Its exit status. It should do its own imports, so that Ctrl-C during them prints no traceback."""
    return exit_status_of(stopping_on_signals()(command), resumable=resumable)


def die_of_stray_signals() -> None:
    """For a program's first line. Before and after its command there is nothing to clean up, and no `except`."""
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_DFL)


def _imports_in(frame: FrameType | None) -> int:
    count = 0
    while frame is not None:
        count, frame = count + (frame.f_code.co_filename == "<frozen importlib._bootstrap>"), frame.f_back
    return count
