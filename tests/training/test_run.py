import dataclasses
import json
import math
import shutil
import threading
import time

import grain
import jax
import jax.numpy as jnp
import pytest

import bitnet_jax
from bitnet_jax import InputError
from bitnet_jax.reporting.terminal import format_row
from bitnet_jax.runs.folder import RunFolder
from bitnet_jax.runs.manifest import CheckpointFolder
from bitnet_jax.system.storage import Location
from bitnet_jax.training import run
from bitnet_jax.training.feed import Feed
from tests.support import read_rows, read_summary, sample_text, untimed_rows

pytestmark = pytest.mark.core


def kept_steps(result):
    return sorted(int(path.name) for path in (result.run_dir / "checkpoints").iterdir())


def test_a_run_folder_holds_what_it_promises(finished_run):
    rows, summary = read_rows(finished_run.run_dir), read_summary(finished_run.run_dir)
    training, validation = [row for row in rows if "loss" in row], [row for row in rows if "val_loss" in row]
    assert [row["step"] for row in training] == [2, 4, 6, 8, 10, 12]
    assert [row["step"] for row in validation] == [4, 8, 12]
    timings = {"tokens_per_second", "step_time_ms", "step_time_average_ms", "data_wait_time_ms", "data_wait_max_ms"}
    assert all({"learning_rate", "grad_norm", *timings} <= row.keys() for row in training)
    assert training[-1]["tokens_seen"] == 12 * 4 * 16
    assert training[-1]["loss"] < training[0]["loss"] < math.log(260)
    assert (summary["status"], summary["best_step"]) == ("completed", 12)
    assert summary["best_val_loss"] == validation[-1]["val_loss"] == finished_run.best_val_loss
    assert summary["best_val_bits_per_byte"] == pytest.approx(summary["best_val_loss"] / math.log(2), rel=0.01)


def test_the_saved_config_repeats_the_run(finished_run, tmp_path):
    config = bitnet_jax.load_config(finished_run.run_dir / "config.yaml", [f"run.dir={tmp_path}"])
    assert bitnet_jax.train(config).weights_sha256 == finished_run.weights_sha256
    assert untimed_rows(tmp_path) == untimed_rows(finished_run.run_dir)


@pytest.mark.slow
def test_a_short_run_with_default_settings_works(text_file, tmp_path, capsys):
    (tmp_path / "c.yaml").write_text(f"data: {{train: {text_file}}}\nmodel: {{width: 32, ffn: 32, context: 8}}")
    result = bitnet_jax.train(bitnet_jax.load_config(tmp_path / "c.yaml", ["train.steps=3", f"run.dir={tmp_path}/r"]))
    assert (result.status, result.best_step, kept_steps(result)) == ("completed", 3, [3])
    assert result.sample and len(result.devices) == 4
    assert "Devices: 4 x cpu" in capsys.readouterr().err


@pytest.mark.slow
def test_bfloat16_trains_on_xlas_own_code(finished_run, tiny):
    result = bitnet_jax.train(tiny("train.precision=bfloat16", "model.matmul=int8"))
    assert result.val_loss == pytest.approx(finished_run.val_loss, rel=0.005)


def test_early_stopping_fires_and_keeps_the_best_model(tiny, tmp_path):
    other = tmp_path / "other.txt"
    other.write_text(sample_text(1, 20).upper().replace(" ", "_"))
    settings = f"data.validation={other}", "data.validation_fraction=0.05", "eval.patience=3", "checkpoint.keep=1"
    result = bitnet_jax.train(tiny(*settings, "train.steps=400"))
    losses = {row["step"]: row["val_loss"] for row in read_rows(result.run_dir) if "val_loss" in row}
    assert result.status == "early_stopped"
    assert result.best_step == min(losses, key=losses.get) == result.step - 3 * 4
    assert kept_steps(result) == [result.best_step, result.step]
    for checkpoint, step in (("best", result.best_step), ("last", result.step)):
        model = bitnet_jax.load(result.run_dir, checkpoint, precision="float32")
        assert model.evaluate([other]).loss == pytest.approx(losses[step], rel=1e-4)


