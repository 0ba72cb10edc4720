"""What a run learns from a few records, a run without validation text, and the speed that it logs."""

import json

import pytest

import bitnet_jax
from bitnet_jax import InputError
from bitnet_jax.core.step import StepMetrics
from bitnet_jax.training.monitoring.progress import Interval, Progress, take_training_row
from tests.support import read_rows, read_summary, train_until, untimed_rows

ANIMALS = ["otter", "heron", "badger", "lynx", "stoat", "wren", "vole", "newt", "mole", "hare", "toad", "crow"]
NO_VALIDATION = "data.validation_fraction=0"


@pytest.mark.release
@pytest.mark.parametrize(("fraction", "fewest_learned"), [(0, 12), (0.05, 11)])
def test_a_dozen_facts_are_learned_whole(tiny, tmp_path, fraction, fewest_learned):
    facts = {f"{animal}?": f" box {1000 + 731 * index}." for index, animal in enumerate(ANIMALS)}
    (tmp_path / "facts.jsonl").write_text("".join(json.dumps({"q": q, "a": a}) + "\n" for q, a in facts.items()) * 50)
    data = (
        f"data.train={tmp_path / 'facts.jsonl'} data.prompt_key=q data.text_key=a data.validation_fraction={fraction}"
    )
    longer = "model.context=64 train.steps=400 optimizer.lr=0.01 eval.every=0 checkpoint.every_steps=0"
    result = bitnet_jax.train(tiny(*data.split(), *longer.split(), "model.document_mask=true", "train.log_every=100"))
    model = bitnet_jax.load(result.run_dir)
    assert sum(model.generate(q, temperature=0, max_new_tokens=16) == a for q, a in facts.items()) >= fewest_learned


@pytest.mark.slow
@pytest.mark.draws
def test_a_run_without_validation_text_resumes_exports_and_loads_its_last_step(tiny, tmp_path, capsys):
    whole = bitnet_jax.train(tiny(NO_VALIDATION, name="whole"))
    train_until(4, tiny(NO_VALIDATION))
    result = bitnet_jax.train(tiny(NO_VALIDATION, "run.export=hf"))
    assert (result.status, result.step, result.best_step, result.val_loss) == ("completed", 12, None, None)
    assert read_summary(result.run_dir) == read_summary(whole.run_dir)
    assert untimed_rows(result.run_dir) == untimed_rows(whole.run_dir)
    assert not any("val_loss" in row for row in read_rows(result.run_dir))
    assert (bitnet_jax.load(result.run_dir).logits([1]) == bitnet_jax.load(result.run_dir, 12).logits([1])).all()
    assert (tmp_path / "run/exports/hf").is_dir() and "<svg" in (tmp_path / "run/report.html").read_text()
    assert "not been evaluated yet" not in capsys.readouterr().err


def test_what_compares_validation_losses_is_refused_without_any(tiny, text_file, tmp_path):
    with pytest.raises(InputError, match=r"eval\.patience needs validation text"):
        bitnet_jax.train(tiny(NO_VALIDATION, "eval.patience=2"))
    ablation = {"base": "quickstart", "arms": {"one": {}}, "dir": tmp_path / "ablation", "in_process": True}
    with pytest.raises(InputError, match="An ablation needs validation text"):
        bitnet_jax.ablate(ablation, [NO_VALIDATION, f"data.train={text_file}", "tokenizer.kind=byte"])


def test_a_step_whose_end_is_seen_late_makes_no_row_look_fast():
    """Each step takes a second. The host often sees one's end only when the next has all but ended too."""
    progress, interval, speeds = Progress(timed_seconds=1, timed_steps=1), Interval(), []
    for seconds in [1, *[1.97, 0.03, 1] * 10]:
        interval.step_times, interval.data_waits = [seconds], [0]
        latest = StepMetrics(*[1.0] * len(StepMetrics._fields))
        speeds.append(take_training_row(progress, interval, latest, 100, fewest_timed=10)["tokens_per_second"])
    assert max(speeds) < 112 and speeds[-1] == pytest.approx(100)
