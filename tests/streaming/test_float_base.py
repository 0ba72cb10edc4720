import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import bitnet_jax
from bitnet_jax import InputError, cli
from bitnet_jax.backends.tensors import projection_shapes
from bitnet_jax.formats.opening import open_model
from bitnet_jax.lora.identity import read_base
from bitnet_jax.lora.streaming.layout import LayerLayout
from bitnet_jax.weights.stored import Projection
from tests import reference
from tests.formats.models import random_model
from tests.streaming.adapted import random_adapters
from tests.streaming.test_passes import ROWS, merged_params, opened, results
from tests.support import train_until


def float_model(kind, odd_weight=None):
    """Its weights fit `kind`, but for any `odd_weight` at the very end."""
    stored = random_model(weights="float")

    def projection(layer, name):
        values = np.float32(stored.projection(layer, name).latent.astype(jnp.dtype(kind)))
        if odd_weight and (layer, name) == (1, "down"):
            values[-1, -1] = odd_weight
        return Projection(values, None)

    return dataclasses.replace(stored, projection=projection)


@pytest.mark.parametrize("tier", ["resident", "host", "disk"])
@pytest.mark.parametrize(
    ("kind", "odd_weight", "held"),
    [("bfloat16", None, "bfloat16"), ("float16", None, "float16"), ("bfloat16", 0.1, "float32")],
)
def test_the_weights_take_16_bits_only_where_that_is_exact(tmp_path, tier, kind, odd_weight, held):
    stored = float_model(kind, odd_weight)
    with opened(stored, tier=tier, folders=(str(tmp_path),)) as base:
        for index, layer in base.layers.visit(range(2)):
            for name in projection_shapes(stored.config):
                assert layer[name]["kernel"].dtype == held
                assert (np.float32(layer[name]["kernel"]) == stored.projection(index, name).latent).all()


def test_a_store_is_opened_again_without_reading_the_layers(tmp_path):
    stored, streaming = float_model("bfloat16"), {"tier": "disk", "folders": (str(tmp_path),)}
    with (
        opened(stored, **streaming) as first,
        opened(dataclasses.replace(stored, projection=None), **streaming) as again,
    ):
        assert again.identity == first.identity and again.layout.size < 0.6 * LayerLayout(stored.config).size
    (manifest,) = tmp_path.glob("*/manifest.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"float_type": "words"}))
    with pytest.raises(InputError, match="manifests are damaged"):
        opened(stored, **streaming)


def test_the_fingerprint_sees_one_weight():
    one, other = (read_base(float_model("bfloat16", weight)).fingerprints for weight in (0.25, 0.5))
    assert set(one).isdisjoint(other)


@pytest.mark.parametrize("path", ["native", "XLA"])
@pytest.mark.slow
def test_streamed_or_not_it_is_the_merged_model_in_numpy(tmp_path, path):
    stored = float_model("bfloat16")
    resident = results(stored, path)
    jax.tree.map(np.testing.assert_array_equal, results(stored, path, tier="disk", folders=(str(tmp_path),)), resident)
    params = merged_params(stored, random_adapters(stored.config))
    expected = reference.logits(params, stored.config, ROWS[0][0, :-1], np.matmul)
    assert reference.relative_error(resident[0][1][0], expected) < 1e-5


@pytest.mark.slow
def test_a_run_resumes_on_another_tier_exports_and_merges_without_loss(tiny, tmp_path, capsys):
    base = bitnet_jax.export(float_model("bfloat16"), "hf", tmp_path / "base")
    settings = f"model.init_from={base}", "lora.rank=2", "optimizer.lr=0.03", "run.export=peft"
    whole = bitnet_jax.train(tiny(*settings, name="whole"))
    train_until(6, tiny(*settings, "streaming.tier=host"))
    result = bitnet_jax.train(tiny(*settings, "streaming.tier=disk"))
    assert result.weights_sha256 == whole.weights_sha256

    command = ["export", str(result.run_dir), "--format", "hf", "--output", str(tmp_path / "merged")]
    assert cli.run(command) == 2 and cli.run([*command, "--merge"]) == 0
    assert "can't hold" not in capsys.readouterr().err and open_model(tmp_path / "merged").adapters is None
    adapted, exported, merged, plain = (
        bitnet_jax.load(model, precision="float32").logits([5, 6, 7])
        for model in (result.run_dir, result.run_dir / "exports/peft", tmp_path / "merged", base)
    )
    np.testing.assert_array_equal(exported, adapted)
    assert reference.relative_error(merged, adapted) < 1e-5 and reference.relative_error(plain, adapted) > 0.1
    with pytest.raises(InputError, match="isn't the base"):
        bitnet_jax.load(result.run_dir, base=tmp_path / "merged")