def test_a_gain_below_min_delta_uses_up_patience(tiny):
    result = bitnet_jax.train(tiny("eval.patience=1", "eval.min_delta=5"))
    assert (result.status, result.step, result.best_step) == ("early_stopped", 8, 8)


@pytest.mark.slow
def test_a_diverging_run_stops_and_a_lower_rate_rescues_it(tiny, capsys):
    settings = "train.steps=60", "train.max_bad_steps=3", "eval.every=0"
    result = bitnet_jax.train(tiny(*settings, "optimizer.lr=1e30"))
    assert result.status == "diverged" and result.step < 10 and result.skipped_updates > 0
    assert "lower optimizer.lr" in capsys.readouterr().err
    assert all(row["loss"] is None or math.isfinite(row["loss"]) for row in read_rows(result.run_dir))
    assert bitnet_jax.train(tiny(*settings)).status == "completed"


@pytest.mark.slow
def test_a_diverged_run_keeps_its_last_good_checkpoint(tiny):
    ramp = "optimizer.lr=3000", "optimizer.warmup_steps=20000", "train.steps=400", "train.max_bad_steps=6"
    result = bitnet_jax.train(tiny(*ramp, "checkpoint.every_steps=1", "eval.every=0"))
    assert result.status == "diverged" and 0 < result.checkpoint_step <= result.step - 6
    assert jnp.isfinite(bitnet_jax.load(result.run_dir, "last").logits([1, 2])).all()


@pytest.mark.parametrize(
    ("trigger", "expected"),
    [
        ("checkpoint.every_steps=5", [5, 10, 12]),
        ("checkpoint.every_epochs=0.025", [4, 8, 11, 12]),
        ("checkpoint.every_minutes=1e-9", list(range(1, 13))),
    ],
)
@pytest.mark.slow
def test_checkpoints_come_by_steps_epochs_and_minutes(tiny, tmp_path, trigger, expected):
    text = tmp_path / "counted.txt"
    text.write_text(sample_text(0, 500).replace("é", "e")[: 580 * 16 - 1])  # 145 steps an epoch
    settings = f"data.train={text}", f"data.validation={text.with_name('v.txt')}", "checkpoint.every_steps=0"
    text.with_name("v.txt").write_text("other words")
    assert kept_steps(bitnet_jax.train(tiny(*settings, "eval.every=0", "checkpoint.keep=99", trigger))) == expected


def test_epochs_set_the_length(tiny):
    result = bitnet_jax.train(tiny("train.epochs=0.1"))
    train_tokens = json.loads((result.run_dir / "run.json").read_text())["data"]["train_tokens"]
    assert result.step == math.ceil(0.1 * math.ceil(train_tokens / 16) / 4)


def test_a_slow_source_shows_in_the_data_wait(tiny, monkeypatch, capsys):
    def slowly(batch):
        time.sleep(0.25)
        return batch

    monkeypatch.setattr(run, "Feed", lambda batches, threads: Feed(batches.map(slowly), depth=1))
    result = bitnet_jax.train(tiny("train.data_wait_warning_ms=1", "train.log_every=12", "eval.every=0"))
    row = read_rows(result.run_dir)[0]
    assert 0 < row["data_wait_time_ms"] <= row["data_wait_max_ms"]
    assert "data.cache_dir" in capsys.readouterr().err


def test_a_ready_source_gives_a_wait_of_zero(tiny, monkeypatch):
    def filled_feed(batches, threads):
        filled = threading.Event()

        feed = Feed(batches.map_with_index(lambda index, batch: filled.set() if index == 12 else batch), depth=20)
        filled.wait()
        return feed

    monkeypatch.setattr(run, "Feed", filled_feed)
    rows = [row for row in read_rows(bitnet_jax.train(tiny()).run_dir) if "loss" in row]
    assert [(row["data_wait_time_ms"], row["data_wait_max_ms"]) for row in rows] == [(0.0, 0.0)] * 6
    assert "data_wait_time 0.00 ms" in format_row(rows[0], 12)


