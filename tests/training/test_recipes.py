import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import bitnet_jax
from bitnet_jax import InputError, cli
from bitnet_jax.backends.attach import attach
from bitnet_jax.backends.choosing import Compute
from bitnet_jax.backends.tensors import projection_shapes
from bitnet_jax.config import Config, OptimizerConfig
from bitnet_jax.core.model import Transformer
from bitnet_jax.core.step import TrainState
from bitnet_jax.formats.opening import open_model
from bitnet_jax.quant import quantize_weights
from bitnet_jax.training.monitoring import statistics
from bitnet_jax.training.optimizers import Optimizer, make_schedule, muon, normuon
from bitnet_jax.training.plan import TrainingPlan
from bitnet_jax.training.recipe_step import step_class
from tests import reference
from tests.inference.test_language_model import random_model
from tests.model.test_transformer import IDS, SHAPE, lively_params, logits
from tests.reference import kl_divergence, relative_error
from tests.steps import batch_of, loss_and_gradients, step_of
from tests.support import read_rows, tiny_overrides, untimed_rows


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("quantizer", ["absmean", "median"])
def test_scales_match_numpy(quantizer, per_channel):
    weights, axes = np.float32(np.random.default_rng(0).standard_t(3, (2, 14, 9))), (1,) if per_channel else (1, 2)
    by_median = np.quantile(np.abs(weights), 0.5, axes, method="lower", keepdims=True)
    scale = by_median if quantizer == "median" else np.abs(weights).mean(axes, keepdims=True)
    found = quantize_weights(weights, quantizer, per_channel)
    np.testing.assert_allclose(found.scale, scale, rtol=1e-6)
    np.testing.assert_array_equal(found.codes, np.clip(np.rint(weights / scale), -1, 1))


def per_channel_linear(x, w):
    scale = np.abs(w).mean(0)
    return x @ (np.clip(np.rint(w / scale), -1, 1) * scale)


def four_bit_linear(x, w):
    scale = 7 / np.abs(x).max(-1, keepdims=True)
    return np.rint(x * scale) / scale @ reference.ternary(w)


@pytest.mark.parametrize(
    ("changes", "linear"),
    [({"per_channel": True, "activation_bits": None}, per_channel_linear), ({"activation_bits": 4}, four_bit_linear)],
)
@pytest.mark.slow
def test_training_and_inference_follow_a_variant(changes, linear):
    config = dataclasses.replace(SHAPE, **changes)
    model, params = random_model(config)
    expected = reference.logits(params, config, IDS, linear)
    assert kl_divergence(expected, reference.logits(params, config, IDS)) > 1e-2
    assert kl_divergence(expected, model.logits(IDS)) < 1e-3
    params = lively_params(config)
    for matmul in ("native", "int8"):
        assert kl_divergence(reference.logits(params, config, IDS, linear), logits(config, params, IDS, matmul)) < 1e-3


def test_muon_matches_optaxs():
    rng = np.random.default_rng(0)
    params = {"up": {"kernel": jnp.float32(rng.normal(size=(1, 8, 24)))}}
    ours, theirs = muon(OptimizerConfig(weight_decay=0.1), jnp.float32(0.5)), optax.contrib.muon(0.5, weight_decay=0.1)
    matrix = params["up"]["kernel"][0]
    our_state, their_state = ours.init(params), theirs.init(matrix)
    for _ in range(200):  # Optax corrects the momentum's bias, which fades.
        gradient = np.float32(rng.normal(size=(8, 24)))
        found, our_state = jax.jit(ours.update)({"up": {"kernel": gradient[None]}}, our_state, params)
        expected, their_state = jax.jit(theirs.update)(gradient, their_state, matrix)
    assert relative_error(found["up"]["kernel"][0], expected) < 1e-4


