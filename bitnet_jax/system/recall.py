"""Results of tracing the model, kept on disk from one command to the next.

A script can patch any function, and only a trace shows that. So results are recalled only in a process that had not
imported JAX when the command began, and that runs no plug-in. There the source files determine the trace.
"""

import hashlib
import logging
import os
import re
import sys
import sysconfig
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from bitnet_jax.system.files import cache_folder, replacing
from bitnet_jax.system.host import cpu_flags

FOLDER = "traces-v1"
_PACKAGE = Path(__file__).resolve().parents[1]
# Edited code may read any variable of the environment. These differ from one shell or command to the next.
_TRANSIENT = re.compile(r"_|(OLD)?PWD|SHLVL|COLUMNS|LINES|WINDOWID|(SSH|TERM|TMUX|XDG|DBUS|VSCODE|ITERM)_.*|TMUX")
_CLOCK_SLACK_NS = 10**9

_began_ns: int | None = None
_store: "_Store | None" = None


def begin_command() -> None:
    global _began_ns
    _began_ns = None if "jax" in sys.modules or os.environ.get("BITNET_JAX_PLUGINS") else time.time_ns()


@contextmanager
def recalling() -> Iterator[None]:
    """Enter it once the model's modules are imported."""
    global _store
    outer, _store = _store, _store or (_Store(_began_ns) if _began_ns else None)
    try:
        yield
    finally:
        _store = outer


def is_recalling() -> bool:
    return _store is not None


def recalled(description: str, make: Callable[[], bytes]) -> bytes:
    """`description` must tell all that `make` depends on, besides the code, the CPU and the environment."""
    return _store.get(description, make) if _store else make()


def _imported_files() -> set[str]:
    return {file for module in [*sys.modules.values()] if (file := getattr(module, "__dict__", {}).get("__file__"))}


class _Listener(logging.Handler):
    has_heard = False

    def emit(self, record: logging.LogRecord) -> None:
        self.has_heard = True


class _Store:
    def __init__(self, began_ns: int) -> None:
        own = (str(file) for file in _PACKAGE.rglob("*.*") if file.suffix != ".pyc")
        self._files, self._has_warned = sorted({*own, *_imported_files()}), False
        self._stamps = self._read_stamps()
        # A file that has changed since the command began may differ from what was imported.
        self._is_settled = max(changed for _, changed in self._stamps) < began_ns - _CLOCK_SLACK_NS
        settings = sorted(item for item in os.environ.items() if not _TRANSIENT.fullmatch(item[0]))
        self._key = hashlib.sha256(
            ascii((self._files, self._stamps, settings, sorted(cpu_flags()))).encode()
        ).hexdigest()

    def get(self, description: str, make: Callable[[], bytes]) -> bytes:
        file = cache_folder() / FOLDER / hashlib.sha256(ascii((self._key, description)).encode()).hexdigest()
        with suppress(OSError):
            content = file.read_bytes()
            if self._is_settled and hashlib.sha256(content[32:]).digest() == content[:32]:
                return content[32:]
        (log := logging.getLogger("bitnet_jax")).addHandler(listener := _Listener(logging.WARNING))
        try:
            content = make()
        finally:
            log.removeHandler(listener)
        # A warning, such as of a fallback, must come every time. It comes once, but holds for the later traces too.
        self._has_warned |= listener.has_heard
        if self._is_settled and not self._has_warned and self._has_seen_all_code():
            with suppress(OSError), replacing(file, durable=False) as new:  # A read-only cache only costs time.
                new.write_bytes(hashlib.sha256(content).digest() + content)
        return content

    def _has_seen_all_code(self) -> bool:
        """Not if a file has changed, or if a module of the user's was imported only while tracing."""
        libraries = tuple(map(sysconfig.get_path, ("stdlib", "platstdlib", "purelib", "platlib")))
        is_known = all(file.startswith(libraries) for file in _imported_files().difference(self._files))
        return is_known and self._stamps == self._read_stamps()

    def _read_stamps(self) -> list[tuple[int, int]]:
        """The change time, unlike the modification time, can't be set back."""
        found = (file.stat() if file.exists() else None for file in map(Path, self._files))
        return [(each.st_size, each.st_ctime_ns) if each else (0, 0) for each in found]
