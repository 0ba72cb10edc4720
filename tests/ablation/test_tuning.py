"""The search, on a loss whose optimum is known. Only training itself is replaced."""

import csv
import json
import math
from pathlib import Path

import pytest

import bitnet_jax
from bitnet_jax import InputError, cli
from bitnet_jax.ablation import running
from bitnet_jax.ablation.outcomes import ArmFacts
from bitnet_jax.ablation.plan import load_ablation
from bitnet_jax.runs.folder import RunFolder
from bitnet_jax.system.storage import Location
from tests.reporting.made_up import Page, write_run
from tests.support import tiny_overrides

pytestmark = pytest.mark.draws

ARMS = {"ternary": {}, "float": {"model.weights": "float"}}


def bowl(config):
    """Ternary's best rate is 0.08, and float's 0.01. The tuning seed is lucky for ternary alone."""
    is_float = config.model.weights == "float"
    luck = 0.001 * config.run.seed**0.5 * (1 if is_float else -20)
    return 2 + 0.1 * (not is_float) + math.log(config.optimizer.lr / (0.01 if is_float else 0.08)) ** 2 / 10 + luck


@pytest.fixture
def trained():
    return []


@pytest.fixture
def study(tmp_path, monkeypatch, trained):
    def check(_, trials):
        if any(each.config.train.ramp_steps > 1000 for each in trials):
            raise InputError("The ramp is too long.")
        return {
            each.arm: ArmFacts(
                each.config.model.width, "tokenizer", str(each.config.data.validation_fraction), 50, 500, 3000, 9
            )
            for each in trials
        }

    def run(loss=bowl, **content):
        def train(config):
            trained.append(config)
            value = loss(config)
            write_run(Path(config.run.dir), [{"step": 9, "val_loss": value}])
            scores = dict.fromkeys(("val_loss", "val_bits_per_byte", "best_val_loss", "best_val_bits_per_byte"), value)
            status = "diverged" if value is None else "completed"
            RunFolder(Location.of(config.run.dir)).write_summary(
                {"status": status, "step": 9, "best_step": 9, **scores}
            )

        monkeypatch.setattr("bitnet_jax.training.run.train", train)
        return bitnet_jax.ablate({"base": "quickstart", "dir": tmp_path / "study", "in_process": True, **content})

    monkeypatch.setattr(running, "_check", check)
    monkeypatch.setattr("bitnet_jax.ablation.writing.write_report", lambda *_: None)
    return run


def rates(result, arm):
    return [cell.values["optimizer.lr"] for cell in result.tuning if cell.arm == arm]


def test_arms_are_compared_at_their_best_on_fresh_seeds(study, trained, tmp_path):
    content = {"arms": ARMS, "tune": {"optimizer.lr": [0.005, 0.01, 0.02]}, "seeds": [0, 1]}
    result = study(**content)
    assert rates(result, "ternary") == [0.005, 0.01, 0.02, 0.04, 0.08, 0.16] and len(rates(result, "float")) == 3
    assert [arm.tuned for arm in result.arms.values()] == ["lr=0.08", "lr=0.01"] and "edge" not in result.table()
    assert result.arms["float"].difference.mean == pytest.approx(-0.1 + 0.021 / 2) and result.complete
    assert [config.run.seed for config in trained] == [1000] * 9 + [0, 0, 1, 1]
    rows = list(csv.DictReader((tmp_path / "study/results.csv").read_text().splitlines()))
    assert [(row["model.weights"], row["optimizer.lr"]) for row in rows] == [("ternary", "0.08"), ("float", "0.01")]
    assert study(**content).table() == result.table() and len(trained) == 13

    moved = (tmp_path / "study").rename(tmp_path / "moved")
    assert cli.run(["report", str(moved), f"--output={tmp_path}/out.html", f"--figures={tmp_path}/figures"]) == 0
    page, title = Page((tmp_path / "out.html").read_text()), "Final validation loss against optimizer.lr"
    ternary, floats = page.lines(title)
    assert page.marks(title, "best") == [ternary[4], floats[1]]
    assert page.colours(title) == page.colours("Validation loss")
    assert {"arms.tex", "tuning.csv", "final-validation-loss-against-optimizer-lr.pdf"} <= {
        path.name for path in (tmp_path / "figures").iterdir()
    }


@pytest.mark.parametrize(
    ("tune", "loss", "tried", "is_at_edge"),
    [
        ({"optimizer.lr": [1, 2]}, lambda config: 2 + config.optimizer.lr, [0.125, 0.25, 0.5, 1, 2], True),
        ({"optimizer.beta1": [0.6, 0.9]}, lambda config: 2 - config.optimizer.beta1, [0.6, 0.9], True),
        ({"model.dropout": [0, 0.1]}, lambda config: 2 + config.model.dropout, [0, 0.1], False),
        ({"model.dropout": [0, 0.1]}, lambda config: 2 + abs(config.model.dropout - 0.1), [0, 0.1, 0.2], False),
        ({"train.batch_size": [2, 3]}, lambda config: 2 + config.train.batch_size, [1, 2, 3], True),
        ({"optimizer.lr": [1, 2]}, lambda config: 2 if config.optimizer.lr == 0.5 else None, [0.25, 0.5, 1, 2], False),
    ],
)
def test_a_grid_widens_only_as_far_as_is_allowed(study, tune, loss, tried, is_at_edge):
    result = study(loss, tune=tune, seeds=[0])
    assert sorted(cell.values[next(iter(tune))] for cell in result.tuning) == tried
    assert ("at its grid's edge" in result.table()) == is_at_edge


