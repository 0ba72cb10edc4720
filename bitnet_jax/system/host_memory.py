"""The host's memory, and this process's use of it."""

import os
import re
import resource
from contextlib import suppress
from pathlib import Path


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
