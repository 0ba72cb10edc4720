"""Network failures: which of them pass, trying again after those, and saying what went wrong."""

import http.client
import itertools
import logging
import re
import socket
import ssl
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from bitnet_jax.errors import BitnetError

log = logging.getLogger(__name__)

T = TypeVar("T")

_WAIT_SECONDS = (0.5, 1, 2, 4, 8, 16)
_LONGEST_WAIT_SECONDS = 60
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
# By name, as each client (aiohttp, requests, httpx) has classes of its own and may not be installed.
_BROKEN_CONNECTION = {
    *("ConnectionError", "TimeoutError", "Timeout", "TransportError"),
    *("ClientConnectionError", "ClientPayloadError", "ChunkedEncodingError"),
}


def retrying(action: Callable[[], T], url: str, *, has_answered: bool = True) -> T:
    """Call `action` until it succeeds or fails for good. A host that has never answered is probably mistyped."""
    waits, deadline = iter(_WAIT_SECONDS), None
    while True:
        try:
            return action()
        except Exception as error:
            # Some clients have retried for a while themselves.
            deadline = deadline or time.monotonic() + _LONGEST_WAIT_SECONDS
            wait = next(waits, None)
            if wait is None or time.monotonic() > deadline or not _may_pass(error, has_answered):
                raise
            wait = min(max(wait, _requested_wait(error)), _LONGEST_WAIT_SECONDS)
            log.warning(f"Reading {url} failed, as {_reason(error)}. Trying again in {wait:g} s.")
        time.sleep(wait)


def explain_failure(error: BaseException) -> str:
    """The cause and the fix."""
    status = _status(error)
    if status in _PASSING_STATUSES:
        advice = "It is overloaded or down. Run again later."
    elif status in (401, 403):
        advice = "Check the address and your access; for a private or gated Hugging Face repository: hf auth login"
    else:
        advice = "Check the address, the network and your access, and run again."
    return f"{_reason(error)}. {advice}"


def _reason(error: BaseException) -> str:
    if status := _status(error):
        return f"the server answered {status} {http.client.responses.get(status, '')}".rstrip()
    cause = error.__cause__ if isinstance(error, FileNotFoundError) and error.__cause__ else error
    if isinstance(cause, FileNotFoundError):
        return "it doesn't exist"
    detail = re.split("\n|: <", str(cause).strip())[0] or type(cause).__name__
    return f"the connection failed ({detail})" if _is_broken_connection(error) else detail


def _may_pass(error: BaseException, has_answered: bool) -> bool:
    if status := _status(error):
        return status in _PASSING_STATUSES
    lasting: tuple[type, ...] = (BitnetError, ssl.SSLCertVerificationError)
    lasting += () if has_answered else (ConnectionRefusedError, socket.gaierror)
    return _is_broken_connection(error) and not any(isinstance(cause, lasting) for cause in _causes(error))


def _is_broken_connection(error: BaseException) -> bool:
    return any(kind.__name__ in _BROKEN_CONNECTION for cause in _causes(error) for kind in type(cause).__mro__)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """Clients wrap their errors: fsspec reports a 503 or a refused connection as a missing file."""
    for _ in range(10):
        if error is not None:
            yield error
            error = error.__cause__ or error.__context__


def _responses(error: BaseException) -> Iterator[object]:
    """What may hold the server's status and headers: an error itself, or its response."""
    return itertools.chain.from_iterable((cause, getattr(cause, "response", None)) for cause in _causes(error))


def _status(error: BaseException) -> int | None:
    found = (getattr(each, name, None) for each in _responses(error) for name in ("status", "status_code"))
    # Not 400, which aiohttp makes up for a body that is cut short.
    return next((status for status in found if isinstance(status, int) and status > 400), None)


def _requested_wait(error: BaseException) -> int:
    found = ((getattr(each, "headers", None) or {}).get("Retry-After", "") for each in _responses(error))
    return next((int(seconds) for seconds in found if seconds.isdecimal()), 0)
