import json
import shutil
import signal
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest

import bitnet_jax
from bitnet_jax import cli
from bitnet_jax.reporting import report
from bitnet_jax.reporting.charts import COLOURS, Line, Style, line_chart
from bitnet_jax.reporting.drawing import inline_svg
from bitnet_jax.reporting.history import Curve, find_runs, grouped_by_seed, read_run
from bitnet_jax.reporting.panels import group_lines
from bitnet_jax.system.storage import Location
from tests.reporting.made_up import Page, rows_of, write_run
from tests.support import read_rows, snapshot

pytestmark = pytest.mark.draws

MARKUP = "<script>alert(1)<b onclick='x'>\"&amp;"


def page_of(*runs, output):
    assert cli.run(["report", *map(str, runs), "--output", str(output)]) == 0
    return Page(output.read_text(encoding="utf-8"))


def test_a_finished_run_has_a_report_that_draws_its_metrics(finished_run):
    page = Page((finished_run.run_dir / "report.html").read_text(encoding="utf-8"))
    assert {"Loss", "Learning rate", "Tokens per second", "Step time and data wait"} <= page.charts.keys()
    rows, (training, validation) = read_rows(finished_run.run_dir), page.lines("Loss")
    logged = np.array([(row["step"], row[key]) for key in ("loss", "val_loss") for row in rows if key in row])
    drawn = np.array(training + validation)
    assert np.corrcoef(logged[:, 0], drawn[:, 0])[0, 1] > 0.99999
    assert np.corrcoef(logged[:, 1], drawn[:, 1])[0, 1] < -0.99999
    assert f"○ is the best: {finished_run.best_val_loss:.4f} at step {finished_run.best_step}" in page.texts


@pytest.mark.slow
def test_an_interrupted_run_has_a_report_and_its_end_adds_the_sample_and_the_layers(tiny, tmp_path):
    config = tiny("run.sample_tokens=5", "run.sample_prompt=</pre><hr>", "train.statistics_every=4")
    with pytest.raises(KeyboardInterrupt):
        bitnet_jax.train(config, lambda row: row["step"] == 6 and signal.raise_signal(signal.SIGINT))
    file = tmp_path / "run" / "report.html"
    assert "interrupted" in Page(file.read_text(encoding="utf-8")).texts
    result = bitnet_jax.train(config)
    file.unlink()
    bitnet_jax.train(config)
    page = Page(file.read_text(encoding="utf-8"))
    assert json.loads((tmp_path / "run" / "sample.json").read_text())["text"] == result.sample
    assert "completed" in page.texts and any(text.startswith("\n</pre><hr>") for text in page.texts)
    assert len(page.lines("Flip rate")) == len(page.lines("Scale")) == 2 and "Codes at step 12" in page.charts
    assert len(page.lines("Relative rounding error")) == len(page.lines("Activation outliers")) == 2


def test_a_failure_to_write_the_report_only_warns(tiny, monkeypatch, capsys):
    monkeypatch.setattr(report, "render", lambda *_: 1 / 0)
    assert bitnet_jax.train(tiny()).status == "completed"
    assert "Couldn't write the report (division by zero)" in capsys.readouterr().err


@pytest.mark.parametrize("others", [0, 1])
def test_markup_shows_as_text_and_nothing_is_fetched(tmp_path, others):
    rows = [*rows_of(12), {"step": 12, f"val_loss/{MARKUP}": 1.0}]
    hostile = write_run(tmp_path / MARKUP, rows, MARKUP, MARKUP + "\x1b\ud800", [f"run.sample_prompt={MARKUP}"])
    page = page_of(hostile, *[write_run(tmp_path / "plain", rows_of(12))] * others, output=tmp_path / "out.html")
    assert MARKUP in page.texts and f"\n{MARKUP}\ufffd\ufffd" in page.texts
    assert f"Validation loss on {MARKUP}" in page.charts
    assert not {"script", "b", "link", "img"} & {tag for tag, _ in page.elements}
    assert not {"onclick", "src", "href"} & {name for _, attributes in page.elements for name in attributes}


def test_the_best_step_is_marked_on_its_curve(tmp_path):
    page = page_of(write_run(tmp_path / "run", rows_of(12)), output=tmp_path / "out.html")
    assert page.marks("Loss", "best") == [page.lines("Loss")[1][9 - 1]]


