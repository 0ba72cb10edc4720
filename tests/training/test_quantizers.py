"""Whole runs and steps with other quantizers, finer scales and float parts."""

import dataclasses
import logging
import re
import runpy

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import bitnet_jax
from bitnet_jax import Config
from bitnet_jax.backends.attach import attach
from bitnet_jax.backends.choosing import Compute
from bitnet_jax.config import OptimizerConfig
from bitnet_jax.config.plugins import is_shipped
from bitnet_jax.core.quant import QUANTIZERS, Quantized
from bitnet_jax.core.step import TrainState
from bitnet_jax.errors import warn_once
from bitnet_jax.formats.opening import open_model
from bitnet_jax.training.optimizers import LossScale
from bitnet_jax.training.plan import TrainingPlan
from bitnet_jax.training.startup.planning import first_state
from bitnet_jax.training.startup.warm_start import resolve
from tests import reference
from tests.formats.models import random_model as stored_model
from tests.formats.models import weights_of
from tests.inference.test_language_model import random_model
from tests.model.test_transformer import IDS, NATIVE, SHAPE, VOCAB, lively_params, logits
from tests.reference import relative_error
from tests.steps import batch_of, loss_and_gradients, step_of
from tests.support import ROOT, interrupt_at, read_rows, some_for_release, untimed_rows

[EXAMPLE] = re.findall(r"```python\n(# mine.py\n.*?)```", (ROOT / "docs/recipes.md").read_text("utf-8"), re.DOTALL)
BATCH = batch_of(IDS[None, None, :4], np.ones((1, 1, 4)), 0)


@bitnet_jax.register_quantizer
def four_levels(w, axes):
    scale = jnp.abs(w).mean(axes, keepdims=True)
    return Quantized(jnp.clip(jnp.round(w / scale), -2, 1).astype(jnp.int8), scale)


@pytest.fixture(scope="module")
def documented_quantizer(tmp_path_factory):
    assert len(EXAMPLE.splitlines()) < 30
    (path := tmp_path_factory.mktemp("plugin") / "mine.py").write_text(EXAMPLE)
    runpy.run_path(str(path))


# Each also brings in some other settings, so that these are covered with no more runs.
RUNS = {
    "absmean": "model.scale_group=16 train.precision=auto",
    "median": "model.float_layers=[-1] model.float_projections=[key]",
    "binary": "",
    "two_bit": "model.scale_group=32",
    "four_bit": "model.per_channel=true train.precision=auto",
    "eight_bit": "",
    "learned_scale": "model.scale_group=16 mesh.fsdp=2 mesh.tensor=2 optimizer.name=muon",
    "fading_float": "model.matmul=fused",
    "trust_mask": "train.ramp_steps=3",
    "grid_pull": "model.quantizer_options=[start=0.2,strength=9]",
    "four_levels": "",
    "cooling": "model.per_channel=true train.accumulate=2",
}


def test_every_shipped_quantizer_has_a_run_and_a_line_in_the_manual():
    QUANTIZERS.named("median")
    shipped = {name for name, each in QUANTIZERS._all.items() if is_shipped(each)}
    listed = re.findall(r"^\| `(\w+)` \| -", (ROOT / "docs/recipes.md").read_text("utf-8"), re.MULTILINE)
    assert shipped == set(listed) == set(RUNS) - {"four_levels", "cooling"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", some_for_release(RUNS, "binary", "four_bit", "eight_bit", "four_levels", "cooling", "median", "grid_pull")
)
def test_a_run_resumes_exactly_and_loads_as_it_was_validated(documented_quantizer, tiny, held_out, tmp_path, name):
    settings = [f"model.quantizer={name}", f"data.validation={held_out}", "eval.every=0", "checkpoint.every_steps=0"]
    # The statistics take a compile of their own.
    settings += [f"train.statistics_every={6 * (name in ('median', 'learned_scale'))}", *RUNS[name].split()]
    whole = bitnet_jax.train(tiny(*settings, name="whole"))
    with pytest.raises(KeyboardInterrupt):
        bitnet_jax.train(tiny(*settings), interrupt_at(4))
    resumed = bitnet_jax.train(tiny(*settings))
    assert resumed.weights_sha256 == whole.weights_sha256
    assert untimed_rows(resumed.run_dir) == untimed_rows(whole.run_dir)
    assert whole.val_loss < read_rows(whole.run_dir)[0]["loss"] - 0.5
    loaded = bitnet_jax.load(whole.run_dir, precision="float32")
    assert loaded.evaluate([held_out]).loss == pytest.approx(whole.val_loss, rel=1e-4)
    source = open_model(whole.run_dir)
    exported = open_model(bitnet_jax.export(source, "gguf", tmp_path / "m.gguf"))
    assert relative_error(*(weights_of(model.projection(0, "up")) for model in (exported, source))) < 2**-11
    if name == "learned_scale":
        continued = first_params(f"model.init_from={whole.run_dir}")["blocks"]["up"]["quantizer"]["log_factor"]
        assert np.asarray(continued).all()
        np.testing.assert_array_equal(continued[1], source.gain(1, "up/quantizer/log_factor"))


def first_params(*overrides):
    start = resolve(bitnet_jax.load_config("quickstart", [*overrides, "mesh.data=1"]))
    return first_state(TrainingPlan.planned(start.config, jax.devices(), start.vocab_size), start).params


