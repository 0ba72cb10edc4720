"""The forms that published ternary models come in. Their files are written here, a value at a time."""

import dataclasses
import json
import logging
import re
import struct

import gguf
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import bitnet_jax
from bitnet_jax import InputError, cli
from bitnet_jax.config import Config, DistillConfig, ModelConfig
from bitnet_jax.formats.dependency import fingerprint_of
from bitnet_jax.formats.exporting.export import export
from bitnet_jax.formats.gguf import tokenizer as gguf_tokenizer
from bitnet_jax.formats.gguf import writer
from bitnet_jax.formats.gguf.container import read_gguf
from bitnet_jax.formats.hf.config import write_config
from bitnet_jax.formats.hf.tokenizer import tokenizer_files
from bitnet_jax.formats.names import gguf_name, hf_name, parts
from bitnet_jax.formats.opening import open_model
from bitnet_jax.formats.tensor_files import Tensor
from bitnet_jax.training.startup.warm_start import resolve
from bitnet_jax.training.teacher import open_teacher
from tests.formats.models import BONSAI, bpe, edit_json, random_model, weights_of
from tests.support import read_rows

QWEN = {"width": 256, "ffn": 256, "layers": 1, "sub_norms": False, "qk_norm": True, "tie_head": False}


def on_grid(shape, group, rng):
    """[outputs, inputs] in float16, with -0.0 among them. `group` is a number, "row" or "matrix"."""
    scales = {"matrix": (1, 1, 1), "row": (shape[0], 1, 1)}.get(group) or (shape[0], shape[1] // group, 1)
    codes = np.rint(rng.uniform(-1.5, 1.5, shape)).reshape(*scales[:2], -1)
    return (codes * np.float16(rng.uniform(0.01, 0.1, scales))).reshape(shape).astype(np.float16)


def published(group, table_group=None, tokenizer=None, **settings):
    """A float model, and its tensors by (layer, name), on a grid if there is a group."""
    model, rng, tensors = random_model(tokenizer, weights="float", **settings), np.random.default_rng(1), {}
    for kind, layer, name, shape in parts(model.config, model.vocab_size):
        size = {"projection": group, "table": table_group}.get(kind)
        tensors[layer, name] = on_grid(shape, size, rng) if size else np.float16(rng.normal(kind == "gain", 0.1, shape))
    return model, tensors


def as_folder(folder, model, tensors, dtype=np.float16, **config):
    folder.mkdir()
    safetensors.numpy.save_file(
        {hf_name(*at): each.astype(dtype) for at, each in tensors.items()}, folder / "model.safetensors"
    )
    (folder / "config.json").write_text(json.dumps(write_config(model.config, model.vocab_size, False) | config))
    for name, content in tokenizer_files(model).items():
        (folder / name).write_bytes(content)
    return folder


def q2_0(values, width=64):
    content = bytearray()
    for block in values.reshape(-1, width).tolist():
        step = min((abs(value) for value in block if value), default=0)
        content += struct.pack("<e", step)
        for start in range(0, width, 4):
            content.append(sum(round(block[start + j] / (step or 1) + 1) << 2 * j for j in range(4)))
    return bytes(content)


def i2_s(values):
    content = bytearray(values.size // 4)
    for index, value in enumerate(values.reshape(-1).tolist()):
        block, j = divmod(index, 128)
        content[32 * block + j % 32] |= (1 + (value > 0) - (value < 0)) << 6 - 2 * (j // 32)
    return bytes(content) + struct.pack("<f28x", abs(values).max())


ENCODERS = {
    "F16": (1, np.ndarray.tobytes),
    "Q2_0": (42, q2_0),
    "Prism's Q2_0": (42, lambda values: q2_0(values, 128)),
    "PQ2_0": (142, lambda values: q2_0(values, 128)),
    "I2_S": (36, i2_s),
    "Q1_0": (41, lambda values: bytes(values.size // 128 * 18)),
}


def as_gguf(path, model, tensors, kind, table_kind="F16", architecture="qwen3"):
    file = gguf.GGUFWriter(path, architecture)
    for key, value in writer._metadata(model, "m", 1).items():
        key = re.sub(r"^(qwen3|llama|bitnet)\.", f"{architecture}.", key)
        if not key.startswith("bitnet_jax"):
            file.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for (layer, name), values in tensors.items():
        number, encode = ENCODERS[table_kind if layer is None else kind]
        number, content = (number, encode(values)) if values.ndim == 2 else (0, np.float32(values).tobytes())
        file.add_tensor(gguf_name(ModelConfig(), layer, name), np.frombuffer(content, np.int8), values.shape, number)
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()
    return path


def assert_holds(model, tensors):
    for (layer, name), values in tensors.items():
        if values.ndim == 2:
            found = model.table(name, slice(None)) if layer is None else weights_of(model.projection(layer, name)).T
            np.testing.assert_array_equal(found, values.astype(np.float32))


def form_of(model):
    config = model.config
    return config.weights, config.scale_group, config.per_channel, config.activation_bits, model.table_group


@pytest.mark.parametrize(
    ("kind", "group", "table_group", "form"),
    [
        ("Q2_0", 64, None, (64, False, None, None)),
        ("Q2_0", 128, 128, (128, False, None, 128)),
        ("Q2_0", "row", "matrix", (None, True, None, 256)),
        ("Q2_0", "matrix", 64, (None, False, None, 64)),
        ("Prism's Q2_0", 128, 128, (128, False, None, 128)),
        ("PQ2_0", 128, None, (128, False, None, None)),
        ("F16", 32, 16, (32, False, None, 16)),
        ("F16", "matrix", None, (None, False, 8, None)),
    ],
    ids=str,
)
def test_a_gguf_file_loads_exactly_with_its_coarsest_groups(tmp_path, kind, group, table_group, form):
    model, tensors = published(group, table_group, **QWEN)
    tensors[0, "query"][:] = tensors[0, "up"][3] = tensors[0, "down"][5, :64] = 0
    back = open_model(as_gguf(tmp_path / "m.gguf", model, tensors, kind, kind if table_group else "F16"))
    assert form_of(back) == ("ternary", *form)
    assert_holds(back, tensors)


def test_q2_0s_code_for_two_is_read_as_two(tmp_path, caplog):
    model, tensors = published(64, **QWEN)
    tensors[0, "down"][-1, -1] = 2 * abs(tensors[0, "down"][-1, -64:]).max()
    back = open_model(as_gguf(tmp_path / "m.gguf", model, tensors, "Q2_0"))
    assert back.config.weights == "float"
    assert "+2" in caplog.text
    assert_holds(back, tensors)


@pytest.mark.parametrize("seed", range(8))
def test_a_float_checkpoint_on_a_grid_loads_exactly(tmp_path, caplog, seed):
    """Each matrix has groups of its own, as TriLM's have from its shards."""
    caplog.set_level(logging.INFO)
    rng, (model, tensors) = np.random.default_rng(seed), published("matrix", 48, width=96, ffn=192)
    groups = [("matrix", 96), (48, 96), (32, 48), (32, 96)][seed % 4]
    for at, group in zip([(0, "output"), (1, "down")], rng.permutation(np.array(groups, object)), strict=True):
        tensors[at] = on_grid(tensors[at].shape, group, rng)
    tensors[0, "query"][:] = 0
    dtype = [np.float16, jnp.bfloat16, np.float32][seed % 3]
    back = open_model(as_folder(tmp_path / "m", model, tensors, dtype))
    assert (back.config.scale_group or 96, *form_of(back)[3:]) == ([96, 48, 16, 32][seed % 4], None, 48)
    assert "loads as ternary" in caplog.text
    assert_holds(back, {at: values.astype(dtype) for at, values in tensors.items()})


@pytest.mark.parametrize("change", ["one value", "all zeros", "our export"])
def test_what_only_resembles_a_ternary_model_stays_float(tmp_path, change):
    model, tensors = published(16, 16)
    tensors[1, "down"][-1, -2:] = (0.5, 0.25) if change == "one value" else 0
    tensors = {at: values * np.float16(change != "all zeros") for at, values in tensors.items()}
    back = open_model(as_folder(tmp_path / "m", model, tensors))
    if change == "our export":
        back = open_model(export(back.as_floats, "hf", tmp_path / "ours"))
    assert form_of(back) == ("float", None, False, 8, None)
    assert_holds(back, tensors)


def test_an_ordinary_float_model_is_told_from_a_few_rows(tmp_path, monkeypatch):
    folder, raw, sizes = as_folder(tmp_path / "m", *published(None)), Tensor.raw, []
    monkeypatch.setattr(Tensor, "raw", lambda *arguments: (rows := raw(*arguments), sizes.append(len(rows)))[0])
    assert open_model(folder).config.weights == "float"
    assert sum(sizes) == 4


@pytest.mark.slow
def test_exports_keep_ternary_tables_float_activations_and_every_scale(tmp_path, caplog):
    model, tensors = published(128, 128, **QWEN)
    for at in (None, "head"), (0, "up"):  # Among float16's smallest.
        tensors[at][0] = np.sign(tensors[at][0]) * np.float16(3e-7)
    source = open_model(as_folder(tmp_path / "m", model, tensors))
    path, folder = export(source, "gguf", tmp_path / "m.gguf"), export(source, "hf", tmp_path / "ours")
    assert "stored as Q2_0" in caplog.text
    written = read_gguf(path)[1]
    for at in (None, "embedding"), (None, "head"), (0, "up"):
        assert written[gguf_name(ModelConfig(), *at)].raw().tobytes() == q2_0(tensors[at])
    assert json.loads((folder / "bitnet_export.json").read_text())["format_version"] == 3
    wide = export(source, "gguf", tmp_path / "wide.gguf", ternary_type="Q4_0", embedding_type="F32")
    assert {tensor.tensor_type.name for tensor in gguf.GGUFReader(wide).tensors} == {"Q4_0", "F32"}
    for back in map(open_model, (path, folder, wide)):
        assert (back.config, back.table_group) == (source.config, 128)
        assert_holds(back, tensors)
    with pytest.raises(InputError, match="would round its activations"):
        export(source, "hf-latent", tmp_path / "latent")
    with pytest.raises(InputError, match="table_group"):
        export(dataclasses.replace(source, table_group=256), "gguf", tmp_path / "m.gguf")


@pytest.mark.slow
def test_i2_s_in_and_out(tmp_path):
    model, tensors = published("matrix", width=128, ffn=384, layers=1, activation="relu2")
    path = as_gguf(tmp_path / "theirs.gguf", model, tensors, "I2_S", architecture="bitnet-b1.58")
    back = open_model(path)
    assert back.config == dataclasses.replace(model.config, weights="ternary")
    assert_holds(back, tensors)
    with pytest.raises(InputError, match="--ternary-type I2_S"):
        export(back, "gguf", tmp_path / "m.gguf")
    ours = export(back, "gguf", tmp_path / "m.gguf", ternary_type="i2_s")
    keys, content = read_gguf(ours)[0], ours.read_bytes()
    assert (keys["general.architecture"], keys["general.file_type"]) == ("bitnet-b1.58", 40)
    assert all(i2_s(tensors[0, name]) in content for name in ("query", "key", "down"))
    for settings, message in (
        ({"per_channel": True}, "one scale for each matrix"),
        ({"ffn": 192}, "multiples of 128, not 192"),
        ({"sub_norms": False}, "only with sub-norms"),
    ):
        with pytest.raises(InputError, match=message):
            changed = dataclasses.replace(back, config=dataclasses.replace(back.config, **settings))
            export(changed, "gguf", tmp_path / "m.gguf", ternary_type="I2_S")
    path.write_bytes(path.read_bytes()[:-33] + b"\xff" + path.read_bytes()[-32:])
    with pytest.raises(InputError, match="isn't ternary"):
        open_model(path).projection(0, "down")


def test_2b4ts_file_has_llama_3s_tokenizer_without_naming_it():
    tokens = [
        "1",
        "2",
        "12",
        "1212",
        *(f"t{token}" for token in range(127_996)),
        "<|begin_of_text|>",
        "<|end_of_text|>",
    ]
    keys = {
        "model": "gpt2",
        "tokens": tokens,
        "merges": ["1 2", "12 12"],
        "bos_token_id": 128_000,
        "eos_token_id": 128_001,
    }
    tokenizer, conventions = gguf_tokenizer.read_tokenizer({f"tokenizer.ggml.{k}": v for k, v in keys.items()}, "m")
    assert (tokenizer.encode("1212"), conventions.bos_id) == ([2, 0, 1], 128_000)  # Three digits at a time.


def assert_is_absmean_of(model, tensors):
    latent = np.float32(tensors[1, "up"].T)
    codes, scale = model.projection(1, "up").ternary
    np.testing.assert_allclose(scale.item(), abs(latent).mean(), rtol=1e-6)
    np.testing.assert_array_equal(codes, np.clip(np.rint(latent / scale), -1, 1))
    assert form_of(model) == ("ternary", None, False, 8, None)


@pytest.mark.parametrize(("name", "config"), [("Falcon-E-1B-Base", {}), ("m", {"is_bitnet_config": True})])
def test_latent_weights_are_pointed_out_and_can_be_named(tmp_path, caplog, name, config):
    model, tensors = published(None, sub_norms=False)
    folder = as_folder(tmp_path / name, model, tensors, **config)
    assert_is_absmean_of(open_model(f"latent:{folder}"), tensors)
    assert not caplog.text
    assert open_model(folder).config.weights == "float"
    assert f"latent:{folder}" in caplog.text


def test_1bitllms_names(tmp_path, caplog):
    model, tensors = published(None, tokenizer=bpe())
    theirs = {"model_type": "llama", "architectures": ["BitnetForCausalLM"], "weight_bits": 1, "input_bits": 8}
    folder = as_folder(tmp_path / "m", model, tensors, auto_map={"AutoConfig": "a.B"}, **theirs)
    renamed = {
        name.replace("attn_sub_norm", "inner_attn_ln").replace("ffn_sub_norm", "ffn_layernorm"): values
        for name, values in safetensors.numpy.load((folder / "model.safetensors").read_bytes()).items()
    }
    safetensors.numpy.save_file(renamed, folder / "model.safetensors")
    added = {"600": {"content": "<pad>", "special": True}}
    edit_json(folder / "tokenizer_config.json", tokenizer_class="BitnetTokenizer", added_tokens_decoder=added)
    back = open_model(folder)
    assert (back.config, caplog.text) == (dataclasses.replace(model.config, weights="ternary"), "")
    assert_is_absmean_of(back, tensors)
    for name in ("attention_sub_norm", "ffn_sub_norm"):
        np.testing.assert_array_equal(back.gain(1, name), tensors[1, name])
    edit_json(folder / "config.json", input_bits=4)
    with pytest.raises(InputError, match="input_bits=4"):
        open_model(folder)


def test_the_rest_is_refused_by_name(tmp_path, capsys):
    model, tensors = published(128, **QWEN)
    cut = as_gguf(tmp_path / "cut.gguf", model, tensors, "Prism's Q2_0")
    cut.write_bytes(cut.read_bytes()[:-100])
    refusals = {
        as_gguf(tmp_path / "a.gguf", model, tensors, "Q1_0"): "type Q1_0",
        as_gguf(tmp_path / "b.gguf", model, tensors, "F16", architecture="qwen2moe"): "mixture of experts",
        as_folder(tmp_path / "c", model, tensors, model_type="qwen2"): "biases",
        as_folder(tmp_path / "d", model, tensors, model_type=None, architectures=["MiniCPMForCausalLM"]): "scalings",
        as_folder(tmp_path / "f", model, tensors, head_dim=10**12): "invalid head_dim",
        as_folder(tmp_path / "g", model, tensors, hidden_size=10**12): "invalid hidden_size",
        as_folder(tmp_path / "h", model, tensors, vocab_size=-1): "invalid vocab_size",
        cut: "before the end of blk.0.ffn_down",
        f"latent:{as_folder(tmp_path / 'e', model, tensors)}": "already loads as ternary",
        f"latent:{BONSAI}": "float transformers folder",
        "latent:": "float transformers folder",
        "random:table_group=24": "multiple of 16",
    }
    for name, message in refusals.items():
        assert cli.run(["generate", str(name)]) == 2
        assert message in capsys.readouterr().err


def test_a_generated_model_may_have_bonsais_form():
    model = open_model(BONSAI)
    assert form_of(model) == ("ternary", 128, False, None, 128)
    table, (_, scale) = model.table("embedding", slice(None)), model.projection(1, "down").ternary
    np.testing.assert_array_equal(model.table("embedding", slice(7, 9)), table[7:9])
    assert {len(np.unique(abs(group))) for group in table.reshape(-1, 128)} == {2}
    assert scale.shape == (3, 256)
    np.testing.assert_array_equal(np.float16(scale), scale)


def test_a_run_that_knew_its_teacher_as_floats_still_finds_it(tmp_path):
    folder = as_folder(tmp_path / "m", *published(16))
    config = Config(model=ModelConfig(context=16), distill=DistillConfig(str(folder)))
    teacher = open_teacher(config)
    for known in teacher, teacher.as_floats:
        assert open_teacher(config, fingerprint_of(known)).config == known.config


def test_a_run_may_choose_other_scales_or_floats(tmp_path):
    source = f"model.init_from={as_folder(tmp_path / 'm', *published(16))}"
    for choice, expected in (
        ("run.seed=1", ("ternary", 16, False, None)),
        ("model.per_channel=true", ("ternary", None, True, None)),
        ("model.weights=float", ("float", None, False, 8)),
    ):
        model = resolve(bitnet_jax.load_config("quickstart", [source, choice])).config.model
        assert (model.weights, model.scale_group, model.per_channel, model.activation_bits) == expected


@pytest.mark.release
@pytest.mark.parametrize("prefix", ["", "latent:"])
def test_as_a_source_a_teacher_and_a_base(tiny, tmp_path, monkeypatch, prefix):
    as_folder(tmp_path / "m", *(published(None) if prefix else published(16, 16)))
    monkeypatch.chdir(tmp_path)
    shared = f"model.init_from={prefix}m", "tokenizer.kind=pretrained", "train.steps=2", "train.log_every=1"
    student = bitnet_jax.train(tiny(*shared, f"distill.teacher={prefix}m", "distill.weight=1"))
    assert read_rows(student.run_dir)[1]["loss"] < 1e-3  # It starts as its teacher.
    tuned = bitnet_jax.train(tiny(*shared, "lora.rank=2", name="tuned"))
    monkeypatch.chdir(student.run_dir)
    assert open_model(tuned.run_dir).adapters.base.origin == f"{prefix}{tmp_path / 'm'}"
