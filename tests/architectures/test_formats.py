"""Hybrids, experts and rotations in files. test_peers.py has the other programs."""

import dataclasses
import json
from unittest import mock

import flax.linen as nn
import numpy as np
import pytest
import safetensors.numpy

from bitnet_jax import InputError
from bitnet_jax.architectures import delta_net
from bitnet_jax.backends import routes
from bitnet_jax.core.model import Transformer
from bitnet_jax.data.chat_templates import BUILT_IN
from bitnet_jax.formats.exporting import reference
from bitnet_jax.formats.exporting.export import export
from bitnet_jax.formats.exporting.limits import check_exportable
from bitnet_jax.formats.exporting.target import first_difference
from bitnet_jax.formats.gguf.container import read_gguf, write_gguf
from bitnet_jax.formats.opening import open_model
from bitnet_jax.formats.tensor_files import TypeAndShape
from bitnet_jax.lora.identity import read_base
from tests.architectures.kinds import EVERYTHING, EXPERTS, HYBRID, KINDS, float_params
from tests.architectures.prism import BONSAI_2, as_prism
from tests.formats.models import SMALL, edit_json, random_model, relative_error

IDS = np.arange(12)


def logits(stored):
    return reference.logits(*float_params(stored), IDS)


@pytest.mark.parametrize(("format", "name"), [("hf", "m"), ("gguf", "m.gguf")])
@pytest.mark.parametrize("kind", ["hybrid", "experts"])
def test_an_export_opens_as_the_same_model(tmp_path, kind, format, name):
    model = random_model(**KINDS[kind], scale_group=16 if format == "hf" else None)
    back = open_model(export(model, format, tmp_path / name))
    assert back.config == model.config and relative_error(logits(back), logits(model)) < 3e-3


def test_an_export_is_the_same_base_for_adapters_though_it_spells_out_the_settings(tmp_path):
    unset = dict.fromkeys(("rotation", "linear_heads", "linear_key_heads", "linear_head_dim", "linear_value_dim"))
    pattern = ("linear_attention", "full_attention", "linear_attention")
    model = random_model(**EVERYTHING | unset | {"balance_loss": 0.1, "layer_types": pattern})
    exported = open_model(export(model, "hf", tmp_path / "m"))
    assert {*read_base(model).fingerprints} & {*read_base(exported).fingerprints}


def test_a_rotation_is_kept_in_gguf_and_folded_for_transformers(tmp_path):
    model = random_model(**EVERYTHING)
    assert open_model(export(model, "gguf", tmp_path / "m.gguf")).config == model.config
    assert json.loads(read_gguf(tmp_path / "m.gguf")[0]["bitnet_jax.export"])["format_version"] == 5
    folded = open_model(export(model, "hf", tmp_path / "m"))
    assert folded.config.rotation is None and relative_error(logits(folded), logits(model)) < 1e-5


