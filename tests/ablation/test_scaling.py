import csv
import json

import numpy as np
import pytest
from scipy import stats

from bitnet_jax import InputError
from bitnet_jax.ablation.outcomes import ArmFacts, Outcome
from bitnet_jax.ablation.plan import load_ablation
from bitnet_jax.ablation.results import compare
from bitnet_jax.ablation.scaling import NoFitError, fit_power_law
from bitnet_jax.ablation.writing import write_results
from bitnet_jax.reporting.charts import COLOURS
from tests.reporting.made_up import Page

pytestmark = pytest.mark.draws

WEIGHTS = {"ternary": {}, "<float>": {"model.weights": "float"}}
SIZES = {f"w{width}": {"model.width": width} for width in (16, 32, 64, 128)}


def study(tmp_path, loss, other_text=(), **content):
    """A model has width² parameters, of 2 or 16 bits, and a step 10 tokens. `loss` takes a config; None diverges."""
    ablation = load_ablation({"base": "quickstart", "dir": tmp_path, "seeds": [0, 1], **content})
    facts, outcomes = {}, []
    for trial in ablation.trials:
        config, nowhere = trial.config, str(tmp_path / "none")
        count, steps, value = config.model.width**2, config.train.steps, loss(config)
        size = count // 4 if config.model.weights == "ternary" else 2 * count
        facts[trial.arm] = ArmFacts(size, "tokenizer", str(trial.arm in other_text), 50, count, 6 * count, steps)
        status, score = ("diverged", None) if value is None else ("completed", value + 0.002 * (trial.seed - 0.5))
        outcomes.append(Outcome(trial.arm, trial.seed, status, nowhere, steps, score, tokens=10 * steps))
    result = compare(ablation, facts, outcomes)
    write_results(result)
    return result, {(fit.series, fit.cost): fit for fit in result.fits}


def by_width(config):
    return (5 if config.model.weights == "ternary" else 4.5) * config.model.width**-0.2


@pytest.mark.parametrize("count", [3, 4, 9])
def test_the_law_and_its_margins_are_those_of_a_regression(count):
    rng = np.random.default_rng(count)
    costs = np.geomspace(1e15, 1e21, count) * rng.uniform(0.8, 1.2, count)
    losses = 30 * costs**-0.05 * np.exp(rng.normal(0, 0.003, count))
    law, line = fit_power_law(costs, losses), stats.linregress(np.log(costs), np.log(losses))
    quantile = stats.t.ppf(0.975, count - 2)
    assert (law.exponent, law.coefficient) == pytest.approx((line.slope, np.exp(line.intercept)))
    assert law.exponent_margin == pytest.approx(quantile * line.stderr)
    assert law.margin(1) / law.loss(1) == pytest.approx(quantile * line.intercept_stderr)


@pytest.mark.parametrize(
    ("costs", "losses", "reason"),
    [
        ([1, 9, 9], [3, 2, 2.1], "there are 2"),
        ([10, 12, 14], [3, 2.9, 2.8], "factor of 2"),
        ([1, 2, 4], [2, 2, 2], "doesn't fall"),
        ([1, 2, 4], [2, 1, 0], "zero"),
        ([1, 2, 4, 8], [2, 2.02, 1.97, 1.99], "can't be told from zero"),
        (2 ** np.arange(10), [4, 3.3, 2.8, 2.3, 2, 2, 2, 2, 2, 2], "aren't on a line"),
    ],
)
def test_no_law_is_given_that_the_points_dont_support(costs, losses, reason):
    with pytest.raises(NoFitError, match=reason):
        fit_power_law(costs, losses)