def test_normuon_matches_numpy_and_leaves_a_matrix_without_gradients_alone():
    rng, settings = np.random.default_rng(0), OptimizerConfig(weight_decay=0.1, beta1=0.8, beta2=0.7)
    weights = np.float32(rng.normal(size=(2, 4, 16)))
    ours, params = normuon(settings, jnp.float32(0.5), orthogonalize=jnp.tanh), {"up": {"kernel": weights}}
    state, momentum, running = ours.init(params), 0, 0
    for _ in range(4):
        gradient = rng.normal(size=(4, 16)) * np.linspace(0.01, 1, 16)
        found, state = ours.update({"up": {"kernel": np.float32([gradient, 0 * gradient])}}, state, params)
        momentum = 0.8 * momentum + gradient
        step = 2 * np.tanh(gradient + 0.8 * momentum)
        running = 0.7 * running + 0.3 * (step**2).mean(0)
        even = step / np.sqrt(running)
        even *= np.linalg.norm(step) / np.linalg.norm(even)
        np.testing.assert_allclose(
            found["up"]["kernel"], -0.5 * (np.stack([even, 0 * even]) + 0.1 * weights), atol=1e-5
        )


def test_the_two_stage_and_stable_schedules():
    base = OptimizerConfig(lr=1, warmup_steps=0, final_lr_fraction=0, schedule="two_stage")
    np.testing.assert_allclose(
        [make_schedule(base, 100)(step) for step in (0, 49, 50, 75)], [1, 0.51, 1 / 3, 1 / 6], 1e-6
    )
    params, optimizer = {"kernel": jnp.ones(2)}, Optimizer(base, 100)
    states = (TrainState(jnp.int32(step), params, optimizer.make(base, 0.0).init(params), None) for step in (49, 50))
    decayed = [optimizer.update(state, {"kernel": jnp.zeros(2)}, 0.0, True)[0]["kernel"][0] for state in states]
    assert decayed == [pytest.approx(1 - 0.51 * 0.1), 1]
    stable = make_schedule(dataclasses.replace(base, schedule="wsd", warmup_steps=9, decay_fraction=0.2), 100)
    np.testing.assert_allclose([stable(step) for step in (0, 9, 80, 90, 100)], [0.1, 1, 1, 0.5, 0], atol=1e-6)


def test_a_ramp_blends_the_weights():
    params, model, tokens = lively_params(SHAPE), Transformer(SHAPE, 50), batch_of(IDS[None, None], np.ones((1, 1, 32)))
    step = step_of(model, Config().with_settings({"train.ramp_steps": 3}))
    found = 31 * jax.jit(partial(loss_and_gradients, step))(params, tokens)[0]
    expected = reference.logits(params, SHAPE, IDS[:-1], lambda x, w: x @ (0.75 * w + 0.25 * reference.ternary(w)))
    assert found == pytest.approx(-reference.log_softmax(expected)[np.arange(31), IDS[1:]].sum(), rel=1e-5)


def test_an_integer_ramp_holds_the_same_blend_in_int8():
    def blend(x, w):
        w = 0.75 * w + 0.25 * reference.ternary(w)
        steps = abs(w).max(0) / 127, abs(x).max(-1, keepdims=True) / 127
        return (np.rint(x / steps[1]) * steps[1]) @ (np.rint(w / steps[0]) * steps[0])

    params, model, tokens = lively_params(SHAPE), Transformer(SHAPE, 50), batch_of(IDS[None, None], np.ones((1, 1, 32)))
    floats = step_of(model, Config().with_settings({"train.ramp_steps": 3}))
    integers = step_class(floats.config, "int8")(**vars(floats))
    loss, grads = jax.jit(partial(loss_and_gradients, integers))(params, tokens)
    expected = reference.log_softmax(reference.logits(params, SHAPE, IDS[:-1], blend))[np.arange(31), IDS[1:]]
    assert loss == pytest.approx(-expected.mean(), rel=1e-4)
    blended = jax.tree.map_with_path(
        lambda path, w: 0.75 * w + 0.25 * np.stack([*map(reference.ternary, w)]) if path[-1].key == "kernel" else w,
        params,
    )
    plain = step_of(Transformer(dataclasses.replace(SHAPE, quantizer="eight_bit", per_channel=True), 50))
    straight = jax.jit(partial(loss_and_gradients, plain))(jax.tree.map(np.float32, blended), tokens)[1]
    assert max(jax.tree.leaves(jax.tree.map(relative_error, grads, straight))) < 1e-3
    assert step_class(floats.config.with_settings({"model.init_from": "floats"}), "int8") is type(floats)


