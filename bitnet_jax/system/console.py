"""The package's log, on standard error."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager


class _StandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        # Looked up each time: a live progress bar swaps sys.stderr to keep lines above itself.
        print(prefix + record.getMessage(), file=sys.stderr, flush=True)


@contextmanager
def console_logging(quiet: bool = False) -> Iterator[None]:
    """Show the package's log, unless the user has given the `bitnet_jax` logger a handler of their own."""
    logger, orbax = logging.getLogger("bitnet_jax"), logging.getLogger("absl")
    before = logger.handlers, logger.level, logger.propagate, orbax.level
    if not logger.handlers:
        logger.handlers, logger.propagate = [_StandardError()], False
        # Orbax logs a traceback for each failure that it also raises.
        orbax.setLevel(logging.CRITICAL)
    logger.setLevel(logging.WARNING if quiet else logger.level or logging.INFO)
    try:
        yield
    finally:
        logger.handlers, logger.propagate = before[0], before[2]
        logger.setLevel(before[1])
        orbax.setLevel(before[3])


def format_bytes(count: float) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"
