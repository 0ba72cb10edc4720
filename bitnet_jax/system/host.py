"""This machine's CPU and memory, and how much of them this process may use."""

import math
import os
import platform
import re
import resource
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


def total_bytes() -> int:
    """The host's memory, or its container's."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for container_limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(int(Path(container_limit).read_text()))
    return min(limits)


def peak_resident_bytes() -> int:
    # Linux's ru_maxrss starts from the parent's peak.
    return _own_status("VmHWM") or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def resident_bytes() -> int | None:
    return _own_status("VmRSS")


def _own_status(name: str) -> int | None:
    with suppress(OSError):
        if found := re.search(rf"{name}:\s*(\d+) kB", Path("/proc/self/status").read_text()):
            return int(found[1]) * 1024
    return None
