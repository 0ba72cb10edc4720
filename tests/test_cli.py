import json
import math
import os
import pty
import subprocess
import sys
from contextlib import suppress

import pytest

import bitnet_jax
from bitnet_jax import cli
from bitnet_jax.training import doctor
from tests.support import ROOT, tiny_overrides

pytestmark = pytest.mark.core


def test_importing_the_package_starts_no_back_end():
    check = "import bitnet_jax.model, bitnet_jax.training.run, jax._src.xla_bridge as b; assert not b._backends"
    light = "import sys, bitnet_jax.cli; assert 'jax' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", f"{light}; {check}"], cwd=ROOT).returncode == 0


@pytest.mark.parametrize("arguments", ["--help", "chat --help", "train --config quickstart model.widht=3"])
def test_help_and_a_mistake_in_a_config_import_no_jax(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "bitnet_jax", *arguments.split()]
    imported = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stderr.split()
    assert "bitnet_jax.cli" in imported and "jax" not in imported


def test_train_prints_results_to_stdout_and_logs_to_stderr(text_file, tmp_path, capsys):
    overrides = [*tiny_overrides(text_file, tmp_path), "run.sample_tokens=5", "run.sample_prompt=the cat"]
    assert cli.run(["train", *overrides[:3], "--config", "quickstart", *overrides[3:]]) == 0
    out, errors = capsys.readouterr()
    assert "bits per byte" in out and "Sample:\nthe cat" in out and "step 12/12" not in out
    assert "Precision: float32" in errors and "Matmul path: " in errors and "step 12/12" in errors


@pytest.mark.slow
def test_a_terminal_gets_a_progress_bar(text_file, tmp_path):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "experiments.run", "--config", "quickstart", *tiny_overrides(text_file, tmp_path)]
    environment = {key: value for key, value in os.environ.items() if not key.startswith("TTY_")} | {"TERM": "xterm"}
    with subprocess.Popen(command, cwd=ROOT, env=environment, stdout=subprocess.DEVNULL, stderr=theirs) as process:
        os.close(theirs)
        shown = b""
        with suppress(OSError):  # How Linux ends a terminal.
            while block := os.read(ours, 4096):
                shown += block
    assert process.returncode == 0 and b"ETA" in shown and b"data_wait" in shown


def test_a_diverged_run_exits_1(text_file, tmp_path):
    assert cli.run(["train", "--config", "quickstart", *tiny_overrides(text_file, tmp_path), "optimizer.lr=1e30"]) == 1


def test_generate_prints_only_the_new_text(finished_run, capsys):
    assert cli.run(["generate", str(finished_run.run_dir), "--prompt", "the", "--seed", "3"]) == 0
    assert capsys.readouterr().out == bitnet_jax.load(finished_run.run_dir).generate("the", seed=3) + "\n"


def test_eval_prints_json(finished_run, text_file, capsys):
    assert cli.run(["eval", str(finished_run.run_dir), str(text_file), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["tokens"] == text_file.stat().st_size
    assert report["perplexity"] == pytest.approx(math.exp(report["loss"]))
    assert report["bits_per_byte"] == pytest.approx(finished_run.val_bits_per_byte, rel=0.02)


@pytest.mark.slow
def test_doctor_runs_a_real_step(capsys):
    assert cli.run(["doctor", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["step_loss"] == pytest.approx(math.log(4096), rel=0.05)
    assert [place[:7] for place in report["placement"].values()] == ["4 x cpu"] * 3
    assert {"float32", "bfloat16", "float16", "int8"} <= report["matmul_gops"].keys()


@pytest.mark.release
@pytest.mark.parametrize(("width", "fits"), [(32, True), (131072, False)])
def test_doctor_sizes_a_config_without_allocating(finished_run, text_file, tmp_path, capsys, width, fits):
    overrides = [*tiny_overrides(text_file, tmp_path / "run"), f"model.width={width}"]
    assert cli.run(["doctor", "--config", "quickstart", *overrides, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["fits"] is fits and report["bytes_per_device"] > 12 * report["parameters"]
    assert (report["parameters"] == finished_run.parameters) is fits


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train --config nowhere.yaml", "neither a config file nor a preset"),
        ("train --config quickstart model.widht=3", "Did you mean model.width"),
        ("generate /no/such/run", "doesn't exist"),
        ("doctor train.steps=3", "Add --config"),
        ("doctor --config quickstart --topology big", "such as v5e:4x4"),
    ],
)
def test_wrong_input_exits_2_with_a_short_message(capsys, arguments, message):
    assert cli.run(arguments.split()) == 2
    out, errors = capsys.readouterr()
    assert not out and message in errors and errors.count("\n") == 1


@pytest.mark.slow
def test_doctors_advice_fits(tiny, monkeypatch):
    settings = "model.context=128", "train.batch_size=8"
    needed = doctor.examine_config(tiny(*settings, "train.accumulate=4"))["bytes_per_device"]
    monkeypatch.setattr(doctor, "memory_limit", lambda *_, **__: needed)
    report = doctor.examine_config(tiny(*settings))
    assert (report["fits"], report["advice"]) == (False, "It fits with train.accumulate=4.")
