"""`inspect`, and `eval --against`."""

import json

import numpy as np
import pytest

import bitnet_jax
from bitnet_jax.cli import run as run_command
from bitnet_jax.formats.exporting.export import export
from bitnet_jax.system import console
from tests import reference
from tests.formats.models import bpe, random_model


@pytest.fixture
def report(capsys):
    def run(*words):
        assert run_command([*map(str, words), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def test_inspect_gives_the_size_and_where_a_model_runs(report, finished_run, tmp_path, capsys):
    run = report("inspect", finished_run.run_dir)
    assert (run["parameters"], run["bits_per_weight"], run["checkpoint"]) == (finished_run.parameters, 2, 12)
    assert run["stop_tokens"] == ["<|endoftext|>"] and run["runs_in"]["Ollama"].startswith("yes")
    path = export(random_model(width=64, scale_group=64), "gguf", tmp_path / "a.gguf")
    file = report("inspect", path)
    assert (file["disk_bytes"], file["bits_per_weight"]) == (path.stat().st_size, 2.25)
    assert "lacks this file's Q2_0" in file["runs_in"]["Ollama"]
    assert run_command(["inspect", "random:width=32,layers=1,heads=2,ffn=32,activation=relu2"]) == 0
    assert "no: llama.cpp would use SiLU" in capsys.readouterr().out


def test_against_gives_both_losses_their_kl_divergence_and_their_agreement(report, tmp_path):
    stored = random_model(spare_rows=3, context=256), random_model(weights="float", context=200)
    ours, theirs = (export(model, "hf", tmp_path / f"{number}") for number, model in enumerate(stored))
    (file := tmp_path / "a.txt").write_text(text := "A short text, in one window. " * 5)
    found = report("eval", ours, file, "--against", theirs, "--precision", "float32")
    ids = [256, *text.encode()]
    logits = [bitnet_jax.load(path, precision="float32").logits(ids[:-1]) for path in (ours, theirs)]
    q, p = (reference.log_softmax(each[:, :257]) for each in logits)
    losses = [-reference.log_softmax(each)[np.arange(len(text)), ids[1:]].mean() for each in logits]
    assert [found["loss"], found["against_loss"]] == pytest.approx(losses, rel=1e-4)
    assert found["kl_divergence"] == pytest.approx((np.exp(p) * (p - q)).sum(1).mean(), rel=1e-3)
    assert found["top_token_agreement"] == pytest.approx((p.argmax(1) == q.argmax(1)).mean(), abs=0.01)


def test_against_refuses_other_tokens_and_long_jobs_show_progress(held_out, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(console, "_FIRST_LOG_SECONDS", 0)
    first, second = export(random_model(bpe()), "hf", tmp_path / "a"), str(tmp_path / "b.gguf")
    assert run_command(["export", str(first), "--format", "gguf", "--output", second]) == 0
    assert run_command(["eval", second, str(held_out)]) == 0
    assert run_command(["eval", second, str(held_out), "--against", "random:width=32,layers=1,heads=2,ffn=32"]) == 2
    errors = capsys.readouterr().err
    assert all(text in errors for text in ("Writing: 1 of", "Checking: 1 of", "Scoring: ", "have different tokens"))
