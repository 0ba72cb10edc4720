"""XLA's persistent compilation cache, which makes the second start of a config quick."""

import hashlib
import logging
from collections.abc import Iterator
from contextlib import contextmanager

import jax
from jax.experimental.compilation_cache import compilation_cache

from bitnet_jax.system.cpu import cpu_flags
from bitnet_jax.system.files import cache_folder

log = logging.getLogger(__name__)

MIN_COMPILE_SECONDS = 0.1


@contextmanager
def caching_compiles(enabled: bool = True) -> Iterator[None]:
    """Keep compiled programs beside the token cache, unless the user has given JAX a folder of their own."""
    # Only the first host writes entries, so hosts that share no disk would get out of step.
    if not enabled or jax.config.jax_compilation_cache_dir or jax.process_count() > 1:
        yield
        return
    # Code compiled for one CPU can crash another that shares this home folder.
    machine = hashlib.sha256(" ".join(sorted(cpu_flags())).encode()).hexdigest()[:12]
    folder = cache_folder() / f"xla-{machine}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        log.warning("Compiling without a cache: can't create %s (%s). Set BITNET_JAX_CACHE.", folder, error.strerror)
        yield
        return
    threshold = jax.config.jax_persistent_cache_min_compile_time_secs
    _configure(str(folder), MIN_COMPILE_SECONDS)
    try:
        yield
    finally:
        _configure(None, threshold)


def _configure(folder: str | None, min_seconds: float) -> None:
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", min_seconds)
    compilation_cache.reset_cache()
