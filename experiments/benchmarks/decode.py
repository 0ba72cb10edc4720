"""Prompt and decoding speed at a released model's shape, beside llama.cpp on the same GGUF file and the same threads.

    python -m experiments.benchmarks.decode [--shape bonsai] [--layers 30] [--batch 8] [--prompt 2048] [--gpu] [--json]
    python -m experiments.benchmarks.decode --arms packed grouped --scale-group 128
    python -m experiments.benchmarks.decode --arms packed top-p top-k --shape smollm2 --vocab-size 151936
    python -m experiments.benchmarks.decode --llama-bench PROGRAM [--llama-bench-model FILE]

For a fair peer, build llama-cpp-python on this machine: pip install --no-binary llama-cpp-python llama-cpp-python
"""

import argparse
import dataclasses
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from bitnet_jax import export
from bitnet_jax.backends import native
from bitnet_jax.backends.kernels.library import chosen_variant, thread_count, why_none
from bitnet_jax.backends.tensors import block_tensors, projection_shapes
from bitnet_jax.config import DataConfig, ModelConfig, TokenizerConfig
from bitnet_jax.core.quant import Quantized
from bitnet_jax.data.preparation import prepare
from bitnet_jax.system.host import cpu_name
from bitnet_jax.weights.latent import effective_weights
from bitnet_jax.weights.stored import Projection, StoredModel
from experiments.benchmarks.printing import print_table
from experiments.benchmarks.train import write_text

WORKER = "experiments.benchmarks.decode_worker"
VOCAB_SIZE = 32_000
ARMS = ("packed", "llama.cpp", "llama.cpp with flash attention", "float32")
LLAMA_BENCH_ARMS = ("llama-bench", "llama-bench with flash attention")


class Shape(NamedTuple):
    config: ModelConfig
    vocab_size: int
    types: dict[str, Any]
    table_group: int | None = None


# SiLU is the only activation that llama.cpp runs. It costs no less than ReLU squared.
_2B4T = ModelConfig(width=2560, layers=30, heads=20, kv_heads=5, ffn=6912, context=4096, rope_base=500_000.0)
_SMOLLM2 = ModelConfig(width=576, layers=30, heads=9, kv_heads=3, ffn=1536, context=4096, sub_norms=False)
_QWEN3 = ModelConfig(width=2048, layers=28, heads=16, kv_heads=8, ffn=6144, context=4096, sub_norms=False, qk_norm=True)
_GROUPED = dataclasses.replace(_QWEN3, scale_group=128, activation_bits=None)
_BONSAI_2 = dataclasses.replace(
    _GROUPED,
    layers=24,
    layer_types=("linear_attention",) * 3 + ("full_attention",),
    heads=8,
    kv_heads=2,
    head_dim=256,
    attention_gate=True,
    rope_fraction=0.25,
    linear_heads=16,
    linear_head_dim=128,
    rotation=512,
)
_MIXTURE = dataclasses.replace(
    _GROUPED, layers=12, heads=32, kv_heads=4, head_dim=128, ffn=768, experts=64, experts_per_token=8
)
SHAPES = {
    "2b4t": Shape(_2B4T, VOCAB_SIZE, {"embedding_type": "Q8_0"}),
    "smollm2": Shape(_SMOLLM2, 49_152, {"embedding_type": "Q8_0"}),
    "bonsai": Shape(_GROUPED, 151_669, {"ternary_type": "Q2_0"}, 128),
    "bonsai2": Shape(_BONSAI_2, 248_320, {"ternary_type": "Q2_0"}, 128),
    "experts": Shape(_MIXTURE, 151_669, {"ternary_type": "Q2_0"}, 128),
}


