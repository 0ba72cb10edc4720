"""What release 0.1.0 stored opens whole. stored.tar.xz holds a sample of each kind."""

import dataclasses
import hashlib
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import bitnet_jax
from bitnet_jax.config import dump_config, flatten, override, parse_config
from bitnet_jax.config.loading import as_begun
from bitnet_jax.data.preparation import prepare
from bitnet_jax.formats.opening import open_model
from bitnet_jax.lora.identity import read_base
from bitnet_jax.migrations.configs import stamped_text
from experiments.probe.records import ProbeFolder
from tests.released import internals, programs
from tests.support import ROOT, read_rows, snapshot


def cases(names, core, others=()):
    return [pytest.param(name, marks=pytest.mark.core if name in core else others) for name in names]


@pytest.mark.parametrize("name", cases(programs.MODELS, core=["muon", "exports/hf"]))
def test_a_model_gives_the_released_logits_and_score(same_as_released, name):
    same_as_released(programs.outputs_of, name, tolerance=programs.RUN_TOLERANCE)


def test_a_stored_model_gives_its_tensors_and_tokenizer(same_as_released):
    same_as_released(internals.stored_tensors, tolerance=1e-6)


@pytest.mark.parametrize("name", ["hf", "hf-latent", "q4.gguf"])
def test_an_export_holds_its_runs_shape_codes_and_gains(stored, name):
    run, export = open_model("muon"), open_model(f"exports/{name}")
    for key in ("width", "layers", "heads", "kv_head_count", "ffn", "context", "rope_base", "norm_eps", "activation"):
        assert getattr(export.config, key) == pytest.approx(getattr(run.config, key)), key
    for layer in range(run.config.layers):
        for matrix in ("query", "key", "value", "output", "gate", "up", "down"):
            np.testing.assert_array_equal(*(model.projection(layer, matrix).ternary.codes for model in (export, run)))
        for norm in ("attention_norm", "attention_sub_norm", "ffn_norm", "ffn_sub_norm"):
            np.testing.assert_array_equal(export.gain(layer, norm), run.gain(layer, norm))


@pytest.mark.parametrize("name", cases(programs.RUNS, core=["muon"], others=pytest.mark.slow))
def test_an_interrupted_run_goes_on_as_the_release_did(same_as_released, name):
    shutil.rmtree("cache")
    before = read_rows(name)
    same_as_released(programs.resumed, name, tolerance=programs.RUN_TOLERANCE)
    # The timings show that these steps weren't trained again.
    assert read_rows(name)[: len(before)] == before


@pytest.mark.parametrize("name", programs.RUNS[:2])
def test_a_config_file_still_means_what_its_run_recorded(stored, name):
    written = bitnet_jax.load_config(f"configs/{name}.yaml", [f"run.dir={name}"])
    assert flatten(written) | {
        "data.holdout": "legacy",
        "data.packing": "legacy",
        "data.long_records": "drop",
    } == flatten(bitnet_jax.load_config(f"{name}/config.yaml"))


def test_a_run_from_before_whole_records_keeps_its_packing_whatever_its_users_config_says(stored):
    """Version 2 wrote every key of today's `data` but two."""
    written = bitnet_jax.load_config("configs/adamw.yaml", ["run.dir=adamw"])
    without_key = dump_config(written).replace("  packing: whole\n  long_records: keep\n", "")
    assert "packing" not in without_key and parse_config(without_key, "today's").data.packing == "whole"
    second = parse_config(re.sub(r"format_version: \d+", "format_version: 2", without_key), "version 2")
    first = bitnet_jax.load_config("adamw/config.yaml")
    for saved, holdout in ((second, "spread"), (first, "legacy")):
        kept = dataclasses.replace(written.data, holdout=holdout, packing="legacy", long_records="drop")
        assert as_begun(written, saved).data == kept


def test_an_ablation_from_before_whole_records_keeps_its_packing(stored, monkeypatch):
    """Or its remaining runs couldn't be compared with its finished ones."""

    def stop(_, trials):
        raise LookupError({(trial.config.data.holdout, trial.config.data.packing) for trial in trials})

    marker = Path("ablation/ablation.json")
    marker.write_text(json.dumps(json.loads(marker.read_text()) | {"legacy_split": False}))
    monkeypatch.setattr("bitnet_jax.ablation.running._check", stop)
    with pytest.raises(LookupError) as raised:
        bitnet_jax.ablate(programs.ABLATION)
    assert raised.value.args == ({("spread", "legacy")},)


@pytest.mark.slow
def test_a_run_keeps_its_split_and_stays_a_base_when_its_users_config_extends_it(stored):
    before, data = bitnet_jax.load("lora").logits(programs.IDS), json.loads(Path("muon/run.json").read_text())["data"]
    config = bitnet_jax.load_config("configs/muon.yaml", ["run.dir=muon", "train.steps=40", "checkpoint.keep=1"])
    assert config.data.holdout == "spread" and bitnet_jax.train(config).step == 40
    assert json.loads(Path("muon/run.json").read_text())["data"] == data
    np.testing.assert_array_equal(bitnet_jax.load("lora").logits(programs.IDS), before)