def test_the_text_model_is_read_from_beside_a_vision_tower_with_fused_experts(tmp_path):
    model = random_model(**EVERYTHING | {"rotation": None}, weights="float")
    folder = export(model, "hf", tmp_path / "m")
    (folder / "bitnet_export.json").unlink()
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    for layer in range(3):
        prefix = f"model.layers.{layer}.mlp.experts"
        gate, up, down = (
            np.stack([tensors.pop(f"{prefix}.{n}.{side}_proj.weight") for n in range(5)])
            for side in ("gate", "up", "down")
        )
        tensors |= {f"{prefix}.gate_up_proj": np.hstack([gate, up]), f"{prefix}.down_proj": down}
    tensors = {name.replace("model.", "model.language_model."): each for name, each in tensors.items()}
    others = dict.fromkeys(("model.visual.pos_embed.weight", "mtp.fc.weight"), np.ones(3, "f4"))
    safetensors.numpy.save_file(tensors | others, folder / "model.safetensors")
    only_in_settings = {"300": {"content": "<|audio_start|>", "special": True}}
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=only_in_settings, chat_template=BUILT_IN["plain"])
    text = json.loads((folder / "config.json").read_text())
    text |= {
        "rope_parameters": {"mrope_section": [1, 1, 0], "partial_rotary_factor": text.pop("partial_rotary_factor")}
    }
    outer = {"model_type": "qwen3_5_moe", "architectures": ["Qwen3_5MoeForConditionalGeneration"], "vision_config": {}}
    (folder / "config.json").write_text(json.dumps(outer | {"text_config": text | {"attn_output_gate": True}}))
    assert (
        first_difference(model, dataclasses.replace(open_model(folder), tokenizer=model.tokenizer), "F32", "F32")
        is None
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"mlp_only_layers": [0]}, "mlp_only_layers"),
        ({"decoder_sparse_step": 2}, "decoder_sparse_step"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"num_experts": 4}, "inconsistent"),
        ({"num_experts": None}, "doesn't state num_experts"),
    ],
    ids=str,
)
def test_a_mixture_that_differs_from_ours_is_refused_by_name(tmp_path, changes, message):
    edit_json(export(random_model(**EXPERTS), "hf", tmp_path / "m") / "config.json", **changes)
    with pytest.raises(InputError, match=message):
        open_model(tmp_path / "m")


@pytest.fixture(scope="module")
def bonsai(tmp_path_factory):
    model = open_model(BONSAI_2)
    return model, export(model, "gguf", tmp_path_factory.mktemp("bonsai") / "m.gguf", ternary_type="Q2_0")


@pytest.mark.parametrize(("kind", "files"), [("PQ2_0", 1), ("PTQ1_0", 3)])
def test_prisms_files_load_as_ternary(bonsai, tmp_path, kind, files):
    model, ours = bonsai
    back = open_model(as_prism(ours, tmp_path, kind, files)[-1])
    assert (back.config.resolved, back.table_group) == (model.config.resolved, 128)
    assert relative_error(logits(back), logits(model)) < 1e-6


def test_a_missing_or_renamed_file_of_a_split_model_is_named(bonsai, tmp_path):
    first, second = as_prism(bonsai[1], tmp_path, "PQ2_0", 2)
    second.unlink()
    with pytest.raises(InputError, match=second.name):
        open_model(first)
    with pytest.raises(InputError, match="one of 2 files"):
        open_model(first.rename(tmp_path / "renamed.gguf"))


def test_a_files_own_signs_are_kept(bonsai, tmp_path):
    [path] = as_prism(bonsai[1], tmp_path, "PQ2_0", changes={"prism.hadamard.sign_mode": "identity"})
    back = open_model(path)
    assert back.config.rotation_signs == (f"128:{'00' * 16}", f"256:{'00' * 32}")
    assert {*read_gguf(export(back, "gguf", tmp_path / "again.gguf"))[0]["prism.hadamard.sign_values"]} == {1}


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("weight_names", ["blk.0.ffn_up.weight"], "only some tensors"),
        ("version", 3, "version=3"),
        ("gdn_v_grouped", False, "gdn_v_grouped"),
        ("transform", "dct", "transform=dct"),
        ("block_size", 48, "power of two"),
        ("block_size", 0, "don't fit"),
        ("sign_widths", [128], "sign_values"),
        ("seed", 1, "seed=1"),
    ],
)
def test_a_rotation_that_we_would_compute_wrongly_is_refused(bonsai, tmp_path, key, value, message):
    with pytest.raises(InputError, match=message):
        open_model(*as_prism(bonsai[1], tmp_path, "PQ2_0", changes={f"prism.hadamard.{key}": value}))


