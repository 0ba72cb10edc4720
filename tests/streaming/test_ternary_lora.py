"""`lora.ternary`: the merged model is ternary, and is the trained one exactly."""

# ruff: noqa: F811  (imported fixtures)

import hashlib
import json

import jax
import numpy as np
import pytest

import bitnet_jax
from bitnet_jax import InputError, cli
from bitnet_jax.backends.packed import pack
from bitnet_jax.core.quant import Quantized
from bitnet_jax.formats.opening import open_model
from bitnet_jax.lora import ternary
from tests.formats.models import random_model
from tests.streaming.test_lora import configure, losses, records, trained  # noqa: F401
from tests.support import read_rows
from tests.training.test_resume import interrupt_at

TERNARY = "lora.ternary=true"


def drawn(scale_shape, inputs=32, outputs=40, rank=3, size=0.05):
    rng = np.random.default_rng(0)
    base = Quantized(rng.integers(-1, 2, (inputs, outputs), np.int8), np.float32(rng.uniform(1, 2, scale_shape)))
    return base, [np.float32(rng.normal(0, size, shape)) for shape in ((inputs, rank), (rank, outputs), scale_shape)]


@pytest.mark.parametrize("scale_shape", [(1, 1), (1, 40), (2, 40)])
def test_empty_adapters_change_nothing_and_a_packed_base_gives_the_same(scale_shape):
    base, (a, b, change) = drawn(scale_shape, size=0.2)
    jax.tree.map(np.testing.assert_array_equal, ternary.adapted("up", 2.0, 3, base, (a, 0 * b, 0 * change))[0], base)
    found, packed = (ternary.adapted("up", 2.0, 3, each, (a, b, change))[0] for each in (base, pack(base)))
    jax.tree.map(np.testing.assert_array_equal, found, packed)
    assert set(np.unique(found.codes)) == {-1, 0, 1} and (found.codes != base.codes).any()
    np.testing.assert_allclose(found.scale, base.scale * (1 + change), rtol=1e-6)


@pytest.mark.parametrize("steps", [-0.3, 0.01, 0.6])
def test_a_zero_moves_by_the_adapters_change_on_average(steps):
    base = Quantized(np.zeros((256, 1024), np.int8), np.ones((1, 1), np.float32))
    adapter = np.ones((256, 1), "f4"), np.full((1, 1024), steps / 2 / 16, "f4"), np.zeros((1, 1), "f4")
    codes = [
        ternary.adapted(name, 2.0, layer, base, adapter)[0].codes for name, layer in (("up", 0), ("up", 1), ("key", 0))
    ]
    assert np.mean(codes) == pytest.approx(steps, rel=0.05)
    assert abs(np.corrcoef(np.reshape(codes, (3, -1))) - np.eye(3)).max() < 0.01


def test_stored_adapters_keep_their_meaning():
    base, adapter = drawn((1, 1), size=0.2)
    codes = ternary.adapted("down", 2.0, 1, base, adapter)[0].codes
    assert hashlib.sha256(np.asarray(codes).tobytes()).hexdigest()[:16] == "54f537ffa0e460d4"


def test_the_gradient_passes_straight_through_to_the_factors_and_by_the_codes_to_the_scales():
    base, (a, b, change) = drawn((2, 40))
    d_weights = np.float32(np.random.default_rng(1).normal(size=(32, 40)))
    rounded, _ = ternary.adapted("up", 2.0, 0, base, (a, b, change))
    found = jax.grad(lambda own: (ternary.adapted("up", 2.0, 0, base, own)[1] * d_weights).sum())((a, b, change))
    d_steps = d_weights * np.repeat(rounded.scale, 16, 0) * 2 * 32**0.5
    wanted = d_steps @ b.T, a.T @ d_steps, (d_weights * rounded.codes).reshape(2, 16, 40).sum(1) * base.scale
    for ours, theirs in zip(found, wanted, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4)


def test_experts_are_adapted_each_on_its_own():
    base, adapter = jax.tree.map(lambda each: np.stack([each] * 2), drawn((1, 1), size=0.2))
    codes = ternary.adapted("up", 2.0, 0, base, adapter)[0].codes
    np.testing.assert_array_equal(codes[0], ternary.adapted("up", 2.0, 0, *drawn((1, 1), size=0.2))[0].codes)
    assert (codes[0] != codes[1]).any()


