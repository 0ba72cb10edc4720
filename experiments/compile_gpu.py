"""Compiles the main programs for absent GPUs, prints their memory, and fails on a loop with a turn for each token.

`make compile-gpu` sets it up.

python -m experiments.compile_gpu [PROGRAM ...] [key=value ...]
"""

import json
import os
import re
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np

from bitnet_jax import load_config
from bitnet_jax.backends.attach import attach
from bitnet_jax.backends.choosing import Compute, choose_for_inference
from bitnet_jax.backends.packed import Dense
from bitnet_jax.config import ModelConfig
from bitnet_jax.inference.cached_rows import ACCELERATOR_CHUNK, MIN_SLOTS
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
IS_RECENT = jax.__version_info__ >= (0, 12)
"""For an absent card, an older XLA has no memory analysis, and knows fewer of its properties."""
AS_BENCHMARKED = "optimizer.name=adamw model.quantizer=absmean"
# A card, and a preset with its overrides.
STEPS = {
    "135m": ("H100", f"bitnet_135m train.batch_size=16 train.accumulate=1 {AS_BENCHMARKED}"),
    "wide": ("H100", f"bitnet_135m {SHAPES['wide']} train.accumulate=1 {AS_BENCHMARKED}"),
    "lora": ("H100", "streaming_demo"),
    "t4": ("T4", "bitnet_135m"),
    "experts": ("T4", "quickstart model.experts=4 model.experts_per_token=2 model.layers=1"),
    "dpo": ("T4", "quickstart train.objective=dpo model.init_from=random:layers=1"),
}
DECODED = ModelConfig(width=2560, layers=30, heads=20, kv_heads=5, ffn=6912, context=4096, activation="relu2")


def absent_device(card: str) -> Any:
    from jax.experimental import topologies

    name, capability, cores, block_kib, core_kib, gigabytes = CARDS[card]
    description = f"""platform_name: "CUDA" device_description_str: "{name}" dnn_version_info {{major: 9 minor: 19}}
    gpu_device_info {{
      cuda_compute_capability {{{capability}}} core_count: {cores} fpus_per_core: 128 clock_rate_ghz: 1.98
      {'dnn_version: "9.19.0" runtime_version: "12.9.0" driver_version: "12.9.0"' * IS_RECENT}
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


def trace_decoding(
    device: Any, compute: Compute, config: ModelConfig = DECODED, vocab_size: int = 128_256, prompt: int = 0
) -> Any:
    """One burst of tokens for one row, with top-k and top-p, or else the prefill of `prompt` tokens."""
    decoder = Decoder(attach(config, vocab_size, compute), "bfloat16", vocab_size, on_cpu=False)
    like: Any = jax.ShapeDtypeStruct
    table = Dense(like((vocab_size, config.width), np.int8), like((vocab_size,), np.float32))
    outer = outer_params(config, vocab_size, lambda tensor: like(tensor.shape, np.float32), lambda _: table)
    arguments = (
        {"params": outer | {"blocks": tuple(map(LayerLayout(config).shapes, range(config.layers)))}},
        Chunk(*np.ones((2, 1, prompt or 1), np.int32), *np.ones((2, 1), np.int32)),
        Sampler.of(top_k=40, top_p=0.9).specialized(),
        Burst.of(np.zeros((LONGEST_BURST, 1), np.float32)),
        jax.eval_shape(lambda: decoder.empty_caches(1, MIN_SLOTS)),
    )
    there = jax.sharding.NamedSharding(jax.sharding.Mesh([device], "device"), jax.sharding.PartitionSpec())
    placed = jax.tree.map(lambda x: like(x.shape, x.dtype, sharding=there), arguments)
    if prompt:
        return Decoder.prefill.jitted.trace(decoder, *placed[:2], placed[-1])
    return Decoder.write.jitted.trace(decoder, *placed, None, False)


def kernels_in_loop(program: str) -> int:
    """The launches in one turn of the program's outermost loop."""
    [name] = re.findall(r"body=(%[\w.-]+)", program.partition("\nENTRY ")[2])
    body = program.partition(f"\n{name} ")[2].partition("\n}\n")[0]
    return len(re.findall(r" (fusion|custom-call|copy)\(", body))


