import dataclasses
import errno
import json

import gguf
import numpy as np
import pytest
import safetensors.numpy

import bitnet_jax
from bitnet_jax import BitnetError, InputError, StorageError, cli
from bitnet_jax.core.quant import Quantized
from bitnet_jax.data.rendering.conventions import Conventions
from bitnet_jax.data.tokenizers.simple import CharTokenizer
from bitnet_jax.formats.exporting.export import export
from bitnet_jax.formats.gguf import writer as gguf_writer
from bitnet_jax.formats.hf import writer as hf_writer
from bitnet_jax.formats.opening import open_model
from bitnet_jax.weights.latent import unambiguous_latent_weights
from bitnet_jax.weights.stored import Projection
from tests.formats.models import bpe, edit_json, probe_texts, random_model
from tests.support import snapshot

FORMATS = ["hf", "hf-latent", "gguf"]


@pytest.mark.core
@pytest.mark.slow
def test_a_run_exported_by_the_command_gives_the_same_logits(finished_run, tmp_path, capsys):
    arguments = ["export", str(finished_run.run_dir), "--format", "hf", "--output", str(tmp_path / "a" / "b")]
    assert cli.run([*arguments, "--checkpoint", "last"]) == 0
    ours, exported = bitnet_jax.load(finished_run.run_dir, "last"), bitnet_jax.load(capsys.readouterr().out.strip())
    np.testing.assert_array_equal(exported.logits(range(9)), ours.logits(range(9)))
    assert not any(str(tmp_path.parent).encode() in content for content in snapshot(tmp_path).values())


@pytest.mark.parametrize(
    ("sizes", "ternary_type", "expected"),
    [
        ((256, 512), "TQ2_0", "TQ2_0"),
        ((256, 512), "tq1_0", "TQ1_0"),
        ((256, 96), None, "Q4_0"),
        ((32, 50), None, "F16"),
    ],
)
def test_the_gguf_package_reads_our_codes(tmp_path, caplog, sizes, ternary_type, expected):
    model = random_model(width=sizes[0], ffn=sizes[1], layers=1)
    path = export(model, "gguf", tmp_path / "m.gguf", ternary_type=ternary_type, embedding_type="q8_0")
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    down, table = tensors["blk.0.ffn_down.weight"], tensors["token_embd.weight"]
    codes, scale = model.projection(0, "down").ternary
    assert (down.tensor_type.name, table.tensor_type.name) == (expected, "Q8_0")
    np.testing.assert_array_equal(gguf.dequantize(down.data, down.tensor_type), codes.T * np.float16(scale))
    embedding = gguf.dequantize(table.data, table.tensor_type)
    np.testing.assert_allclose(embedding, model.table("embedding", slice(None)), atol=2e-3)
    np.testing.assert_array_equal(open_model(path).table("embedding", slice(5, 9)), embedding[5:9])
    assert (f"stored as {expected}" in caplog.text) == (not expected.startswith("TQ"))