def test_merged_tensors_and_prediction_layers_are_read(tmp_path):
    model = random_model(**EVERYTHING | {"rotation": None}, weights="float")
    metadata, tensors = read_gguf(export(model, "gguf", tmp_path / "m.gguf"))
    arrays = {name: each.values().reshape(each.shape) for name, each in tensors.items()}
    for layer, merged, *names in [
        (0, "attn_qkv_gate", "attn_qkv", "attn_gate"),
        (1, "attn_qkv", "attn_q", "attn_k", "attn_v"),
        (2, "ssm_beta_alpha", "ssm_beta", "ssm_alpha"),
        (2, "ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps"),
    ]:
        arrays[f"blk.{layer}.{merged}.weight"] = np.concatenate(
            [arrays.pop(f"blk.{layer}.{each}.weight") for each in names], axis=-2
        )
    arrays["blk.3.nextn.enorm.weight"] = np.ones(32, "f4")
    keys = {
        key: value.tolist() if isinstance(value, np.ndarray) else value
        for key, value in metadata.items()
        if "bitnet_jax" not in key
    }
    keys |= {"qwen35moe.block_count": 4, "qwen35moe.nextn_predict_layers": 1}
    del keys["qwen35moe.attention.recurrent_layers"]
    layouts = {name: TypeAndShape(f"F{8 * each.itemsize}", each.shape) for name, each in arrays.items()}
    write_gguf(tmp_path / "merged.gguf", keys.pop("general.architecture"), keys, layouts, arrays.items())
    assert np.array_equal(logits(open_model(tmp_path / "merged.gguf")), logits(open_model(tmp_path / "m.gguf")))


@pytest.mark.parametrize(
    ("settings", "format", "message"),
    [
        (
            HYBRID | {"attention_gate": False, "sub_norms": True},
            "hf",
            "model.sub_norms=false model.attention_gate=true",
        ),
        (HYBRID | EXPERTS, "gguf", "a model.shared_ffn"),
        (HYBRID | {"linear_value_dim": 32}, "gguf", "linear_value_dim to equal"),
        (HYBRID | {"scale_group": 32}, "gguf", "reorders the value heads"),
        (EXPERTS | {"normalize_routing": False}, "gguf", "only model.normalize_routing=true"),
        (EXPERTS, "hf-latent", "can't train ternary"),
        ({"rotation": 8}, "gguf", "model.rotation only with"),
        ({"rotation": 8, "sub_norms": False}, "ollama", "Ollama has no model.rotation"),
    ],
)
def test_what_the_other_program_lacks_is_refused(settings, format, message):
    with pytest.raises(InputError, match=message):
        check_exportable(dataclasses.replace(SMALL, **settings), None, format)


@pytest.mark.release
@pytest.mark.parametrize("settings", [HYBRID, EVERYTHING], ids=["hybrid", "everything"])
def test_a_model_as_deep_as_the_largest_release_passes_the_checks_of_edits(settings):
    pattern = ("linear_attention",) * 3 + ("full_attention",)
    config = dataclasses.replace(
        SMALL, **settings | {"layers": 64, "layer_types": pattern, "context": 4096, "ffn": 4096}
    )
    check_exportable(config, None, "gguf")
    routes.check_decoding(config)
    with pytest.raises(InputError, match="doesn't compute"), mock.patch.object(delta_net, "_L2_EPS", 0.01):
        check_exportable(dataclasses.replace(config, layers=4), None, "gguf")


def test_a_small_edit_to_the_last_of_many_layers_is_seen(monkeypatch):
    config, run_layer = dataclasses.replace(SMALL, layers=64, context=16), Transformer.run_layer

    def weakened(self, params, layer, x_BTD, *inputs, **options):
        y_BTD, *rest = run_layer(self, params, layer, x_BTD, *inputs, **options)
        return y_BTD - 0.05 * (layer.index == 63) * (y_BTD - x_BTD), *rest

    check_exportable(config, None, "gguf")
    monkeypatch.setattr(Transformer, "run_layer", nn.nowrap(weakened))
    with pytest.raises(InputError, match="doesn't compute"):
        check_exportable(config, None, "gguf")
