import csv
import json
import os
import shutil
import signal
import subprocess
import sys

import jax
import pytest
import yaml

import bitnet_jax
from bitnet_jax.backends.grid import packed_bytes
from bitnet_jax.backends.tensors import init_params, parameter_count
from bitnet_jax.core.model import Transformer
from tests.reporting.made_up import Page
from tests.support import ROOT, finish, has_rows, read_rows, read_summary, snapshot, tiny_overrides, wait_until

HUGE = {"model.width": 2**17, "model.ffn": 2**20, "model.layers": 64}
PLUGIN = """
import bitnet_jax, optax

@bitnet_jax.register_optimizer
def plain(config, learning_rate):
    return optax.sgd(learning_rate)

@bitnet_jax.register_optimizer
def broken(config, learning_rate):
    raise ArithmeticError("a bug of the user's")
"""


@pytest.fixture
def ablate(text_file, tmp_path):
    def run(arms, *overrides):
        content = {"base": "quickstart", "arms": arms, "seeds": [0], "in_process": True}
        return bitnet_jax.ablate(content, [*tiny_overrides(text_file, tmp_path / "study"), *overrides])

    return run


@pytest.fixture
def command(text_file, tmp_path):
    def start(arms, *overrides, **options):
        pairs = (override.split("=") for override in tiny_overrides(text_file, "")[:-1])
        settings = {key: yaml.safe_load(value) for key, value in pairs}
        content = {"base": "quickstart", "settings": settings, "arms": arms, "seeds": [0]}
        (tmp_path / "study.yaml").write_text(json.dumps(content))
        (tmp_path / "plugin.py").write_text(PLUGIN)
        words = ["--config", str(tmp_path / "study.yaml"), f"dir={tmp_path / 'study'}", *overrides]
        env = os.environ | {"JAX_NUM_CPU_DEVICES": "1", "BITNET_JAX_PLUGINS": str(tmp_path / "plugin.py")}
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(
            [sys.executable, "-m", "experiments.ablate", *words], cwd=ROOT, env=env, **streams, **options
        )

    return start


def runs_of(folder):
    with (folder / "runs.csv").open(newline="", encoding="utf-8") as lines:
        return {row["arm"]: row for row in csv.DictReader(lines)}


@pytest.mark.slow
@pytest.mark.draws
def test_an_arm_is_the_plain_run_and_only_what_is_new_is_trained(ablate, finished_run, tmp_path):
    first = ablate({"plain": {}})
    (run,) = first.arms["plain"].runs
    assert read_summary(run.run_dir)["weights_sha256"] == finished_run.weights_sha256
    assert first.arms["plain"].final.mean == finished_run.val_loss and run.tokens_per_second > 0
    arm, row = first.arms["plain"], read_rows(run.run_dir)[0]
    assert (arm.parameters, arm.tokens) == (finished_run.parameters, 12 * 4 * 16)
    assert arm.flops / arm.tokens == pytest.approx(row["model_flops_per_second"] / row["tokens_per_second"])
    before = snapshot(run.run_dir)

    with pytest.raises(bitnet_jax.InputError, match=r"(?s)arm plain.*train.steps: 12 -> 20"):
        ablate({"plain": {}}, "train.steps=20")
    with pytest.raises(bitnet_jax.InputError, match="tokens of its text differ"):
        ablate({"plain": {}}, "data.validation_fraction=0.2")
    second = ablate({"plain": {}, "../same": {"run.sample_prompt": "x"}})
    assert snapshot(run.run_dir) == before and second.arms["../same"].difference.mean == 0
    assert [path.name for path in tmp_path.iterdir()] == ["study"]
    assert len(Page((second.dir / "report.html").read_text(encoding="utf-8")).lines("Validation loss")) == 2


def test_running_out_of_memory_is_a_result_until_the_settings_change(ablate, monkeypatch):
    calls = []

    def exhaust(config):
        calls.append(config.train.accumulate)
        raise bitnet_jax.OutOfMemoryError("Out of memory (here).")

    monkeypatch.setattr("bitnet_jax.training.run.train", exhaust)
    results = [ablate({"big": {}}, f"train.accumulate={count}") for count in (1, 1, 2)]
    assert calls == [1, 2] and all(result.complete and "1 out of memory" in result.table() for result in results)


