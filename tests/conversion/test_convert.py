import dataclasses
import json
import shutil

import numpy as np
import pytest

import bitnet_jax
from bitnet_jax import InputError, cli
from bitnet_jax.config import DataConfig
from bitnet_jax.conversion import layerwise
from bitnet_jax.conversion.blocks import Hidden
from bitnet_jax.conversion.tuning import median_error
from bitnet_jax.core.quant import Quantizer
from bitnet_jax.data import preparation
from bitnet_jax.formats.opening import open_model
from bitnet_jax.weights.latent import from_latent
from bitnet_jax.weights.stored import Projection
from tests.formats.models import random_model, weights_of
from tests.support import sample_text, snapshot, tiny_overrides

QUICK = {"minutes": 0, "tokens": 4096, "steps": 150}


@pytest.fixture(scope="module")
def float_run(text_file, tmp_path_factory):
    settings = "model.weights=float model.sub_norms=false train.steps=200 eval.every=0 checkpoint.every_steps=0"
    overrides = [*tiny_overrides(text_file, tmp_path_factory.mktemp("float") / "run"), *settings.split()]
    return bitnet_jax.train(bitnet_jax.load_config("quickstart", [*overrides, "optimizer.lr=0.01"])).run_dir


@pytest.fixture(scope="module")
def converted(float_run, text_file, tmp_path_factory):
    return bitnet_jax.convert(float_run, text_file, tmp_path_factory.mktemp("converted") / "model", **QUICK)


def divergence(float_model, other):
    ids = np.reshape(float_model.tokenizer.encode(sample_text(seed=5))[:1600], (-1, 16))
    wanted, found = (np.stack([model.logits(row) for row in ids]) for model in (float_model, other))
    wanted, found = (logits - np.log(np.exp(logits).sum(-1, keepdims=True)) for logits in (wanted, found))
    return (np.exp(wanted) * (wanted - found)).sum(-1).mean()


def plainly_rounded(stored, path):
    config = dataclasses.replace(stored.config, weights="ternary", scale_group=32)
    quantizer = Quantizer.of(config)
    rounded = dataclasses.replace(
        stored, config=config, projection=lambda *at: from_latent(stored.projection(*at).latent, quantizer)
    )
    return bitnet_jax.load(bitnet_jax.export(rounded, "hf", path))


@pytest.mark.slow
def test_the_result_is_ternary_close_to_its_source_and_scores_what_was_printed(float_run, converted, tiny, tmp_path):
    stored, source, model = open_model(converted.path), bitnet_jax.load(float_run), bitnet_jax.load(converted.path)
    assert (stored.config.weights, stored.config.scale_group) == ("ternary", 32)
    assert set(np.unique(stored.projection(1, "down").ternary.codes)) == {-1, 0, 1}
    assert (
        divergence(source, model) < divergence(source, plainly_rounded(open_model(float_run), tmp_path / "plain")) / 10
    )
    assert [path.name for path in converted.path.parent.iterdir()] == ["model"]

    config = tiny()
    [held_out] = preparation.prepare(config.data, config.tokenizer).validation.values()
    (tmp_path / "held.txt").write_text(model.tokenizer.decode(held_out.read()[1:].tolist()))
    for each, printed in ((source, converted.loss_before), (model, converted.loss_after)):
        assert each.evaluate(tmp_path / "held.txt").loss == pytest.approx(printed, abs=0.003)


@pytest.mark.slow
def test_gradient_steps_help(float_run, converted, text_file, tmp_path):
    without = bitnet_jax.convert(float_run, text_file, tmp_path / "model.gguf", **QUICK | {"steps": 0})
    source, models = bitnet_jax.load(float_run), (bitnet_jax.load(each.path) for each in (converted, without))
    assert np.less(*(divergence(source, model) for model in models))


@pytest.mark.slow
def test_it_exports_takes_adapters_and_starts_a_student(float_run, converted, tiny, tmp_path):
    exported = open_model(bitnet_jax.export(converted.path, "gguf", tmp_path / "model.gguf"))
    np.testing.assert_array_equal(
        *(weights_of(each.projection(0, "key")) for each in (exported, open_model(converted.path)))
    )
    for name, setting in (("adapters", "lora.rank=2"), ("student", f"distill.teacher={float_run}")):
        config = tiny(f"model.init_from={converted.path}", setting, "optimizer.lr=1e-6", "train.steps=2", name=name)
        assert bitnet_jax.train(config).val_loss == pytest.approx(converted.loss_after, abs=0.003)


@pytest.mark.slow
def test_a_run_may_begin_by_converting(float_run, converted, tiny, tmp_path):
    settings = f"model.init_from={float_run} model.weights=ternary model.scale_group=32 optimizer.lr=1e-6 train.steps=2"
    result = bitnet_jax.train(tiny(*settings.split(), "train.convert=true"))
    rounded = bitnet_jax.train(tiny(*settings.split(), name="rounded"))
    assert result.val_loss - converted.loss_before < (rounded.val_loss - converted.loss_before) / 10
    assert not (tmp_path / "run/converting").exists()
    with pytest.raises(InputError, match=r"train\.convert needs"):
        tiny("train.convert=true")


