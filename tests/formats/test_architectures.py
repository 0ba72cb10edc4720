"""A head size of its own, norms on the queries and keys, and RoPE scaling. test_peers.py has the other programs."""

import dataclasses
import json

import jax
import numpy as np
import pytest

import bitnet_jax
from bitnet_jax import InputError
from bitnet_jax.backends.attach import attach
from bitnet_jax.backends.choosing import Compute
from bitnet_jax.config import ModelConfig, RopeScaling, dump_config, parse_config
from bitnet_jax.formats.exporting.export import export
from bitnet_jax.formats.opening import open_model
from bitnet_jax.inference import Chat
from bitnet_jax.inference.loading import pack_model
from bitnet_jax.migrations.configs import stamped_text
from tests.formats.models import LINEAR, LLAMA3, QWEN3, YARN, edit_json, random_model, relative_error
from tests.formats.test_import import rewritten_gguf
from tests.formats.test_training import start_from
from tests.model.test_transformer import IDS, NATIVE, SHAPE, VOCAB, lively_params
from tests.support import train_until

YARN_OVERRIDE = "model.rope_scaling={rope_type: yarn, factor: 4, original_max_position_embeddings: 8}"
QWEN3_OVERRIDES = ["model.head_dim=16", "model.qk_norm=true", "model.sub_norms=false", YARN_OVERRIDE]


def test_an_unset_head_size_follows_the_width():
    config = ModelConfig(width=64, heads=4)
    assert (config.head_size, dataclasses.replace(config, width=128).head_size) == (16, 32)
    assert dataclasses.replace(ModelConfig(head_dim=64), width=128).head_size == 64
    unset, same, other = (stamped_text(ModelConfig(head_dim=size), ()) for size in (None, 64, 32))
    assert unset == same != other


def test_the_settings_survive_a_saved_config(tiny):
    config = tiny(*QWEN3_OVERRIDES, "model.heads=6")
    assert (config.model.head_dim, config.model.rope_scaling) == (16, RopeScaling("yarn", 4, 8))
    assert parse_config(dump_config(config), "a dump") == config


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.head_dim=7", "must be even"),
        ("model.head_dim=1e12", "at most"),
        ("model.rope_scaling=yarn", "keys and values"),
        ("model.rope_scaling={rope_type: dynamic, factor: 2}", "one of linear, llama3, yarn"),
        ("model.rope_scaling={rope_type: linear}", "factor is missing"),
        ("model.rope_scaling={rope_type: linear, factor: 0.5}", "can't be 0.5"),
        ("model.rope_scaling={rope_type: yarn, factor: 2}", "needs original_max_position_embeddings"),
        ("model.rope_scaling={rope_type: linear, factor: 2, beta_fast: 9}", "beta_fast has no effect"),
        (YARN_OVERRIDE.replace("}", ", beta_slow: 40}"), "must be below beta_fast"),
    ],
)
def test_bad_settings_are_refused(tiny, override, message):
    with pytest.raises(InputError, match=message):
        tiny(override)


def test_a_group_must_divide_the_heads_too(tiny):
    with pytest.raises(InputError, match=r"heads x head_dim \(48\)"):
        tiny("model.head_dim=12", "model.scale_group=32")


@pytest.mark.core
@pytest.mark.parametrize("compute", [NATIVE, Compute(attention="blockwise")], ids=["native", "blockwise"])
def test_the_back_ends_give_the_references_gradients(compute):
    config = dataclasses.replace(SHAPE, weights="float", rope_scaling=YARN, **QWEN3)

    def gradients(compute):
        model = attach(config, VOCAB, compute)
        return jax.jit(jax.grad(lambda params: jax.nn.logsumexp(model.apply({"params": params}, IDS[None]), -1).sum()))

    found, expected = (gradients(each)(lively_params(config)) for each in (compute, Compute()))
    assert max(jax.tree.leaves(jax.tree.map(relative_error, found, expected))) < 1e-4


@pytest.mark.parametrize(("format", "name"), [("hf", "m"), ("gguf", "m.gguf")])
@pytest.mark.parametrize(
    "settings",
    [
        pytest.param(QWEN3 | {"rope_scaling": YARN}, id="qwen3"),
        pytest.param({"sub_norms": False, "rope_scaling": LLAMA3}, id="llama3"),
        pytest.param({"rope_scaling": LINEAR}, id="bitnet", marks=pytest.mark.slow),
    ],
)
def test_an_export_opens_as_the_same_model(tmp_path, settings, format, name):
    model = random_model(**settings)
    assert open_model(export(model, format, tmp_path / name)).config == model.config


