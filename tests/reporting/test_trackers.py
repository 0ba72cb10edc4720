"""What the trackers wrote, read back from real event files and real offline W&B runs."""

import io
import json
import math
import os
import shutil
import signal
import sys
import threading
import time
import types
import zlib

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import bitnet_jax
from bitnet_jax.reporting.trackers import feeding
from bitnet_jax.reporting.trackers.feeding import Trackers
from bitnet_jax.runs.folder import RunFolder
from bitnet_jax.system.storage import Location
from tests.reporting.made_up import Page, rows_of, write_run
from tests.runs.bucket_server import serve_bucket
from tests.support import finish, has_rows, launch, read_rows, tiny_overrides, untimed_rows, wait_until

BOTH = "run.trackers=[tensorboard,wandb]"


@pytest.fixture(scope="module", autouse=True)
def private_wandb(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in ("CONFIG", "CACHE", "DATA"):
            patch.setenv(f"WANDB_{name}_DIR", str(tmp_path_factory.mktemp(name)))
        yield
        if "wandb" in sys.modules:
            sys.modules["wandb"].teardown()


def scalars(run_dir):
    """By TensorBoard's own reader, told not to hide repeated steps."""
    events = EventAccumulator(str(run_dir / "tensorboard"), {"scalars": 0}, purge_orphaned_data=False).Reload()
    return {tag: events.Scalars(tag) for tag in events.Tags()["scalars"]}


def wandb_records(file):
    from wandb.proto.wandb_internal_pb2 import Record

    content, record = file.read_bytes(), b""
    assert content.startswith(b":W&B")
    for start in range(0, len(content), 32768):
        block = io.BytesIO(content[start or 7 : start + 32768])
        while len(header := block.read(7)) == 7:
            fragment = block.read(int.from_bytes(header[4:6], "little"))
            if zlib.crc32(header[6:] + fragment) != int.from_bytes(header[:4], "little"):
                return
            record += fragment
            if header[6] in (1, 4):
                yield Record.FromString(record)
                record = b""


def wandb_history(home):
    """The steps of all the starts, which must be of one run."""
    files = sorted(home.glob("wandb/offline-run-*/*.wandb"))
    assert len({file.name for file in files}) == 1
    return [
        {"/".join(item.nested_key) or item.key: json.loads(item.value_json) for item in record.history.item}
        for file in files
        for record in wandb_records(file)
        if record.HasField("history")
    ]


def assert_tensorboard_has(run_dir, rows):
    found = scalars(run_dir)
    assert found.keys() == {key for row in rows for key in row} - {"step"}
    for tag, events in found.items():
        expected = [(row["step"], math.nan if row[tag] is None else np.float32(row[tag])) for row in rows if tag in row]
        np.testing.assert_array_equal([(event.step, event.value) for event in events], expected, err_msg=tag)


def assert_wandb_has(home, rows):
    merged, history = {}, wandb_history(home)
    for row in rows:
        merged.setdefault(row["step"], {}).update(row)
    assert [row["_step"] for row in history] == list(merged)
    assert [{key: sent[key] for key in row} for sent, row in zip(history, merged.values(), strict=True)] == list(
        merged.values()
    )


def feed(config, path, kept, new, status):
    write_run(path, kept)
    trackers = Trackers(RunFolder(Location.of(path)), config, 12, len(kept))
    for row in new:
        trackers.write(row)
    trackers.summary = status and {"status": status, "parameters": 1, "best_step": 1, "best_val_loss": 1.0}
    if status:
        trackers.summary["best_val_bits_per_byte"] = 1.0
    trackers.close()


@pytest.mark.slow
def test_an_interrupted_run_continues_both_series(tiny, tmp_path):
    config, run = tiny(BOTH, "train.statistics_every=4"), tmp_path / "run"
    # The signal comes between step 8's two rows, and puts its evaluation off.
    with pytest.raises(KeyboardInterrupt):
        bitnet_jax.train(config, lambda row: row["step"] == 8 and signal.raise_signal(signal.SIGINT))
    assert "loss" in read_rows(run)[-1] and read_rows(run)[-1]["step"] == 8
    bitnet_jax.train(config)
    rows = read_rows(run)
    assert {"data_wait_time_ms", "ternary/zero/1", "val_loss"} <= scalars(run).keys()
    assert_tensorboard_has(run, rows)
    assert_wandb_has(run, rows)


@pytest.mark.parametrize("is_killed", [False, True])
def test_rows_that_a_resume_writes_again_appear_once(tiny, tmp_path, monkeypatch, is_killed):
    config, run, rows = tiny(BOTH), tmp_path / "run", list(rows_of(12, layers=80, evaluations=3))
    with monkeypatch.context() as patch:
        if is_killed:  # Only W&B's own process gets to finish.
            patch.setattr(feeding.WeightsAndBiases, "close", lambda self, _: self._run.finish())
        feed(config, run, [], rows[:9], None)
    feed(config, run, rows[:5], rows[5:], "completed")
    assert_tensorboard_has(run, rows)
    assert_wandb_has(run, rows)


def test_tensorboard_shows_the_new_values_after_a_rescue_and_a_torn_file(tiny, tmp_path):
    config, run = tiny("run.trackers=tensorboard"), tmp_path / "run"
    good = [{"step": 1, "loss": 4.0}, {"step": 2, "loss": None}]
    feed(config, run, [], [*good, {"step": 3, "loss": 1e30}, {"step": 4, "loss": math.inf}], "diverged")
    (file,) = (run / "tensorboard").iterdir()
    file.write_bytes(file.read_bytes()[:-100])
    feed(config, run, good, [{"step": 3, "loss": 3.0}], "completed")
    assert_tensorboard_has(run, [*good, {"step": 3, "loss": 3.0}])


def test_a_tracker_added_to_a_finished_run_gets_its_history(finished_run, tiny, tmp_path):
    shutil.copytree(finished_run.run_dir, tmp_path / "run")
    bitnet_jax.train(tiny("run.trackers=tensorboard"))
    assert_tensorboard_has(tmp_path / "run", read_rows(finished_run.run_dir))


def test_trackers_that_fail_or_hang_never_stop_training(finished_run, tiny, monkeypatch, capsys):
    def fill_the_disk(self, row):
        raise OSError("No space left on device")

    release = threading.Event()
    monkeypatch.setattr(feeding.TensorBoard, "write", fill_the_disk)
    hung = types.SimpleNamespace(catch_up=lambda _: release.wait(), write=lambda _: None, close=lambda _: None)
    monkeypatch.setitem(feeding.KINDS, "wandb", lambda *_: hung)
    monkeypatch.setattr(feeding, "CLOSING_SECONDS", 0.5)
    result = bitnet_jax.train(tiny(BOTH))
    release.set()
    errors = capsys.readouterr().err
    assert result.weights_sha256 == finished_run.weights_sha256
    assert errors.count("tensorboard failed (OSError: No space") == errors.count("wandb hasn't finished") == 1


@pytest.mark.parametrize("name", ["tensorboard", "wandb"])
def test_a_missing_package_is_named_before_anything_is_written(tiny, tmp_path, monkeypatch, name):
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(bitnet_jax.InputError, match=f"pip install {name}"):
        bitnet_jax.train(tiny(f"run.trackers={name}"))
    assert not (tmp_path / "run").exists()


def test_a_missing_login_is_named_before_anything_is_written(tiny, tmp_path, monkeypatch):
    import wandb

    def refuse():
        raise wandb.errors.UsageError("No API key configured.")

    monkeypatch.setattr(wandb, "setup", lambda: types.SimpleNamespace(settings=types.SimpleNamespace(mode="online")))
    monkeypatch.setattr(wandb, "login", refuse)
    with pytest.raises(bitnet_jax.InputError, match="WANDB_MODE=offline"):
        bitnet_jax.train(tiny("run.trackers=wandb"))
    assert not (tmp_path / "run").exists()


@pytest.mark.release
def test_a_killed_run_continues_both_series(text_file, tmp_path, monkeypatch):
    # Otherwise both processes would share an earlier test's W&B service, in which the killed run stays open.
    monkeypatch.delenv("WANDB_SERVICE", raising=False)
    run = tmp_path / "run"
    overrides = [*tiny_overrides(text_file, run), BOTH, "eval.every=100", "checkpoint.every_steps=100"]
    process = launch([*overrides, "train.steps=1000000"])

    def wandb_has_begun():
        return any(file.stat().st_size > 200_000 for file in run.glob("wandb/offline-run-*/*.wandb"))

    wait_until(lambda: has_rows(run, 130) and wandb_has_begun(), process)
    process.kill()
    finish(process, -signal.SIGKILL)
    time.sleep(1)  # W&B's own process outlives ours for a moment.
    finish(launch([*overrides, f"train.steps={read_rows(run)[-1]['step'] + 20}"]))
    assert_tensorboard_has(run, read_rows(run))
    history = wandb_history(run)
    for key in ("loss", "val_loss"):
        assert [row["_step"] for row in history if key in row] == [row["step"] for row in read_rows(run) if key in row]


@pytest.mark.slow
def test_a_bucket_gets_the_report_and_the_trackers(text_file, tmp_path):
    overrides = [*tiny_overrides(text_file, "gs://bucket/run"), BOTH]
    with serve_bucket(tmp_path) as (objects, environment):
        finish(launch(overrides, env=environment | {"WANDB_DIR": os.fspath(tmp_path)}))
    for name, (content, *_) in objects.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content)
    run = tmp_path / "run"
    assert len(Page((run / "report.html").read_text(encoding="utf-8")).lines("Loss")[0]) == 6
    assert_tensorboard_has(run, read_rows(run))
    assert_wandb_has(tmp_path, untimed_rows(run))
