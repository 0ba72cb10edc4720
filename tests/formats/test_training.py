"""model.init_from and run.export."""

import dataclasses
import shutil

import jax
import numpy as np
import pytest

import bitnet_jax
from bitnet_jax import InputError
from bitnet_jax.config import Config, ModelConfig, dump_config, override, parse_config
from bitnet_jax.data.rendering.conventions import Conventions
from bitnet_jax.formats.exporting.export import export
from bitnet_jax.formats.opening import open_model
from bitnet_jax.quant import quantize_weights
from bitnet_jax.training.plan import TrainingPlan
from bitnet_jax.training.startup.planning import first_state
from bitnet_jax.training.startup.warm_start import resolve
from tests.formats.models import bpe, random_model
from tests.runs.bucket_server import serve_bucket
from tests.support import finish, free_port, launch, tiny_overrides


def start_from(source, *overrides):
    return resolve(bitnet_jax.load_config("quickstart", [f"model.init_from={source}", *overrides]))


def test_a_preset_falls_back_on_the_source_and_a_chosen_setting_does_not(tmp_path):
    model = random_model(bpe(), activation="relu2", rope_base=500.0)
    source = export(model, "hf", tmp_path / "m")
    loaded = bitnet_jax.load_config("quickstart")
    named = override(loaded, [f"model.init_from={source}"])
    for config in (named, parse_config(dump_config(named), "a dump"), Config(model=ModelConfig(init_from=str(source)))):
        resolved = resolve(config).config
        assert dataclasses.replace(resolved.model, init_from=None) == model.config
        assert (resolved.tokenizer.kind, resolved.tokenizer.vocab_size) == ("bpe", 600)
    with pytest.raises(InputError) as refusal:
        start_from(source, "model.width=256", "model.layers=2", "model.sub_norms=false", "tokenizer.kind=byte")
    assert [line.strip() for line in str(refusal.value).splitlines()[1:-1]] == [
        "model.width: 256 in the config, 32 in the source",
        "model.sub_norms: False in the config, True in the source",
        "tokenizer.kind: byte in the config, bpe in the source",
    ]
    with pytest.raises(InputError, match="7 in the config"):
        resolve(dataclasses.replace(named, model=dataclasses.replace(named.model, layers=7)))


def test_a_packed_source_starts_sharded_with_its_own_codes_and_scale(tmp_path):
    model = random_model()
    start = start_from(export(model, "hf", tmp_path / "m"), "mesh.fsdp=2", "mesh.tensor=2")
    plan = TrainingPlan.planned(start.config, jax.devices(), start.vocab_size)
    state = first_state(plan, start)
    for leaf, planned in zip(jax.tree.leaves(state), jax.tree.leaves(plan.abstract_state), strict=True):
        assert leaf.sharding.is_equivalent_to(planned.sharding, leaf.ndim)
    kernel = state.params["blocks"]["down"]["kernel"]
    assert kernel.addressable_shards[0].data.size == kernel.size // 4
    found, expected = quantize_weights(np.asarray(kernel)[1]), model.projection(1, "down").ternary
    np.testing.assert_array_equal(found.codes, expected.codes)
    np.testing.assert_allclose(found.scale, expected.scale, rtol=1e-6)


def test_a_float_llama_may_gain_sub_norms_and_a_head(tmp_path):
    model = random_model(weights="float", sub_norms=False)
    source = export(model, "hf", tmp_path / "m")
    assert start_from(source).config.model.weights == "float"
    start = start_from(source, "model.weights=ternary", "model.sub_norms=true", "model.tie_head=false")
    params = first_state(TrainingPlan.planned(start.config, jax.devices()[:1], 257), start).params
    np.testing.assert_array_equal(params["blocks"]["key"]["kernel"][1], model.projection(1, "key").latent)
    np.testing.assert_array_equal(params["blocks"]["ffn_norm"]["gain"][1], model.gain(1, "ffn_norm"))
    np.testing.assert_array_equal(params["blocks"]["ffn_sub_norm"]["gain"], np.ones((2, 64)))
    np.testing.assert_array_equal(params["head"], model.table("embedding", slice(None)))


@pytest.mark.core
@pytest.mark.slow
def test_a_warm_run_outlives_its_source_and_keeps_its_exports_current(tmp_path, text_file):
    model = dataclasses.replace(random_model(spare_rows=7), conventions=Conventions(chat_template="{{ 1 }}"))
    source, run = export(model, "gguf", tmp_path / "m.gguf"), tmp_path / "run"
    settings = "train.batch_size=4 train.precision=float32 optimizer.name=adamw optimizer.lr=1e-4 mesh.data=1"
    overrides = [*settings.split(), "run.sample_tokens=0", "run.export=[hf-latent,gguf]", f"run.dir={run}"]
    config = bitnet_jax.load_config("quickstart", [*overrides, f"model.init_from={source}", f"data.train={text_file}"])

    def assert_exports_are_the_best(result):
        best, exported = open_model(run, result.best_step), open_model(run / "exports" / "hf-latent")
        assert (best.vocab_size, best.conventions) == (264, model.conventions)
        assert open_model(run / "exports" / "model.gguf").conventions == model.conventions
        np.testing.assert_array_equal(exported.gain(0, "ffn_norm"), best.gain(0, "ffn_norm"))
        np.testing.assert_allclose(best.gain(0, "ffn_norm"), model.gain(0, "ffn_norm"), atol=1e-3)

    assert_exports_are_the_best(bitnet_jax.train(override(config, ["train.steps=2"])))
    source.unlink()
    extended = bitnet_jax.train(override(config, ["train.steps=5"]))
    assert extended.best_step == 5
    assert_exports_are_the_best(extended)
    shutil.rmtree(run / "exports" / "hf-latent")
    written = (run / "exports" / "model.gguf").stat().st_mtime_ns
    assert_exports_are_the_best(bitnet_jax.train(bitnet_jax.load_config(run / "config.yaml")))
    assert (run / "exports" / "model.gguf").stat().st_mtime_ns == written


def test_an_impossible_export_is_refused_before_training(tiny, tmp_path):
    with pytest.raises(InputError, match=r"(?s)model.activation=silu.*run.export"):
        bitnet_jax.train(tiny("run.export=gguf", "model.activation=relu2"))
    assert not (tmp_path / "run" / "run.json").exists()


@pytest.mark.release
def test_two_processes_start_from_a_model_and_export_into_a_bucket(text_file, tmp_path):
    source = export(random_model(), "hf", tmp_path / "m")
    overrides = [*tiny_overrides(text_file, "gs://bucket/run"), f"model.init_from={source}", "run.export=[hf,gguf]"]
    overrides += [f"distributed.coordinator=127.0.0.1:{free_port()}", "distributed.processes=2", "mesh.fsdp=2"]
    with serve_bucket(tmp_path) as (objects, environment):
        for process in [launch([*overrides, f"distributed.process_id={index}"], env=environment) for index in (0, 1)]:
            finish(process)
    for name, (content, *_) in objects.items():
        if name.startswith("run/exports/"):
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(content)
    for name in ("hf", "model.gguf"):
        gain = open_model(tmp_path / "run/exports" / name).gain(1, "ffn_norm")
        assert 0 < np.abs(gain - random_model().gain(1, "ffn_norm")).max() < 0.04
