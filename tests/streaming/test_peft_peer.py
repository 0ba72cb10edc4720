"""Against the real PEFT and transformers. With -s, each test prints what it measured."""

import dataclasses
import os
from contextlib import closing

import numpy as np
import pytest

import bitnet_jax
from bitnet_jax.backends.attach import attach
from bitnet_jax.backends.choosing import Compute
from bitnet_jax.backends.kernels.library import chosen_variant
from bitnet_jax.config import StreamingConfig
from bitnet_jax.formats.exporting.export import export
from bitnet_jax.formats.names import hf_name
from bitnet_jax.formats.opening import open_model
from bitnet_jax.lora.adapters import as_pairs
from bitnet_jax.lora.base import open_base
from bitnet_jax.lora.identity import read_base
from bitnet_jax.weights.stored import Adapters
from tests.formats.models import random_model
from tests.reference import kl_divergence, relative_error
from tests.streaming.adapted import LORA, Passes, one_device, random_adapters

pytestmark = pytest.mark.peer

IDS = np.random.default_rng(0).integers(257, size=(20, 16))
FLOAT = {"weights": "float", "sub_norms": False}


@pytest.fixture(scope="module", autouse=True)
def programs():
    global peft, torch, transformers
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    import peft
    import torch
    import transformers


def exported(tmp_path, format, **settings):
    stored = random_model(**settings)
    base = open_model(export(stored, format, tmp_path / "base"))
    adapted = dataclasses.replace(base, adapters=Adapters(LORA, random_adapters(base.config), read_base(base)))
    export(adapted, "peft", tmp_path / "adapters")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base", dtype=torch.float32)
    is_trainable = format == "hf-latent" or base.config.weights == "float"
    return adapted, peft.PeftModel.from_pretrained(theirs, tmp_path / "adapters", is_trainable=is_trainable)


@pytest.mark.parametrize("format", ["hf", "hf-latent"])
@pytest.mark.parametrize("settings", [{}, {"sub_norms": False, "tie_head": False}], ids=str)
def test_peft_reproduces_the_adapted_logits(tmp_path, format, settings):
    _, theirs = exported(tmp_path, format, **settings)
    with torch.no_grad():
        expected = theirs(torch.tensor(IDS)).logits.numpy()
    adapted, base = (bitnet_jax.load(tmp_path / name, precision="float32") for name in ("adapters", "base"))
    found, without = (np.stack([model.logits(row) for row in IDS]) for model in (adapted, base))
    # In most rows no activation rounds the other way.
    typical = np.median([*map(relative_error, found, expected)])
    print(f"median error {typical:.1e}, KL {kl_divergence(expected, found):.1e}")
    assert typical < 1e-5 and kl_divergence(expected, found) < 1e-3 * kl_divergence(expected, without)

    theirs.save_pretrained(tmp_path / "theirs")
    np.testing.assert_array_equal(bitnet_jax.load(tmp_path / "theirs", precision="float32").logits(IDS[0]), found[0])


def test_on_a_float_base_the_logits_and_the_merge_are_pefts(tmp_path):
    _, theirs = exported(tmp_path, "hf", **FLOAT)
    merged = export(tmp_path / "adapters", "hf", tmp_path / "merged", merge=True)
    merged = transformers.AutoModelForCausalLM.from_pretrained(merged, dtype=torch.float32)
    with torch.no_grad():
        expected = theirs(torch.tensor(IDS[:1])).logits.numpy()[0]
    error = relative_error(bitnet_jax.load(tmp_path / "adapters", precision="float32").logits(IDS[0]), expected)
    print(f"error {error:.1e}")
    assert error < 1e-5
    torch.testing.assert_close(merged.state_dict(), theirs.merge_and_unload().state_dict(), rtol=0, atol=1e-7)


@pytest.mark.parametrize(("format", "settings"), [("hf-latent", {}), ("hf", FLOAT)], ids=["ternary", "float"])
def test_every_adapters_gradient_is_pytorchs(tmp_path, format, settings):
    adapted, theirs = exported(tmp_path, format, **settings)
    tokens = np.int32(IDS[:1, :6])
    with torch.enable_grad():
        expected = theirs(torch.tensor(IDS[:1, :6]), labels=torch.tensor(IDS[:1, :6])).loss
        expected.backward()
    compute = Compute(matmul="native", attention="native", kernels=chosen_variant())
    passes, streaming = Passes(attach(adapted.config, 257, compute), LORA), StreamingConfig("disk", buffers=2)
    with closing(open_base(adapted, streaming, one_device())) as base:
        loss, grads = passes.loss_and_gradients(base, adapted.adapters.params, [tokens])
    assert float(loss) == pytest.approx(expected.item(), rel=1e-5)
    for name, pair in as_pairs(grads).items():
        for side, stacked in zip("AB", pair, strict=True):
            for layer, found in enumerate(stacked):
                weight = theirs.get_parameter("base_model.model." + hf_name(layer, name, f"lora_{side}.default.weight"))
                assert relative_error(found.T, weight.grad.numpy()) < 1e-4
