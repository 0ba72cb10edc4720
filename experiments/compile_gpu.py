"""Compiles the main programs for GPUs that aren't there, and prints their memory. `make compile-gpu` sets it up.

python -m experiments.compile_gpu [PROGRAM ...] [key=value ...]
"""

import json
import os
import re
import sys
from typing import Any
from unittest import mock

import jax
import numpy as np

from bitnet_jax import load_config
from bitnet_jax.backends.attach import attach
from bitnet_jax.backends.choosing import Compute, choose_for_inference
from bitnet_jax.backends.packed import Dense
from bitnet_jax.config import ModelConfig
from bitnet_jax.inference.cached_rows import MIN_SLOTS
from bitnet_jax.inference.decoder import LONGEST_BURST, Burst, Chunk, Decoder
from bitnet_jax.inference.sampling import Sampler
from bitnet_jax.lora.streaming.layout import LayerLayout
from bitnet_jax.system.console import console_logging
from bitnet_jax.system.devices import program_bytes
from bitnet_jax.training.lora_runner import compile_passes
from bitnet_jax.training.plan import TrainingPlan
from bitnet_jax.training.startup import warm_start
from bitnet_jax.weights.stored import outer_params
from experiments.benchmarks.train import SHAPES

# The name, compute capability, cores, shared memory in KiB (for a block, and in all), and memory in GB.
CARDS = {
    "H100": ("NVIDIA H100 80GB HBM3", "major: 9 feature_extension: ACCELERATED_FEATURES", 132, 227, 228, 85),
    "T4": ("Tesla T4", "major: 7 minor: 5", 40, 64, 64, 16),
}
AS_BENCHMARKED = "optimizer.name=adamw model.quantizer=absmean"
# A card, and a preset with its overrides.
STEPS = {
    "135m": ("H100", f"bitnet_135m train.batch_size=16 train.accumulate=1 {AS_BENCHMARKED}"),
    "wide": ("H100", f"bitnet_135m {SHAPES['wide']} train.accumulate=1 {AS_BENCHMARKED}"),
    "lora": ("H100", "streaming_demo"),
    "t4": ("T4", "bitnet_135m"),
}
DECODED = ModelConfig(width=2560, layers=30, heads=20, kv_heads=5, ffn=6912, context=4096, activation="relu2")


def absent_device(card: str) -> Any:
    from jax.experimental import topologies

    name, capability, cores, block_kib, core_kib, gigabytes = CARDS[card]
    description = f"""platform_name: "CUDA" device_description_str: "{name}" dnn_version_info {{major: 9 minor: 19}}
    gpu_device_info {{
      cuda_compute_capability {{{capability}}} core_count: {cores} fpus_per_core: 128 clock_rate_ghz: 1.98
      dnn_version: "9.19.0" runtime_version: "12.9.0" driver_version: "12.9.0"
      threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
      registers_per_block_limit: 65536 registers_per_core_limit: 65536 shared_memory_per_block: 49152
      shared_memory_per_block_optin: {block_kib << 10} shared_memory_per_core: {core_kib << 10}
      block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
      device_memory_size: {gigabytes * 10**9} memory_bandwidth: 3350000000000 l2_cache_size: 52428800
    }}"""
    return topologies.get_topology_desc(platform="cuda", target_config=description, topology="1x1x1").devices[0]


def plan_step(name: str, device: Any, overrides: list[str]) -> TrainingPlan:
    preset, *settings = STEPS[name][1].split()
    start = warm_start.resolve(load_config(preset, settings + overrides))
    return TrainingPlan.planned(start.config, [device], start.vocab_size)


def trace_decoding(device: Any, compute: Compute, config: ModelConfig = DECODED, vocab_size: int = 128_256) -> Any:
    """One burst of tokens for one row."""
    decoder = Decoder(attach(config, vocab_size, compute), "bfloat16", vocab_size, on_cpu=False)
    like: Any = jax.ShapeDtypeStruct
    table = Dense(like((vocab_size, config.width), np.int8), like((vocab_size,), np.float32))
    outer = outer_params(config, vocab_size, lambda tensor: like(tensor.shape, np.float32), lambda _: table)
    arguments = (
        {"params": outer | {"blocks": tuple(map(LayerLayout(config).shapes, range(config.layers)))}},
        Chunk(*np.ones((2, 1, 1), np.int32), *np.ones((2, 1), np.int32)),
        Sampler.of(),
        Burst.of(np.zeros((LONGEST_BURST, 1), np.float32)),
        jax.eval_shape(lambda: decoder.empty_caches(1, MIN_SLOTS)),
    )
    there = jax.sharding.NamedSharding(jax.sharding.Mesh([device], "device"), jax.sharding.PartitionSpec())
    return Decoder.write.trace(decoder, *jax.tree.map(lambda x: like(x.shape, x.dtype, sharding=there), arguments))


def kernels_in_loop(program: str) -> int:
    """The launches in one turn of the program's outermost loop."""
    [name] = re.findall(r"body=(%[\w.-]+)", program.partition("\nENTRY ")[2])
    body = program.partition(f"\n{name} ")[2].partition("\n}\n")[0]
    return len(re.findall(r" (fusion|custom-call|copy)\(", body))


def examine(name: str, overrides: list[str]) -> dict[str, Any]:
    device = absent_device(STEPS[name][0] if name in STEPS else "H100")
    if name == "decoding":
        compute = choose_for_inference("auto", device)
        compiled = trace_decoding(device, compute).lower().compile()
        temporary = compiled.memory_analysis().temp_size_in_bytes
        return compute.summary | {
            "gib": program_bytes(compiled) / 2**30,
            "temporary_mib": temporary / 2**20,
            "kernels_per_token": kernels_in_loop(compiled.as_text()),
        }
    plan = plan_step(name, device, overrides)
    if plan.config.lora.rank:
        return plan.compute.summary | {"gib": compile_passes(plan).step_bytes / 2**30}
    compiled, model = plan.compile_step(), plan.config.model
    # What lies outside the fusions is written to memory.
    text = (compiled.as_text() or "").partition("\nENTRY ")[2]
    tokens = f"({plan.micro_batch_size * model.context}|{plan.micro_batch_size},{model.context})"
    return plan.compute.summary | {
        "gib": program_bytes(compiled) / 2**30,
        "cudnn_calls": text.count("__cudnn$fmha"),
        "32_bit_ffn_arrays": len(re.findall(rf"[fs]32\[{tokens},({model.ffn}|{2 * model.ffn})\]", text)),
    }


def main(words: list[str]) -> None:
    os.environ["XLA_FLAGS"] = "--xla_gpu_cudnn_deviceless_compilation_mode=CUDNN_DEVICELESS_COMPILATION_ALWAYS"
    jax.config.update("jax_platforms", "cpu")
    overrides, summary = [word for word in words if "=" in word], {}
    # Both ask a real GPU what it is.
    with (
        mock.patch("jax._src.cudnn.fused_attention_stablehlo.check_compute_capability", return_value=True),
        mock.patch("jax._src.gpu_info.get_gpu_info", return_value=mock.Mock(compute_capability=90, arch_name="9.0")),
        console_logging(),
    ):
        for name in [word for word in words if "=" not in word] or [*STEPS, "decoding"]:
            report = {
                key: round(value, 2) if isinstance(value, float) else value
                for key, value in examine(name, overrides).items()
            }
            print(f"{name}: {', '.join(f'{key} {value}' for key, value in report.items())}", flush=True)
            summary[f"{name}_gib"] = report["gib"]
    print(json.dumps(summary))


if __name__ == "__main__":
    main(sys.argv[1:])