@pytest.fixture(scope="module")
def tuned(configure, trained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ternary")
    base = bitnet_jax.export(trained, "gguf", folder / "base.gguf", embedding_type="F32")
    return bitnet_jax.train(configure(base, folder / "run", TERNARY, "train.steps=30", "run.export=hf"))


@pytest.mark.slow
def test_the_export_is_ternary_as_small_as_its_base_and_scores_what_the_run_did(configure, tuned, tmp_path):
    base = tuned.run_dir.parent / "base.gguf"
    merged = bitnet_jax.export(tuned.run_dir, "gguf", tmp_path / "base.gguf", merge=True, embedding_type="F32")
    assert merged.stat().st_size == pytest.approx(base.stat().st_size, abs=512)
    codes = [open_model(each).projection(0, "up").ternary.codes for each in (merged, tuned.run_dir, base)]
    assert (codes[0] == codes[1]).all() and (codes[0] != codes[2]).any()
    assert tuned.val_loss < read_rows(tuned.run_dir)[0]["val_loss"] - 0.1
    # Step 0 of a further tune scores its source through the same code.
    for number, source in enumerate((tuned.run_dir, tuned.run_dir / "exports/hf")):
        further = bitnet_jax.train(configure(source, tmp_path / str(number), TERNARY, "train.steps=2"))
        assert read_rows(further.run_dir)[0]["val_loss"] == pytest.approx(tuned.best_val_loss, abs=1e-5)
        assert bitnet_jax.load(further.run_dir, "last").config.weights == "ternary"


@pytest.mark.slow
def test_streamed_and_resumed_it_is_the_same_run(configure, tuned, tmp_path):
    settings = TERNARY, "train.steps=30", "streaming.tier=disk"
    config = configure(tuned.run_dir.parent / "base.gguf", tmp_path / "run", *settings)
    with pytest.raises(KeyboardInterrupt):
        bitnet_jax.train(config, interrupt_at(4))
    assert losses(bitnet_jax.train(config).run_dir) == losses(tuned.run_dir)
    whole, streamed = (bitnet_jax.load(tuned.run_dir, precision="float32", stream=each) for each in (False, True))
    np.testing.assert_allclose(streamed.logits([5, 6, 7]), whole.logits([5, 6, 7]), atol=1e-4)


@pytest.mark.slow
def test_what_would_lose_the_tune_or_its_base_is_refused(tuned, tmp_path, capsys):
    for format in ("peft", "gguf-adapter"):
        with pytest.raises(InputError, match="Export the whole model"):
            bitnet_jax.export(tuned.run_dir, format, tmp_path / "out")
    with pytest.raises(InputError, match="holds the adapters' base"):
        bitnet_jax.export(tuned.run_dir, "gguf", tuned.run_dir.parent / "base.gguf")
    assert cli.run(["inspect", str(tuned.run_dir), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["adapters"]["ternary"]


@pytest.mark.slow
def test_by_default_a_float_projection_is_left_as_it_is_also_after_a_resume(configure, tmp_path):
    source = bitnet_jax.export(random_model(float_projections=("value",)), "hf", tmp_path / "base")
    config = configure(source, tmp_path / "run", TERNARY, "model.context=16")
    for _ in range(2):
        tuned = open_model(bitnet_jax.train(config).run_dir, "last")
    base = open_model(source)
    np.testing.assert_array_equal(*(each.projection(1, "value").latent for each in (tuned, base)))
    assert (tuned.projection(1, "key").ternary.codes != base.projection(1, "key").ternary.codes).any()


@pytest.mark.parametrize(
    ("base", "settings", "message"),
    [
        ({"weights": "float"}, "", "needs a ternary base. Make one"),
        ({"float_projections": ("value",)}, "lora.targets=[query,value]", r"lora\.targets=\[query\]"),
        ({}, "run.export=peft", "export hf, gguf or ollama"),
        ({}, "lora.rank=null", r"no effect without lora\.rank"),
    ],
)
def test_unsuited_settings_are_refused(configure, tmp_path, base, settings, message):
    source = bitnet_jax.export(random_model(**base), "hf", tmp_path / "base")
    with pytest.raises(InputError, match=message):
        bitnet_jax.train(configure(source, tmp_path / "run", TERNARY, "model.context=16", *settings.split()))
    assert not (tmp_path / "run/run.json").exists()