def test_sizes_compare_arms_at_the_same_size_and_series_at_the_same_cost(tmp_path):
    result, fits = study(tmp_path, by_width, arms=WEIGHTS, sizes=SIZES)
    assert result.arms["<float> at w64"].difference.mean == pytest.approx(-0.5 * 64**-0.2)
    assert [arm.verdict for arm in result.arms.values()] == ["baseline", "better"] * 4
    assert [fit.law.exponent for fit in fits.values()] == pytest.approx([-0.1] * 4)
    # Float's 16 bits buy a model that is √8 times narrower.
    gaps = fits["<float>", "packed_bytes"].gaps
    assert [gap.cost for gap in gaps] == [2 * 16**2, 128**2 / 4]
    assert gaps[0].difference == pytest.approx(4.5 * 16**-0.2 - 5 * (16 * 8**0.5) ** -0.2)

    stored = json.loads((tmp_path / "results.json").read_text())
    assert stored["fits"][3]["gaps"][0]["difference"] == gaps[0].difference
    for name, file in (("arms", "results.csv"), ("runs", "runs.csv")):
        row = next(csv.DictReader((tmp_path / file).read_text().splitlines()))
        for costs in (row, stored[name][0]):
            found = [float(costs[key]) for key in ("parameters", "tokens", "flops", "packed_bytes")]
            assert found == [256, 6000, 6 * 256 * 6000, 64]
    assert result.cells()[1][-3:] == ["256", "6k", "9.22M"]

    page, title = Page((tmp_path / "report.html").read_text()), "Final validation loss against packed bytes"
    ternary, ternary_law, floats, float_law = map(np.array, page.lines(title))
    assert np.allclose([ternary_law, float_law], [ternary[[0, -1]], floats[[0, -1]]], atol=0.01)
    assert page.colours(title) == [COLOURS[0]] * 2 + [COLOURS[1]] * 2
    assert "float" not in dict(page.elements)


def test_series_are_the_arms_that_differ_only_in_size_and_length(tmp_path):
    def loss(config):
        return 9 * config.model.width**-0.2 * config.train.steps**-0.1

    grid = {"model.weights": ["ternary", "float"], "model.width": [16, 32, 64], "train.steps": [100, 4000]}
    result, fits = study(tmp_path, loss, grid=grid)
    assert [arm.series for arm in result.arms.values()] == ["model.weights=ternary"] * 6 + ["model.weights=float"] * 6
    longest = fits["model.weights=float", "packed_bytes"]
    assert [arm.split()[-1] for arm in longest.fitted_arms] == ["steps=4000"] * 3
    assert longest.law.exponent == pytest.approx(-0.1) and "no cost in common" not in result.table()

    tuned = {name: size | {"optimizer.lr": 1 / size["model.width"]} for name, size in SIZES.items()}
    assert not study(tmp_path, loss, arms=tuned)[1] and "Scaling" not in (tmp_path / "report.html").read_text()
    assert study(tmp_path, loss, arms=tuned, size_keys=["optimizer.lr"])[1]["all arms", "flops"].law


def test_what_is_left_out_or_unfitted_is_said(tmp_path):
    def loss(config):
        return None if (config.model.weights, config.model.width) == ("float", 128) else by_width(config)

    result, _ = study(tmp_path, loss, ["<float> at w16"], arms=WEIGHTS, sizes=SIZES)
    page = Page((tmp_path / "report.html").read_text())
    assert len(page.lines("Final validation loss against training FLOPs")) == 3
    for text in (result.table(), " ".join(page.texts)):
        assert "No fit for <float> against training FLOPs: it takes 3" in text
        assert "w128 is left out: it has no score" in text and "w16 is left out: it is validated on other" in text
    assert "0/0" in study(tmp_path, lambda _: None, arms=WEIGHTS, sizes=SIZES)[0].table()


def test_a_size_that_does_worse_counts_against_the_law(tmp_path):
    _, fits = study(tmp_path, lambda config: 3 if config.model.width == 128 else by_width(config), arms=SIZES)
    assert [fit.law for fit in fits.values()] == [None, None]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"sizes": [16, 32]}, "each size's name"),
        ({"sizes": {"a": {"model.weights": "float"}}}, "both set model.weights"),
        ({"sizes": {"a": {"model.widht": 8}}}, "In the arm ternary at a"),
        ({"sizes": SIZES, "size_keys": ["model.weights"]}, "no effect"),
        ({"size_keys": ["optimizer.lr"]}, "which no arm sets"),
    ],
)
def test_mistakes_are_named(content, message):
    with pytest.raises(InputError, match=message):
        load_ablation({"base": "quickstart", "arms": WEIGHTS, **content})