@pytest.mark.slow
def test_llama_3_1s_scaling_is_found_from_the_tensor_that_llama_cpp_stores(tmp_path):
    scaling = RopeScaling("llama3", 8, 8192)
    model = random_model(weights="float", sub_norms=False, head_dim=128, rope_base=500_000.0, rope_scaling=scaling)
    assert open_model(rewritten_gguf(tmp_path, model)).config.rope_scaling == scaling
    with pytest.raises(InputError, match="isn't Llama 3's scaling"):
        open_model(rewritten_gguf(tmp_path, model, extra={"rope_freqs.weight": np.linspace(1, 8, 64, dtype="f4")}))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "format", "message"),
    [
        ({"qk_norm": True}, "hf", "BitNet has no model.qk_norm"),
        ({"head_dim": 16}, "gguf", "BitNet has no model.head_dim"),
        (QWEN3 | {"rope_scaling": LLAMA3}, "gguf", "llama3 scaling only without"),
        ({"rope_scaling": dataclasses.replace(YARN, beta_fast=8)}, "gguf", "no place for YaRN's"),
    ],
)
def test_what_the_other_program_lacks_is_refused(tmp_path, settings, format, message):
    with pytest.raises(InputError, match=message):
        export(random_model(**settings), format, tmp_path / "m")


def test_qwen3s_window_counts_only_where_it_is_switched_on(tmp_path):
    folder = export(random_model(**QWEN3), "hf", tmp_path / "m")
    edit_json(folder / "config.json", sliding_window=4, use_sliding_window=False, layer_types=["full_attention"] * 2)
    assert open_model(folder).config.window is None
    edit_json(folder / "config.json", use_sliding_window=True)
    with pytest.raises(InputError, match="use_sliding_window"):
        open_model(folder)


def test_a_run_takes_the_sources_attention_and_may_change_only_its_scaling(tmp_path):
    source = export(random_model(rope_scaling=LINEAR, **QWEN3), "hf", tmp_path / "m")
    model = start_from(source).config.model
    assert (model.head_dim, model.qk_norm, model.rope_scaling) == (16, True, LINEAR)
    assert start_from(source, "model.head_dim=16", YARN_OVERRIDE).config.model.rope_scaling.rope_type == "yarn"
    for overrides in (["model.head_dim=8"], ["model.qk_norm=false"], ["lora.rank=2", YARN_OVERRIDE]):
        with pytest.raises(InputError, match=f"{overrides[-1].partition('=')[0]}: .* in the config"):
            start_from(source, *overrides)


@pytest.mark.release
@pytest.mark.parametrize("mesh", [[], ["mesh.fsdp=2", "mesh.tensor=2"]], ids=["one device", "sharded"])
def test_a_qwen3_trains_resumes_and_loads(tiny, held_out, mesh):
    overrides = [*QWEN3_OVERRIDES, *mesh, f"data.validation={held_out}"]
    whole = bitnet_jax.train(tiny(*overrides, name="whole"))
    train_until(6, tiny(*overrides))
    assert bitnet_jax.train(tiny(*overrides)).val_loss == whole.val_loss
    assert (whole.matmul == "native") == (not mesh)
    loaded = bitnet_jax.load(whole.run_dir, precision="float32")
    assert loaded.evaluate([held_out]).loss == pytest.approx(whole.best_val_loss, rel=1e-4)


@pytest.mark.release
@pytest.mark.parametrize("lora", [[], ["lora.rank=2"]], ids=["whole", "lora"])
def test_a_model_tuned_on_short_rows_exports_its_sources_context(tiny, tmp_path, held_out, lora):
    source = export(random_model(context=4096, rope_scaling=YARN, **QWEN3), "hf", tmp_path / "m")
    config = tiny(f"model.init_from={source}", f"data.validation={held_out}", *lora)
    train_until(6, config)
    run = bitnet_jax.train(config)
    loaded = bitnet_jax.load(run.run_dir, precision="float32")
    assert loaded.evaluate([held_out]).loss == pytest.approx(run.best_val_loss, rel=1e-4)
    assert open_model(export(run.run_dir, "gguf", tmp_path / "m.gguf", merge=bool(lora))).config.context == 4096
    again = bitnet_jax.train(tiny(f"model.init_from={source if lora else run.run_dir}", "train.steps=1", name="again"))
    folder = export(again.run_dir, "hf", tmp_path / "again-hf")
    assert json.loads((folder / "config.json").read_text())["max_position_embeddings"] == 4096


@pytest.mark.release
def test_a_float_qwen3_converts(tmp_path, text_file):
    source = export(random_model(weights="float", rope_scaling=YARN, **QWEN3), "hf", tmp_path / "m")
    result = bitnet_jax.convert(source, text_file, tmp_path / "ternary", tokens=1024, steps=8)
    model = open_model(result.path).config
    assert (model.weights, model.head_dim, model.qk_norm, model.rope_scaling) == ("ternary", 16, True, YARN)
    assert result.loss_after == pytest.approx(result.loss_before, rel=0.02)


@pytest.mark.slow
def test_a_chats_cache_grows_with_the_conversation():
    model = pack_model(random_model(context=131_072), jax.devices()[0], "float32")
    chat, options = Chat(model), {"max_new_tokens": 5, "temperature": 0, "stop_at_eos": False}
    for text, slots in (("hi", 512), ("long " * 150, 1024)):
        prompt = chat.encode([*chat.messages, {"role": "user", "content": text}])
        expected = model.tokenizer.decode(model.generate_ids(prompt, **options))
        assert ("".join(chat.reply(text, **options)), chat._reader.slots) == (expected.lstrip(), slots)
