"""What commit 3888c20 stored opens whole. stored-2.tar.xz holds a sample of each kind, made by record.py."""

import hashlib
import json
from pathlib import Path

import pytest

import bitnet_jax
from bitnet_jax.runs.folder import RunFolder
from bitnet_jax.system.storage import Location
from tests.released import programs
from tests.support import read_rows, snapshot


@pytest.fixture
def suffix():
    return "-2"


@pytest.mark.parametrize("name", programs.LATER_MODELS)
def test_a_model_gives_the_released_logits_and_score(same_as_released, name):
    same_as_released(programs.outputs_of, name, tolerance=programs.RUN_TOLERANCE)


@pytest.mark.slow
@pytest.mark.parametrize("name", programs.LATER_RUNS)
def test_an_interrupted_run_goes_on_from_its_users_config_with_its_caches(same_as_released, stored, name):
    # A layer store is named after its base's stamp and its absolute path, so this copy needs a new name.
    key = ascii((json.loads(Path("dpo-lora/run.json").read_text())["base"]["stamp"], [str(stored / "store")]))
    [folder] = (stored / "store").iterdir()
    folder.rename(folder.with_name(f"layers-{hashlib.sha256(key.encode()).hexdigest()[:16]}"))
    rows, kept = read_rows(name), [*Path("cache").glob("*/*/ids-*"), *Path("store").iterdir()]
    references = snapshot(name).get(Path(name, "reference.npz"))
    same_as_released(programs.resumed, name, tolerance=programs.RUN_TOLERANCE)
    assert read_rows(name)[: len(rows)] == rows  # The timings show that these steps weren't trained again.
    assert {*Path("cache").glob("*/*/ids-*"), *Path("store").iterdir()} == {*kept} and len(kept) > 4
    assert snapshot(name).get(Path(name, "reference.npz")) == references


@pytest.mark.slow
def test_a_half_done_conversion_goes_on(same_as_released, capsys):
    same_as_released(programs.converted, tolerance=programs.RUN_TOLERANCE)
    assert "kept from before" in capsys.readouterr().err


@pytest.mark.slow
def test_an_unfinished_ablation_of_a_tune_keeps_its_learning_rate(same_as_released):
    same_as_released(programs.later_ablation, tolerance=programs.RUN_TOLERANCE)
    assert bitnet_jax.load_config("ablation/tuned/seed-1/config.yaml").optimizer.lr == 3e-3


def test_a_runs_form_of_data_follows_from_its_objective(stored):
    forms = [RunFolder(Location.of(name)).read_record().data_form for name in ("chat", "dpo", "grpo")]
    assert forms == ["text", "pairs", "prompts"]
