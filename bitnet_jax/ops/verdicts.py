"""The results of the checks, kept on disk, so that a new process needn't compile and run each comparison again."""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import jax
import jaxlib
import numpy as np

from bitnet_jax.kernels import library
from bitnet_jax.system.cpu import cpu_flags
from bitnet_jax.system.devices import device_name
from bitnet_jax.system.files import cache_folder, replacing

FOLDER = "verdicts-v1"


def remembered(program: str, probe: Any, measure: Callable[[], float]) -> float:
    """`program` is the lowered comparison. Any edit to either side changes it, and so the key."""
    if "callback" in program:  # The Python that it calls isn't in the text.
        return measure()
    digest = hashlib.sha256(f"{_machine()} {program}".encode())
    for leaf in jax.tree.leaves(probe):
        digest.update(np.asarray(leaf).tobytes())
    file = cache_folder() / FOLDER / digest.hexdigest()
    with suppress(OSError, ValueError):
        gap, checksum = file.read_text().split()
        if checksum == _checksum(gap):
            return float(gap)
    gap = repr(measure())
    with suppress(OSError), replacing(file, durable=False) as new:  # A read-only cache only costs time.
        new.write_text(f"{gap} {_checksum(gap)}")
    return float(gap)


def _checksum(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]


@cache
def _machine() -> str:
    """All else that a result depends on."""
    device = jax.local_devices()[0]
    versions = jaxlib.__version__, device.client.platform_version, os.environ.get("XLA_FLAGS")
    return ascii((versions, device_name(device), sorted(cpu_flags()), library.build_checksums()))
