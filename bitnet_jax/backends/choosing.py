"""What `auto` means on each device. By rule, not by timing: noise would make two runs of one config differ."""

import dataclasses
import logging
import os
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from bitnet_jax.backends import flash
from bitnet_jax.backends.kernels.library import BFLOAT16_VARIANTS, why_none
from bitnet_jax.backends.vetting import vetted_variant
from bitnet_jax.config import Config, ModelConfig
from bitnet_jax.errors import InputError, first_line
from bitnet_jax.system.devices import Device
from bitnet_jax.system.host import cpu_flags

log = logging.getLogger(__name__)

MAX_DENSE_CONTEXT = 512
MAX_UNROLLED_LAYERS = 32


@dataclass(frozen=True)
class Compute:
    """What the settings that say `auto` resolve to. `kernels` is the kernels' variant, if any is in use."""

    precision: str = "float32"
    matmul: str = "int8"
    backward: str = "float"
    attention: str = "dense"
    kernels: str | None = None
    unroll: bool = False
    """Whether the layers run as a Python loop, not a scan."""
    unrounded_bits: int = 32
    """What the native kernel for packed weights keeps of activations that the model doesn't round."""
    repeatable: bool = False
    """Whether the device has to be asked for repeatable results. Only a GPU has."""

    @property
    def compiler_options(self) -> dict[str, Any] | None:
        # Without autotuning XLA takes the first code generator on offer, which may be one that has no int8 matmul.
        return {"xla_gpu_deterministic_ops": True, "xla_gpu_enable_triton_gemm": False} if self.repeatable else None

    def exact_floats(self) -> Any:
        """A context for tracing. An accelerator rounds float32 operands to TF32 or bfloat16 unless told not to."""
        return jax.default_matmul_precision("highest") if self.precision == "float32" else nullcontext()

    @property
    def native(self) -> str | None:
        """The kernels' variant, if the projections, the head and the update run on it."""
        return self.kernels if self.matmul == "native" else None

    @property
    def ternary_path(self) -> str:
        """The path in XLA that defines this back end's results."""
        if self.backward == "int8":
            return "all_int8_short_sums" if self.native == "avx2" else "all_int8"
        return "fake" if self.matmul in ("fake", "float") else "int8"

    def remat(self, asked: str) -> Any:
        """What becomes of `model.remat`."""
        return "none" if self.native and asked == "matmuls" else asked

    @property
    def summary(self) -> dict[str, Any]:
        """What a run records."""
        return {name: value for name, value in vars(self).items() if name not in ("unrounded_bits", "repeatable")}


@dataclass(frozen=True)
class Setting:
    """What a back end has to work with, besides the model and the precision."""

    devices: Sequence[Device]
    rows: int = 1
    """Of a micro-batch, on each device."""
    fsdp: int = 1
    tensor: int = 1
    deterministic: bool = False


def choose_for_run(config: Config, mesh: jax.sharding.Mesh, saved: Compute | None = None) -> Compute:
    devices, shape = list(mesh.devices.flat), mesh.shape
    rows = config.train.batch_size // (config.train.accumulate * shape["data"] * shape["fsdp"])
    setting = Setting(devices, rows, shape["fsdp"], shape["tensor"], config.train.deterministic)
    return choose_compute(config.model, config.train.precision, setting, saved)


def choose_compute(model: ModelConfig, precision: str, setting: Setting, saved: Compute | None = None) -> Compute:
    """Resolve each `auto`: to a resumed run's `saved` choice where that still runs, or else to what is fastest."""
    devices, platform = setting.devices, setting.devices[0].platform
    variant = vetted_variant(len(devices) == 1, saved.kernels if saved else None) if platform == "cpu" else None
    if platform != "cpu":
        _accelerator_kernels()
    # The portable build exists for inference: XLA trains faster than it does.
    fast_kernels = variant not in (None, "portable") and len(devices) == 1 and precision != "float16"
    fast_precision, xla_matmul = _fastest_in_xla(devices[0])
    if model.matmul == "native" or (model.matmul == "auto" and fast_kernels):
        fast_precision = "bfloat16" if variant in BFLOAT16_VARIANTS else "float32"
    xla_matmul = "float" if model.weights == "float" else "int8" if model.backward == "int8" else xla_matmul
    chosen = Compute(precision=(saved.precision if saved else fast_precision) if precision == "auto" else precision)
    chosen = dataclasses.replace(chosen, repeatable=setting.deterministic and platform == "gpu")

    def settle(key: str, candidates: list[str]) -> Compute:
        asked = getattr(model, key)
        if asked != "auto":
            if obstacle := _obstacle(key, asked, model, chosen, setting):
                raise InputError(f"model.{key}={asked} can't run here. {obstacle} Or set model.{key}=auto.")
            return dataclasses.replace(chosen, **{key: asked})
        candidate: Any
        for candidate in dict.fromkeys([getattr(saved, key), *candidates] if saved else candidates):
            obstacle = _obstacle(key, candidate, model, chosen, setting)
            if obstacle is None:
                return dataclasses.replace(chosen, **{key: candidate})
            log.info("Not using model.%s=%s. %s", key, candidate, obstacle)
        raise AssertionError("The last candidate runs everywhere.")

    fastest = {"cpu": ["native"] * (variant != "portable"), "gpu": ["fused"]}.get(platform, [])
    chosen = settle("matmul", [*fastest, xla_matmul])
    is_native, is_fused = chosen.matmul == "native", chosen.matmul == "fused"
    # A user who sets train.precision expects the backward pass in that precision too, not in int8.
    integer_pays = is_native and precision == "auto" and model.weights == "ternary" and bool(model.activation_bits)
    chosen = settle("backward", ["int8"] * integer_pays + ["float"])
    fastest = {"gpu": ["cudnn"], "tpu": ["splash"]}.get(platform, ["native"] * is_native)
    chosen = settle("attention", [*fastest, "dense" if model.context <= MAX_DENSE_CONTEXT else "blockwise"])
    kernels = variant if "native" in (chosen.matmul, chosen.attention) else None
    # A scan copies every saved activation twice. It stays where it bounds memory: with remat, and with FSDP's gathers.
    remat = (chosen := dataclasses.replace(chosen, kernels=kernels)).remat(model.remat)
    if remat != model.remat:
        log.info(
            "Not using model.remat=matmuls: the native kernels keep little else anyway. For less memory, set full."
        )
    unroll = (is_native or is_fused) and model.layers <= MAX_UNROLLED_LAYERS and remat == "none" and setting.fsdp == 1
    return dataclasses.replace(chosen, unroll=unroll)