def test_a_later_grid_starts_from_the_earlier_winner_and_trains_no_cell_twice(study, trained):
    shapes = {"deep": {"model.layers": 8, "model.width": 64}, "wide": {"model.layers": 1, "model.width": 128}}
    sizes = {"small": {"arms": {"float": {"tune": {"shape": shapes}}}}}
    options = {"tune": {"optimizer.lr": [0.005, 0.01, 0.02]}, "widen": 0, "seeds": [0]}
    result = study(lambda config: bowl(config) + config.model.layers, arms=ARMS, sizes=sizes, **options)
    assert result.arms["float at small"].settings == {
        "model.weights": '"float"',
        "model.layers": "1",
        "model.width": "128",
    }
    floats = [(each.model.layers, each.optimizer.lr) for each in trained if each.model.weights == "float"]
    assert floats == [(8, 0.01), (1, 0.01), (1, 0.005), (1, 0.02), (1, 0.01)]


def test_no_winner_is_chosen_while_a_cell_has_no_result(study, trained):
    content = {"tune": {"optimizer.lr": [0.04, 0.08, 0.16]}, "seeds": [0]}
    failed = study(lambda config: bowl(config) / (config.optimizer.lr != 0.08), **content)
    assert not failed.complete and "failed" in failed.table() and len(trained) == 3
    assert study(**content).arms["tuned"].tuned == "lr=0.08" and len(trained) == 5


def test_a_cell_that_only_the_search_led_to_may_be_refused(study):
    tune = [{"model.width": [64, 80]}, {"model.heads": [2, 16]}, {"train.ramp_steps": [400, 800]}]
    arms = {"a": {"tune": tune}, "b": {"model.heads": 3, "tune": {"model.width": [96]}}}

    def loss(config):
        return 9 + abs(config.model.width - 80) + abs(config.model.heads - 2) - config.train.ramp_steps / 1000

    result = study(loss, arms=arms, seeds=[0], widen=1)
    assert result.complete and result.arms["a"].tuned == "width=80 heads=2 ramp_steps=800"
    refused = [cell.name.split()[-1] for cell in result.tuning if cell.runs[0].status == "refused"]
    assert refused == ["heads=16", "ramp_steps=1600"]

    def interrupt(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        study(interrupt, arms=arms | {"c": {"tune": {"model.ffn": [8]}}}, seeds=[0], widen=1)
    assert json.loads((result.dir / "results.json").read_text())["arms"][0]["packed_bytes"] == 80


def test_a_plain_grid_gets_a_chart_and_a_column_for_each_key(study, tmp_path):
    study(grid={"model.weights": ["ternary", "float"], "optimizer.lr": [0.01, 0.08]}, seeds=[0, 1])
    page = Page(Path(bitnet_jax.write_report(tmp_path / "study", tmp_path / "out.html")).read_text())
    title = "Final validation loss against optimizer.lr"
    ternary, floats = page.lines(title)
    assert page.marks(title, "best") == [ternary[1], floats[0]] and len(page.drawn(title, "band")) == 2
    assert len(page.marks("Final validation loss against model.weights")) == 4


def test_cells_that_are_validated_on_different_text_are_refused(study, trained):
    with pytest.raises(InputError, match="on different text"):
        study(tune={"data.validation_fraction": [0.1, 0.2]})
    assert not trained


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"arms": ARMS, "widen": 1}, "no effect without `tune`"),
        ({"tune": {"optimizer.lr": [1]}, "tune_seeds": [2]}, "in both seeds and tune_seeds"),
        ({"arms": ARMS, "tune": {"model.weights": ["float"]}}, "both sets and tunes"),
        ({"tune": [{"optimizer.lr": [1]}, {"model.heads": [4, 7]}]}, "model.heads"),
        ({"tune": {"model.ffn": [8], "shape": {"a": {"model.ffn": 4}}}}, "two axes set model.ffn"),
        ({"arms": ARMS, "sizes": {"a": {"arms": {"flaot": {}}}}}, "Did you mean float"),
    ],
)
def test_mistakes_are_named(content, message):
    with pytest.raises(InputError, match=message):
        load_ablation({"base": "quickstart", **content})


@pytest.mark.slow
def test_a_real_sweep_prefers_the_rate_that_learns(text_file, tmp_path):
    content = {
        "base": "quickstart",
        "tune": {"optimizer.lr": [1e-7, 0.01]},
        "widen": 0,
        "seeds": [0],
        "in_process": True,
    }
    overrides = [text for text in tiny_overrides(text_file, tmp_path / "study") if "optimizer.lr" not in text]
    result = bitnet_jax.ablate(content, overrides)
    assert result.arms["tuned"].tuned == "lr=0.01" and result.complete
    assert "Final validation loss against optimizer.lr" in Page((result.dir / "report.html").read_text()).charts
