import json
import shutil
import tracemalloc

import gguf
import numpy as np
import pytest
import safetensors.numpy

from bitnet_jax import InputError, cli
from bitnet_jax.formats.exporting.export import export
from bitnet_jax.formats.opening import open_model
from bitnet_jax.weights.latent import effective_weights
from tests.formats.models import bpe, edit_json, probe_texts, random_model

QUANTIZATION = {"quant_method": "bitnet", "linear_class": "autobitlinear"}
WIDE = {"width": 256, "ffn": 256, "layers": 1}


@pytest.fixture
def folder(tmp_path):
    return export(random_model(), "hf", tmp_path / "m")


def rewritten_gguf(tmp_path, model, keys=None, convert=lambda name, values: (values, "F32"), extra=None):
    """An export as the gguf package writes it, without the keys that only we read."""
    reader = gguf.GGUFReader(export(model, "gguf", tmp_path / "ours.gguf", embedding_type="F32"))
    keys = dict(keys or {})
    writer = gguf.GGUFWriter(
        tmp_path / "theirs.gguf", keys.pop("architecture", None) or reader.fields["general.architecture"].contents()
    )
    for name, field in reader.fields.items():
        if not name.startswith(("GGUF.", "bitnet_jax.", "general.")) and name not in keys:
            writer.add_key_value(name, field.contents(), field.types[0], field.types[-1] if field.types[1:] else None)
    for name, value in keys.items():
        writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    tensors = {tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in reader.tensors}
    for name, values in (tensors | (extra or {})).items():
        values, kind = convert(name, values.copy()) if values.ndim == 2 else (values, "F32")
        kind = gguf.GGMLQuantizationType[kind]
        writer.add_tensor(name, gguf.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return tmp_path / "theirs.gguf"


@pytest.mark.parametrize("kind", ["TQ1_0", "TQ2_0", "F16"])
def test_a_ternary_gguf_from_another_writer(tmp_path, kind):
    def convert(name, values):
        values[3] = 0  # Its blocks get the scale 0.
        return values, kind if name.startswith("blk") else "Q5_1"

    model, extra = random_model(bpe(), **WIDE), {"blk.0.ffn_up.scale": np.float32([2])}
    back = open_model(rewritten_gguf(tmp_path, model, convert=convert, extra=extra))
    (codes, scale), found = model.projection(0, "up").ternary, back.projection(0, "up")
    codes[:, 3] = 0
    np.testing.assert_array_equal(found.ternary.codes, codes)
    assert (found.latent, found.ternary.scale) == (None, 2 * np.float16(scale))
    np.testing.assert_allclose(back.table("embedding", slice(9, 99)), model.table("embedding", slice(9, 99)), atol=0.02)
    assert [*map(back.tokenizer.encode, probe_texts())] == [*map(bpe().encode, probe_texts())]


def test_a_float_gguf_from_another_writer(tmp_path):
    model = random_model(weights="float", sub_norms=False)
    keys = {"tokenizer.ggml.add_bos_token": True, "tokenizer.chat_template": "{{ 1 }}"}
    back = open_model(rewritten_gguf(tmp_path, model, keys))
    assert (back.config, back.conventions.bos_id, back.conventions.chat_template) == (model.config, 256, "{{ 1 }}")
    np.testing.assert_array_equal(back.projection(1, "key").latent, np.float16(model.projection(1, "key").latent))


def with_row_scales_in_one_projection(name, values):
    return values * (np.arange(len(values))[:, None] if "ffn_up" in name else 1), "TQ2_0"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keys": {"architecture": "gemma"}}, "architecture gemma"),
        ({"keys": {"bitnet.rope.scaling.type": "longrope"}}, "rope.scaling.type=longrope"),
        ({"keys": {"bitnet.attention.sliding_window": 4}}, "sliding_window=4"),
        ({"keys": {"bitnet.feed_forward_length": 512}}, "inconsistent"),
        ({"keys": {"tokenizer.ggml.pre": "tekken"}}, "pre=tekken"),
        ({"extra": {"rope_freqs.weight": np.ones(32, np.float32)}}, "rope_freqs"),
        ({"convert": with_row_scales_in_one_projection}, "several magnitudes"),
    ],
)
@pytest.mark.slow
def test_gguf_features_are_refused_by_name(tmp_path, options, message):
    path = rewritten_gguf(tmp_path, random_model(**WIDE), **options)
    with pytest.raises(InputError, match=message):
        open_model(path).projection(0, "up")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "model_type=gpt2"),
        ({"architectures": ["BitNetForSequenceClassification"]}, "architectures"),
        ({"model_type": "llama", "architectures": None, "auto_map": {"a": "b"}}, "auto_map"),
        ({"model_type": "llama", "architectures": None}, "ffn_sub_norm"),
        ({"hidden_act": "gelu"}, "hidden_act=gelu"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 8}}, "rope_scaling of the type dynamic"),
        ({"rope_scaling": {"type": "yarn", "factor": 8, "mscale": 2}}, "rope_scaling.mscale=2"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "factor is missing"),
        ({"attention_bias": True}, "attention_bias"),
        ({"sliding_window": 4}, "sliding_window"),
        ({"head_dim": 16}, "inconsistent"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quant_method=gptq"),
        ({"quantization_config": QUANTIZATION | {"use_rms_norm": True}}, "use_rms_norm"),
        ({"quantization_config": QUANTIZATION | {"modules_to_not_convert": ["q_proj"]}}, "modules_to_not_convert"),
        ({"quantization_config": None}, "holds integers"),
        ({"num_hidden_layers": 3}, "lacks the tensor model.layers.2"),
        ({"num_hidden_layers": 1}, "holds the tensor model.layers.1"),
        ({"num_hidden_layers": 10**12}, "layers"),
        ({"num_attention_heads": 5}, "don't fit together"),
        ({"hidden_size": "wide"}, "invalid hidden_size"),
        ({"vocab_size": 300}, "inconsistent"),
        ({"tie_word_embeddings": False}, "lacks the tensor lm_head"),
    ],
)
@pytest.mark.slow
def test_config_features_are_refused_by_name(folder, changes, message):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(InputError, match=message):
        open_model(folder)


