"""The planner, on made-up devices whose speed and memory are known, and once for real."""

import json

import pytest

import bitnet_jax
from bitnet_jax import InputError, cli, load_config
from bitnet_jax.config import scaling
from bitnet_jax.data.preparation import prepare
from bitnet_jax.planning import choosing, law
from bitnet_jax.training.timing import Timing
from tests.support import sample_text, tiny_overrides


def seconds_a_step(config, flops):
    """Like a real device, it has a cost for each step that the planner can't know of before it times one."""
    return 0.002 + 6 * scaling.multiplied_weights(config.model) * config.train.batch_size * config.model.context / flops


@pytest.fixture
def plan(monkeypatch, tmp_path, text_file):
    def run(minutes, *overrides, flops=2e11, text_tokens=1e12, rows_that_fit=lambda model: 1e9):
        def time_steps(plan, _):
            return Timing(seconds_a_step(plan.config, flops), 1.0)

        def step_bytes(plan):
            return 1 if plan.micro_batch_size <= rows_that_fit(plan.config.model) else None

        monkeypatch.setattr(choosing, "time_steps", time_steps)
        monkeypatch.setattr(choosing, "step_bytes", step_bytes)
        monkeypatch.setattr("bitnet_jax.training.startup.context.step_bytes", step_bytes)
        monkeypatch.setattr(choosing, "bytes_per_device", lambda _: 0)
        monkeypatch.setattr(choosing.TrainingPlan, "abstract_state", None)
        if text_tokens:
            corpus = prepare(given.data, given.tokenizer)
            text = choosing.Text(text_tokens, 1e4, corpus=corpus)
            monkeypatch.setattr(choosing.Planner, "_guess_text", lambda _: text)
            monkeypatch.setattr(choosing.Planner, "_read_text", lambda *_: None)
        settings = [f"data.train={text_file}", f"run.dir={tmp_path}/run", *overrides]
        return bitnet_jax.plan(minutes, settings, tmp_path / "plan.yaml")

    given = load_config("quickstart", tiny_overrides(text_file, tmp_path))
    return run


@pytest.mark.parametrize(("minutes", "flops"), [(2, 2e11), (30, 2e11), (60, 2e13)])
def test_a_plan_fills_its_time_with_the_depth_of_least_expected_loss(plan, minutes, flops):
    found = plan(minutes, flops=flops)
    config = found.config
    assert config.train.steps * seconds_a_step(config, flops) == pytest.approx(60 * minutes, rel=0.15)
    assert found.seconds == pytest.approx(60 * minutes, rel=0.01) and found.more_time_helps

    def loss_at(depth):
        other = load_config("scaled", [f"model.layers={depth}", f"train.tokens={found.tokens}"])
        tokens = 60 * minutes / seconds_a_step(other, flops) * other.train.batch_size * other.model.context
        return law.relative_loss(scaling.multiplied_weights(other.model), tokens, 1e12)

    assert loss_at(config.model.layers) < 1.002 * min(map(loss_at, range(1, 16)))


def test_little_text_is_repeated_with_more_decay_and_only_so_often(plan):
    some = plan(10, text_tokens=5e5)
    assert some.epochs > 4 and some.config.optimizer.weight_decay > 0.3 and some.seconds > 590
    little = plan(600, text_tokens=5e5)
    assert little.epochs == pytest.approx(law.MOST_EPOCHS, rel=0.01) and little.seconds < 3600
    assert "More time wouldn't help" in str(little)


def test_a_plan_fits_the_memory_and_keeps_what_is_set(plan):
    config = plan(60, flops=2e13, rows_that_fit=lambda model: 8 * (model.layers <= 5)).config
    assert config.model.layers == 5 and config.train.batch_size // config.train.accumulate == 8
    config = plan(5, "model.layers=3", "train.batch_size=12", "optimizer.weight_decay=0", text_tokens=1e5).config
    assert (config.model.layers, config.train.batch_size, config.optimizer.weight_decay) == (3, 12, 0)


def test_a_plan_works_around_what_is_set(plan):
    usual, often = plan(2, "model.kv_heads=3"), plan(2, "model.kv_heads=3", "eval.every=2")
    assert usual.config.model.layers == 3 and often.tokens < 0.7 * usual.tokens and often.seconds <= 120
    with pytest.raises(bitnet_jax.OutOfMemoryError):
        plan(2, "train.accumulate=2", rows_that_fit=lambda _: 1)


def test_the_context_holds_the_records(plan, tmp_path):
    rows = [{"prompt": str(seed), "completion": sample_text(seed, lines=9)} for seed in range(200)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    found = plan(1, f"data.train={tmp_path}/rows.jsonl", "tokenizer.kind=byte", text_tokens=None)
    assert found.config.model.context == 256


def test_only_an_unedited_plan_whose_run_has_not_begun_is_replaced(plan, tmp_path, monkeypatch):
    assert plan(2).config != plan(3, "model.layers=4").config
    assert "layers: 4" in (tmp_path / "plan.yaml").read_text()
    with monkeypatch.context() as patch, pytest.raises(InputError, match="has begun"):
        patch.setattr("bitnet_jax.runs.folder.RunFolder.has_progress", lambda _: True)
        plan(4)
    (file := tmp_path / "plan.yaml").write_text(edited := file.read_text().replace("normuon", "muon"))
    with pytest.raises(InputError, match="no unedited plan"):
        plan(4)
    assert file.read_text() == edited


@pytest.mark.parametrize(
    ("minutes", "overrides", "message"),
    [
        (0, [], "above 0"),
        (float("nan"), [], "above 0"),
        (0.01, [], "The shortest run takes"),
        (5, ["train.steps=9"], "chooses the length"),
        (5, ["model.init_from=x"], "is for plain pretraining"),
        (5, ["data.train=absent.txt"], "absent.txt"),
    ],
)
def test_mistakes_are_named_and_nothing_is_written(plan, tmp_path, minutes, overrides, message):
    with pytest.raises(InputError, match=message):
        plan(minutes, *overrides)
    assert not (tmp_path / "plan.yaml").exists()


@pytest.mark.slow
def test_a_real_plan_trains_and_doctor_times_it(text_file, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    settings = [f"data.train={text_file}", "tokenizer.kind=byte", "model.context=16", "run.sample_tokens=0"]
    settings += ["data.max_tokens=2000", "model.layers=1"]
    assert cli.run(["plan", "--minutes", "4", *settings, "train.batch_size=64", "--output", "mine.yaml"]) == 0
    printed, result = capsys.readouterr().out, bitnet_jax.train(load_config("mine.yaml"))
    assert f"{result.parameters:,} parameters" in printed and f"in {result.step:,} steps" in printed
    assert result.run_dir == tmp_path / "runs/mine" and result.val_bits_per_byte < 2
    assert cli.run(["doctor", "--config", "mine.yaml", "train.steps=1000000", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["duration_seconds"] == pytest.approx(1e6 * 64 * 16 / report["tokens_per_second"], rel=0.05)
