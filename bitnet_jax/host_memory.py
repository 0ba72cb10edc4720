"""This process's memory on the host."""

import re
import resource
from contextlib import suppress
from pathlib import Path


def peak_resident_bytes() -> int:
    # Linux's ru_maxrss starts from the parent's peak.
    with suppress(OSError):
        if found := re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text()):
            return int(found[1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
