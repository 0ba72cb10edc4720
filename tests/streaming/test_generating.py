import dataclasses

import numpy as np
import pytest

import bitnet_jax
from bitnet_jax import InputError, cli
from bitnet_jax.errors import LayerReadError, OutOfMemoryError
from bitnet_jax.formats.opening import open_model
from bitnet_jax.inference import loading
from tests.formats.models import random_model
from tests.steps import next_logits
from tests.streaming.adapted import BASE

IDS = np.random.default_rng(0).integers(1, 200, 20).tolist()


def both(model, folders):
    return bitnet_jax.load(model, precision="float32"), bitnet_jax.load(model, precision="float32", stream=folders)


def test_a_streamed_model_writes_and_scores_as_a_resident_one(tmp_path):
    resident, streamed = both(f"{BASE},qk_norm=true", [tmp_path / "one", tmp_path / "two"])
    assert len(list(tmp_path.glob("two/*/layer-*.bin"))) == 2
    np.testing.assert_allclose(streamed.logits(IDS), resident.logits(IDS), atol=1e-5)
    options = {"max_new_tokens": 6, "seed": 1, "repetition_penalty": 1.5, "logprobs": True, "batch_size": 2}
    for ours, theirs in zip(
        *(model.complete(["a", "bc", "def"], **options) for model in (streamed, resident)), strict=True
    ):
        assert ours.ids == theirs.ids and ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-5)
    with pytest.raises(InputError, match="without stream"):
        streamed.as_flax()


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [{"weights": "float"}, {"scale_group": 16, "activation_bits": None}, {"float_projections": ("down",)}],
    ids=str,
)
def test_every_kind_of_layer_streams(settings, tmp_path, monkeypatch):
    stored = dataclasses.replace(random_model(**settings), stamp="test")
    monkeypatch.setattr(loading, "open_model", lambda *_: stored)
    resident, streamed = both("any", tmp_path)
    np.testing.assert_allclose(streamed.logits(IDS[:9]), resident.logits(IDS[:9]), atol=1e-4)


@pytest.mark.slow
def test_the_commands_stream_adapters_on_their_base(tiny, finished_run, held_out, tmp_path, capsys):
    config = tiny(f"model.init_from={finished_run.run_dir}", "lora.rank=2", "optimizer.lr=0.05")
    bitnet_jax.train(config)
    assert open_model(config.run.dir).adapters
    for command in (["generate", config.run.dir, "--seed", "0"], ["eval", config.run.dir, str(held_out)]):
        printed = []
        for options in ([], ["--stream"], ["--stream-folder", str(tmp_path / "drive")]):
            capsys.readouterr()
            assert cli.run([*command, *options]) == 0
            printed.append(capsys.readouterr().out)
        assert len(set(printed)) == 1
    assert list(tmp_path.glob("drive/*/layer-0000.bin"))


def test_a_model_that_cannot_fit_is_refused_before_it_is_read():
    with pytest.raises(OutOfMemoryError, match=r"layers need .* --stream"):
        bitnet_jax.load("random:width=65536,layers=900,heads=64,ffn=262144")


def test_a_damaged_layer_stops_one_call_and_spoils_no_other(tmp_path):
    resident, streamed = both(BASE, tmp_path)
    [path], reader = tmp_path.glob("*/layer-0004.bin"), streamed.reader(1, 30)
    whole = path.read_bytes()
    path.write_bytes(whole[::-1])
    with pytest.raises(LayerReadError, match="Layer 4"):
        next_logits(reader, IDS)
    path.write_bytes(whole)
    np.testing.assert_allclose(next_logits(reader, IDS), resident.logits(IDS)[-1], atol=1e-5)
