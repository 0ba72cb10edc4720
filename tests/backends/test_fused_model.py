"""Whole models on the fused operations: on a CPU here, and on the real thing under `make test-gpu`."""

import dataclasses

import jax
import numpy as np
import pytest

import bitnet_jax
from bitnet_jax.backends.attach import attach
from bitnet_jax.backends.choosing import Compute
from tests import reference
from tests.inference.test_language_model import random_model
from tests.model.test_transformer import IDS, SHAPE, VOCAB, lively_params
from tests.support import read_rows
from tests.training.test_step import assert_close, gradients

pytestmark = pytest.mark.gpu

ON_GPU = jax.default_backend() == "gpu"
only_on_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")


@pytest.mark.parametrize(
    "changes",
    [
        pytest.param("", marks=pytest.mark.core),
        pytest.param("model.weights=float model.remat=full", marks=pytest.mark.slow),
        pytest.param("model.activation_bits=null model.per_channel=true train.accumulate=2", marks=pytest.mark.slow),
        *(
            pytest.param(mesh, marks=[tier, pytest.mark.skipif(jax.device_count() < 4, reason="needs 4 devices")])
            for mesh, tier in (("mesh.data=4", pytest.mark.release), ("mesh.data=2 mesh.fsdp=2", pytest.mark.slow))
        ),
    ],
)
def test_the_gradients_are_the_references(tiny, changes):
    plain = "model.matmul=float" if "float" in changes else "model.matmul=fake"
    assert_close(
        gradients(tiny("model.matmul=fused", *changes.split())), gradients(tiny(plain, *changes.split())), 1e-3
    )


@pytest.mark.parametrize("matmul", ["fused", "int8"])
def test_float16_carries_a_residual_stream_of_millions(matmul):
    config, params = dataclasses.replace(SHAPE, activation="relu2"), lively_params(SHAPE)
    for name, factor in (("down", 1e3), ("ffn_sub_norm", 1e3), ("ffn_norm", 100)):
        params["blocks"][name] = jax.tree.map(lambda leaf, factor=factor: leaf * factor, params["blocks"][name])
    model = attach(config, VOCAB, Compute("float16", matmul))
    logits, state = jax.jit(lambda: model.apply({"params": params}, IDS[None], capture_intermediates=True))()
    assert abs(state["intermediates"]["blocks"]["__call__"][0][0]).max() > 1e6
    assert reference.kl_divergence(reference.logits(params, config, IDS), logits[0]) < 1e-3


@pytest.mark.release
@pytest.mark.parametrize("changes", [{}, {"window": 9, "document_mask": True}], ids=["plain", "rare"])
def test_bursts_on_the_device_write_what_single_steps_do(changes, monkeypatch):
    """Past the end of the context too, and with rows that finish at different times."""
    monkeypatch.setattr("bitnet_jax.inference.cached_rows.CPU_BURST_BYTES", 0)
    model, _ = random_model(dataclasses.replace(SHAPE, weights="float", **changes))
    ends_documents = model.decoder.model.clone(eos_id=model.generate_ids([97], 3, temperature=0)[-1])
    single, bursts = (
        dataclasses.replace(model, decoder=dataclasses.replace(model.decoder, model=ends_documents, on_cpu=on_cpu))
        for on_cpu in (True, False)
    )
    prompts = ["a", "", "a prompt that nearly fills it"]
    assert bursts.generate_batch(prompts, 45, temperature=0) == single.generate_batch(prompts, 45, temperature=0)
    assert bursts.generate_ids([1], 45, seed=3, top_k=9) == single.generate_ids([1], 45, seed=3, top_k=9)
    ids = [97, *bursts.generate_ids([97], 25, temperature=0, stop_at_eos=False)]
    assert ids[1:] == bursts.logits(ids[:-1]).argmax(-1).tolist()


@only_on_gpu
@pytest.mark.parametrize("changes", ["", "model.window=40", "model.document_mask=true"])
def test_a_default_run_learns_repeats_and_loads(tiny, changes):
    shape = "train.precision=auto model.width=128 model.heads=2 model.kv_heads=1 model.ffn=256 model.context=64"
    first, again = (bitnet_jax.train(tiny(*shape.split(), *changes.split(), name=name)) for name in "ab")
    assert first.matmul == "fused" and first.weights_sha256 == again.weights_sha256
    plain = bitnet_jax.train(tiny(*shape.split(), *changes.split(), "model.matmul=fake", "model.attention=dense"))
    losses = [[row.get("loss", row.get("val_loss")) for row in read_rows(run.run_dir)] for run in (first, plain)]
    np.testing.assert_allclose(*losses, rtol=1e-2)
    assert len(bitnet_jax.load(first.run_dir).generate_ids([1], 20, stop_at_eos=False)) == 20
