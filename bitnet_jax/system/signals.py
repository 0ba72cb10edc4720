"""Handling Ctrl-C and SIGTERM, so that none is lost and a run can save and clean up before it exits.

A handler's exception is raised in whatever code happens to run, and a garbage collector's callback, a `__del__` or a
bare `except` drops it. So the signal is also noted, and a timer raises it again until it is on its way out.

A command imports this before it can handle a signal, so it imports little.
"""

import signal
import sys
import threading
from collections.abc import Callable
from contextlib import ContextDecorator, ExitStack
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

    def __init__(self) -> None:
        self.signal_number = 0
        self.is_deferred = False
        self.interrupts = False
        """It is being raised wherever the code is, rather than left for the code to find."""
        self._is_open = self._is_retrying = False
        self._undo = ExitStack()

    def open(self) -> None:
        self._is_open = True
        self._imports_around, self._error_around = _imports_in(_stack(sys._getframe())), sys.exception()
        self._report_others, sys.unraisablehook = sys.unraisablehook, self._report_unraisable

    def close(self) -> None:
        self._is_open = False
        self._undo.close()
        sys.unraisablehook = self._report_others

    def note(self, number: int, frame: FrameType | None) -> None:
        # An ablation's runs get both the terminal's Ctrl-C and a SIGTERM, in either order, and must still save.
        insists = number == signal.SIGINT and (
            self.signal_number == signal.SIGINT or bool(self.signal_number and not self.is_deferred)
        )
        self.signal_number = number
        if insists or not self.is_deferred:
            self.interrupt()
            self._raise_if_safe(number, frame, insists)

    def interrupt(self) -> None:
        self.interrupts = True
        if self._is_open and not self._is_retrying:
            self._is_retrying = True
            self._undo.callback(_restore, signal.SIGALRM, signal.signal(signal.SIGALRM, self._raise_if_safe))
            timer = signal.setitimer(signal.ITIMER_REAL, RETRY_SECONDS, RETRY_SECONDS)
            self._undo.callback(signal.setitimer, signal.ITIMER_REAL, *timer)

    def is_under_way(self) -> bool:
        """Whether the code that runs is an `except`, a `finally` or an `__exit__` that the stop has led to."""
        error = sys.exception()
        while error is not None and error is not self._error_around:
            if is_stop(error):
                return True
            error = error.__context__
        return False

    def _raise_if_safe(self, _: int, frame: FrameType | None, insists: bool = False) -> None:
        stack = _stack(frame)
        in_own_code = any(each.f_globals is globals() and each.f_code is not run_command.__code__ for each in stack)
        if in_own_code or not (self.interrupts and self._is_open):
            return
        # An extension module that is interrupted while it loads prints a traceback, or aborts.
        if insists or not (self.is_under_way() or _imports_in(stack) > self._imports_around):
            raise stop_for(self.signal_number)

    def _report_unraisable(self, problem: "sys.UnraisableHookArgs") -> None:
        if not (self.interrupts and is_stop(problem.exc_value)):
            self._report_others(problem)


class _Block(ContextDecorator):
    """A class, because a signal could cut in between a `with` and a generator's `finally`."""

    innermost: "_Block | None" = None

    def __init__(self, defers: bool) -> None:
        self._defers, self._is_active = defers, False

    def _recreate_cm(self) -> "_Block":
        return _Block(self._defers)

    def __enter__(self) -> StopRequest:
        if threading.current_thread() is not threading.main_thread():  # Signals never reach other threads.
            return StopRequest()
        self._outer, _Block.innermost = _Block.innermost, self
        self._request: StopRequest = self._outer._request if self._outer else StopRequest()
        request, self._is_active = self._request, True
        if not self._outer:
            request.open()
        self._defers |= request.is_deferred  # Such as a callback of the loop that uses the package.
        request.is_deferred, request.interrupts = self._defers, False
        if request.signal_number and not self._defers:
            request.interrupt()
        self._previous = {number: signal.signal(number, request.note) for number in _SIGNALS}
        return request

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if not self._is_active:
            return
        request, _Block.innermost = self._request, self._outer
        if self._outer:
            request.is_deferred = self._outer._defers
        else:
            request.close()
        for number, handler in self._previous.items():
            _restore(number, handler)
        if self._defers or not request.signal_number or is_stop(error):
            return
        # A library may have turned the interrupt into an error of its own. A failed save, though, must be heard of.
        is_lost = request.interrupts and not isinstance(error, StorageError) if error else not request.is_under_way()
        if is_lost:
            raise stop_for(request.signal_number) from None


def stopping_on_signals() -> _Block:
    """In this block or function, Ctrl-C raises KeyboardInterrupt and SIGTERM raises SystemExit(143), without fail.

    Only a second Ctrl-C cuts into an import, or into the cleaning up after an earlier signal.
    """
    return _Block(defers=False)


def deferring_signals() -> _Block:
    """Note a signal and carry on, so that the loop can stop between steps. A second Ctrl-C interrupts at once.

    If nothing has acted on it by then, the `stopping_on_signals` around this block raises it at its end.
    """
    return _Block(defers=True)


def run_command(command: Callable[[], int], *, resumable: bool = False) -> int:
    """Its exit status. It should do its own imports, so that Ctrl-C during them prints no traceback."""
    return exit_status_of(stopping_on_signals()(command), resumable=resumable)


def die_of_stray_signals() -> None:
    """For a program's first line. Before and after its command there is nothing to clean up, and no `except`."""
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_DFL)


def _restore(number: int, handler: Callable[[int, FrameType | None], object] | int | None) -> None:
    signal.signal(number, signal.SIG_DFL if handler is None else handler)


def _stack(frame: FrameType | None) -> list[FrameType]:
    frames = []
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames


def _imports_in(stack: list[FrameType]) -> int:
    return sum(frame.f_code.co_filename == "<frozen importlib._bootstrap>" for frame in stack)