def serial_loops(program: str, tokens: int, may_wait: bool) -> list[str]:
    """Those with as many turns as there are tokens, and whatever waits for the host: an open loop, or a conditional.

    A training step `may_wait`, as blockwise attention does to skip blocks.
    """
    found = []
    for line in re.findall(r".* (?:while|conditional)\(.*", program):
        turns = re.search(r'known_trip_count":\{"n":"(\d+)"', line)
        if int(turns[1]) >= tokens if turns else not may_wait:
            source = "".join(re.findall(r'op_name="(.*?)"', line))
            found.append(f"a loop of {turns[1]} turns in {source}" if turns else f"a wait for the host in {source}")
    return found


def examine(name: str, overrides: list[str]) -> tuple[Compute, int, Callable[[], dict[str, Any]]]:
    """Compiles one program. Gives the tokens in one of its rows, and a function that measures it."""
    device = absent_device(STEPS[name][0] if name in STEPS else "H100")
    if name == "decoding":
        compute = choose_for_inference("auto", device)
        compiled = trace_decoding(device, compute).lower().compile()
        return (
            compute,
            ACCELERATOR_CHUNK,
            lambda: {
                "gib": program_bytes(compiled) / 2**30,
                "temporary_mib": compiled.memory_analysis().temp_size_in_bytes / 2**20,
                "kernels_per_token": kernels_in_loop(compiled.as_text()),
            },
        )
    if name == "rollouts":  # GRPO's, which are repeatable.
        compute, config = choose_for_inference("auto", device, repeatable=True), replace(DECODED, layers=2)
        for prompt in (0, ACCELERATOR_CHUNK):
            trace_decoding(device, compute, config, prompt=prompt).lower().compile(compute.compiler_options)
        return compute, ACCELERATOR_CHUNK, dict
    plan = plan_step(name, device, overrides)
    if plan.config.lora.rank:
        needed = compile_passes(plan).step_bytes
        return plan.compute, plan.config.model.context, lambda: {"gib": needed / 2**30}
    plan.compile_step()
    return plan.compute, plan.config.model.context, partial(measure_step, plan)


def measure_step(plan: TrainingPlan) -> dict[str, Any]:
    compiled, model = plan.compile_step(), plan.config.model
    # What lies outside the fusions is written to memory.
    text = (compiled.as_text() or "").partition("\nENTRY ")[2]
    tokens = f"({plan.micro_batch_size * model.context}|{plan.micro_batch_size},{model.context})"
    return {
        "gib": program_bytes(compiled) / 2**30,
        "cudnn_calls": text.count("__cudnn$fmha"),
        "32_bit_ffn_arrays": len(re.findall(rf"[fs]32\[{tokens},({model.ffn}|{2 * model.ffn})\]", text)),
    }


def main(words: list[str], dumps: Path) -> None:
    cudnn = "--xla_gpu_cudnn_deviceless_compilation_mode=CUDNN_DEVICELESS_COMPILATION_ALWAYS"
    flag = cudnn if IS_RECENT else "--xla_gpu_autotune_level=0"
    os.environ |= {"XLA_FLAGS": f"--xla_dump_to={dumps} {flag}", "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1"}
    jax.config.update("jax_platforms", "cpu")
    overrides, summary = [word for word in words if "=" in word], dict[str, float]()
    with ExitStack() as patches, console_logging():
        if IS_RECENT:  # Both ask a real GPU what it is.
            card = mock.Mock(compute_capability=90, arch_name="9.0")
            patches.enter_context(mock.patch("jax._src.gpu_info.get_gpu_info", return_value=card))
            capability = "jax._src.cudnn.fused_attention_stablehlo.check_compute_capability"
            patches.enter_context(mock.patch(capability, return_value=True))
        for name in [word for word in words if "=" not in word] or [*STEPS, "decoding", "rollouts"]:
            compute, tokens, measure = examine(name, overrides)
            if not (programs := [*dumps.glob("*gpu_after_optimizations.txt")]):
                sys.exit(f"XLA dumped no program for {name}, so its loops can't be checked.")
            for file in programs:
                if loops := serial_loops(file.read_text(), tokens, may_wait=name in STEPS):
                    sys.exit(f"{name} has {', and '.join(loops)}.")
                file.unlink()
            sizes = {key: round(value, 2) for key, value in measure().items()} if IS_RECENT else {}
            print(
                f"{name}: {', '.join(f'{key} {value}' for key, value in (compute.summary | sizes).items())}", flush=True
            )
            summary |= {f"{name}_gib": sizes["gib"]} if "gib" in sizes else {}
    print(json.dumps(summary))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(sys.argv[1:], Path(folder))