def test_shards_with_a_dividing_scale_and_a_config_from_windows(folder):
    tensors, shards = safetensors.numpy.load_file(folder / "model.safetensors"), {}
    (folder / "model.safetensors").unlink()
    for index, (name, values) in enumerate(tensors.items()):
        shards.setdefault(f"{index % 3}.safetensors", {})[name] = 1 / values if "scale" in name else values
    for file, content in shards.items():
        safetensors.numpy.save_file(content, folder / file)
    weight_map = {name: file for file, content in shards.items() for name in content}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    edit_json(folder / "config.json", quantization_config={"quant_method": "bitnet"})
    (folder / "config.json").write_text((folder / "config.json").read_text() + "\r\n", encoding="utf-8-sig")
    found, expected = (effective_weights(model.projection(1, "down")) for model in (open_model(folder), random_model()))
    np.testing.assert_allclose(found, expected, rtol=1e-6)
    (folder / "1.safetensors").unlink()
    with pytest.raises(InputError, match=r"1\.safetensors"):
        open_model(folder)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("model.layers.0.mlp.up_proj.weight", np.full((16, 32), 255, np.uint8), "isn't ternary"),
        ("model.layers.0.mlp.up_proj.weight_scale", np.float32([np.nan]), "NaN"),
        ("lm_head.weight", np.zeros((257, 32), np.float32), "tie_word_embeddings"),
    ],
)
def test_inconsistent_weights(folder, name, value, message):
    file = folder / "model.safetensors"
    safetensors.numpy.save_file(safetensors.numpy.load(file.read_bytes()) | {name: value}, file)
    (folder / "bitnet_export.json").unlink()  # Its checksum would show the edit first.
    with pytest.raises(InputError, match=message):
        open_model(folder).projection(0, "up")


def test_a_tokenizer_larger_than_the_embedding(folder, tmp_path):
    shutil.copy(export(random_model(bpe()), "hf", tmp_path / "other") / "tokenizer.json", folder)
    with pytest.raises(InputError, match="only 257 rows"):
        open_model(folder)


def test_cut_off_files_exit_2(folder, tmp_path, capsys):
    file = export(random_model(), "gguf", tmp_path / "m.gguf")
    names = ("model.safetensors", "config.json", "tokenizer.json", "bitnet_export.json")
    for model, path in ((file, file), *((folder, folder / name) for name in names)):
        whole = path.read_bytes()
        for size in (0, 6, 100, len(whole) // 2, len(whole) - 40):
            path.write_bytes(whole[:size])
            assert cli.run(["generate", str(model)]) == 2
            assert str(model) in capsys.readouterr().err
        path.write_bytes(whole)


def test_what_is_no_model(folder, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="no checkpoint last"):
        open_model(folder, "last")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    monkeypatch.chdir(tmp_path)
    for model, message in (("m", "never loaded"), ("m/typo", "doesn't exist. Name"), ("m/config.json", "not a GGUF")):
        with pytest.raises(InputError, match=message):
            open_model(model)


@pytest.mark.parametrize("format", ["hf", "gguf"])
def test_reading_never_holds_the_expanded_model(tmp_path, format):
    path = export(random_model(width=256, ffn=256, layers=12, kv_heads=4), format, tmp_path / "m")
    tracemalloc.start()
    try:
        model = open_model(path)
        assert sum(model.projection(layer, "up").ternary.codes.size for layer in range(12)) == 12 * 256 * 256
        assert tracemalloc.get_traced_memory()[1] < 12 * 7 * 256 * 256 / 4
    finally:
        tracemalloc.stop()
