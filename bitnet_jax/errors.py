"""The failures that the command line reports without a traceback, each with its exit status."""

import importlib
import signal
import sys
from collections.abc import Callable
from types import ModuleType


class BitnetError(Exception):
    """A failure whose message says all that the user needs."""

    exit_status = 1


class InputError(BitnetError, ValueError):
    """The user's input is wrong. The message names the cause and the fix."""

    exit_status = 2


class OutOfMemoryError(BitnetError):
    """The device or the host ran out of memory."""

    exit_status = 3


class StorageError(BitnetError):
    """A write failed, as on a full disk."""


class StoredInputError(StorageError):
    """Something that a step reads from disk is missing or damaged. The run's state is still whole."""


class LayerReadError(StoredInputError):
    """A streamed layer is missing or damaged."""


class TokenReadError(StoredInputError):
    """A part of the token cache is missing or damaged."""


def exit_status_of(command: Callable[[], int], *, resumable: bool = False) -> int:
    """Run a command, and report these errors and Ctrl-C without a traceback."""
    try:
        return command()
    except BitnetError as error:
        print(f"Error: {error}", file=sys.stderr)
        return error.exit_status
    except KeyboardInterrupt:
        if resumable:
            print("Stopped. Run the same command to go on.", file=sys.stderr)
        return 128 + signal.SIGINT


def install_command(extra: str) -> str:
    return f"pip install '.[{extra}]' (in the bitnet_jax checkout)"


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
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
