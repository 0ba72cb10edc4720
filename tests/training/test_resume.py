import shutil

import pytest

import bitnet_jax
from bitnet_jax import InputError
from tests.support import (
    finish,
    has_rows,
    interrupt_at,
    launch,
    read_summary,
    sample_text,
    snapshot,
    tiny_overrides,
    untimed_rows,
    wait_until,
)


@pytest.fixture
def copied(finished_run, tmp_path):
    return shutil.copytree(finished_run.run_dir, tmp_path / "run")


@pytest.mark.core
@pytest.mark.slow
def test_interrupts_change_nothing(tiny):
    settings = "model.dropout=0.1", "train.precision=float16", "train.log_every=3", "eval.patience=9"
    whole = bitnet_jax.train(tiny(*settings, name="whole"))
    for step in (3, 6, 9):
        with pytest.raises(KeyboardInterrupt):
            bitnet_jax.train(tiny(*settings), interrupt_at(step))
        summary = read_summary(tiny().run.dir)
        assert summary["status"] == "interrupted" and step <= summary["checkpoint_step"] == summary["step"] < 12
    pieced = bitnet_jax.train(tiny(*settings))
    assert read_summary(pieced.run_dir) == read_summary(whole.run_dir)
    assert untimed_rows(pieced.run_dir) == untimed_rows(whole.run_dir)


@pytest.mark.slow
def test_sigterm_saves_and_a_live_run_is_locked(tiny, text_file, tmp_path):
    endless = "train.steps=1000000", "checkpoint.every_steps=0", "eval.every=0"
    process = launch([*tiny_overrides(text_file, tmp_path / "run"), *endless])
    try:
        wait_until(lambda: has_rows(tmp_path / "run", 3), process)
        with pytest.raises(InputError, match="locked"):
            bitnet_jax.train(tiny(*endless))
    finally:
        process.terminate()
    assert "Run the same command to go on" in finish(process, 143)
    summary = read_summary(tmp_path / "run")
    assert summary["status"] == "interrupted" and summary["checkpoint_step"] == summary["step"] >= 6


@pytest.mark.core
def test_a_finished_run_says_so_and_stays_as_it_is(finished_run, copied, tiny, capsys):
    before = snapshot(copied)
    assert bitnet_jax.train(tiny()).weights_sha256 == finished_run.weights_sha256
    assert "already finished" in capsys.readouterr().err
    assert snapshot(copied) == before


@pytest.mark.parametrize(
    ("override", "difference"),
    [
        ("model.layers=3", "model.layers: 2 -> 3"),
        ("tokenizer.kind=char", "tokenizer.kind: 'byte' -> 'char'"),
        ("optimizer.lr=0.5", "optimizer.lr: 0.003 -> 0.5"),
        ("run.seed=1", "run.seed: 0 -> 1"),
        ("data.validation_fraction=0.2", "data.validation_fraction: 0.05 -> 0.2"),
        ("train.steps=5", "already at step 12"),
    ],
)
def test_another_run_is_refused_with_the_difference(copied, tiny, override, difference):
    before = snapshot(copied)
    with pytest.raises(InputError, match=difference):
        bitnet_jax.train(tiny("train.steps=20", override))
    assert snapshot(copied) == before


def test_an_edited_corpus_is_refused_and_a_moved_one_is_taken(copied, tiny, tmp_path, text_file):
    moved = tmp_path / "moved.txt"
    moved.write_text(sample_text(seed=1))
    with pytest.raises(InputError, match="other data"):
        bitnet_jax.train(tiny(f"data.train={moved}", "train.steps=14"))
    shutil.copy(text_file, moved)
    assert bitnet_jax.train(tiny(f"data.train={moved}", "train.steps=14")).step == 14


@pytest.mark.slow
def test_more_steps_extend_a_run_on_another_mesh(copied, tiny, capsys):
    before = untimed_rows(copied)
    result = bitnet_jax.train(tiny("train.steps=20", "train.log_every=4", "checkpoint.keep=1", "mesh.fsdp=2"))
    assert (result.status, result.step) == ("completed", 20)
    assert "learning rate at step 12 jumps" in capsys.readouterr().err
    rows = untimed_rows(copied)
    assert rows[: len(before)] == before
    assert [row["step"] for row in rows[len(before) :]] == [16, 16, 20, 20]


def test_a_folder_that_is_not_a_run_is_left_alone(tiny, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/config.yaml").write_text("mine")
    with pytest.raises(InputError, match="not a run folder"):
        bitnet_jax.train(tiny())
    assert snapshot(tmp_path / "run") == {tmp_path / "run/config.yaml": b"mine"}


@pytest.mark.parametrize("name", ["a b [1] *é", "{x}#?%20"])
@pytest.mark.slow
def test_a_run_moves_to_any_name_and_outlives_its_corpus(tiny, text_file, tmp_path, name):
    corpus = shutil.copy(text_file, tmp_path / "corpus.txt")
    result = bitnet_jax.train(tiny(f"data.train={corpus}", f"data.cache_dir={tmp_path}/cache", name=f"old {name}"))
    expected = bitnet_jax.load(result.run_dir).logits([5, 6])
    result.run_dir.rename(tmp_path / name)
    corpus.unlink()
    shutil.rmtree(tmp_path / "cache")
    assert (bitnet_jax.load(tmp_path / name).logits([5, 6]) == expected).all()
    assert bitnet_jax.train(tiny("train.steps=13", name=name)).step == 13