@pytest.mark.slow
def test_training_continues_from_given_codes_and_grouped_scales(documented_quantizer, tmp_path, caplog):
    model = stored_model(scale_group=16, float_projections=("key",))
    source = bitnet_jax.export(model, "gguf", tmp_path / "m.gguf")
    stored, blocks = open_model(source), first_params(f"model.init_from={source}", "model.quantizer=cooling")["blocks"]
    codes, scale = stored.projection(1, "down").ternary
    found = bitnet_jax.quant.quantize_weights(blocks["down"]["kernel"][1], scale_group=16)
    np.testing.assert_array_equal(found.codes, codes)
    np.testing.assert_allclose(found.scale, scale, rtol=1e-6)
    np.testing.assert_allclose(np.exp(blocks["down"]["quantizer"]["log_scale"][1, :, 0]), scale + 1e-5, rtol=1e-5)
    np.testing.assert_array_equal(blocks["key"]["kernel"][0], stored.projection(0, "key").latent)
    as_floats = first_params(f"model.init_from={source}", "model.weights=float")["blocks"]["down"]["kernel"]
    np.testing.assert_array_equal(as_floats[1], weights_of(stored.projection(1, "down")))
    assert "changes by" not in caplog.text
    first_params(f"model.init_from={source}", "model.scale_group=32")
    assert "the first projection changes by" in caplog.text


def grouped_linear(x, w, group):
    scale = np.repeat(np.abs(w).reshape(-1, group, w.shape[1]).mean(1), group, axis=0)
    return reference.eight_bit(x) @ (np.clip(np.rint(w / scale), -1, 1) * scale)


def test_groups_and_float_parts_give_numpys_logits_in_training_and_when_loaded():
    config = dataclasses.replace(SHAPE, layers=3, scale_group=16, float_layers=(-2,), float_projections=("key",))

    def expected(params):
        places = iter(np.ndindex(3, 7))
        is_float = lambda layer, index: layer == 1 or index == 1  # noqa: E731
        linear = lambda x, w: x @ w if is_float(*next(places)) else grouped_linear(x, w, 16)  # noqa: E731
        return reference.logits(params, config, IDS[:3], linear)

    model, params = random_model(config)
    assert relative_error(model.logits(IDS[:3]), expected(params)) < 1e-5
    params = lively_params(config)
    for matmul in ("native", "int8"):
        assert relative_error(logits(config, params, IDS[:3], matmul), expected(params)) < 1e-5


def test_a_group_that_the_kernels_cannot_take_runs_in_python_and_says_so(caplog):
    warn_once.cache_clear()
    config = dataclasses.replace(SHAPE, layers=1, scale_group=8)
    with caplog.at_level(logging.WARNING):
        found = logits(config, params := lively_params(config), IDS[:3], "native")
    assert relative_error(found, reference.logits(params, config, IDS[:3], lambda *x: grouped_linear(*x, 8))) < 1e-5
    assert caplog.text.count("a multiple of 16") == 1


def gradients(compute, params, **settings):
    step = step_of(attach(dataclasses.replace(SHAPE, layers=1, **settings), VOCAB, compute))
    traced = jax.jit(lambda params: loss_and_gradients(step, params, BATCH)[1]).trace(params)
    return traced.lower().compile()(params)["blocks"], str(traced.jaxpr)


@pytest.mark.core
def test_a_quantizers_own_gradient_reaches_the_weights_through_the_integer_kernels():
    params = lively_params(dataclasses.replace(SHAPE, layers=1))
    (plain, _), (masked, program) = gradients(Compute(), params), gradients(NATIVE, params, quantizer="trust_mask")
    w = params["blocks"]["down"]["kernel"]
    is_trusted = np.abs(w - reference.ternary(w)) <= np.abs(w).mean() / 2
    assert relative_error(masked["down"]["kernel"], plain["down"]["kernel"] * is_trusted) < 1e-4
    assert "bitnet_projection_backward" in program and "i8[1,80,48]" in program


def stepper(compute, **settings):
    optimizer = OptimizerConfig(lr=0.1, schedule="constant", warmup_steps=0)
    config = Config(model=dataclasses.replace(SHAPE, layers=1, **settings), optimizer=optimizer)
    model, params = attach(config.model, VOCAB, compute), lively_params(config.model)
    own = step_of(model, config)
    state = TrainState(0, params, own.optimizer.make(optimizer, 0.0).init(params), LossScale(1.0, 0))
    step = jax.jit(lambda state: own.train_step(state, BATCH))
    return params, lambda done: step(state._replace(step=jnp.int32(done)))


@pytest.mark.slow
def test_a_step_multiplies_by_the_codes_of_its_progress():
    params, step = stepper(NATIVE, quantizer="fading_float")
    for done, share in ((2, 0.75), (9, 0)):
        linear = lambda x, w, share=share: reference.eight_bit(x) @ (reference.ternary(w) + share * w)  # noqa: E731
        scores = reference.log_softmax(reference.logits(params, dataclasses.replace(SHAPE, layers=1), IDS[:3], linear))
        assert step(done)[1].loss == pytest.approx(-scores[np.arange(3), IDS[1:4]].mean(), rel=1e-5)


@pytest.mark.slow
def test_the_quantizer_acts_after_the_update_and_leaves_float_projections_alone():
    _, step = stepper(Compute(), quantizer="grid_pull", float_projections=("key",))
    early, late = (jax.device_get(step(done)[0].params["blocks"]) for done in (1, 9))
    w = early["up"]["kernel"]
    np.testing.assert_allclose(late["up"]["kernel"], w - 0.1 * (w - reference.ternary(w)), atol=1e-6)
    np.testing.assert_array_equal(late["key"]["kernel"], early["key"]["kernel"])
