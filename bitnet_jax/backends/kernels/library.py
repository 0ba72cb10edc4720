"""Choosing, loading and calling a build of the kernels. There is one build for each instruction set."""

import ctypes
import hashlib
import importlib.util
import os
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from types import MappingProxyType
from typing import Any

import jax
import numpy as np

from bitnet_jax.errors import InputError
from bitnet_jax.system.host import cpu_flags, usable_cores

_AVX2 = {"avx2", "fma"}
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512vl", "avx512dq", "avx512_vnni"}
# Fastest first, each with the CPU flags that it needs.
VARIANTS = {
    "amx": _AVX512 | {"avx512_bf16", "amx_tile", "amx_bf16", "amx_int8"},
    "avx512_bf16": _AVX512 | {"avx512_bf16"},
    "avx512_vnni": _AVX512,
    "avx_vnni": _AVX2 | {"avx_vnni"},
    "avx2": _AVX2,
    "neon": {"asimddp"},
    "portable": set(),
}
BFLOAT16_VARIANTS = ("amx", "avx512_bf16")
AVX512_VARIANTS = (*BFLOAT16_VARIANTS, "avx512_vnni")
KERNELS = (
    *("projection", "projection_backward", "attention", "attention_backward", "head_losses"),
    *("ternarize", "sum_of_squares", "adamw", "muon", "orthogonalize"),
    *("packed_projection", "packed_projection_backward", "dense_matmul", "cached_attention", "delta_rule"),
    "choose_tokens",
)
_DTYPES = {"int8", "int32", "uint32", "float32", "bfloat16"}
_TAKES_FLOAT16 = {"packed_projection"}  # As its scales.
NOT_BUILT = "The native kernels weren't built. Install a C++17 compiler (g++ or clang++), then reinstall bitnet_jax."


def _path(variant: str) -> str | None:
    found = importlib.util.find_spec(f"{__package__}._{variant}")
    return found.origin if found else None


def available_variants() -> list[str]:
    """Those that were built and that this CPU runs, fastest first."""
    return [variant for variant, needs in VARIANTS.items() if needs <= cpu_flags() and _path(variant)]


def build_checksums() -> list[str]:
    return [hashlib.sha256(Path(path).read_bytes()).hexdigest() for path in filter(None, map(_path, VARIANTS))]


def chosen_variant() -> str | None:
    """The fastest variant, unless BITNET_JAX_KERNELS names another or is "off"."""
    available, asked = available_variants(), os.environ.get("BITNET_JAX_KERNELS") or "auto"
    if asked in ("auto", "off"):
        return available[0] if available and asked == "auto" else None
    if asked not in available:
        choices = ", ".join(["auto", "off", *available])
        raise InputError(f"BITNET_JAX_KERNELS={asked} doesn't run here. Use one of: {choices}.")
    return asked


def is_forced() -> bool:
    return os.environ.get("BITNET_JAX_KERNELS") in VARIANTS


def why_none() -> str:
    if variant := chosen_variant():
        return refusal(variant) or "No build of the native kernels passed its check."
    if available_variants():
        return f"BITNET_JAX_KERNELS={os.environ.get('BITNET_JAX_KERNELS')} turns the native kernels off."
    return NOT_BUILT


@cache
def refusal(variant: str) -> str | None:
    """Why this machine or this JAX won't take a build, if it won't."""
    jax.local_devices(backend="cpu")  # Until then JAX only queues a registration, and can't refuse it.
    try:
        targets(variant)
    except (OSError, AttributeError) as error:  # A build from older sources lacks a kernel.
        return f"They don't load here ({error}). Reinstall bitnet_jax from source."
    except (RuntimeError, ValueError) as error:
        if isinstance(error, InputError):
            raise
        return f"JAX {jax.__version__} refuses them ({error}). Upgrade bitnet_jax, or install an earlier JAX."
    return None


def thread_count() -> int:
    asked = os.environ.get("BITNET_JAX_THREADS") or str(usable_cores())
    if not asked.isdecimal() or int(asked) < 1:
        raise InputError(f"BITNET_JAX_THREADS must be a whole number above 0, not {asked!r}.")
    return int(asked)


@cache
def load(variant: str) -> ctypes.CDLL:
    if variant not in available_variants():
        raise InputError(f"The native kernels {variant!r} don't run here. These do: {available_variants()}.")
    library = ctypes.CDLL(_path(variant))
    if variant == "amx" and not library.bitnet_request_tiles():
        raise OSError("the system doesn't let this process use AMX")
    library.bitnet_set_threads(ctypes.c_long(thread_count()))
    return library


@cache
def targets(variant: str) -> dict[str, str]:
    """Registers each kernel with XLA, and gives its name there."""
    names = {kernel: f"bitnet_{kernel}_{variant}" for kernel in KERNELS}
    for kernel, name in names.items():
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(getattr(load(variant), f"bitnet_{kernel}")), platform="cpu")
    return names


def call(
    variant: str,
    kernel: str,
    inputs: Sequence[Any],
    outputs: Sequence[Any],
    attributes: Mapping[str, float] = MappingProxyType({}),
    in_place: dict[int, int] | None = None,
) -> list[jax.Array]:
    """Run a kernel. `outputs` are shaped like the results; `in_place` maps inputs to the outputs they become."""
    known = _DTYPES | ({"float16"} if kernel in _TAKES_FLOAT16 else set())
    if unknown := {np.dtype(array.dtype).name for array in (*inputs, *outputs)} - known:
        raise TypeError(f"The kernel {kernel} takes no {', '.join(unknown)}. Use model.matmul=int8 or fake.")
    results = [jax.ShapeDtypeStruct(output.shape, output.dtype) for output in outputs]
    function = jax.ffi.ffi_call(
        targets(variant)[kernel], results, input_output_aliases=in_place, vmap_method="sequential"
    )
    return list(function(*inputs, **{name: np.float64(value) for name, value in attributes.items()}))


def like(shape: Sequence[int], dtype: Any = np.float32) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(tuple(shape), dtype)
