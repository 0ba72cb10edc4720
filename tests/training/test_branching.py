import dataclasses
import json
import re
import shutil

import numpy as np
import pytest

import bitnet_jax
from bitnet_jax import InputError
from bitnet_jax.data import preparation
from bitnet_jax.runs.manifest import CheckpointFolder
from bitnet_jax.system.storage import Location
from bitnet_jax.training.feed import Feed
from tests.reporting.made_up import Page
from tests.support import read_rows, sample_text, snapshot, tiny_overrides, train_until, untimed_rows


@pytest.fixture
def parent(finished_run, tmp_path):
    """It has the checkpoints 8 and 12."""
    return shutil.copytree(finished_run.run_dir, tmp_path / "par@ent")


@pytest.fixture
def branch(tiny, parent):
    return lambda *overrides, step=8, name="run": tiny(f"run.branch_from={parent}@{step}", *overrides, name=name)


def kept_steps(run_dir):
    return sorted(CheckpointFolder(Location.of(run_dir) / "checkpoints").steps())


@pytest.mark.draws
def test_with_unchanged_settings_it_ends_as_its_parent_did(finished_run, parent, text_file, tmp_path):
    """The preset's shape, tokenizer, optimizer and batch size all differ from the parent's, and give way."""
    inherited = ("model.", "tokenizer.", "optimizer.", "train.batch_size")
    overrides = [text for text in tiny_overrides(text_file, tmp_path / "run") if not text.startswith(inherited)]
    before = snapshot(parent)
    result = bitnet_jax.train(bitnet_jax.load_config("quickstart", [*overrides, f"run.branch_from={parent}@8"]))
    assert (result.weights_sha256, result.tokens_seen) == (finished_run.weights_sha256, finished_run.tokens_seen)
    assert untimed_rows(result.run_dir) == [row for row in untimed_rows(parent) if row["step"] > 8]
    assert snapshot(parent) == before
    page = Page((result.run_dir / "report.html").read_text(encoding="utf-8"))
    assert any(f"a branch from {parent}@8" in text for text in page.texts)
    first, last = (x for x, _ in page.lines("Learning rate")[0])
    assert last - first == pytest.approx(
        0.83 * 4.4 * 72 / 1.02 / 2, abs=0.2
    )  # Steps 10 and 12 are half of an axis from 8 to 12.


@pytest.mark.slow
def test_a_cooldown_from_a_kept_step_is_the_run_that_had_that_schedule_all_along(tiny, tmp_path, capsys):
    shared = ["optimizer.warmup_steps=2", "model.dropout=0.1"]
    stable = tiny(
        *shared, "optimizer.schedule=constant", "checkpoint.keep_steps=[5,99]", "train.steps=16", name="stable"
    )
    bitnet_jax.train(stable)
    assert kept_steps(stable.run.dir) == [5, 12, 16] and "before [99]" in capsys.readouterr().err
    cooldown = [*shared, "optimizer.schedule=wsd", "optimizer.decay_fraction=0.5", "train.steps=10"]
    whole = bitnet_jax.train(tiny(*cooldown, name="whole"))

    config = tiny(*cooldown, f"run.branch_from={stable.run.dir}@5")
    train_until(6, config)
    shutil.rmtree(stable.run.dir)
    assert bitnet_jax.train(config).weights_sha256 == whole.weights_sha256 and "jumps" not in capsys.readouterr().err
    assert untimed_rows(config.run.dir) == [row for row in untimed_rows(whole.run_dir) if row["step"] > 5]
    assert bitnet_jax.train(bitnet_jax.load_config(tmp_path / "run/config.yaml")).best_step == 10
    with pytest.raises(InputError, match=r"(?s)other settings.*run.branch_from"):
        bitnet_jax.train(tiny(*cooldown, f"run.branch_from={whole.run_dir}@8"))


