"""Finding the devices, and reading facts from their live arrays and compiled programs."""

import logging
import math
import re
import shutil
import subprocess
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import jax

from bitnet_jax.errors import InputError, OutOfMemoryError, first_line
from bitnet_jax.system.console import format_bytes
from bitnet_jax.system.host import cpu_name, peak_resident_bytes, total_bytes

log = logging.getLogger(__name__)

Device = Any

_INSTALL_COMMANDS = {"gpu": 'pip install -U "jax[cuda12]"', "tpu": 'pip install -U "jax[tpu]"'}
_MEMORY_ADVICE = (
    "These settings need less: a larger train.accumulate (same result), model.remat=full, mesh.fsdp=-1 on several "
    "devices, or a smaller train.batch_size or model.context. `bitnet-jax doctor --config ...` shows what fits."
)
_TPU_MEMORY_GIB = {"TPU v2": 8, "TPU v3": 16, "TPU v4": 32, "TPU v5 lite": 16, "TPU v5": 95, "TPU v6 lite": 32}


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


def devices_of(tree: Any) -> list[Device]:
    found = {device for leaf in jax.tree.leaves(tree) for device in leaf.sharding.device_set}
    return sorted(found, key=lambda device: device.id)


def bytes_per_device(tree: Any) -> int:
    return sum(math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def matmul_types(jaxpr: Any) -> dict[str, int]:
    """How many matmuls of each operand type a traced function holds. A loop's body counts once."""
    found: Counter[str] = Counter()
    for equation in _equations(jaxpr):
        types = [str(operand.aval.dtype) for operand in equation.invars]
        if equation.primitive.name == "dot_general":
            found[types[0]] += 1
        elif re.fullmatch("bitnet_(packed_)?projection_(?!backward).*", equation.params.get("target_name", "")):
            found["native int8" if {"int8", "uint32"} & set(types) else "native float"] += len(equation.outvars)
    return dict(found.most_common())


def _equations(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        yield equation
        for value in equation.params.values():
            for inner in value if isinstance(value, tuple) else (value,):
                if hasattr(inner, "eqns"):
                    yield from _equations(inner)


def all_gathers(compiled: jax.stages.Compiled) -> list[tuple[str, tuple[int, ...]]]:
    """The element type and gathered shape of each all-gather in a compiled program, such as ("s8", (512, 1536))."""
    found = []
    for result, suffix in re.findall(r"= (.*?) all-gather(-start)?\(", compiled.as_text() or ""):
        arrays = re.findall(r"([a-z]+\d+)\[([\d,]+)\]", result)
        # An asynchronous gather lists its operands, then its results.
        for dtype, shape in arrays[len(arrays) // 2 :] if suffix else arrays:
            found.append((dtype, tuple(map(int, shape.split(",")))))
    return found


def program_bytes(compiled: jax.stages.Compiled) -> int:
    """The memory that a compiled step needs on each device, state included."""
    memory: Any = compiled.memory_analysis()
    live = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return live + memory.temp_size_in_bytes + memory.generated_code_size_in_bytes


def memory_limit(device: Device, sharing: int = 1) -> int | None:
    """The most that one device can hold. `sharing` CPU devices split the host's memory."""
    if device.platform == "cpu":
        return total_bytes() // sharing
    with suppress(Exception):  # A device that exists only to compile for has no statistics.
        return int(device.memory_stats()["bytes_limit"])
    gibibytes = _TPU_MEMORY_GIB.get(device.device_kind)
    return gibibytes and gibibytes << 30


def peak_memory(device: Device) -> int:
    """The most that an accelerator has held, or on a CPU this process."""
    statistics = device.memory_stats() if device.platform != "cpu" else None
    return statistics["peak_bytes_in_use"] if statistics else peak_resident_bytes()


def require_memory(needed: int, mesh: jax.sharding.Mesh, what: str) -> None:
    """A host grants more memory than it has, and then the kernel kills the process with no message."""
    limit = memory_limit(mesh.local_devices[0], sharing=len(mesh.local_devices))
    if limit is not None and needed > limit:
        raise MemoryError(f"{what} {format_bytes(needed)} on each device, and a device has {format_bytes(limit)}")