@pytest.mark.core
@pytest.mark.parametrize("name", programs.RUNS[:2])
def test_the_token_cache_is_used_as_it_is(stored, name):
    config, before = bitnet_jax.load_config(f"{name}/config.yaml"), snapshot(stored / "cache")
    corpus = prepare(config.data, config.tokenizer)
    assert (
        corpus.folder.resolve().is_relative_to(stored / "cache")
        and snapshot(stored / "cache").items() >= before.items()
    )
    assert {path.name for path in snapshot(stored / "cache").keys() - before.keys()} == {
        "checksums",
        "in-use",
        "overlap.json",
    }
    ids = np.concatenate([stream.read(0, len(stream)) for stream in corpus.train.values()])
    assert len(ids) == corpus.train_tokens and corpus.validation_overlap.keys() == corpus.validation.keys()
    assert corpus.fingerprint == json.loads(Path(name, "run.json").read_text())["data"]


def test_a_new_run_uses_a_released_cache_only_if_its_ids_would_be_the_same(stored):
    released = set(Path("cache").resolve().glob("*/*/ids-*"))
    for name, overrides, is_same in (
        ("adamw", ["data.packing=legacy"], True),
        ("adamw", [], False),  # It has a prompt_key.
        ("muon", ["data.holdout=legacy"], True),
        ("muon", [], False),
    ):
        config = bitnet_jax.load_config(f"configs/{name}.yaml", overrides)
        assert (prepare(config.data, config.tokenizer).folder in released) == is_same


def test_a_damaged_released_cache_is_built_again(stored):
    for chunk in Path("cache").glob("**/train-0/c/0"):
        chunk.write_bytes(bytes(100) + chunk.read_bytes()[100:])
    config = bitnet_jax.load_config("muon/config.yaml")
    [stream, *_] = prepare(config.data, config.tokenizer).train.values()
    assert hashlib.sha256(stream.read()).hexdigest() == stream.sha256


@pytest.mark.slow
def test_the_layer_store_is_used_as_it_is(same_as_released, stored):
    # The release names a store after its base's stamp and its absolute path, so this copy needs a new name.
    key = ascii((json.loads(Path("lora/run.json").read_text())["base"]["stamp"], [str(stored / "store")]))
    [folder] = (stored / "store").iterdir()
    folder.rename(folder.with_name(f"layers-{hashlib.sha256(key.encode()).hexdigest()[:16]}"))
    before = {path: path.stat().st_mtime_ns for path in Path("store").glob("*/layer-*")}
    same_as_released(internals.lora_passes, "disk", tolerance=programs.MODULE_TOLERANCE)
    assert before and {path: path.stat().st_mtime_ns for path in Path("store").glob("*/layer-*")} == before


@pytest.mark.draws
def test_a_report_draws_released_runs(stored):
    bitnet_jax.write_report(programs.RUNS, "all.html")
    page = Path("all.html").read_text(encoding="utf-8")
    assert "<svg" in page and all(name in page for name in programs.RUNS)


def test_a_finished_ablation_gives_its_table_and_trains_nothing(same_as_released, stored):
    before = {path: path.read_bytes() for path in Path("ablation").rglob("metrics.jsonl")}
    same_as_released(programs.ablation_table, tolerance=1e-9)
    assert len(before) == 4 and {path: path.read_bytes() for path in Path("ablation").rglob("metrics.jsonl")} == before


def test_an_ablations_notes_still_belong_to_their_trials(stored):
    """Or a run that was out of memory would be tried again."""
    note = Path("ablation/ternary/seed-0.json")
    note.write_text(json.dumps(json.loads(note.read_text()) | {"failure": "out_of_memory"}))
    shutil.rmtree("ablation/ternary/seed-0")
    assert bitnet_jax.ablate(programs.ABLATION).arms["ternary"].runs[0].status == "out_of_memory"


def test_a_probes_rule_is_the_same_as_todays_config_writes_it(stored):
    folder = ProbeFolder(stored / "probe")
    rule, digest = folder.read_rule()
    [layout] = rule["layouts"].values()
    config = override(parse_config(layout["config"], "rule"), ["data.holdout=spread"])
    layout["config"] = dump_config(config)
    assert folder.fix_rule(rule) == digest
    layout["config"] = dump_config(override(config, ["model.layers=2"]))
    with pytest.raises(bitnet_jax.InputError, match="other layouts"):
        folder.fix_rule(rule)


def test_a_probe_gives_its_verdict_from_its_files(stored):
    verdict = json.loads(Path("probe/verdict.json").read_text())
    Path("probe/verdict.json").unlink()
    command = [sys.executable, "-m", "experiments.probe", "--summarize", stored / "probe", "--json"]
    current = json.loads(subprocess.run(command, cwd=ROOT, capture_output=True, check=True).stdout)
    del verdict["format_version"]
    assert verdict["valid"] and {key: current[key] for key in verdict} == verdict


def test_a_base_keeps_the_stamp_that_names_its_layer_store_and_its_fingerprints(stored):
    recorded = json.loads(Path("lora/run.json").read_text())["base"]
    base = open_model(recorded["origin"])
    assert base.stamp == recorded["stamp"] and read_base(base).fingerprints[-1] == recorded["fingerprints"][-1]
    plain, grouped = (stamped_text(dataclasses.replace(base.config, scale_group=size), 0) for size in (None, 16))
    assert grouped == plain.replace("), 0)", ", scale_group=16), 0)")