def test_an_explosion_does_not_flatten_the_curve_and_nulls_break_it(tmp_path):
    losses = [4.0, 3.0, None, 2.0, 2.0, 1e30]
    run = write_run(tmp_path / "run", [{"step": step, "loss": loss} for step, loss in enumerate(losses, 1)], None)
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 7, "lo')
    page = page_of(run, output=tmp_path / "out.html")
    before, after = page.lines("Loss")
    assert (len(before), len(after)) == (2, 3) and after[0][1] - before[0][1] > 110
    assert "unfinished" in page.texts and len(page.marks("Loss", "lost")) == 1


def test_a_steep_fall_before_the_first_validation_is_drawn_whole(tmp_path):
    rows = [{"step": 1, "loss": 0.6}, {"step": 2, "loss": 0.2}, {"step": 2, "val_loss": 0.05}]
    page = page_of(write_run(tmp_path / "run", rows), output=tmp_path / "out.html")
    assert "0.6" in page.texts and not any("cut off" in text for text in page.texts)


def test_grpo_has_charts_of_rewards_and_none_of_its_loss(tmp_path):
    rows = [{"step": step, "loss": 1e-8, "reward": step / 4} for step in (1, 2)]
    page = page_of(write_run(tmp_path / "run", rows), output=tmp_path / "out.html")
    assert "Training reward" in page.charts and "Loss" not in page.charts


@pytest.mark.parametrize("rows", [[], [{"step": 1, "loss": None}], [{"step": 1, "loss": 0.0, "grad_norm": 0.0}]])
def test_a_run_with_next_to_nothing_has_a_report(tmp_path, rows):
    page = page_of(write_run(tmp_path / "run", rows), output=tmp_path / "out.html")
    assert "completed" in page.texts and "nan" not in str(page.elements)


def test_twenty_deep_runs_stay_small(tmp_path):
    first = write_run(tmp_path / "all" / "0" / "run", rows_of(120, layers=80, evaluations=30))
    for index in range(1, 20):
        shutil.copytree(first, tmp_path / "all" / str(index) / "run")
    page = page_of(tmp_path / "all", output=tmp_path / "out.html")
    assert len(page.lines("Validation loss")) == len(page.lines("Flip rate, mean of the layers")) == 20
    assert "19/run" in page.texts and (tmp_path / "out.html").stat().st_size < 4e6


def test_thinning_a_million_steps_keeps_the_ends_the_mean_and_a_spike():
    values = np.random.default_rng(0).normal(2, 0.1, 10**6)
    values[[5, 777_777]] = np.nan, 50
    thin = Curve(np.arange(1.0, 10**6 + 1), values).thinned(400)
    assert len(thin.steps) == 400 and np.all(np.diff(thin.steps) > 0)
    assert (thin.steps[-1], thin.values[0], thin.values[-1], thin.high.max()) == (10**6, values[0], values[-1], 50)
    assert thin.values[1:-1].mean() == pytest.approx(np.nanmean(values[1:-1]), abs=1e-5)


@pytest.mark.parametrize(("low", "high"), [(0, 0), (3e-3, 3e-3), (1.6001, 1.6009), (0, 3e-5), (0, 4e6), (-2, 1e308)])
def test_an_axis_has_distinct_labels(low, high):
    line = Line("", Curve(np.array([1.0, 2]), np.array([low, high], float)), Style.at(0))
    texts = [text for text in Page(inline_svg(line_chart("", ("x", "y"), [line]))).texts if text.strip()]
    labels = texts[texts.index("x") + 1 : texts.index("y")]
    assert 2 <= len(set(labels)) == len(labels) <= 7


