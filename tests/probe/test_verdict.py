import hashlib
import json
import shutil

import pytest

from experiments.probe.__main__ import run
from experiments.probe.presenting import as_html, as_text
from experiments.probe.rule import Thresholds, classify
from experiments.probe.verdict import summarize
from tests.formats.models import edit_json
from tests.probe.made_up import make_folder

pytestmark = pytest.mark.core


def column(verdict, layout, key):
    return [row.get(key) for row in verdict["layouts"][layout]["batches"]]


def test_the_published_record_is_reproduced(tmp_path, capsys):
    assert run(["--summarize", str(make_folder(tmp_path)), "--json"]) == 0
    verdict = json.loads(capsys.readouterr().out)
    published = {
        "single": (18.327, [1.027, 0.899], ["NEAR-FREE", "PARTIAL"], ["AGREES", "DISAGREES"], 1688, [1024, 1536]),
        "striped": (8.839, [0.713, 0.497], ["PARTIAL", "PARTIAL"], ["AGREES", "AGREES"], 750, [512, 1024]),
    }
    for name, (read_seconds, efficiencies, labels, agreements, model, measured) in published.items():
        layout = verdict["layouts"][name]
        assert layout["read_seconds"] == pytest.approx(read_seconds, abs=5.01e-4)
        assert [round(e, 3) for e in column(verdict, name, "efficiency")[1:]] == efficiencies
        assert (column(verdict, name, "label")[1:], column(verdict, name, "agreement")[1:]) == (labels, agreements)
        assert (round(layout["model_crossover_tokens"]), layout["measured_crossover_tokens"]) == (model, measured)
        assert layout["floor"] == pytest.approx({"intercept": 1.241971, "slope": 0.0101240})
    assert round(column(verdict, "single", "spread")[0], 2) == 0.09
    assert column(verdict, "striped", "measured_gain") == pytest.approx([2.073, 1.441, 1.146], abs=1e-3)
    assert column(verdict, "striped", "predicted_gain") == pytest.approx([2, 1.579, 1.091], abs=1e-3)
    assert "single: use batch 3" in verdict["recommendation"][0]
    assert "worth it only at batch 1, 2" in verdict["recommendation"][2]
    assert verdict["sensors"]["battery"] == "unavailable" and "not checked: battery" in as_text(verdict)


def test_the_classes_and_their_edges():
    cases = [(2, 0.95), (2, 0.9499), (2, 0.5251), (2, 0.525), (8, 0.1)]
    assert [classify(*case, Thresholds()) for case in cases] == ["NEAR-FREE", "PARTIAL", "PARTIAL", "NONE", "NONE"]


@pytest.mark.draws
def test_the_class_none_a_broken_run_and_rounds_that_disagree(tmp_path):
    name = "<b>one</b>"
    verdict = summarize(make_folder(tmp_path, {name: {1: (10, 10), 2: (20, 20), 3: (10, 10), 4: (10, 12)}}))
    assert column(verdict, name, "label") == [None, "NONE", "NEAR-FREE", "PARTIAL"]
    assert column(verdict, name, "rounds_disagree") == [False, False, False, True]
    assert verdict["layouts"][name]["measured_crossover_tokens"] == (512, 1024)
    assert "PARTIAL?" in as_text(verdict) and "<b>" not in as_html(name, verdict) and "<svg" in as_html(name, verdict)


@pytest.mark.parametrize("hash_too", [False, True])
def test_an_edited_rule_is_refused(tmp_path, capsys, hash_too):
    rule = make_folder(tmp_path) / "rule.json"
    rule.write_text(rule.read_text().replace("0.95", "0.85"))
    if hash_too:
        (tmp_path / "rule.sha256").write_text(hashlib.sha256(rule.read_bytes()).hexdigest())
    assert run(["--summarize", str(tmp_path)]) == 2 and "has been edited" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("file", "changes", "problem"),
    [
        ("result.json", {"path": {"tier": "resident"}}, "ran with tier resident, where the rule declares disk"),
        ("watch.json", {"on_battery": True}, "on battery"),
        ("watch.json", {"suspended_seconds": 60}, "suspended"),
        ("watch.json", {"foreign_read_bytes": 10**9}, "read 1.00 GB"),
    ],
)
def test_an_invalid_or_void_arm_leaves_no_verdict(tmp_path, capsys, file, changes, problem):
    edit_json(make_folder(tmp_path) / "arms/round1-striped-batch2" / file, **changes)
    assert run(["--summarize", str(tmp_path)]) == 1
    printed = capsys.readouterr().out
    assert "No verdict" in printed and problem in printed and "PARTIAL" not in printed


def test_batch_one_must_lie_in_its_band(tmp_path):
    assert summarize(make_folder(tmp_path / "wide", band=[8, 20]))["valid"]
    [problem] = summarize(make_folder(tmp_path / "narrow", band=[8, 19]))["problems"]
    assert "round0-single-batch1 took 19.15 s, outside its band" in problem


@pytest.mark.parametrize(("share", "seconds", "spills"), [(0.99, 31, True), (0.99, 20, False), (0.5, 31, False)])
def test_a_spill_takes_both_full_memory_and_a_slow_step(tmp_path, share, seconds, spills):
    make_folder(tmp_path, {"one": {1: (10, 10), 2: (seconds, seconds), 3: (40, 40)}})
    edit_json(tmp_path / "arms/round0-one-batch2/watch.json", fullest_memory_share=share)
    shutil.rmtree(tmp_path / "arms/round1-one-batch3")
    verdict = summarize(tmp_path)
    assert verdict["valid"] == spills  # Only a spill excuses the missing arm.
    if spills:
        assert verdict["layouts"]["one"]["does_not_fit"] == {"batch": 2, "reason": "spills"}
        assert "skipped" in as_text(verdict)
