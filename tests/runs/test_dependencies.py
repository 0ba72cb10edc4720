"""What a run depends on changes under it."""

import shutil

import numpy as np
import pytest

import bitnet_jax
from bitnet_jax import BitnetError, InputError
from bitnet_jax.data import streams
from bitnet_jax.training import feed
from tests.support import read_summary, sample_text, snapshot, train_until, untimed_rows

EXTENDED = "train.steps=24", "checkpoint.keep=1"


@pytest.fixture
def source(finished_run, tmp_path):
    return shutil.copytree(finished_run.run_dir, tmp_path / "source")


@pytest.mark.slow
def test_a_student_keeps_the_teacher_that_it_began_with(tiny, source, tmp_path, capsys):
    whole = bitnet_jax.train(tiny(f"distill.teacher={source}", name="whole"))
    train_until(2, tiny(f"distill.teacher={source}"))
    assert bitnet_jax.train(tiny(*EXTENDED, name="source")).best_step > 12
    moved = source.rename(tmp_path / "moved")

    other = bitnet_jax.export(moved, "hf-latent", tmp_path / "other")
    before = snapshot(tmp_path / "run")
    with pytest.raises(InputError, match="isn't the teacher that this run began with"):
        bitnet_jax.train(tiny(f"distill.teacher={other}"))
    with pytest.raises(InputError, match=r"distill\.teacher: .* -> None"):
        bitnet_jax.train(tiny())
    assert snapshot(tmp_path / "run") == before

    student = tiny(f"distill.teacher={moved}")
    assert bitnet_jax.train(student).weights_sha256 == whole.weights_sha256
    shutil.rmtree(moved)
    assert bitnet_jax.train(student).weights_sha256 == whole.weights_sha256
    assert "already finished" in capsys.readouterr().err


@pytest.mark.slow
def test_adapters_outlive_the_extension_of_their_base(tiny, source, tmp_path):
    adapting = f"model.init_from={source}", "lora.rank=2", "run.export=peft"
    whole = bitnet_jax.train(tiny(*adapting, name="whole"))
    expected = bitnet_jax.load(whole.run_dir).logits([1, 2, 3])
    train_until(2, tiny(*adapting))
    assert bitnet_jax.train(tiny(*EXTENDED, name="source")).best_step > 12
    assert bitnet_jax.train(tiny(*adapting)).weights_sha256 == whole.weights_sha256
    for name in ("whole", "whole/exports/peft"):
        np.testing.assert_array_equal(bitnet_jax.load(tmp_path / name).logits([1, 2, 3]), expected)

    (source / "checkpoints/12.keep").unlink()
    bitnet_jax.train(tiny(*EXTENDED, "train.steps=28", name="source"))
    assert not (source / "checkpoints/12").exists()


@pytest.mark.parametrize("step", [6, 12])
def test_a_run_whose_folder_is_renamed_stops_and_goes_on_from_there(finished_run, tiny, tmp_path, step):
    def rename(row):
        if row["step"] == step and "loss" in row:
            (tmp_path / "run").rename(tmp_path / "renamed")

    with pytest.raises(BitnetError, match="renamed"):
        bitnet_jax.train(tiny(), rename)
    assert not (tmp_path / "run").exists()
    result = bitnet_jax.train(tiny(name="renamed"))
    assert result.weights_sha256 == finished_run.weights_sha256
    assert untimed_rows(result.run_dir) == untimed_rows(finished_run.run_dir)


def test_a_finished_run_without_its_checkpoints_keeps_its_results(finished_run, tiny, source, capsys):
    shutil.rmtree(source / "checkpoints")
    before = snapshot(source)
    assert bitnet_jax.train(tiny(name="source")).weights_sha256 == finished_run.weights_sha256
    assert "no whole checkpoint left" in capsys.readouterr().err
    with pytest.raises(InputError, match="Starting over would overwrite its results"):
        bitnet_jax.train(tiny("train.steps=16", name="source"))
    assert snapshot(source) == before


def test_a_finished_run_whose_optimizer_state_is_damaged_still_loads(finished_run, tiny, source):
    for trainer in source.glob("checkpoints/*/trainer"):
        shutil.rmtree(trainer)
    assert bitnet_jax.train(tiny(name="source")).weights_sha256 == finished_run.weights_sha256
    np.testing.assert_array_equal(*(bitnet_jax.load(each).logits([1]) for each in (source, finished_run.run_dir)))


def test_an_edited_export_stops_an_extension_before_its_first_step(tiny, source):
    bitnet_jax.train(tiny("run.export=hf", name="source"))
    (source / "exports/hf/README.md").write_text("My own card.")
    before = snapshot(source)
    with pytest.raises(InputError, match=r"README\.md, which has changed"):
        bitnet_jax.train(tiny("run.export=hf", "train.steps=16", name="source"), pytest.fail)
    assert snapshot(source) == before


def test_an_edit_to_a_runs_config_never_changes_its_model(source):
    file = source / "config.yaml"
    file.write_text(file.read_text().replace("rope_base: 10000", "rope_base: 500"))
    with pytest.raises(InputError, match=r"model\.rope_base was 10000"):
        bitnet_jax.load(source)


@pytest.mark.slow
def test_damage_to_a_large_token_cache_saves_the_run_and_is_mended(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "CHECKED_AT_ONCE_TOKENS", 0)
    (tmp_path / "long.txt").write_text(sample_text(seed=2, lines=25_000))
    settings = f"data.train={tmp_path / 'long.txt'}", f"data.cache_dir={tmp_path / 'cache'}", "checkpoint.every_steps=0"
    settings += "data.validation_fraction=0.001", "eval.every=0", f"train.steps={4 * feed.PREFETCH_DEPTH}"
    whole = bitnet_jax.train(tiny(*settings, name="whole"))
    [chunk] = (tmp_path / "cache").glob("**/train-0/c/0")

    def damage(row):
        with chunk.open("rb+") as file:
            file.write(b"\xff" * chunk.stat().st_size)

    with pytest.raises(BitnetError, match=r"token cache .* is damaged"):
        bitnet_jax.train(tiny(*settings), damage)
    [saved] = (tmp_path / "run/checkpoints").iterdir()
    assert 2 < int(saved.name) < whole.step
    bitnet_jax.train(tiny(*settings))
    assert read_summary(tmp_path / "run") == read_summary(whole.run_dir)
    assert untimed_rows(tmp_path / "run") == untimed_rows(whole.run_dir)
