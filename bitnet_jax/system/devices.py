"""Finding and describing the devices."""

import logging
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax

from bitnet_jax.errors import InputError, OutOfMemoryError, first_line
from bitnet_jax.system.cpu import cpu_name

log = logging.getLogger(__name__)

Device = Any

_INSTALL_COMMANDS = {"gpu": 'pip install -U "jax[cuda12]"', "tpu": 'pip install -U "jax[tpu]"'}
_MEMORY_ADVICE = (
    "These settings need less: a larger train.accumulate (same result), model.remat=full, mesh.fsdp=-1 on several "
    "devices, or a smaller train.batch_size or model.context. `bitnet-jax doctor --config ...` shows what fits."
)


def find_devices(kind: str) -> list[Device]:
    """All the devices of the kind in `run.device`. Never falls back to the CPU in silence."""
    try:
        devices = jax.devices(None if kind == "auto" else kind)
    except RuntimeError as error:
        advice = unused_gpu_notice() if kind == "gpu" else None
        if advice is None and kind in _INSTALL_COMMANDS:
            advice = f"If this machine has one, run: {_INSTALL_COMMANDS[kind]}. Otherwise set run.device=auto."
        cause = first_line(error)
        raise InputError(f"run.device={kind}, but JAX has no such device ({cause}). {advice or ''}") from error
    if kind == "auto" and devices[0].platform == "cpu" and (notice := unused_gpu_notice()):
        log.warning("Running on the CPU. %s", notice)
    return devices


def unused_gpu_notice() -> str | None:
    """What to tell someone whose JAX is on the CPU, if their machine has an NVIDIA GPU."""
    program = shutil.which("nvidia-smi")
    if program is None:
        return None
    try:
        listing = subprocess.run([program, "-L"], capture_output=True, text=True, timeout=5, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    if not listing.strip():
        return None
    name = listing.splitlines()[0].partition(" (UUID")[0]
    return (
        f"This machine has an NVIDIA GPU ({name}) that JAX doesn't use. Run: {_INSTALL_COMMANDS['gpu']}, "
        "and check that JAX_PLATFORMS and CUDA_VISIBLE_DEVICES don't hide it."
    )


def device_name(device: Device) -> str:
    if device.platform == "cpu":
        return cpu_name()
    return str(device.device_kind)


def describe_devices(devices: Sequence[Device]) -> str:
    return f"{len(devices)} x {devices[0].platform} ({device_name(devices[0])})"


@contextmanager
def explain_out_of_memory(advice: str = _MEMORY_ADVICE) -> Iterator[None]:
    """Turn XLA's and Python's allocation failures into an OutOfMemoryError that names the way out."""
    try:
        yield
    except (MemoryError, RuntimeError, ValueError) as error:
        signs = ("resource_exhausted", "out of memory", "bad_alloc")
        if isinstance(error, InputError) or not (
            isinstance(error, MemoryError) or any(sign in str(error).lower() for sign in signs)
        ):
            raise
        cause = (str(error).splitlines() or ["no memory left"])[0][:300]
        raise OutOfMemoryError(f"Out of memory ({cause}). {advice}") from error