def choose_for_inference(precision: str, device: Device, repeatable: bool = False) -> Compute:
    """`precision` is that of activations. A CPU gains nothing from 16 bits a token at a time."""
    if device.platform != "cpu":
        precision = _fastest_in_xla(device)[0] if precision == "auto" else precision
        return Compute(precision, "fused" if _accelerator_kernels() == "auto" else "fake", repeatable=repeatable)
    variant = vetted_variant(is_for_training=False)
    if variant is None:
        log.warning("Running on XLA's own code, which is several times slower. %s", why_none())
        return Compute("float32", "fake")
    bits = 32 if precision == "float32" else 16
    return Compute("float32", "native", attention="native", kernels=variant, unrounded_bits=bits)


def _fastest_in_xla(device: Device) -> tuple[str, str]:
    """The precision and the unfused matmul path."""
    if device.platform == "tpu":  # Only v5e, v5p and v6e multiply int8.
        return "bfloat16", "int8" if device.device_kind.startswith(("TPU v5", "TPU v6")) else "fake"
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


def _accelerator_kernels() -> str:
    if (asked := os.environ.get("BITNET_JAX_KERNELS") or "auto") not in ("auto", "off"):
        raise InputError(f"BITNET_JAX_KERNELS={asked} doesn't run here. Use one of: auto, off.")
    return asked


def _obstacle(key: str, value: str, model: ModelConfig, chosen: Compute, setting: Setting) -> str | None:
    """Why a setting can't run, given those already `chosen`."""
    device = setting.devices[0]
    if value == "native":
        if device.platform != "cpu" or len(setting.devices) > 1:
            return "The native kernels run on one CPU device, with all its cores."
        if chosen.precision == "float16":
            return "The native kernels take float32 or bfloat16."
        return None if vetted_variant(is_for_training=True) else why_none()
    if value == "fused" and (setting.tensor > 1 or model.backward == "int8"):
        return "It takes neither mesh.tensor nor model.backward=int8."
    if (key, value) == ("backward", "int8") and chosen.matmul not in ("native", "int8"):
        return "It needs an integer matmul path."
    block = flash.SPLASH_BLOCKS[-1]
    if value == "splash" and (device.platform != "tpu" or model.context % block or chosen.precision == "float16"):
        return f"It needs a TPU, bfloat16 or float32, and a model.context that is a multiple of {block}."
    if value == "cudnn" and ((_cuda_capability(device) or 0) < 8 or chosen.precision == "float32"):
        return "It needs an NVIDIA GPU of the Ampere generation or later, and bfloat16 or float16."
    if value not in ("splash", "cudnn"):
        return None
    # What these two accept changes from release to release, so they are tried.
    attend, rows = flash.kernel(value, model.window, model.document_mask), (setting.rows, model.context)
    q, kv = (((*rows, heads, model.head_size), chosen.precision) for heads in (model.heads, model.kv_head_count))
    return _compile_error(attend, chosen, setting, q, kv, kv, (rows, "int32"))


def _local_device(devices: Sequence[Device]) -> Device:
    """Across hosts, each tries a device of its own."""
    return next((device for device in devices if device.process_index == jax.process_index()), devices[0])


def _compile_error(
    function: Callable[..., jax.Array], chosen: Compute, setting: Setting, *arguments: tuple[Any, str]
) -> str | None:
    """Compiles the function and its backward pass, for arguments of these shapes and types."""
    mesh = jax.sharding.Mesh([_local_device(setting.devices)], "device")
    there = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())
    shapes = [jax.ShapeDtypeStruct(*argument, sharding=there) for argument in arguments]
    floats = [index for index, shape in enumerate(shapes) if shape.dtype != jnp.int32]
    try:
        both_ways = jax.value_and_grad(lambda *operands: jnp.float32(function(*operands)).sum(), floats)
        with chosen.exact_floats():
            jax.jit(both_ways).lower(*shapes).compile(chosen.compiler_options)
    except Exception as error:  # Each compiler raises types of its own.
        return f"It fails to compile: {first_line(error)}"
    return None