@pytest.mark.slow
def test_new_text_is_read_from_its_start_with_the_parents_tokenizer(tiny, tmp_path, monkeypatch):
    bpe, text = ["tokenizer.kind=bpe", "tokenizer.vocab_size=270"], tmp_path / "new.txt"
    parent = bitnet_jax.train(tiny(*bpe, "train.steps=3", name="parent")).run_dir
    text.write_text(sample_text(seed=5, lines=24).upper(), encoding="utf-8")
    settings = [*bpe, f"data.train={text}", "data.validation_fraction=0", "train.epochs=1", "checkpoint.keep_steps=6"]
    seen, take = [], Feed.take
    monkeypatch.setattr(Feed, "take", lambda *given: seen.append(take(*given)) or seen[-1])

    config = tiny(*settings, f"run.branch_from={parent}@3")
    result = bitnet_jax.train(config)
    tokenizer = bitnet_jax.load(parent).tokenizer
    assert bitnet_jax.load(result.run_dir).tokenizer.fingerprint == tokenizer.fingerprint
    (stream,) = preparation.prepare(config.data, config.tokenizer, tokenizer).train.values()
    ring, count = np.resize(stream.read(0, len(stream)), len(stream) + 17), -(-len(stream) // 16)
    rows = np.concatenate([np.asarray(batch.tokens)[0] for batch, _ in seen])
    assert sorted(rows[:count].tolist()) == sorted(ring[16 * index :][:17].tolist() for index in range(count))
    assert result.step == 3 + -(-count // 4) > 6

    again = bitnet_jax.train(tiny(*settings, f"run.branch_from={result.run_dir}@6", name="grandchild"))
    assert again.weights_sha256 == result.weights_sha256


def test_a_copy_that_was_cut_short_is_made_again(branch, finished_run, parent, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:  # As kill -9 would leave it.
        patch.setattr(CheckpointFolder, "discard_unfinished", lambda _: None)
        patch.setattr(CheckpointFolder, "verify", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            bitnet_jax.train(branch())
    other = shutil.copytree(tmp_path / "run", tmp_path / "other")
    assert bitnet_jax.train(branch()).weights_sha256 == finished_run.weights_sha256

    checkpoints = CheckpointFolder(Location.of(parent / "checkpoints"))
    (parent / "checkpoints/8/more").write_text("of another run")
    checkpoints.seal(8, checkpoints.progress(8))
    with pytest.raises(InputError, match="isn't the checkpoint that this branch began with"):
        bitnet_jax.train(branch(name=other.name))


def test_a_checkpoint_that_is_damaged_or_pruned_meanwhile_is_never_used(branch, parent, tmp_path, monkeypatch):
    largest = max(
        filter(lambda path: path.is_file(), parent.glob("checkpoints/8/**/*")), key=lambda p: p.stat().st_size
    )
    largest.write_bytes(largest.read_bytes()[::-1])
    with pytest.raises(InputError, match=r"8 is damaged .* are at 12\."):
        bitnet_jax.train(branch())
    monkeypatch.setattr(Location, "copy_from", lambda *_: shutil.rmtree(parent / "checkpoints/8"))
    with pytest.raises(InputError, match="no checkpoint at step 8"):
        bitnet_jax.train(branch())
    assert not any((tmp_path / "run/checkpoints").iterdir())


@pytest.mark.slow
def test_a_jump_in_the_rate_is_announced_with_the_settings_of_a_cooldown(branch, capsys):
    result = bitnet_jax.train(branch("optimizer.lr=1e-4", "train.steps=16", "run.seed=3", step=12))
    assert re.search(r"jumps from 6e-05 .* optimizer.decay_fraction=0.25\.\n", capsys.readouterr().err)
    assert read_rows(result.run_dir)[0]["step"] == 14 and result.best_step == 16


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("run.branch_from={}@4", r"no checkpoint at step 4. Its checkpoints are at 8, 12.*keep_steps=\[4\]"),
        ("run.branch_from={}", "names no step. Its checkpoints are at 8, 12"),
        ("run.branch_from={}@last", "names no step. Its checkpoints are at 8, 12"),
        ("run.branch_from={}/tokenizer@8", "not a run folder.*model.init_from"),
        ("run.dir={}", "folder of its own"),
        ("run.dir={}/cooldown", "folder of its own"),
        ("train.steps=4", "set train.steps=12"),
        ("train.epochs=0.001", "would end at step 1"),
        ("model.width=64 optimizer.name=muon", r"model.width: 32 -> 64\s+optimizer.name: 'adamw' -> 'muon'"),
        ("train.batch_size=8 tokenizer.kind=char lora.rank=2", "tokenizer.kind.*train.batch_size.*lora.rank"),
        ("train.accumulate=3", "must divide train.batch_size"),
        ("checkpoint.keep_steps=[0]", "counts from 1"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(branch, parent, tmp_path, overrides, message):
    before = snapshot(tmp_path)
    with pytest.raises(InputError, match=f"(?s){message}"):
        bitnet_jax.train(branch(*overrides.format(parent).split()))
    assert snapshot(tmp_path) == before


def test_a_config_that_is_built_in_python_branches_too(tiny, parent, finished_run):
    config = tiny()
    config = dataclasses.replace(config, run=dataclasses.replace(config.run, branch_from=f"{parent}@8"))
    assert bitnet_jax.train(config).weights_sha256 == finished_run.weights_sha256
    assert json.loads((parent.parent / "run/run.json").read_text())["branch"]["parent"] == str(parent)


@pytest.mark.slow
def test_adapters_branch_on_the_same_base(tiny, parent, text_file, tmp_path):
    first = bitnet_jax.train(tiny(f"model.init_from={parent}", "lora.rank=2", name="adapters"))
    config = tiny(f"run.branch_from={first.run_dir}@8", "streaming.tier=host", "run.export=peft")
    assert bitnet_jax.train(config).weights_sha256 == first.weights_sha256
    shutil.rmtree(first.run_dir)
    assert bitnet_jax.load(tmp_path / "run/exports/peft").generate("the", 2, stop_at_eos=False)
