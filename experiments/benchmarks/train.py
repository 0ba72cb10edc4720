"""Training speed: the real loop, beside transformers' BitNet with the same recipe, on a CPU or one GPU.

    python -m experiments.benchmarks.train [--shapes reference quickstart 135m wide] [--json] [key=value ...]

Each contestant is a fresh process. They take turns, and all but the one being timed are suspended.
"""

import argparse
import json
import os
import random
import re
import signal
import statistics
import string
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from bitnet_jax import load_config
from bitnet_jax.backends.tensors import forward_flops
from bitnet_jax.data.preparation import prepare
from experiments.benchmarks.printing import print_table

WORKER = "experiments.benchmarks.train_worker"
SHAPES = {
    "reference": "model.width=512 model.layers=4 model.heads=8 model.ffn=1536 model.activation=relu2 model.context=256 "
    "tokenizer.vocab_size=4096 train.batch_size=8",
    "quickstart": "optimizer.name=muon",
    "135m": "model.width=576 model.layers=30 model.heads=9 model.kv_heads=3 model.ffn=1536 model.context=1024 "
    "tokenizer.vocab_size=49152 train.batch_size=1",
    "wide": "model.width=2560 model.layers=8 model.heads=20 model.kv_heads=5 model.ffn=6912 model.context=2048 "
    "tokenizer.vocab_size=49152 train.batch_size=8",
}
GPU_BATCH = "train.batch_size=16"
COMMON = """optimizer.name=adamw optimizer.lr=1e-4 train.steps=1000000 train.log_every=1 eval.every=0 mesh.data=1
    checkpoint.every_minutes=0 run.compile_cache=false"""
RECIPE = "optimizer.name=normuon model.quantizer=trust_mask"
"""The presets' own."""
# The ways to run each contestant, of which the fastest stays, and its settings.
ARMS = {
    "recipe": (["ours"], RECIPE),
    "PyTorch recipe": (["eager", "compiled"], RECIPE),
    "ternary": (["ours"], ""),
    "PyTorch BitNet": (["eager", "compiled"], ""),
    "float twin": (["ours"], "model.weights=float"),
    "PyTorch float": (["eager", "compiled"], "model.weights=float"),
    "bfloat16 backward": (["ours"], "model.backward=float"),
    "XLA only": (["ours"], "BITNET_JAX_KERNELS=off"),
    "trust mask": (["ours"], "model.quantizer=trust_mask"),
    "groups": (["ours"], "model.scale_group=64"),
    "experts": (["ours"], "model.experts=8 model.ffn={half}"),
    "hybrid": (["ours"], "model.layer_types=[linear_attention,linear_attention,linear_attention,full_attention]"),
    "rotation": (["ours"], "model.rotation=64"),
    "Muon": (["ours"], "optimizer.name=muon"),
    "PyTorch BitNet with Muon": (["eager", "compiled"], "optimizer.name=muon"),
    "float first": (["ours"], "train.float_steps=999999"),
    "ramp": (["ours"], "train.ramp_steps=999999"),
    "teacher": (["ours"], "distill.teacher={float}"),
    "LoRA": (["ours"], "lora.rank=8 model.init_from={ternary}"),
    "LoRA, recomputed": (["ours"], "lora.rank=8 model.init_from={ternary} model.remat=full"),
    "fake": (["ours"], "model.matmul=fake train.precision=float32"),
}
PEERS = {"recipe": "PyTorch recipe", "ternary": "PyTorch BitNet", "Muon": "PyTorch BitNet with Muon"}


class Contestant:
    def __init__(self, python: str, kind: str, settings: Sequence[str], log: Path) -> None:
        variables = dict(setting.split("=") for setting in settings if setting.startswith("BITNET"))
        overrides = [setting for setting in settings if not setting.startswith("BITNET")]
        environment = os.environ | variables | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        self.kind, self._log, self.speeds, began = kind, log, list[float](), time.perf_counter()
        with log.open("wb") as errors:
            command = [python, "-m", WORKER, kind, *overrides]
            self._process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, env=environment)
        self.latest = self._next_step()
        self.start_up_seconds = time.perf_counter() - began
        self._next_step()
        self._process.send_signal(signal.SIGSTOP)

    def take_turn(self, seconds: float) -> None:
        """Time whole steps, after the one that the suspension cut in two."""
        resumed = time.perf_counter()
        self._process.send_signal(signal.SIGCONT)
        while (first := self._next_step())["time"] < resumed:
            pass
        steps = 0
        while steps < 2 or self.latest["time"] - first["time"] < seconds:
            self.latest, steps = self._next_step(), steps + 1
        self._process.send_signal(signal.SIGSTOP)
        self.speeds.append(steps / (self.latest["time"] - first["time"]))

    def close(self) -> None:
        with self._process:
            self._process.kill()

    def _next_step(self) -> dict[str, Any]:
        assert self._process.stdout
        if line := self._process.stdout.readline():
            return json.loads(line)
        sys.exit(f"A contestant stopped. The peers need: pip install '.[peers]'\n{self._log.read_text()[-2000:]}")


