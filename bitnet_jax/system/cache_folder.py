"""The folder for the caches of tokens, compiled programs and layers."""

import os
from pathlib import Path


def cache_folder(configured: str | None = None) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "bitnet_jax"
    return Path(configured or os.environ.get("BITNET_JAX_CACHE") or default).expanduser().resolve()
