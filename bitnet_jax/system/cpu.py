"""What this machine's CPU is, and how much of it this process may use."""

import math
import os
import platform
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path


@cache
def _first_core() -> dict[str, str]:
    with suppress(OSError):
        lines = Path("/proc/cpuinfo").read_text().split("\n\n")[0].split("\n")
        return {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    return {}


def cpu_name() -> str:
    return _first_core().get("model name") or f"{platform.machine()} CPU"


def cpu_flags() -> set[str]:
    """Instruction sets, by Linux's names."""
    if sys.platform == "darwin" and platform.machine() == "arm64":
        return {"asimddp"}
    return set(_first_core().get("flags", _first_core().get("Features", "")).split())


def usable_cores() -> int:
    """The cores that this process may run on, within its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return min(cores, math.ceil(int(quota) / int(period)))
    return cores