def write_text(path: Path) -> None:
    """Enough distinct words for the largest vocabulary. Speed doesn't depend on what they say."""
    rng = random.Random(0)
    words = ["".join(rng.choices(string.ascii_lowercase, k=rng.randint(3, 8))) for _ in range(40_000)]
    path.write_text("\n".join(" ".join(rng.choices(words, k=12)) for _ in range(25_000)))


def one_step_run(settings: list[str], weights: str, scratch: Path) -> str:
    """A model of the same shape and tokenizer, to be a teacher or a base."""
    folder = f"{tempfile.mkdtemp(dir=scratch)}/run"
    changes = [f"model.weights={weights}", "train.steps=1", "run.sample_tokens=0", f"run.dir={folder}"]
    command = [sys.executable, "-m", "experiments.run", "--config", "quickstart", *settings, *changes]
    subprocess.run(command, check=True, capture_output=True)
    return folder


def race(settings: list[str], arguments: argparse.Namespace, rates: dict[str, float], scratch: Path) -> dict[str, Any]:
    config = load_config("quickstart", settings)
    assert prepare(config.data, config.tokenizer).tokenizer.vocab_size == config.tokenizer.vocab_size
    field: dict[str, Contestant] = {}
    with ExitStack() as running:
        for name in arguments.arms:
            kinds, changes = ARMS[name]
            changes = changes.replace("{half}", str(config.model.ffn // 2))  # For two experts a token.
            changes = re.sub(r"{(\w+)}", lambda weights: one_step_run(settings, weights[1], scratch), changes)
            for kind in kinds:
                print(f"Starting {name} ({kind})", file=sys.stderr, flush=True)
                folder = Path(tempfile.mkdtemp(dir=scratch))
                python = sys.executable if kind == "ours" else arguments.peer_python
                entrant = Contestant(
                    python, kind, [*settings, *changes.split(), f"run.dir={folder}/run"], folder / "log"
                )
                running.callback(entrant.close)
                field[name] = _faster(field[name], entrant, arguments.seconds) if name in field else entrant
        for _ in range(arguments.rounds):
            for contestant in field.values():
                contestant.take_turn(arguments.seconds)

    tokens, flops = (
        config.train.batch_size * config.model.context,
        forward_flops(config.model, config.tokenizer.vocab_size),
    )
    int8_rate, float_rate = (
        1e9 * max(rate for key, rate in rates.items() if ("int8" in key) == wanted) for wanted in (True, False)
    )
    results = {}
    for name, contestant in field.items():
        # A ternary model's limit has every projection in int8, backward too.
        projection_rate = float_rate if "model.weights=float" in ARMS[name][1] else int8_rate
        limit = 1 / (3 * (flops["projections"] / projection_rate + (flops["attention"] + flops["head"]) / float_rate))
        speeds = [tokens * speed for speed in contestant.speeds]
        results[name] = {
            "mode": contestant.kind,
            "tokens_per_second": round(statistics.median(speeds)),
            "range": [round(min(speeds)), round(max(speeds))],
            "first_arm_speed_up": _speed_up(field[arguments.arms[0]], contestant),
            "speed_up_over_peer": _speed_up(contestant, field[PEERS[name]]) if PEERS.get(name) in field else None,
            "peak_mib": contestant.latest["peak_bytes"] >> 20,
            "start_and_compile_s": round(contestant.start_up_seconds, 1),
            "share_of_matmul_limit": round(statistics.median(speeds) / limit, 2),
        }
    return results


def _speed_up(first: Contestant, second: Contestant) -> float:
    return round(statistics.median(ours / theirs for ours, theirs in zip(first.speeds, second.speeds, strict=True)), 2)


def _faster(first: Contestant, second: Contestant, seconds: float) -> Contestant:
    for contestant in (first, second) * 2:
        contestant.take_turn(seconds)
    loser, winner = sorted((first, second), key=lambda contestant: sum(contestant.speeds))
    loser.close()
    winner.speeds.clear()
    return winner


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, help="by default, those that suit the device")
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS)[:4])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=2.0, help="the least time in a turn")
    parser.add_argument("--peer-python", default=sys.executable, help="a Python with PyTorch, if this one has none")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    arguments = parser.parse_args()
    report = json.loads(
        subprocess.run([sys.executable, "-m", WORKER, "limits"], stdout=subprocess.PIPE, check=True).stdout
    )
    with tempfile.TemporaryDirectory() as scratch:
        write_text(text := Path(scratch, "text.txt"))
        common = [*COMMON.split(), f"data.train={text}", f"run.device={report['platform']}"]
        on_cpu = report["platform"] == "cpu"
        races = {
            shape: race(
                [
                    *common,
                    *SHAPES[shape].split(),
                    *[GPU_BATCH] * (shape != "wide" and not on_cpu),
                    *arguments.overrides,
                ],
                arguments,
                report["matmul_gops"],
                Path(scratch),
            )
            for shape in arguments.shapes or (["reference", "quickstart", "135m"] if on_cpu else ["135m", "wide"])
        }
    if arguments.json:
        print(json.dumps({**report, "shapes": races}))
        return
    print(f"{report['device']}, JAX {report['jax']}, matmul GOP/s: {report['matmul_gops']}")
    for shape, results in races.items():
        print_table(shape, results)


if __name__ == "__main__":
    main()
