import csv
import dataclasses

import numpy as np
import pytest
from scipy import stats

from bitnet_jax.ablation.noise import paired_difference, spread
from bitnet_jax.ablation.outcomes import ArmFacts, Outcome
from bitnet_jax.ablation.plan import load_ablation
from bitnet_jax.ablation.results import compare
from bitnet_jax.ablation.writing import write_results
from tests.reporting.made_up import Page

FACTS = ArmFacts(1000, "tokenizer", "text", 50, 500, 3000, 9)


def compared(losses, tmp_path, facts=None, **options):
    """The best loss is 10 less the final one, bits per byte are twice the loss, and None diverged."""
    ablation = load_ablation({"base": "quickstart", "arms": dict.fromkeys(losses), "dir": tmp_path, **options})
    outcomes = [
        Outcome(arm, seed, "diverged", str(tmp_path / "none"))
        if loss is None
        else Outcome(arm, seed, "completed", str(tmp_path / "none"), 9, loss, 2 * loss, 5, 10 - loss, 1.0, 100.0)
        for arm, values in losses.items()
        for seed, loss in enumerate(values)
    ]
    return compare(ablation, dict.fromkeys(losses, FACTS) | (facts or {}), outcomes)


@pytest.mark.parametrize("seeds", [2, 3, 10])
def test_the_interval_and_the_verdict_are_those_of_a_paired_t_test(seeds):
    rng, verdicts = np.random.default_rng(seeds), set()
    for shift in np.linspace(-0.2, 0.2, 41):
        baseline = rng.normal(2, 0.1, seeds)
        arm = baseline + rng.normal(shift, 0.01, seeds)
        found, test = paired_difference(dict(enumerate(arm)), dict(enumerate(baseline))), stats.ttest_rel(arm, baseline)
        assert (found.mean - found.margin, found.mean + found.margin) == pytest.approx(
            tuple(test.confidence_interval())
        )
        assert found.verdict == ("within noise" if test.pvalue > 0.05 else "better" if test.statistic < 0 else "worse")
        assert spread(list(arm)).deviation == pytest.approx(arm.std(ddof=1))
        verdicts.add(found.verdict)
    assert len(verdicts) == 3


def test_only_seeds_that_both_arms_scored_are_paired(tmp_path):
    losses = {"base": [1, 2, 3], "gap": [1.5, None, 3.5], "one": [None, 1, None], "none": [None] * 3, "same": [1, 2, 3]}
    result = compared(losses, tmp_path)
    assert [arm.verdict for arm in result.arms.values()] == [
        *("baseline", "worse", "noise unknown", "no pairs", "within noise")
    ]
    assert (result.arms["gap"].difference.mean, result.arms["gap"].difference.pairs) == (0.5, 2)
    assert "2/3 (1 diverged)" in result.table() and "flatters" in result.table() and result.complete


def test_what_is_compared(tmp_path):
    losses = {"a": [1, 2], "b": [2, 3]}
    assert compared(losses, tmp_path, compare="best").arms["b"].difference.mean == -1
    retokenized = compared(losses, tmp_path, {"b": ArmFacts(1000, "other", "other ids", 50, 500, 3000, 9)})
    assert retokenized.metric == "val_bits_per_byte" and retokenized.arms["b"].difference.mean == 2
    assert retokenized.arms["b"].verdict == "worse"
    assert (
        compared(losses, tmp_path, {"b": ArmFacts(1000, "tokenizer", "other", 50, 500, 3000, 9)}).arms["b"].verdict
        == "other text"
    )


def test_losses_of_another_meaning_get_no_verdict(tmp_path):
    result = compared({"a": [1, 2], "b": [2, 3]}, tmp_path, {"b": dataclasses.replace(FACTS, measure="dpo 0.5")})
    assert result.arms["b"].verdict == "other measure" and "val_accuracy" in result.table()


def test_names_stay_text(tmp_path):
    names = ["=1+1", " @SUM(A1)", "-2", '<b>,"x"\n\x1b[2J']
    result = compared({name: [-index, -index] for index, name in enumerate(names)}, tmp_path)
    write_results(result)
    for file, copies in (("results.csv", 1), ("runs.csv", 2)):
        with (tmp_path / file).open(newline="", encoding="utf-8") as lines:
            rows = list(csv.DictReader(lines))
        assert [row["arm"] for row in rows[::copies]] == ["'=1+1", "' @SUM(A1)", "'-2", names[3]]
    assert rows[-1]["val_loss"] == "-3" and "\x1b" not in result.table()
    page = Page((tmp_path / "report.html").read_text(encoding="utf-8"))
    assert '<b>,"x"\n\ufffd[2J' in page.texts and "b" not in dict(page.elements)