def test_neither_the_first_wait_nor_one_behind_compute_counts():
    released, queued = threading.Event(), threading.Event()

    def make(index):
        [lambda: time.sleep(0.05), released.wait, queued.set][index]()
        return index + 1

    class RunningStep:
        def block_until_ready(self):
            released.set()
            queued.wait()

    feed = Feed(grain.MapDataset.range(3).map(make))
    assert [feed.take(None), feed.take(RunningStep())] == [(1, 0.0), (2, 0.0)]
    feed.close()


def test_rows_carry_flops_and_memory_and_a_range_of_steps_is_profiled(tiny, monkeypatch):
    config, seen, stop_trace = tiny("run.profile_steps=[3,4]"), [], jax.profiler.stop_trace

    def stop():
        seen.append((threading.getprofile(), CheckpointFolder(Location.of(config.run.dir) / "checkpoints").steps()))
        stop_trace()

    monkeypatch.setattr(jax.profiler, "stop_trace", stop)
    result = bitnet_jax.train(config)
    assert seen == [(None, [4])]  # No thread is hooked, and no save is under way.
    row = read_rows(result.run_dir)[0]
    matrices = result.parameters - (2 * (3 * 32 + 64) + 32)
    attention = 2 * 2 * 32 * 8.5  # Two layers of two matmuls, over 8.5 keys on average.
    assert row["model_flops_per_second"] == pytest.approx(6 * (matrices + attention) * row["tokens_per_second"])
    assert row["peak_memory_bytes"] > 50 << 20
    assert len(list((result.run_dir / "profile").rglob("*.xplane.pb"))) == 1


@pytest.mark.slow
def test_compiled_steps_are_cached_unless_that_is_turned_off(tiny, tmp_path, monkeypatch, own_compile_cache):
    monkeypatch.setenv("BITNET_JAX_CACHE", str(tmp_path / "cache"))
    bitnet_jax.train(tiny("run.compile_cache=false", "run.seed=71", name="uncached"))
    assert not list(tmp_path.glob("cache/xla-*"))
    bitnet_jax.train(tiny("run.seed=72"))
    assert list(tmp_path.glob("cache/xla-*/*train_step*"))


def test_what_auto_chose_holds_on_a_resume(finished_run, tiny, tmp_path):
    shutil.copytree(finished_run.run_dir, tmp_path / "run")
    folder = RunFolder(Location.of(tmp_path / "run"))
    chosen = {"precision": "float16", "matmul": "fake"}
    folder.update(dataclasses.replace(folder.read_record(), compute=chosen), folder.read_config())
    result = bitnet_jax.train(tiny("train.precision=auto", "train.steps=13"))
    assert (result.precision, result.matmul, result.attention) == ("float16", "fake", "dense")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.train=missing.txt", "missing.txt"),
        ("train.batch_size=4096", "too small for one batch"),
        ("run.device=gpu", r"jax\[cuda12\]"),
        ("train.epochs=1e9", "train.epochs comes to"),
        ("mesh.data=5", "doesn't fit the 4 device"),
        ("mesh.tensor=3", "must divide model.heads"),
    ],
)
def test_wrong_input_is_refused_before_any_compile(tiny, tmp_path, monkeypatch, override, message):
    monkeypatch.setattr(run.TrainingPlan, "compile_step", None)
    with pytest.raises(InputError, match=message):
        bitnet_jax.train(tiny(override))
    assert not (tmp_path / "run").exists()


def test_an_unused_nvidia_gpu_is_pointed_out(tiny, tmp_path, monkeypatch, capsys):
    program = tmp_path / "nvidia-smi"
    program.write_text("#!/bin/sh\necho 'GPU 0: Tesla T4 (UUID: GPU-1)'\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    bitnet_jax.train(tiny())
    errors = capsys.readouterr().err
    assert "Tesla T4" in errors and 'pip install -U "jax[cuda12]"' in errors