@pytest.mark.slow
def test_a_run_is_float_until_the_switch(tiny):
    configs = (tiny(each, "data.holdout=tail", name=each) for each in ("train.float_steps=6", "model.weights=float"))
    switched, twin = (
        [row["loss"] for row in read_rows(bitnet_jax.train(config).run_dir) if "loss" in row] for config in configs
    )
    np.testing.assert_allclose(switched[:3], twin[:3], rtol=1e-6)
    assert abs(switched[3] - twin[3]) > 1e-3


@pytest.mark.parametrize("mesh", ["mesh.fsdp=1", "mesh.fsdp=2"])
@pytest.mark.slow
def test_distillation_mixes_in_the_teachers_divergence(finished_run, tiny, mesh):
    config = tiny(f"distill.teacher={finished_run.run_dir}", "distill.weight=0.75", "distill.temperature=2", mesh)
    plan = TrainingPlan.planned(config, jax.devices())
    state, rows = plan.new_state(), np.random.default_rng(0).integers(100, size=(4, 17), dtype=np.int32)
    params, teacher = jax.tree.map(np.array, state.params), bitnet_jax.load(finished_run.run_dir, precision="float32")
    _, metrics = plan.compile_step()(state, plan.put_batch(rows), *plan.teacher_arguments())
    ours = np.array([reference.logits(params, config.model, row[:-1]) for row in rows])
    loss = -np.take_along_axis(reference.log_softmax(ours), rows[:, 1:, None], -1).mean()
    divergence = kl_divergence(np.array([teacher.logits(row[:-1]) for row in rows]) / 2, ours / 2)
    assert divergence > 0.005
    assert metrics.loss - 0.25 * loss == pytest.approx(0.75 * 4 * divergence, rel=0.01)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model.quantizer=mine", "register_quantizer"),
        ("optimizer.name=sgd", "one of adamw, muon"),
        ("train.float_steps=8 train.ramp_steps=4", "none would be ternary"),
        ("distill.weight=0.1", "without distill.teacher"),
        ("optimizer.decay_fraction=0.5", "without optimizer.schedule=wsd"),
        ("model.weights=float model.per_channel=true", "without model.weights=ternary"),
        ("tokenizer.kind=char distill.teacher=TEACHER", "different vocabularies"),
        ("model.per_channel=true run.export=hf-latent", "model.per_channel=false"),
        ("model.scale_group=16 run.export=hf-latent", "no model.scale_group"),
        ("model.scale_group=24", "Use one of 2, 4, 8, 16, 32"),
        ("model.weights=float model.scale_group=16", "without model.weights=ternary"),
        ("model.quantizer=two_bit run.export=hf", "two_bit gives codes from -2 to 1"),
        ("model.quantizer=four_bit model.scale_group=16 run.export=gguf", "model.scale_group a multiple of 32"),
        ("model.float_layers=[0] run.export=hf-latent", "would quantize every projection"),
        ("model.float_layers=[2]", "counts from 0 to 1"),
        ("model.float_layers=[0,-1]", "nothing to quantize"),
        ("model.float_projections=[dwn]", "Did you mean down"),
        ("model.quantizer_options=[limit=2]", "absmean has no option limit"),
        ("model.quantizer=trust_mask model.quantizer_options=[limit]", "takes NAME=VALUE"),
        ("model.quantizer=trust_mask model.quantizer_options=[limit=high]", "must be a finite number"),
        ("model.activation_bits=4 run.export=hf", "model.activation_bits=8"),
        ("model.quantizer=median run.export=hf-latent", "model.quantizer=absmean"),
    ],
)
def test_a_recipe_that_cannot_work_is_refused(tiny, finished_run, overrides, message):
    with pytest.raises(InputError, match=message):
        bitnet_jax.train(tiny(*(word.replace("TEACHER", str(finished_run.run_dir)) for word in overrides.split())))


