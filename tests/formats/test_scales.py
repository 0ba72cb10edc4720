"""Finer scales, other grids and float parts in exports, against the formats' own readers."""

import dataclasses
import json

import gguf
import numpy as np
import pytest
import safetensors.numpy

from bitnet_jax import InputError
from bitnet_jax.core.quant import Quantized
from bitnet_jax.formats.exporting.export import export
from bitnet_jax.formats.gguf import writer
from bitnet_jax.formats.opening import open_model
from bitnet_jax.lora.identity import check_base, read_base
from bitnet_jax.lora.merging import merged
from bitnet_jax.weights.latent import from_codes
from bitnet_jax.weights.stored import Adapters, Projection
from tests.formats.models import random_model, weights_of
from tests.streaming.adapted import LORA, random_adapters

WIDE = {"width": 256, "ffn": 512, "layers": 1}


def in_float16(projection):
    if projection.ternary is None:
        return np.float16(projection.latent)
    codes, scale = projection.ternary
    return weights_of(Projection(None, Quantized(codes, np.float16(scale))))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (WIDE | {"per_channel": True, "sub_norms": False}, "TQ2_0"),
        (WIDE | {"scale_group": 256}, "TQ1_0"),
        ({"width": 64, "ffn": 128, "scale_group": 64, "sub_norms": False}, "Q4_0"),
        ({"scale_group": 16}, "F16"),
        ({"quantizer": "two_bit", "float_layers": (-1,), "float_projections": ("key",)}, "Q4_0"),
        ({"quantizer": "four_bit", "scale_group": 32}, "Q4_0"),
        ({"quantizer": "eight_bit", "per_channel": True}, "Q8_0"),
    ],
    ids=str,
)
def test_a_file_holds_the_codes_and_scales_exactly(tmp_path, settings, expected):
    model = random_model(**settings)
    is_asked = model.config.quantizer == "absmean" and expected != "F16"
    path = export(model, "gguf", tmp_path / "m.gguf", ternary_type=expected if is_asked else None)
    reader, back = gguf.GGUFReader(path), open_model(path)
    [down] = [tensor for tensor in reader.tensors if tensor.name == "blk.0.ffn_down.weight"]
    assert down.tensor_type.name == expected
    np.testing.assert_array_equal(
        gguf.dequantize(down.data, down.tensor_type).T, in_float16(model.projection(0, "down"))
    )
    assert back.config == model.config
    assert json.loads(reader.fields["bitnet_jax.export"].contents())["format_version"] == 2
    for place in ((layer, name) for layer in range(model.config.layers) for name in ("query", "key", "down")):
        np.testing.assert_array_equal(weights_of(back.projection(*place)), in_float16(model.projection(*place)))


@pytest.mark.parametrize("seed", range(3))
def test_a_float_projection_on_a_grid_of_four_bits_is_stored_exactly_as_q4_0(tmp_path, seed):
    model, rng = random_model(float_projections=("value", "down")), np.random.default_rng(seed)
    tops = np.repeat(rng.integers(0, 8, (2, 32)), 32, axis=0)
    scales = np.repeat(rng.integers(128, 256, (2, 32)) * 2.0 ** rng.integers(-23, -8, (2, 32)), 32, axis=0)
    exact = np.float32(rng.integers(-tops, tops + 1) * scales)
    nearly = exact.copy()
    nearly[-2:, -1] = np.array([1, 8]) * scales[-1, -1]

    def projection(layer, name):
        return Projection((exact, nearly)[layer], None) if name == "down" else model.projection(layer, name)

    path = export(dataclasses.replace(model, projection=projection), "gguf", tmp_path / "m.gguf")
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    down, *others = (tensors[f"blk.{name}.weight"] for name in ("0.ffn_down", "1.ffn_down", "0.attn_v"))
    assert [each.tensor_type.name for each in (down, *others)] == ["Q4_0", "F16", "F16"]
    np.testing.assert_array_equal(gguf.dequantize(down.data, down.tensor_type).T, exact)


