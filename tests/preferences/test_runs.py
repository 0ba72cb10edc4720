import math
import shutil

import numpy as np
import pytest

import bitnet_jax
from bitnet_jax import InputError
from bitnet_jax.cli import run as run_command
from bitnet_jax.config import dump_config
from bitnet_jax.training.examples.pairs import PairExamples
from bitnet_jax.training.examples.prompts import PromptExamples
from tests.chat.styles import write_jsonl
from tests.support import read_rows, some_for_release, train_until, untimed_rows

pytestmark = pytest.mark.slow

LORA = "lora.rank=4", "optimizer.lr=0.02"


def values(result, key):
    return [row[key] for row in read_rows(result.run_dir) if key in row]


@pytest.mark.parametrize("seed", some_for_release(range(3), 1, 2))
def test_dpo_raises_the_held_out_accuracy(tuning, seed):
    result = bitnet_jax.train(tuning("dpo", "train.steps=60", f"run.seed={seed}"))
    assert values(result, "val_accuracy")[-1] > 0.9 and result.val_loss < 0.8 * math.log(2)


@pytest.mark.parametrize("seed", some_for_release(range(3), 1, 2))
def test_grpo_raises_the_held_out_reward(tuning, seed):
    result = bitnet_jax.train(tuning("grpo", "train.steps=60", f"run.seed={seed}"))
    before, after = values(result, "val_reward")
    assert after > before + 0.25 and result.val_loss == -after


@pytest.mark.parametrize(
    ("objective", "adapters"),
    [
        pytest.param(["dpo"], (), id="dpo"),
        pytest.param(["dpo"], LORA, id="dpo-lora", marks=pytest.mark.release),
        pytest.param(["grpo", "grpo.kl=0.1"], (), id="grpo", marks=pytest.mark.release),
        pytest.param(["grpo", "grpo.kl=0.1"], LORA, id="grpo-lora"),
    ],
)
def test_a_resume_and_a_branch_end_on_the_same_weights(tuning, objective, adapters, monkeypatch):
    settings = *objective, *adapters, "checkpoint.keep_steps=[6]", *["train.accumulate=2"] * (objective == ["dpo"])
    whole = bitnet_jax.train(tuning(*settings, name="whole"))
    train_until(4, tuning(*settings))  # It stops a step late, within an interval of the metrics.
    monkeypatch.setattr(PairExamples, "_add", lambda *_: pytest.fail("The reference was run again."))
    resumed = bitnet_jax.train(tuning(*settings))
    assert resumed.weights_sha256 == whole.weights_sha256
    assert untimed_rows(resumed.run_dir) == untimed_rows(whole.run_dir)
    branch = bitnet_jax.train(tuning(*settings, f"run.branch_from={whole.run_dir}@6", name="branch"))
    assert branch.weights_sha256 == whole.weights_sha256
    assert untimed_rows(branch.run_dir) == untimed_rows(whole.run_dir)[-3:]
    assert max(values(whole, "grad_norm")) > 0


@pytest.mark.parametrize("adapters", [(), LORA], ids=["whole", "lora"])
def test_rollouts_come_from_the_weights_that_are_being_trained(tuning, adapters, monkeypatch):
    gaps, drifts, sample = [], [], PromptExamples.batch

    def compare(method, item, params, step):
        batch, row = sample(method, item, params, step)
        rows = batch.map(lambda field: field[0])
        [nats] = method.runner.token_nll(params, iter([rows]))
        tokens, weights = np.asarray(rows.tokens), np.asarray(rows.loss_weights) > 0
        pairs = [(ids[: own.argmax()], ids[own]) for ids, own in zip(tokens, weights, strict=True)]
        packed = [each.logprob for each in method.snapshots.of(params, as_trained=True).score(pairs)]
        gaps.append(np.median(abs((nats * weights[:, 1:]).sum(1) + np.array(packed))))
        drifts.append(np.median(abs(((nats - rows.reference_nll[:, 1:]) * weights[:, 1:]).sum(1))))
        return batch, row

    monkeypatch.setattr(PromptExamples, "batch", compare)
    bitnet_jax.train(tuning("grpo", "grpo.kl=0.1", *adapters))
    assert max(gaps) < 1e-4 and drifts[0] < 1e-6 and max(drifts) > 0.02


def test_the_reference_is_the_first_model_however_the_run_is_extended(tuning, guesser, tmp_path, caplog):
    source = shutil.copytree(guesser, tmp_path / "source")

    def run(steps):
        result = bitnet_jax.train(tuning("dpo", f"model.init_from={source}", f"train.steps={steps}"))
        with np.load(result.run_dir / "reference.npz") as table:
            return dict(zip(table["keys"].tolist(), table["nats"].tolist(), strict=True))

    few = run(2)
    assert 200 < len(few) <= 200 + 2 * 8 * 4  # The held-out pairs, and only those of its two steps.
    bitnet_jax.train(bitnet_jax.load_config(source / "config.yaml", [f"run.dir={source}", "train.steps=130"]))
    (tmp_path / "run/reference.npz").write_bytes(b"PK")
    more = run(4)
    assert len(more) > len(few) and {key: more[key] for key in few} == pytest.approx(few, abs=1e-6)
    shutil.rmtree(source / "checkpoints/100")
    with pytest.raises(InputError, match="isn't the reference that this run began with"):
        run(6)
    shutil.rmtree(source)
    with pytest.raises(InputError, match="needs its reference to go on"):
        run(6)


def test_a_run_that_gains_nothing_says_so_and_does_not_score_its_questions(tuning, tmp_path, capsys):
    config = tuning("grpo", "train.steps=1", "optimizer.lr=1e-12", "data.text_key=prompt")
    (tmp_path / "whole.yaml").write_text(dump_config(config))
    assert run_command(["train", "--config", str(tmp_path / "whole.yaml")]) == 0
    assert "No checkpoint beats model.init_from" in capsys.readouterr().out
    with pytest.raises(InputError, match="no field 'text'"):
        bitnet_jax.load(config.run.dir).evaluate(write_jsonl(tmp_path / "questions.jsonl", [{"prompt": "123="}]))


def test_a_reward_that_fails_loses_no_step(tuning):
    calls, limit = [], [100 + 5 * 32 + 3]

    @bitnet_jax.register_reward
    def flaky(answer, record):
        calls.append(record.pop("answer"))
        return 1 / (len(calls) < limit[0]) * (answer.strip() == calls[-1])

    with pytest.raises(InputError, match=r"flaky raised ZeroDivisionError.*test_runs.py, line.*'prompt'"):
        bitnet_jax.train(config := tuning("grpo", "grpo.reward=flaky"))
    assert bitnet_jax.load(config.run.dir, checkpoint=5)
    limit[0] = math.inf
    unbroken = bitnet_jax.train(tuning("grpo", name="unbroken"))
    assert bitnet_jax.train(config).weights_sha256 == unbroken.weights_sha256
    assert "Validation reward" in (unbroken.run_dir / "report.html").read_text()


def test_a_collapsed_model_is_never_the_best_however_low_its_loss(tuning, caplog):
    """The loss falls while the chosen answers become unlikely too, as long as the rejected ones fall faster."""
    result = bitnet_jax.train(tuning("dpo", "train.steps=40", "optimizer.lr=0.03", "dpo.beta=0.02"))
    before, after = values(result, "val_chosen_nll")
    assert result.val_loss < math.log(2) and after > 1.1 * before
    assert result.best_step == 0 and before == pytest.approx(values(result, "val_reference_chosen_nll")[-1])