PLUGIN = """
import bitnet_jax, jax.numpy as jnp, optax

@bitnet_jax.register_quantizer
def signs(weights, axes):
    return bitnet_jax.quant.Quantized(jnp.sign(weights).astype(jnp.int8), jnp.abs(weights).mean(axes, keepdims=True))

@bitnet_jax.register_optimizer
def standstill(config, learning_rate):
    return optax.scale(0)
"""


@pytest.mark.slow
def test_users_plug_in_a_quantizer_and_an_optimizer(text_file, tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(PLUGIN)
    monkeypatch.setenv("BITNET_JAX_PLUGINS", str(tmp_path / "mine.py"))
    overrides = [*tiny_overrides(text_file, tmp_path / "run"), "model.quantizer=signs", "optimizer.name=standstill"]
    assert cli.run(["train", "--config", "quickstart", *overrides, "run.export=hf"]) == 0
    last = read_rows(tmp_path / "run")[-2]
    assert (last["ternary/zero/0"], last["ternary/flip_rate/1"]) == (0, 0)
    exported, trained = (bitnet_jax.load(tmp_path / name).logits([1, 2]) for name in ("run/exports/hf", "run"))
    np.testing.assert_array_equal(exported, trained)


@pytest.mark.slow
def test_the_statistics_are_those_of_the_checkpoints(tiny):
    result = bitnet_jax.train(
        tiny("checkpoint.every_steps=11", "train.statistics_every=5", "optimizer.schedule=constant")
    )
    rows = [row for row in untimed_rows(result.run_dir) if "ternary/zero/0" in row]
    assert [row["step"] for row in rows] == [2, 6, 10, 12]
    names = projection_shapes(SHAPE)
    before, after = (
        [open_model(result.run_dir, step).projection(1, name).latent for name in names] for step in (11, 12)
    )
    old, new = (
        np.concatenate([np.sign(reference.ternary(w)).ravel() for w in matrices]) for matrices in (before, after)
    )
    expected = {
        "negative": new == -1,
        "zero": new == 0,
        "positive": new == 1,
        "flip_rate": old != new,
        "scale": [np.abs(w).mean() for w in after],
        "rounding_error": relative_error(
            *(np.concatenate([f(w).ravel() for w in after]) for f in (reference.ternary, np.array))
        ),
    }
    for name, values in expected.items():
        assert rows[-1][f"ternary/{name}/1"] == pytest.approx(np.mean(values), rel=1e-4)
    assert rows[-1]["ternary/flip_rate/1"] > 0


def test_the_outliers_are_those_of_each_layers_worst_input():
    params, inputs, model = lively_params(SHAPE), [], attach(SHAPE, 50, Compute())
    params["blocks"]["ffn_norm"]["gain"][1, 7] = 100
    batch = batch_of(IDS[None, None, :4], np.ones((1, 1, 4)), 0)
    found = statistics.measure(model, params, statistics.quantized(model, params), batch)
    reference.logits(params, SHAPE, IDS[:3], lambda x, w: inputs.append(x) or reference.bit_linear(x, w))
    ratios = np.reshape([(abs(x).max(-1) / np.sqrt((x * x).mean(-1))).mean() for x in inputs], (2, 7))
    np.testing.assert_allclose([found[layer]["activation_outliers"] for layer in (0, 1)], ratios.max(1), rtol=1e-4)
