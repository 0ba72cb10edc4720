"""How much arithmetic a token costs, and how much a device can do."""

import time
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from bitnet_jax.backends.kernels.library import chosen_variant
from bitnet_jax.backends.native import Fusion, no_gain, project
from bitnet_jax.backends.tensors import forward_flops
from bitnet_jax.config import Config
from bitnet_jax.system.devices import Device

# Dense 16-bit TFLOP/s of one JAX device, from the makers' data sheets, by part of its name. The first match counts.
_PEAK_TERAFLOPS = {
    **{"H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H200 NVL": 835, "H200": 989, "A100": 312},
    **{"L40S": 362, "L40": 181, "L4": 121, "T4": 65, "V100": 125},
    **{"TPU v2": 22.5, "TPU v3": 61.5, "TPU v4": 275, "TPU v5 lite": 197, "TPU v5": 459, "TPU v6 lite": 918},
}
_SHAPES = {"cpu": (4096, 512, 1536), "gpu": (8192, 8192, 8192), "tpu": (8192, 8192, 8192)}
_REPEATS = 5


def training_flops(config: Config, vocab_size: int) -> float:
    """Of one token, leaving out what is recomputed. Frozen weights get no gradient."""
    flops = forward_flops(config.model, vocab_size)
    lora = config.lora
    passes = 2 if lora.rank and not lora.ternary else 3
    return 3 * flops["attention"] + passes * flops["projections"] + (2 if lora.rank else 3) * flops["head"]


def peak_flops(device: Device) -> float | None:
    return next((1e12 * peak for name, peak in _PEAK_TERAFLOPS.items() if name in device.device_kind), None)


def matmul_rates(device: Device) -> dict[str, float]:
    """Billions of operations a second on one device: the best of a few matmuls, in XLA and in the native kernels."""
    tokens, inputs, outputs = _SHAPES[device.platform]
    rng = np.random.default_rng(0)
    x, w = (
        jax.device_put(rng.integers(-1, 2, shape, np.int8), device) for shape in ((tokens, inputs), (inputs, outputs))
    )

    def rate(function: Callable[..., object], *operands: object) -> float:
        compiled, times = jax.jit(function), []
        for _ in range(_REPEATS + 1):
            start = time.perf_counter()
            jax.block_until_ready(compiled(*operands))
            times.append(time.perf_counter() - start)
        return round(2 * tokens * inputs * outputs / min(times) / 1e9, 1)

    rates = {}
    for dtype in ("float32", "bfloat16", "float16", "int8"):
        multiply = partial(jnp.matmul, preferred_element_type=jnp.int32 if dtype == "int8" else jnp.float32)
        rates[dtype] = rate(multiply, x.astype(dtype), w.astype(dtype))
    if device.platform == "cpu" and (variant := chosen_variant()):
        for dtype in ("float32", "bfloat16", "int8"):
            fusion = Fusion(variant, 0, dtype="float32" if dtype == "float32" else "bfloat16")
            weights = ([], [(w, jnp.ones(1))]) if dtype == "int8" else ([w.astype(jnp.float32)], [])
            rates[f"native_{dtype}"] = rate(partial(project, fusion), [x.astype(fusion.dtype)], no_gain(), *weights)
    return rates