def write_random_model(path: Path, shape: Shape, layers: int | None) -> None:
    config = dataclasses.replace(shape.config, layers=layers or shape.config.layers)
    with tempfile.TemporaryDirectory() as scratch:
        write_text(text := Path(scratch, "text.txt"))
        tokenizer = prepare(DataConfig(train=(str(text),)), TokenizerConfig(vocab_size=VOCAB_SIZE)).tokenizer
    rng = np.random.default_rng(0)

    def ternary(*shape: int) -> Quantized:
        *stack, inputs, outputs = shape
        scales = (*stack, inputs // config.scale_group, outputs) if config.scale_group else (*stack, 1, 1)
        arrays: Any = rng.integers(-1, 2, shape, np.int8), np.float16(rng.uniform(0.01, 0.02, scales))
        return Quantized(arrays[0], arrays[1].astype(np.float32))

    # The layers have equal values, each in bytes of its own. The table repeats itself too.
    matrices = {name: ternary(*size) for name, size in projection_shapes(config).items()}
    table = effective_weights(Projection(None, ternary(config.width, 4096))).T
    table = table if shape.table_group else rng.standard_normal(table.shape, np.float32) / 50
    shapes = {tensor.name: tensor.shape for tensor in block_tensors(config, "float")}

    def floats(layer: int | None, name: str) -> np.ndarray:
        size = shapes.get(name, (config.width,))
        # Each layer's router is random, so that tokens spread over the experts.
        return (
            np.random.default_rng(layer).standard_normal(size, np.float32) / 50
            if len(size) > 1
            else np.ones(size, "f4")
        )

    model = StoredModel(
        "random",
        config,
        shape.vocab_size,
        tokenizer,
        table=lambda _, rows: table[np.arange(shape.vocab_size)[rows] % len(table)],
        gain=floats,
        projection=lambda _, name: Projection(None, matrices[name]),
        table_group=shape.table_group,
    )
    export(model, "gguf", path, **shape.types)


def read_rate(variant: str, values: jax.Array) -> float:
    """Bytes a second that the kernels' threads can stream from memory."""
    start = time.perf_counter()
    native.sum_of_squares(variant, values).block_until_ready()
    return values.nbytes / (time.perf_counter() - start)


def measure(path: Path, arguments: argparse.Namespace, variant: str | None) -> dict[str, Any]:
    samples: dict[str, list[dict[str, float]]] = {arm: [] for arm in arguments.arms}
    stream, read_rates = jax.numpy.ones(1 << 28), []
    with ExitStack() as running:
        workers = {}
        for arm in arguments.arms:
            python = arguments.peer_python if arm.startswith("llama.cpp") else sys.executable
            new_tokens = arguments.new_tokens or (320 if arguments.gpu else 32)
            sizes = thread_count(), new_tokens, arguments.scale_group, arguments.batch, arguments.prompt
            own = arguments.llama_bench_model or path if arm in LLAMA_BENCH_ARMS else path
            command = [python, "-m", WORKER, arm, str(own), arguments.llama_bench, *map(str, sizes)]
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            workers[arm] = running.enter_context(process)
            _ask(process, "warm-up")
        for index in range(arguments.rounds):
            for arm, process in workers.items():
                if arm != "float32" or index == 0:  # One round of it takes as long as ten of the others.
                    samples[arm].append(_ask(process, str(index)))
            read_rates += [read_rate(variant, stream)] if variant else []

    size, results = path.stat().st_size, {}
    reads_all_weights = arguments.batch == 1 and not SHAPES[arguments.shape].config.experts
    for arm, runs in samples.items():
        row: dict[str, Any] = {}
        for phase in ("prompt", "decoding"):
            speeds = [run[phase] for run in runs]
            ratios = [first[phase] / run[phase] for first, run in zip(samples[arguments.arms[0]], runs, strict=False)]
            row |= {
                f"{phase}_tokens_per_second": round(statistics.median(speeds), 1),
                f"{phase}_range": [round(min(speeds), 1), round(max(speeds), 1)],
                f"{phase}_first_arm_speed_up": round(statistics.median(ratios), 2),
            }
        row["peak_mib"] = int(runs[-1]["peak_bytes"]) >> 20
        if arm not in LLAMA_BENCH_ARMS and read_rates and reads_all_weights:
            shares = (run["decoding"] * run["weight_bytes"] / rate for run, rate in zip(runs, read_rates, strict=False))
            row["share_of_bandwidth"] = round(statistics.median(shares), 2)
        results[arm] = row
    if not variant:
        return {"device": "the first GPU", "file_mib": size >> 20, "arms": results}
    machine = {"cpu": cpu_name(), "kernels": variant, "threads": thread_count()}
    return {**machine, "file_mib": size >> 20, "read_gb_per_second": round(max(read_rates) / 1e9, 1), "arms": results}


def _ask(process: subprocess.Popen[str], line: str) -> dict[str, float]:
    assert process.stdin and process.stdout
    print(line, file=process.stdin, flush=True)
    return json.loads(process.stdout.readline() or sys.exit("A contestant stopped. llama.cpp needs llama-cpp-python."))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--shape",
        choices=SHAPES,
        default="2b4t",
        help="2B4T's blocks, SmolLM2 135M, Ternary-Bonsai 1.7B, Bonsai 2 2B, or a Qwen3-MoE",
    )
    parser.add_argument("--layers", type=int, help="fewer than the shape has; the float32 arm needs 280 MB for each")
    parser.add_argument("--arms", nargs="+", choices=[*ARMS, "grouped", "top-p", "top-k"], default=list(ARMS))
    parser.add_argument("--vocab-size", type=int, help="in place of the shape's own")
    purpose = "of any llama.cpp, as a further peer; with --batch, the llama-batched-bench beside it runs"
    parser.add_argument("--llama-bench", default="", metavar="PROGRAM", help=purpose)
    purpose = "the same shape in the types that suit that program"
    parser.add_argument("--llama-bench-model", type=Path, metavar="FILE", help=purpose)
    parser.add_argument("--new-tokens", type=int, help="in each round; by default 32, or 320 on a GPU")
    parser.add_argument("--scale-group", type=int, default=128, help="inputs that share a scale in the grouped arm")
    parser.add_argument("--batch", type=int, default=1, help="how many prompts are read and continued together")
    parser.add_argument("--prompt", type=int, default=128, help="tokens in each, and so the context of decoding")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--keep", type=Path, metavar="FILE", help="keep the model in this GGUF file, or reuse it")
    parser.add_argument("--peer-python", default=sys.executable, help="a Python with llama-cpp-python")
    parser.add_argument("--gpu", action="store_true", help="on the first GPU; the peer then needs a CUDA build")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    if arguments.llama_bench_model and not arguments.llama_bench:
        parser.error("--llama-bench-model needs --llama-bench.")
    arguments.arms += LLAMA_BENCH_ARMS * bool(arguments.llama_bench)
    os.environ |= {"JAX_PLATFORMS": "cuda" if arguments.gpu else "cpu", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    jax.config.update("jax_platforms", "cpu")
    variant = None if arguments.gpu else chosen_variant() or sys.exit(why_none())
    with tempfile.TemporaryDirectory() as scratch:
        path = arguments.keep or Path(scratch, "model.gguf")
        if not path.exists():
            shape = SHAPES[arguments.shape]
            write_random_model(
                path, shape._replace(vocab_size=arguments.vocab_size or shape.vocab_size), arguments.layers
            )
        report = measure(path, arguments, variant)
    if arguments.json:
        print(json.dumps(report))
        return
    arms = report.pop("arms")
    print(", ".join(f"{key.replace('_', ' ')} {value}" for key, value in report.items()))
    print_table("", arms)


if __name__ == "__main__":
    main()