@pytest.mark.parametrize(
    "settings", [{"per_channel": True}, {"scale_group": 16, "float_layers": (-1,)}, {"float_projections": ("key",)}]
)
def test_a_folder_holds_codes_times_scales_as_a_float_checkpoint(tmp_path, settings):
    model = random_model(**settings)
    folder = export(model, "hf", tmp_path / "m")
    assert "quantization_config" not in json.loads((folder / "config.json").read_text())
    down = safetensors.numpy.load_file(folder / "model.safetensors")["model.layers.0.mlp.down_proj.weight"]
    np.testing.assert_array_equal(down.T, weights_of(model.projection(0, "down")))
    back = open_model(folder)
    assert back.config == model.config
    for ours, theirs in zip(*(each.projection(0, "down").ternary for each in (model, back)), strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_a_plain_model_is_still_written_in_the_first_format(tmp_path):
    folder = export(random_model(), "hf", tmp_path / "m")
    assert json.loads((folder / "bitnet_export.json").read_text())["format_version"] == 1


def test_another_programs_blocks_may_each_have_a_scale(tmp_path, monkeypatch):
    model, metadata = random_model(**WIDE, scale_group=256), writer._metadata

    def without_ours(*arguments):
        return {key: value for key, value in metadata(*arguments).items() if not key.startswith("bitnet_jax")}

    monkeypatch.setattr(writer, "_metadata", without_ours)
    writer.write_gguf_model(model, tmp_path / "m.gguf", "m", "TQ2_0", "F16")
    back = open_model(tmp_path / "m.gguf")
    assert back.config.scale_group == 256
    np.testing.assert_array_equal(weights_of(back.projection(0, "down")), in_float16(model.projection(0, "down")))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda codes, scale: (codes * 9, scale), "codes from -9 to 9"),
        (lambda codes, scale: (codes, scale[:, :1]), r"scales \(1, 1\)"),
        (lambda codes, scale: (codes, scale * np.where(np.arange(scale.shape[1]) == 3, 1e-9, 1)), "as float16"),
    ],
)
def test_weights_that_do_not_fit_their_settings_are_refused(tmp_path, change, message):
    model = random_model(per_channel=True)
    changed = dataclasses.replace(model, projection=lambda *at: from_codes(*change(*model.projection(*at).ternary)))
    with pytest.raises(InputError, match=message):
        export(changed, "gguf", tmp_path / "m.gguf")
    assert not list(tmp_path.iterdir())


def test_a_ternary_type_is_refused_for_another_grid(tmp_path):
    with pytest.raises(InputError, match="no effect on a model with codes from -2 to 1"):
        export(random_model(quantizer="two_bit"), "gguf", tmp_path / "m.gguf", ternary_type="TQ1_0")


def test_merging_widens_only_the_projections_that_the_adapters_change():
    model = random_model(quantizer="two_bit", scale_group=16, float_projections=("key",))
    params = random_adapters(model.config)
    params["blocks"]["down"]["b"]["kernel"] *= 0
    result = merged(dataclasses.replace(model, adapters=Adapters(LORA, params, None)))
    for name in ("up", "key"):
        a, b = (params["blocks"][name][side]["kernel"][1] for side in "ab")
        expected = weights_of(model.projection(1, name)) + 1.5 * a @ b
        np.testing.assert_allclose(weights_of(result.projection(1, name)), expected, atol=1e-6)
    assert result.config.is_float(1, "up") and not result.config.is_float(1, "down")
    np.testing.assert_array_equal(*(each.projection(1, "down").ternary.codes for each in (result, model)))


def test_a_bases_fingerprints_tell_its_scales_apart_and_float_layers_are_refused():
    models = random_model(), random_model(scale_group=16), random_model(scale_group=32)
    assert len({fingerprint for model in models for fingerprint in read_base(model).fingerprints}) == 6
    with pytest.raises(InputError, match=r"model\.float_layers"):
        check_base(random_model(float_layers=(0,)))


def test_a_model_that_only_trained_differently_keeps_its_latent_weights(tmp_path):
    model = random_model()
    masked = dataclasses.replace(model, config=dataclasses.replace(model.config, quantizer="trust_mask"))
    back = open_model(export(masked, "hf-latent", tmp_path / "latent"))
    assert back.config == model.config
    np.testing.assert_array_equal(back.projection(1, "up").ternary.codes, model.projection(1, "up").ternary.codes)
