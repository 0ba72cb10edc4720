"""Readings of the machine. Each is None where the machine has no such sensor."""

import os
import re
import shutil
import statistics
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from bitnet_jax.system.host import total_bytes

POWER_SUPPLIES = Path("/sys/class/power_supply")
_GPU_FIELDS = {
    "memory.used": "accelerator_used_mib",
    "memory.total": "accelerator_total_mib",
    "power.draw": "accelerator_watts",
    "clocks.sm": "accelerator_mhz",
}


def _text(path: Path | str) -> str:
    with suppress(OSError):
        return Path(path).read_text(errors="replace")
    return ""


def _number(pattern: str, path: Path | str) -> int | None:
    found = re.search(pattern, _text(path), re.MULTILINE)
    return int(found[1]) if found else None


def _output(*command: str) -> str:
    if shutil.which(command[0]):
        with suppress(OSError, subprocess.SubprocessError):
            return subprocess.run(command, capture_output=True, text=True, timeout=5, check=True).stdout
    return ""


def busy_share(seconds: float) -> float | None:
    """Of all the cores' time over the next `seconds`. Waiting for a disk counts as busy."""

    def ticks() -> list[int]:
        return [int(count) for count in _text("/proc/stat").partition("\n")[0].split()[1:8]]

    before = ticks()
    time.sleep(seconds if before else 0)
    spent = [now - then for now, then in zip(ticks(), before, strict=True)]
    return 1 - spent[3] / sum(spent) if sum(spent) else None


def memory_share() -> float | None:
    """How full the host's memory is, or its container's if that is fuller."""
    total, available = (_number(rf"^{name}:\s+(\d+)", "/proc/meminfo") for name in ("MemTotal", "MemAvailable"))
    if not total or available is None:
        return None
    return max(1 - available / total, (_number(r"^anon (\d+)", "/sys/fs/cgroup/memory.stat") or 0) / total_bytes())


def memory_kills() -> int | None:
    return _number(r"^oom_kill (\d+)", "/proc/vmstat")


def cpu_mhz() -> float | None:
    clocks = re.findall(r"^cpu MHz\s*: ([\d.]+)", _text("/proc/cpuinfo"), re.MULTILINE)
    return statistics.fmean(map(float, clocks)) if clocks else None


def cpu_joules() -> float | None:
    """A counter of the first package's energy."""
    microjoules = _number(r"(\d+)", "/sys/class/powercap/intel-rapl:0/energy_uj")
    return None if microjoules is None else microjoules / 1e6


def accelerator() -> dict[str, float | None]:
    """Of the first NVIDIA GPU that JAX would see."""
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    query = f"--query-gpu={','.join(_GPU_FIELDS)}"
    values = _output("nvidia-smi", f"--id={first}", query, "--format=csv,noheader,nounits").split(",")
    readings: dict[str, float | None] = dict.fromkeys(_GPU_FIELDS.values())
    for name, value in zip(readings, values, strict=False):
        with suppress(ValueError):  # [N/A]
            readings[name] = float(value)
    return readings


def on_battery() -> bool | None:
    if sys.platform == "darwin":
        return "'Battery Power'" in report if (report := _output("pmset", "-g", "batt")) else None
    # A mouse's battery has the scope Device.
    supplies = [supply for supply in POWER_SUPPLIES.glob("*") if _text(supply / "scope").strip() != "Device"]
    return any(_text(supply / "status").strip() == "Discharging" for supply in supplies) if supplies else None


def seconds_asleep() -> float:
    """Since an arbitrary moment. The monotonic clock stands still during a suspend."""
    running = time.clock_gettime(time.CLOCK_BOOTTIME) if hasattr(time, "CLOCK_BOOTTIME") else time.time()
    return running - time.monotonic()


def reads_of_others(ours: set[int]) -> tuple[int | None, int]:
    """A counter of the bytes that other processes have read from disks, and how many processes hide theirs.

    What a process read passes to its parent when it ends, so the sum also covers those that came and went.
    """
    others = [path for path in Path("/proc").glob("[0-9]*") if int(path.name) not in ours]
    counts = {path: _number(r"^read_bytes: (\d+)", path / "io") for path in others}
    known = [count for count in counts.values() if count is not None]
    return sum(known) if known else None, sum(count is None and path.exists() for path, count in counts.items())