def test_a_failure_after_the_last_step_is_tried_again(ablate, finished_run, monkeypatch):
    def fail_to_export(config):
        shutil.copytree(finished_run.run_dir, config.run.dir)
        raise bitnet_jax.StorageError("the disk is full")

    with monkeypatch.context() as patch:
        patch.setattr("bitnet_jax.training.run.train", fail_to_export)
        failed = ablate({"a": {}})
    assert not failed.complete and failed.arms["a"].runs[0].message == "the disk is full"
    assert ablate({"a": {}}).arms["a"].final.mean == finished_run.val_loss


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ({"data.validation": "absent.txt"}, "absent.txt"),
        ({"model.quantizer": "unheard_of"}, "model.quantizer must be one of"),
        ({"mesh.tensor": 64}, "doesn't fit"),
        ({"train.ramp_steps": 50}, "none would be ternary"),
        ({"distill.teacher": "./absent"}, "absent"),
    ],
)
def test_a_mistake_in_the_last_arm_stops_it_before_any_trains(ablate, tmp_path, last, message):
    with pytest.raises(bitnet_jax.InputError, match=f"(?s)arm last.*{message}"):
        ablate({"first": {}, "last": last})
    assert not (tmp_path / "study").exists()


def test_a_folder_with_other_content_is_refused(ablate, tmp_path):
    (tmp_path / "study").mkdir()
    (tmp_path / "study" / "results.csv").write_text("mine")
    with pytest.raises(bitnet_jax.InputError, match="not an ablation's folder"):
        ablate({"a": {}})
    assert list(snapshot(tmp_path).values()) == [b"mine"]


@pytest.mark.parametrize("overrides", [[], ["model.weights=float", "model.tie_head=false", "model.sub_norms=false"]])
def test_the_packed_size_counts_the_real_parameters(tiny, overrides):
    config = tiny(*overrides).model
    params = jax.eval_shape(lambda: init_params(Transformer(config, 300), jax.random.key(0)))
    bits = sum(
        leaf.size * (2 if path[-1].key == "kernel" and config.weights == "ternary" else 16)
        for path, leaf in jax.tree.leaves_with_path(params)
    )
    assert packed_bytes(config, 300) == bits // 8
    assert parameter_count(config, 300) == sum(leaf.size for leaf in jax.tree.leaves(params))


@pytest.mark.release
def test_each_kind_of_ending_in_parallel_processes(command, tmp_path):
    arms = {
        "own": {"optimizer.name": "plain"},
        "wild": {"optimizer.lr": 1e30, "train.max_bad_steps": 2},
        "huge": HUGE,
        "bug": {"optimizer.name": "broken"},
    }
    assert "no result" in finish(command(arms, "parallel=2"), 1)
    runs = runs_of(tmp_path / "study")
    assert [run["status"] for run in runs.values()] == ["completed", "diverged", "out_of_memory", "failed"]
    assert "a bug of the user's" in runs["bug"]["message"] and "Out of memory" in runs["huge"]["message"]
    assert "diverged" in Page((tmp_path / "study/wild/seed-0/report.html").read_text(encoding="utf-8")).texts

    del arms["bug"]
    process = command(arms)
    table, errors = process.communicate()
    assert process.returncode == 0 and "0 of 3 run(s) to train" in errors
    assert "*: measured while other runs shared" in table and "0/1 (1 diverged)" in table


@pytest.mark.release
def test_ctrl_c_and_sigterm_save_the_run_which_then_goes_on(command, tmp_path):
    run, arms = tmp_path / "study/long/seed-0", {"long": {"train.steps": 10**6, "eval.every": 0}, "later": {}}
    saved = 0
    for send, number in ((os.killpg, signal.SIGINT), (os.kill, signal.SIGTERM)):
        process = command(arms, "checkpoint.every_steps=0", start_new_session=True)
        try:
            wait_until(lambda rows=saved // 2 + 3: has_rows(run, rows), process)
            if not saved:
                assert "is locked" in finish(command(arms), 2)
        finally:
            send(process.pid, number)
        finish(process, 128 + number)
        assert read_summary(run)["checkpoint_step"] == read_summary(run)["step"] > saved
        assert not saved or f"Resuming at step {saved}" in run.with_suffix(".log").read_text()
        saved = read_summary(run)["step"]
    assert [run["status"] for run in runs_of(tmp_path / "study").values()] == ["interrupted", "not_started"]


@pytest.mark.slow
def test_the_command_reports_a_mistake_that_only_its_child_can_find(command, tmp_path):
    errors = finish(command({"a": {}, "b": {"optimizer.name": "lion"}}), 2)
    assert "In the arm b: optimizer.name must be" in errors and "Traceback" not in errors
    assert not (tmp_path / "study").exists()
