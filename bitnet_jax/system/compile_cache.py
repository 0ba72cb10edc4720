"""XLA's persistent compilation cache, which makes the second start of a config quick."""

import hashlib
import logging
import os
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import jax
from jax._src.compilation_cache import compress_executable, decompress_executable
from jax.experimental.compilation_cache import compilation_cache

from bitnet_jax.system.files import InUse, cache_folder
from bitnet_jax.system.host import cpu_flags

log = logging.getLogger(__name__)

MIN_COMPILE_SECONDS = 0.1
_CLOCK_SLACK_SECONDS = 60  # A file's time may be coarse, or a server's.


@contextmanager
def caching_compiles(enabled: bool = True) -> Iterator[None]:
    """Keep compiled programs beside the token cache, unless the user has given JAX a folder of their own."""
    # Only the first host writes entries, so hosts that share no disk would get out of step.
    if not enabled or jax.config.values["jax_compilation_cache_dir"] or jax.process_count() > 1:
        yield
        return
    # Code compiled for one CPU can crash another that shares this home folder.
    # An environment with another compressor would take this one's entries for damaged.
    machine = hashlib.sha256(" ".join(sorted(cpu_flags())).encode() + compress_executable(b"")).hexdigest()[:12]
    folder = cache_folder() / f"xla-{machine}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        log.warning("Compiling without a cache: can't create %s (%s). Set BITNET_JAX_CACHE.", folder, error.strerror)
        yield
        return
    threshold = jax.config.values["jax_persistent_cache_min_compile_time_secs"]
    with closing(InUse(folder)):
        _discard_cut_entries(folder)
        try:
            _configure(str(folder), MIN_COMPILE_SECONDS)
            yield
        finally:
            _configure(None, threshold)


def _discard_cut_entries(folder: Path) -> None:
    """JAX writes an entry in place and never again, so a full disk or a kill would spoil it for good."""
    mark, began = folder / "checked", time.time()
    checked_until = mark.stat().st_mtime - _CLOCK_SLACK_SECONDS if mark.exists() else 0
    for entry in folder.glob("*-cache"):
        with suppress(OSError):  # Another process has removed it, or the cache is read-only.
            if entry.stat().st_mtime >= checked_until and not _is_whole(entry.read_bytes()):
                entry.unlink()
                log.info("Removed a damaged entry of the compile cache, %s.", entry.name[:40])
    with suppress(OSError):
        mark.touch()
        os.utime(mark, (began, began))


def _is_whole(content: bytes) -> bool:
    try:
        return bool(decompress_executable(content))
    except Exception:  # Each of the compressors that JAX may use has its own error.
        return False


def _configure(folder: str | None, min_seconds: float) -> None:
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", min_seconds)
    compilation_cache.reset_cache()
