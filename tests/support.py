"""What several test files share."""

import itertools
import json
import operator
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

import bitnet_jax
from bitnet_jax.backends.kernels.library import available_variants

ROOT = Path(__file__).resolve().parents[1]
TIMING_KEYS = ("time", "wait", "per_second", "memory", "mfu")


def kernel_variants(make=lambda variant: variant):
    """Test parameters: the default variant is a core test, and the others are in the second tier."""
    return [
        pytest.param(make(variant), id=variant, marks=pytest.mark.slow if index else pytest.mark.core)
        for index, variant in enumerate(available_variants())
    ]


def sample_text(seed, lines=400):
    rng = random.Random(seed)
    words = [["the cat", "a dog", "my café", "that bird"], ["sees", "likes", "finds"], ["fish", "the sun", "7 stones"]]
    return "".join(" ".join(map(rng.choice, words)) + ".\n" for _ in range(lines))


def tiny_overrides(text_file, run_dir):
    settings = """model.width=32 model.layers=2 model.heads=4 model.kv_heads=2 model.ffn=64 model.context=16
        tokenizer.kind=byte data.validation_fraction=0.05 train.steps=12 train.batch_size=4 train.log_every=2
        train.precision=float32 optimizer.name=adamw optimizer.lr=3e-3 optimizer.schedule=cosine optimizer.adamw_lr=null
        optimizer.weight_decay=0.1 eval.every=4
        checkpoint.every_steps=4 mesh.data=1 run.sample_tokens=0"""
    return [*settings.split(), f"data.train={text_file}", f"run.dir={run_dir}"]


def read_rows(run_dir):
    return [json.loads(line) for line in (Path(run_dir) / "metrics.jsonl").read_text().splitlines()]


def untimed_rows(run_dir):
    """The metrics that must not depend on when a run was interrupted."""
    return [
        {key: value for key, value in row.items() if not any(part in key for part in TIMING_KEYS)}
        for row in read_rows(run_dir)
    ]


def read_summary(run_dir):
    return json.loads((Path(run_dir) / "summary.json").read_text())


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def interrupt_at(step):
    """An `on_metrics` that presses Ctrl-C."""

    def on_metrics(row):
        if row["step"] == step and "loss" in row:
            os.kill(os.getpid(), signal.SIGINT)

    return on_metrics


def train_until(step, config):
    with pytest.raises(KeyboardInterrupt):
        bitnet_jax.train(config, interrupt_at(step))


def launch(overrides, devices=1, env=None, **options):
    """Start the training command in a process of its own."""
    command = [sys.executable, "-m", "experiments.run", "--config", "quickstart", *overrides]
    env = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)} | (env or {})
    return subprocess.Popen(
        command, cwd=ROOT, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options
    )


def finish(process, status=0):
    """Wait for the expected exit status, and return standard error."""
    try:
        _, errors = process.communicate(timeout=400)
    finally:
        process.kill()
    assert process.returncode == status, errors
    return errors


def wait_until(condition, *processes):
    deadline = time.monotonic() + 300
    while not condition():
        for process in processes:
            assert process.poll() is None, process.communicate()[1]
        assert time.monotonic() < deadline
        time.sleep(0.005)


def has_rows(run_dir, count):
    file = Path(run_dir) / "metrics.jsonl"
    return file.exists() and file.read_bytes().count(b"\n") >= count


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def as_both(path):
    """Overrides that train on a file, and validate on a copy of it."""
    copy = shutil.copy(path, path.with_stem(f"{path.stem}-copy"))
    return f"data.train={path}", f"data.validation={copy}", "data.validation_fraction=0"


def in_pairs(**axes):
    """A cross product. CI takes cases that cover every pair of values, and the release tier takes the rest."""
    covered, cases = set(), []
    products = [*itertools.product(*(range(len(values)) for values in axes.values()))]

    def pairs(case):
        return {*itertools.combinations(enumerate(case), 2)}

    while new := pairs(best := max(products, key=lambda case: len(pairs(case) - covered))) - covered:
        covered |= new
        cases.append(best)
    values = [*axes.values()]
    return pytest.mark.parametrize(
        [*axes],
        [
            pytest.param(*map(operator.getitem, values, case), marks=[] if case in cases else pytest.mark.release)
            for case in products
        ],
        ids=str,
    )


def some_for_release(values, *which):
    return [pytest.param(value, marks=[pytest.mark.release] * (value in which)) for value in values]
