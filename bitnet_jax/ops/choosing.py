"""What `auto` means on each device. By rule, not by timing: noise would make two runs of one config differ."""

import dataclasses
import logging
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from bitnet_jax.config import ModelConfig
from bitnet_jax.errors import InputError
from bitnet_jax.kernels.library import chosen_variant, why_none
from bitnet_jax.ops.compute import Compute
from bitnet_jax.ops.flash import SPLASH_BLOCKS, cudnn_attention
from bitnet_jax.system.cpu import cpu_flags
from bitnet_jax.system.devices import Device

log = logging.getLogger(__name__)

MAX_DENSE_CONTEXT = 512
MAX_UNROLLED_LAYERS = 32


def choose_compute(
    model: ModelConfig, precision: str, devices: Sequence[Device], saved: Compute | None = None
) -> Compute:
    """Resolve each `auto`: to a resumed run's `saved` choice where that still runs, or else to what is fastest."""
    variant = chosen_variant() if devices[0].platform == "cpu" else None
    # The portable build exists for inference: XLA trains faster than it does.
    fast_kernels = variant not in (None, "portable") and len(devices) == 1 and precision != "float16"
    fast_precision, xla_matmul = _fastest_in_xla(devices[0])
    if model.matmul == "native" or (model.matmul == "auto" and fast_kernels):
        fast_precision = "bfloat16" if variant == "avx512_bf16" else "float32"
    if model.backward == "int8":
        xla_matmul = "int8"
    if model.weights == "float":
        xla_matmul = "float"
    chosen = Compute(precision=(saved.precision if saved else fast_precision) if precision == "auto" else precision)

    def settle(key: str, candidates: list[str]) -> Compute:
        wanted = getattr(model, key)
        if wanted != "auto":
            if obstacle := _obstacle(key, wanted, model, chosen, devices):
                raise InputError(f"model.{key}={wanted} can't run here. {obstacle} Or set model.{key}=auto.")
            return dataclasses.replace(chosen, **{key: wanted})
        candidate: Any
        for candidate in dict.fromkeys([getattr(saved, key), *candidates] if saved else candidates):
            obstacle = _obstacle(key, candidate, model, chosen, devices)
            if obstacle is None:
                return dataclasses.replace(chosen, **{key: candidate})
            log.info("Not using model.%s=%s. %s", key, candidate, obstacle)
        raise AssertionError("The last candidate runs everywhere.")

    wants_kernels = devices[0].platform == "cpu" and variant != "portable"
    chosen = settle("matmul", ["native"] * wants_kernels + [xla_matmul])
    is_native = chosen.matmul == "native"
    # Whoever names a precision gets the backward pass in it.
    integer_pays = is_native and precision == "auto" and model.weights == "ternary" and bool(model.activation_bits)
    chosen = settle("backward", ["int8"] * integer_pays + ["float"])
    flash = {"gpu": ["cudnn"], "tpu": ["splash"]}.get(devices[0].platform, ["native"] * is_native)
    chosen = settle("attention", [*flash, "dense" if model.context <= MAX_DENSE_CONTEXT else "blockwise"])
    kernels = variant if "native" in (chosen.matmul, chosen.attention) else None
    # A scan copies every saved activation twice, while a layer of kernel calls costs next to nothing to compile.
    # Remat needs the scan: without it XLA's CPU scheduler recomputes all the layers at once.
    unroll = is_native and model.layers <= MAX_UNROLLED_LAYERS and model.remat == "none"
    return dataclasses.replace(chosen, kernels=kernels, unroll=unroll)


def choose_for_inference(model: ModelConfig, precision: str, device: Device) -> Compute:
    """`precision` is that of activations. A CPU gains nothing from 16 bits a token at a time."""
    if device.platform != "cpu":
        fast_precision, matmul = _fastest_in_xla(device)
        return Compute(fast_precision if precision == "auto" else precision, matmul)
    variant = chosen_variant()
    if variant is None:
        log.warning("Running on XLA's own code, which is several times slower. %s", why_none())
        return Compute("float32", "fake")
    return Compute("float32", "native", attention="native", kernels=variant)


def _fastest_in_xla(device: Device) -> tuple[str, str]:
    """The precision and the matmul path."""
    if device.platform == "tpu":
        return "bfloat16", "fake" if device.device_kind.startswith(("TPU v2", "TPU v3")) else "int8"
    if device.platform == "gpu":
        capability = _cuda_capability(device)
        if capability is None:
            return "bfloat16", "fake"
        precision = "bfloat16" if capability >= 8 else "float16" if capability >= 7 else "float32"
        return precision, "int8" if capability >= 7.5 else "fake"
    # XLA's CPU int8 and bfloat16 matmuls beat float32 only in recent releases, and only with these instructions.
    flags, version = cpu_flags(), jax.__version_info__
    if version >= (0, 10) and flags & {"avx512_bf16", "amx_bf16"}:
        return "bfloat16", "int8"
    return "float32", "int8" if version >= (0, 12) and "avx512_vnni" in flags else "fake"


def _cuda_capability(device: Device) -> float | None:
    try:
        return float(device.compute_capability)
    except (AttributeError, ValueError):  # Not NVIDIA's.
        return None


def _obstacle(key: str, value: str, model: ModelConfig, chosen: Compute, devices: Sequence[Device]) -> str | None:
    """Why a setting can't run, given those already `chosen`."""
    platform = devices[0].platform
    if value == "native":
        if platform != "cpu" or len(devices) > 1:
            return "The native kernels run on one CPU device, with all its cores."
        if chosen.precision == "float16":
            return "The native kernels take float32 or bfloat16."
        return None if chosen_variant() else why_none()
    if (key, value) == ("backward", "int8") and chosen.matmul not in ("native", "int8"):
        return "It needs an integer matmul path."
    if value == "splash" and (platform != "tpu" or model.context % SPLASH_BLOCKS[-1] or chosen.precision == "float16"):
        return f"It needs a TPU, bfloat16 or float32, and a model.context that is a multiple of {SPLASH_BLOCKS[-1]}."
    return _cudnn_obstacle(model, chosen.precision, devices) if value == "cudnn" else None


def _cudnn_obstacle(model: ModelConfig, precision: str, devices: Sequence[Device]) -> str | None:
    if (_cuda_capability(devices[0]) or 0) < 8:
        return "It needs an NVIDIA GPU of the Ampere generation or later."
    if precision == "float32" or model.document_mask:
        return "It takes neither float32 nor model.document_mask."
    # Its limits on shapes change with each release, so it is asked.
    attend = partial(cudnn_attention, first_visible_BT=jnp.zeros(()), window=model.window, documents=False)
    # Across hosts, each asks a device of its own.
    device = next((device for device in devices if device.process_index == jax.process_index()), devices[0])
    there = jax.sharding.NamedSharding(jax.sharding.Mesh([device], "device"), jax.sharding.PartitionSpec())
    q, kv = (
        jax.ShapeDtypeStruct((1, model.context, heads, model.head_dim), precision, sharding=there)
        for heads in (model.heads, model.kv_head_count)
    )
    try:
        jax.jit(jax.grad(lambda q, k, v: attend(q, k, v).sum(), (0, 1, 2))).lower(q, kv, kv).compile()
    except (RuntimeError, ValueError) as error:
        return f"cuDNN refuses it: {str(error).splitlines()[0]}"
    return None
