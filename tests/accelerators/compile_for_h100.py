"""Compiles a config's step for an H100 that isn't there, and prints what it became. See docs/development.md."""

import collections
import dataclasses
import json
import os
import re
import sys

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["XLA_FLAGS"] = "--xla_gpu_cudnn_deviceless_compilation_mode=CUDNN_DEVICELESS_COMPILATION_ALWAYS"

from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.experimental import topologies

from bitnet_jax import load_config
from bitnet_jax.system import inspection
from bitnet_jax.training.lora_runner import compile_passes
from bitnet_jax.training.plan import TrainingPlan
from bitnet_jax.training.startup import warm_start

H100 = """platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3" dnn_version_info {major: 9 minor: 19}
gpu_device_info {
  cuda_compute_capability {major: 9 feature_extension: ACCELERATED_FEATURES}
  dnn_version: "9.19.0" runtime_version: "12.9.0" driver_version: "12.9.0"
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  device_memory_size: 85000000000 memory_bandwidth: 3350000000000 l2_cache_size: 52428800
}"""

if __name__ == "__main__":
    cudnn.check_compute_capability = lambda capability: True  # It asks a real GPU, and doesn't shape the program.
    devices = topologies.get_topology_desc(platform="cuda", target_config=H100, topology="1x1x1").devices
    start = warm_start.resolve(load_config(sys.argv[1], sys.argv[2:]))
    plan = TrainingPlan.planned(start.config, devices, start.vocab_size)
    report = dataclasses.asdict(plan.compute)
    if start.config.lora.rank:
        report["bytes"] = compile_passes(plan).step_bytes
    else:
        compiled = plan.compile_step()
        targets = re.findall(r'custom_call_target="([^"]+)"', compiled.as_text())
        report |= {"bytes": inspection.step_bytes(compiled), "calls": collections.Counter(targets)}
    print(json.dumps(report))