def test_the_safetensors_package_reads_our_packing(tmp_path):
    model = random_model()
    tensors = safetensors.numpy.load_file(export(model, "hf", tmp_path / "m") / "model.safetensors")
    packed, (codes, scale) = tensors["model.layers.1.mlp.up_proj.weight"], model.projection(1, "up").ternary
    for row in range(64):
        np.testing.assert_array_equal(packed[row % 16] >> 2 * (row // 16) & 3, codes[:, row] + 1)
    assert tensors["model.layers.1.mlp.up_proj.weight_scale"] == scale


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    "settings", [{"document_mask": True}, {"sub_norms": False, "tie_head": False}, {"weights": "float"}]
)
def test_what_comes_back(tmp_path, format, settings):
    conventions = Conventions(1, frozenset({0}), {"<unk>": 0}, "{{ messages }}", {"eos_token": "<|endoftext|>"})
    reading = bitnet_jax.config.DataConfig(text_key="body")
    model = dataclasses.replace(random_model(bpe(), 7, **settings), conventions=conventions, reading=reading)
    back = open_model(export(model, format, tmp_path / "m"))
    assert (back.config, back.vocab_size, back.conventions, back.reading) == (model.config, 607, conventions, reading)
    assert back.tokenizer.fingerprint == bpe().fingerprint


@pytest.mark.parametrize("kind", ["bpe", "byte", "char"])
def test_the_tokenizer_json_gives_our_ids(tmp_path, kind):
    texts = probe_texts()
    tokenizer = {"bpe": bpe(), "byte": None, "char": CharTokenizer("".join(sorted(set("".join(texts)))))}[kind]
    model = random_model(tokenizer)
    folder = export(model, "hf", tmp_path / "m")
    edit_json(folder / "tokenizer_config.json", chat_template="edited")
    back = open_model(folder)
    assert (back.tokenizer.kind, back.conventions.chat_template) == ("pretrained", "edited")
    for text in texts:
        assert back.tokenizer.encode(text) == model.tokenizer.encode(text)
        assert back.tokenizer.decode(model.tokenizer.encode(text)) == text


def test_packed_weights_become_latent_ones_with_the_same_codes_and_scale(tmp_path):
    model = random_model()
    folder = export(export(model, "hf", tmp_path / "packed"), "hf-latent", tmp_path / "latent")
    latent = safetensors.numpy.load_file(folder / "model.safetensors")["model.layers.0.mlp.up_proj.weight"].T
    codes, scale = model.projection(0, "up").ternary
    np.testing.assert_allclose(np.abs(latent).mean(), scale, rtol=1e-6)
    np.testing.assert_array_equal(np.clip(np.rint(latent / scale), -1, 1), codes)


def test_a_latent_weight_on_the_threshold_keeps_its_code_under_another_rounding_of_the_scale():
    latent, codes = np.float32([[0.5, -0.5000001, 2.0, 1.0]]), np.int8([[0, -1, 1, 1]])
    moved = unambiguous_latent_weights(Projection(latent, Quantized(codes, np.float32([[1]]))))
    for scale in (1 - 1e-6, 1 + 1e-6):
        np.testing.assert_array_equal(np.clip(np.rint(moved / scale), -1, 1), codes)
    np.testing.assert_allclose(moved, latent, rtol=1e-5)


@pytest.mark.parametrize(
    ("format", "settings", "options", "message"),
    [
        ("gguf", {"activation": "relu2"}, {}, "model.activation=silu"),
        ("gguf", {"activation": "relu2", "sub_norms": False}, {}, "model.activation=silu"),
        ("gguf", {"tie_head": False}, {}, "model.tie_head=true"),
        *((format, {"window": 8}, {}, "model.window=null") for format in FORMATS),
        ("hf", {"ffn": 50}, {}, "hf-latent"),
        ("hf", {}, {"ternary_type": "TQ1_0"}, "no effect on hf"),
        ("gguf", {"weights": "float"}, {"ternary_type": "TQ1_0"}, "float weights"),
        ("gguf", {"width": 24}, {"embedding_type": "Q8_0"}, "multiple of 32"),
        ("gguf", {}, {"embedding_type": "Q4_K"}, "one of F32"),
        ("onnx", {}, {}, "one of hf"),
    ],
)
def test_refusals(tmp_path, format, settings, options, message):
    with pytest.raises(InputError, match=message):
        export(random_model(**settings), format, tmp_path / "m", **options)
    assert not list(tmp_path.iterdir())


def test_only_an_untouched_export_is_replaced(tmp_path):
    for format, name in (("hf", "m"), ("gguf", "m.gguf")):
        export(random_model(), format, tmp_path / name)
        assert open_model(export(random_model(layers=1), format, tmp_path / name)).config.layers == 1
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "m" / "README.md").write_text("mine")
    before = snapshot(tmp_path)
    for format, name, message in (
        ("hf", "m", "README.md, which has changed"),
        ("hf", ".", "which no export wrote"),
        ("hf", "m.gguf", "isn't a folder"),
        ("gguf", "m", "isn't a file"),
        ("gguf", "notes.txt", "isn't an earlier export"),
        ("gguf", "notes.txt/m.gguf", "Can't write"),
    ):
        with pytest.raises(InputError, match=message):
            export(random_model(), format, tmp_path / name)
    with pytest.raises(InputError, match="the model itself"):
        export(tmp_path / "m.gguf", "gguf", tmp_path / "m.gguf")
    assert snapshot(tmp_path) == before


def test_a_failed_export_leaves_the_earlier_one(tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    export(random_model(), "hf", tmp_path / "m")
    export(random_model(), "gguf", tmp_path / "m.gguf")
    before, encode = snapshot(tmp_path), gguf_writer.encode_codes
    monkeypatch.setattr(hf_writer, "write_safetensors", full_disk)
    monkeypatch.setattr(gguf_writer, "encode_codes", lambda codes, scale, kind: encode(codes, scale * 1.002, kind))
    with pytest.raises(StorageError, match="No space left"):
        export(random_model(layers=1), "hf", tmp_path / "m")
    with pytest.raises(BitnetError, match="differs from its source in query of layer 0"):
        export(random_model(layers=1), "gguf", tmp_path / "m.gguf")
    assert snapshot(tmp_path) == before
    assert len(list(tmp_path.iterdir())) == 2


def test_a_newer_format_version_is_refused(tmp_path):
    folder, file = export(random_model(), "hf", tmp_path / "m"), export(random_model(), "gguf", tmp_path / "m.gguf")
    assert json.loads((folder / "bitnet_export.json").read_text())["format_version"] == 1
    edit_json(folder / "bitnet_export.json", format_version=6)
    file.write_bytes(file.read_bytes().replace(b'{"format_version": 1', b'{"format_version": 6'))
    for path in (folder, file):
        with pytest.raises(InputError, match="format version 6"):
            open_model(path)


def test_an_ollama_folder_has_only_types_that_ollama_loads(tmp_path):
    def types(**settings):
        folder = export(random_model(width=256, ffn=256, layers=1, **settings), "ollama", tmp_path / "folder")
        return {tensor.tensor_type.name for tensor in gguf.GGUFReader(folder / "model.gguf").tensors} - {"F16", "F32"}

    assert (types(), types(scale_group=64), types(sub_norms=False, qk_norm=True)) == ({"TQ2_0"}, {"Q4_0"}, {"Q4_0"})
    with pytest.raises(InputError, match="Ollama doesn't load Q2_0"):
        export(random_model(), "ollama", tmp_path / "other", ternary_type="Q2_0")
    with pytest.raises(InputError, match="as Qwen's tokenizer does"):
        export(random_model(bpe(), sub_norms=False, qk_norm=True), "ollama", tmp_path / "other")