def test_seeds_are_drawn_as_their_mean_and_deviation_in_one_colour(tmp_path):
    losses = {"a": [[4, 3, 2], [6, 4, 1], [5, 5, 3], [5, 9]], "b": [[3, 2, 1]]}
    for rate, (name, seeds) in enumerate(losses.items(), 1):
        for seed, values in enumerate(seeds):
            rows = [{"step": step, "loss": value, "grad_norm": 1} for step, value in enumerate(values, 1)]
            write_run(tmp_path / f"all/{name}{seed}", rows, overrides=[f"run.seed={seed}", f"optimizer.lr={rate}"])
    runs = grouped_by_seed([read_run(root, name) for name, root in find_runs([tmp_path / "all"]).items()])
    mean, unfinished, single = group_lines(runs, "loss")
    assert np.allclose([mean.curve.values, mean.curve.high], [[5, 4, 2], [6, 5, 3]]) and single.curve.high is None
    assert unfinished.curve.values.tolist() == [5, 9] and not unfinished.in_legend
    page = page_of(tmp_path / "all", output=tmp_path / "out.html")
    assert page.colours("Training loss") == page.colours("Gradient norm") == [COLOURS[0], COLOURS[0], COLOURS[1]]
    assert len(page.drawn("Training loss", "band")) == 1
    assert {"training tokens", "training loss (nats per token)", "a0 and 3 more seed(s)"} <= set(page.texts)


def test_the_x_axis_may_be_tokens_or_flops(tmp_path):
    run = read_run(Location.of(write_run(tmp_path / "run", rows_of(12))), "run")
    for axis, end in (("step", 12), ("tokens", 12 * 16 * 128), ("flops", 12 * 16 * 128 * 5e6)):
        [line] = group_lines([run.against(axis)], "val_loss")
        assert (line.curve.steps[-1], line.best[0]) == pytest.approx((end, 0.75 * end))
    with pytest.raises(bitnet_jax.InputError, match="no record of its training compute"):
        bitnet_jax.write_report(write_run(tmp_path / "bare", [{"step": 1, "loss": 1}]), x_axis="flops")


def test_figures_hold_users_text_as_text_and_replace_only_figures(tmp_path, monkeypatch):
    name, figures = r"_$\input{x}$ 50% & <b>", tmp_path / "paper"
    monkeypatch.setitem(matplotlib.rcParams, "text.usetex", True)
    rows = [{"step": 1, "loss": 2}, {"step": 2, "loss": 1}]
    runs = [write_run(tmp_path / each, rows, overrides=[f"run.sample_prompt='{each}'"]) for each in (name, "=1+1")]
    arguments = ["report", *map(str, runs), "--output", str(tmp_path / "out.html"), "--figures", str(figures)]
    assert cli.run(arguments) == 0
    first = snapshot(figures)
    files = "figures.json runs.csv runs.tex settings.csv settings.tex training-loss.pdf training-loss.svg"
    assert sorted(path.name for path in figures.iterdir()) == files.split()
    assert name in [text.strip() for text in ElementTree.parse(figures / "training-loss.svg").getroot().itertext()]
    assert b"/MediaBox [ 0 0 237.6 " in (figures / "training-loss.pdf").read_bytes()
    assert r"\_\$\textbackslash{}input\{x\}\$ 50\% \& \textless{}b" in (figures / "runs.tex").read_text()
    assert '"\'=1+1"' in (figures / "settings.csv").read_text()
    assert cli.run(arguments) == 0 and snapshot(figures) == first
    (figures / "figures.json").unlink()
    (figures / "runs.tex").write_text("mine")
    assert cli.run(arguments) == 2 and (figures / "runs.tex").read_text() == "mine"


def test_several_runs_go_to_the_working_directory_with_the_settings_that_differ(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, rate in (("a", 0.125), ("b", 0.25)):
        write_run(tmp_path / name, rows_of(12), overrides=[f"optimizer.lr={rate}"])
    assert cli.run(["report", "a", "b"]) == cli.run(["report", "a", "b", "a"]) == 0
    assert capsys.readouterr().out.split("\n")[0] == str(tmp_path / "report.html")
    texts = Page((tmp_path / "report.html").read_text(encoding="utf-8")).texts
    assert {"2 runs", "optimizer.lr", "0.125", "0.25"} <= set(texts) and "model.width" not in texts


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "absent"], "absent doesn't exist"),
        (["run/config.yaml"], "holds no run"),
        (["run", "--output", "run/metrics.jsonl"], "is not a report"),
        (["run", "--output", "run"], "is a folder"),
        (["newer"], "Upgrade"),
    ],
)
def test_wrong_input_changes_nothing(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    write_run(tmp_path / "run", rows_of(12))
    (write_run(tmp_path / "newer", []) / "run.json").write_text('{"format_version": 99}')
    before = snapshot(tmp_path)
    assert cli.run(["report", *arguments]) == 2
    assert message in capsys.readouterr().err and snapshot(tmp_path) == before
