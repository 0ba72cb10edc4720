"""The optimizer's settings follow the job, and a tune is measured against its start."""

import dataclasses
import re

import numpy as np
import pytest

import bitnet_jax
from bitnet_jax.cli import run as run_command
from bitnet_jax.config import LoraConfig, dump_config, load_config, parse_config
from bitnet_jax.config.loading import as_begun
from bitnet_jax.formats.opening import open_model
from bitnet_jax.training.examples.text import TextExamples
from bitnet_jax.training.startup.warm_start import resolve
from tests.support import read_rows, train_until, untimed_rows

OBJECTIVES = {"next_token": [], "dpo": [], "grpo": ["grpo.reward=exact_answer", "grpo.samples=2"]}
NAMES = LoraConfig().targets
SMALL = "random:width=256,layers=2,heads=4,ffn=512"


def optimizer_of(preset, *overrides, source=SMALL):
    return resolve(load_config(preset, [f"model.init_from={source}", *overrides])).config.optimizer


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_a_pretraining_presets_settings_never_reach_a_tune(objective, caplog):
    job = f"train.objective={objective}", *OBJECTIVES[objective], "optimizer.name=muon", "train.steps=100"
    plain = (
        "train.float_steps=0",
        "train.ramp_steps=0",
        "model.dropout=0",
        "optimizer.beta1=0.9",
        "optimizer.beta2=0.95",
    )
    with caplog.at_level("INFO", "bitnet_jax"):
        chosen = {optimizer_of(preset, *job, *plain) for preset in ("quickstart", "shakespeare_cpu", "bitnet_135m")}
    [optimizer] = chosen
    assert (optimizer.schedule, optimizer.weight_decay) == ("linear", 0)
    assert objective == "next_token" or optimizer.lr < 1e-3
    assert f"optimizer.lr={optimizer.lr} optimizer.adamw_lr={optimizer.adamw_lr}" in caplog.text


def test_what_the_user_sets_is_kept(tmp_path):
    (tmp_path / "own.yaml").write_text("extends: shakespeare_cpu\noptimizer: {lr: 3e-3, weight_decay: 0.1}")
    own = optimizer_of(tmp_path / "own.yaml", "optimizer.schedule=cosine")
    assert (own.lr, own.adamw_lr, own.weight_decay, own.schedule) == (3e-3, None, 0.1, "cosine")
    assert optimizer_of("quickstart", "optimizer.schedule=wsd", "optimizer.decay_fraction=0.5").decay_fraction == 0.5


def test_the_learning_rate_falls_with_the_root_of_the_size():
    deep = SMALL.replace("layers=2", "layers=200")
    small, large = (optimizer_of("quickstart", "optimizer.name=adamw", source=each).lr for each in (SMALL, deep))
    assert large == pytest.approx(small / 10)


def test_a_float_model_that_is_made_ternary_keeps_pretrainings_settings(tiny):
    floats = bitnet_jax.train(tiny("model.weights=float", "train.steps=1")).run_dir
    assert optimizer_of("quickstart", "model.weights=ternary", source=floats) == load_config("quickstart").optimizer


def test_a_run_of_an_earlier_release_keeps_its_presets_settings_and_drops_long_records():
    config = load_config("quickstart", [f"model.init_from={SMALL}"])
    text = dump_config(dataclasses.replace(config, implied=frozenset())).replace("  long_records: keep\n", "")
    saved = parse_config(re.sub(r"format_version: \d+", "format_version: 3", text), "version 3")
    resumed = resolve(as_begun(config, saved)).config
    assert resumed.optimizer == load_config("quickstart").optimizer and resumed.data.long_records == "drop"


def test_a_run_keeps_the_settings_that_it_began_with(tune, monkeypatch):
    whole = bitnet_jax.train(tune("train.steps=8", name="whole"))
    train_until(2, tune("train.steps=8"))
    monkeypatch.setattr("bitnet_jax.training.objectives.REFERENCE_WEIGHTS", 100)
    resumed = bitnet_jax.train(tune("train.steps=8"))
    assert resumed.weights_sha256 == whole.weights_sha256
    assert untimed_rows(resumed.run_dir) == untimed_rows(whole.run_dir)


def test_a_tune_that_makes_its_model_worse_leaves_the_start_as_its_best(tune, finished_run, held_out, capsys):
    config = tune("optimizer.name=adamw", "optimizer.lr=1")
    (file := held_out.with_name("tune.yaml")).write_text(dump_config(config))
    assert run_command(["train", "--config", str(file)]) == 0
    first, *_, last = read_rows(config.run.dir)
    assert f"val_loss  {first['val_loss']:.4f} -> {last['val_loss']:.4f}" in (printed := capsys.readouterr()).out
    assert "No checkpoint beats model.init_from" in printed.out and "the checkpoint `last`" in printed.err
    source, best = (bitnet_jax.load(run, precision="float32") for run in (finished_run.run_dir, config.run.dir))
    assert (source.logits([1, 2, 3]) == best.logits([1, 2, 3])).all()
    assert first["step"] == 0 and first["val_loss"] == pytest.approx(source.evaluate(held_out).loss, rel=1e-3)


@pytest.mark.parametrize(("last_step", "at_first"), [(0, "train.batch_size=2"), (2, "train.batch_size=4")])
def test_a_tune_that_fails_early_may_start_anew_or_resumes_from_step_0(tune, last_step, at_first, monkeypatch):
    def failing(self, item, params, step):
        if step > 2 * last_step:
            raise LookupError
        return item, {}

    whole = bitnet_jax.train(tune("train.steps=6", name="whole"))
    with monkeypatch.context() as patch, pytest.raises(LookupError):
        patch.setattr(TextExamples, "batch", failing)
        bitnet_jax.train(tune("train.steps=6", at_first))
    assert [path.name for path in whole.run_dir.with_name("tune").glob("checkpoints/*")] == ["0"]
    resumed = bitnet_jax.train(tune("train.steps=6"))
    assert resumed.weights_sha256 == whole.weights_sha256
    assert untimed_rows(resumed.run_dir) == untimed_rows(whole.run_dir)


@pytest.mark.parametrize("format", ["hf", "gguf"])
def test_a_packed_model_starts_as_itself_and_flips_codes_as_its_run_does(tune, finished_run, format, tmp_path):
    def codes(model, checkpoint="best"):
        stored = open_model(model, checkpoint)
        return np.hstack([stored.projection(layer, name).ternary.codes.ravel() for layer in (0, 1) for name in NAMES])

    packed = bitnet_jax.export(finished_run.run_dir, format, tmp_path / format)
    settings = "optimizer.name=adamw", "optimizer.lr=1e-4", "checkpoint.keep=9"
    runs = [
        bitnet_jax.train(tune(*settings, f"model.init_from={start}", name=f"from-{number}")).run_dir
        for number, start in enumerate((finished_run.run_dir, packed))
    ]
    np.testing.assert_array_equal(codes(runs[1], 0), codes(packed))
    scales = [
        [each.projection(1, name).ternary.scale for name in NAMES]
        for each in (open_model(runs[1], 0), open_model(packed))
    ]
    np.testing.assert_allclose(*scales, rtol=1e-5)  # A float32 mean, as in an export's own check.
    of_run, of_packed = ((codes(run, 4) != codes(packed)).sum() for run in runs)
    assert of_run > 30 and 0.7 < of_packed / of_run < 1.4
