"""The failures that the command line reports without a traceback, and text that is safe to show on a terminal."""

import importlib
import re
import signal
import sys
from collections.abc import Callable
from contextlib import nullcontext, redirect_stdout
from functools import cache
from types import ModuleType
from typing import TYPE_CHECKING, Any, TextIO

if TYPE_CHECKING:  # A command imports this file before it can handle Ctrl-C.
    from logging import Logger

# Control characters but for tab and line feed, halves of surrogate pairs, and the marks that reverse text.
_UNSHOWABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069]")


def showable(text: str) -> str:
    """Names and text from files may hold codes that a terminal would obey."""
    return _UNSHOWABLE.sub("\ufffd", text.replace("\r\n", "\n"))


def first_line(error: BaseException) -> str:
    """Of a library's message, which may run to pages or be empty."""
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__


class _Terminal:
    """Passes on only showable text."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        return self._stream.write(showable(text))

    def flush(self) -> None:
        self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class BitnetError(Exception):
    """A failure whose message says all that the user needs."""

    exit_status = 1

    def __str__(self) -> str:
        return showable(super().__str__())


class InputError(BitnetError, ValueError):
    """The user's input is wrong. The message names the cause and the fix."""

    exit_status = 2


class OutOfMemoryError(BitnetError):
    """The device or the host ran out of memory."""

    exit_status = 3


class StorageError(BitnetError):
    """A write failed, as on a full disk."""


class StepInputError(BitnetError):
    """A step's input couldn't be had. The run's state is still whole."""


class RewardError(StepInputError, InputError):
    """A user's reward function failed."""


class StoredInputError(StorageError, StepInputError):
    """Something that a step reads from disk is missing or damaged."""


class LayerReadError(StoredInputError):
    """A streamed layer is missing or damaged."""


class TokenReadError(StoredInputError):
    """A part of the token cache is missing or damaged."""


def exit_status_of(command: Callable[[], int], *, resumable: bool = False) -> int:
    """Run a command, and report these errors and Ctrl-C without a traceback. A pipe gets its output exactly."""
    is_terminal = sys.stdout is not None and sys.stdout.isatty()
    try:
        with redirect_stdout(_Terminal(sys.stdout)) if is_terminal else nullcontext():
            return command()
    except BitnetError as error:
        print(f"Error: {error}", file=sys.stderr)
        return error.exit_status
    except KeyboardInterrupt:
        if resumable:
            print("Stopped. Run the same command to go on.", file=sys.stderr)
        return 128 + signal.SIGINT


@cache
def warn_once(log: "Logger", message: str) -> None:
    log.warning(message)


def install_command(extra: str) -> str:
    return f"pip install '.[{extra}]' (in the bitnet_jax checkout)"


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module if module.startswith("backports.") else module.partition(".")[0]
        raise InputError(
            f"{purpose} needs the package {package}. Run: pip install {package}, or {install_command(extra)}"
        ) from error


def check_format_version(found: object, newest: int, what: str) -> None:
    """Refuse a stored format that this release doesn't know, rather than misread it."""
    if not isinstance(found, int) or isinstance(found, bool) or found < 1:
        raise InputError(f"{what} has no valid format version (found {found!r}). Restore it from a copy.")
    if found > newest:
        raise InputError(
            f"{what} has format version {found}, and this release reads up to {newest}. Upgrade bitnet_jax."
        )