@pytest.mark.slow
@pytest.mark.parametrize("is_damaged", [False, True])
def test_a_stopped_conversion_resumes_exactly(
    float_run, converted, text_file, tmp_path, monkeypatch, capsys, is_damaged
):
    def stop(*_):
        raise KeyboardInterrupt

    command = f"convert {float_run} --data {text_file} --output {tmp_path / 'model'} --minutes 0".split()
    command += ["--tokens", "4096", "--steps", "150"]
    with monkeypatch.context() as patch:
        patch.setattr(layerwise, "tune_last_block", stop)
        assert cli.run(command) == 130
    before = snapshot(tmp_path)
    assert cli.run([*command, "--seed", "1"]) == 2 and snapshot(tmp_path) == before
    assert "differs in its text" in capsys.readouterr().err
    if is_damaged:
        file = tmp_path / "model.converting/block-0.npz"
        file.write_bytes(before[file][:3000] + bytes(100) + before[file][3100:])
    assert cli.run([*command, "--json"]) == 0
    printed = capsys.readouterr()
    assert ("kept from before" in printed.err) != is_damaged
    assert json.loads(printed.out)["loss_after"] == converted.loss_after
    assert len({(path / "model.safetensors").read_bytes() for path in (tmp_path / "model", converted.path)}) == 1


@pytest.mark.release
@pytest.mark.parametrize("place", ["attention_norm", "value", "ffn_norm", "up"])
def test_an_input_a_thousand_times_the_others_does_no_harm(float_run, converted, text_file, tmp_path, place):
    """The float model stays the same, as the weights that read it shrink. Rounding to int8 would keep it alone."""
    stored = open_model(float_run)
    readers = {"attention_norm": ("query", "key", "value"), "value": ("output",), "ffn_norm": ("gate", "up")}

    def loud(size, *places):
        # A power of two changes no rounding, in bfloat16 either.
        return np.float32(np.where(np.isin(np.arange(size), places), 1024, 1))

    def projection(layer, name):
        w = stored.projection(layer, name).latent
        if name in readers.get(place, ("down",)):
            w = w / loud(len(w), *((0, 8) if place == "value" else (0,)))[:, None]
        return Projection(w * loud(w.shape[1], 0) if name == place else w, None)

    def gain(layer, name):
        return stored.gain(layer, name) * (loud(32, 0) if name == place else 1)

    folder = bitnet_jax.export(dataclasses.replace(stored, projection=projection, gain=gain), "hf", tmp_path / "loud")
    result = bitnet_jax.convert(folder, text_file, tmp_path / "model", **QUICK)
    assert result.loss_before == converted.loss_before
    source = bitnet_jax.load(float_run)
    assert divergence(source, bitnet_jax.load(result.path)) < 2 * divergence(source, bitnet_jax.load(converted.path))


@pytest.mark.release
def test_sub_norms_an_untied_head_and_a_scale_for_each_output(text_file, tmp_path):
    source = bitnet_jax.export(random_model(weights="float", tie_head=False, layers=1), "hf", tmp_path / "float")
    result = bitnet_jax.convert(source, [text_file], tmp_path / "model", scale_group=0, **QUICK)
    assert open_model(result.path).projection(0, "up").ternary.scale.shape == (1, 64)
    floats, plain = bitnet_jax.load(source), plainly_rounded(open_model(source), tmp_path / "plain")
    assert divergence(floats, bitnet_jax.load(result.path)) < 0.75 * divergence(floats, plain)


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({"weights": "ternary"}, {}, "already quantized"),
        ({}, {"scale_group": 24}, "must divide"),
        ({}, {"context": 4096}, "the model's is only"),
        ({}, {"tokens": 0}, "tokens must be at least 1"),
        ({}, {"step": 3}, "steps"),
        ({}, {"minutes": -1}, "minutes must be at least 0"),
        ({}, {"data": None, "minutes": 0}, "Name it in --data"),
        ({}, {"data": None, "reading": DataConfig(text_key="body")}, "the files of --data"),
        ({}, {"output": None}, "Pass it as output="),
        ({}, {"data": "short.txt"}, "Add text"),
        ({}, {"data": "missing.txt"}, "missing.txt"),
        ({}, {"output": "source"}, "the float model itself"),
        ({}, {"output": "mine"}, "which no export wrote"),
        ({"activation": "relu2"}, {"output": "model.gguf"}, "SiLU"),
    ],
)
def test_wrong_input_is_refused_and_changes_nothing(text_file, tmp_path, monkeypatch, settings, options, message):
    monkeypatch.chdir(tmp_path)
    bitnet_jax.export(random_model(**{"weights": "float"} | settings), "hf", "source")
    (tmp_path / "short.txt").write_text(sample_text(seed=0, lines=9))
    shutil.copytree(text_file.parent, "mine")
    before = snapshot(tmp_path)
    with pytest.raises(InputError, match=message):
        bitnet_jax.convert("source", **{"data": text_file, "output": "model"} | options)
    assert snapshot(tmp_path) == before


def test_one_wild_token_does_not_decide_a_blocks_printed_error():
    theirs = np.random.default_rng(0).normal(size=(3, 2, 16, 8)).astype(np.float32)
    ours = theirs * 1.2
    ours[0, 0, 1] *= 100
    batches = ([Hidden(x, np.zeros((2, 16), int)) for x in side] for side in (ours, theirs))
    assert median_error(*batches) == pytest.approx(0.2**2, rel=1e-4)
