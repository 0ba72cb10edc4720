import dataclasses
import math
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from bitnet_jax import load_config
from bitnet_jax.backends.tensors import init_params
from bitnet_jax.config import OptimizerConfig, presets
from bitnet_jax.core.model import with_entries
from bitnet_jax.training.lora_runner import compile_passes
from bitnet_jax.training.monitoring.statistics import quantized
from bitnet_jax.training.optimizers import LOSS_SCALE_GROWTH_STEPS, LossScale, adamw, make_schedule
from bitnet_jax.training.plan import TrainingPlan
from bitnet_jax.training.startup import warm_start
from tests.reference import relative_error
from tests.steps import batch_of, loss_and_gradients, step_of

pytestmark = pytest.mark.core

ROWS = np.random.default_rng(0).integers(64, size=(4, 17), dtype=np.int32)


def plan_of(config, vocab_size=64):
    return dataclasses.replace(TrainingPlan.planned(config, jax.devices()), vocab_size=vocab_size)


@partial(jax.jit, static_argnums=0)
def differentiate(model, params, batch):
    return loss_and_gradients(step_of(model), params, batch)


def gradients(config):
    plan = plan_of(config)
    return differentiate(plan.model, plan.new_state().params, plan.put_batch(ROWS))


def assert_close(found, expected, bound):
    assert max(jax.tree.leaves(jax.tree.map(relative_error, found, expected))) < bound


@pytest.mark.parametrize("change", ["model.remat=full", "model.remat=matmuls", "train.accumulate=4"])
@pytest.mark.parametrize("matmul", ["model.matmul=native", "model.matmul=int8"])
@pytest.mark.slow
def test_remat_and_accumulation_change_no_result(tiny, change, matmul):
    assert_close(gradients(tiny(change, matmul)), gradients(tiny(matmul)), 1e-5)


@pytest.mark.parametrize(("matmul", "remat"), [("native", "full"), ("int8", "full"), ("int8", "matmuls")])
def test_remat_keeps_less_for_the_backward_pass(tiny, matmul, remat):
    def kept_bytes(*overrides):
        plan = plan_of(tiny(f"model.matmul={matmul}", "model.layers=8", "model.context=128", *overrides))
        batch = plan.abstract_batch.map(lambda field: jnp.zeros(field.shape[1:], field.dtype))

        def pull_back(params):
            rounded = quantized(plan.model, params)

            def loss(trained):
                blocks = with_entries(trained["blocks"], "rounded", rounded)
                return plan.step.loss(trained | {"blocks": blocks}, batch, jax.random.key(0))[0]

            return jax.vjp(loss, params)[1]

        kept = jax.tree.leaves(jax.eval_shape(pull_back, plan.abstract_state.params))
        return sum(leaf.size * leaf.dtype.itemsize for leaf in kept)

    assert kept_bytes(f"model.remat={remat}") < {"full": 0.25, "matmuls": 0.5}[remat] * kept_bytes()


@pytest.mark.slow
def test_remat_repeats_the_same_dropout(tiny):
    assert_close(gradients(tiny("model.dropout=0.3", "model.remat=full")), gradients(tiny("model.dropout=0.3")), 1e-5)


@pytest.mark.parametrize("matmul", ["model.matmul=native", "model.matmul=int8"])
@pytest.mark.slow
def test_the_integer_model_matches_the_fake_quantized_one(tiny, matmul):
    assert_close(gradients(tiny(matmul)), gradients(tiny("model.matmul=fake")), 1e-3)


@pytest.mark.parametrize(("matmul", "has_integer_dots"), [("int8", True), ("fake", False)])
@pytest.mark.slow
def test_the_compiled_step_holds_int8_dots(tiny, matmul, has_integer_dots):
    plan = plan_of(tiny(f"model.matmul={matmul}"))
    lowered = plan.traced_step.lower().as_text()
    assert bool(re.search(r"dot_general.*xi8>, tensor<\S*xi8>\) -> tensor<\S*xi32>", lowered)) == has_integer_dots
    assert bool(re.search(r"s32\[[\d,]+\]\S* (dot|convolution)\(", plan.compile_step().as_text())) == has_integer_dots


def test_the_plan_does_not_grow_with_depth(tiny):
    deep, deeper = (plan_of(tiny(f"model.layers={layers}")).traced_step.lower().as_text() for layers in (33, 96))
    assert deep.count("\n") == deeper.count("\n")


def test_the_step_donates_its_state(tiny):
    plan = plan_of(tiny())
    state = plan.new_state()
    plan.compile_step()(state, plan.put_batch(ROWS))
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(state.params))


@pytest.mark.slow
def test_float16_survives_an_overflow(tiny):
    plan = plan_of(tiny("train.precision=float16", "train.steps=100"))
    step, state, batch = plan.compile_step(), plan.new_state(), plan.put_batch(ROWS)
    state = state._replace(loss_scale=jax.tree.map(lambda value: value * 256, state.loss_scale))
    before = jax.tree.map(np.array, (state.params, state.optimizer))
    state, first = step(state, batch)
    assert not first.applied and state.loss_scale.value == first.loss_scale / 2
    jax.tree.map(np.testing.assert_array_equal, (state.params, state.optimizer), before)
    for _ in range(40):
        state, last = step(state, batch)
    assert last.applied and last.loss < first.loss - 0.5
    assert {leaf.dtype for leaf in jax.tree.leaves(state.params)} == {jnp.dtype("float32")}


def test_the_loss_scale_grows_after_a_clean_stretch():
    scale = LossScale(jnp.float32(8), jnp.int32(LOSS_SCALE_GROWTH_STEPS - 2)).after(jnp.bool(True))
    assert (scale.value, scale.after(jnp.bool(True)).value) == (8, 16)


@pytest.mark.parametrize("matmul", ["model.matmul=native", "model.matmul=float"])
@pytest.mark.slow
def test_updates_match_clipped_adamw_in_numpy(tiny, matmul):
    config = tiny(
        matmul, "optimizer.clip=0.1", "optimizer.schedule=constant", "optimizer.warmup_steps=0", "model.weights=float"
    )
    plan = plan_of(config)
    step, state, batch = plan.compile_step(), plan.new_state(), plan.put_batch(ROWS)
    decays = [path[-1].key != "gain" for path, _ in jax.tree.leaves_with_path(state.params)]
    first, second = [0] * len(decays), [0] * len(decays)
    for count in (1, 2, 3):
        params = [np.array(leaf, np.float64) for leaf in jax.tree.leaves(state.params)]
        grads = jax.tree.leaves(jax.device_get(differentiate(plan.model, state.params, batch)[1]))
        norm = math.sqrt(sum((grad.astype(np.float64) ** 2).sum() for grad in grads))
        state, metrics = step(state, batch)
        assert norm > 0.1 and metrics.grad_norm == pytest.approx(norm, rel=1e-5)
        for index, found in enumerate(jax.tree.leaves(state.params)):
            grad = grads[index] * 0.1 / norm
            first[index], second[index] = 0.9 * first[index] + 0.1 * grad, 0.95 * second[index] + 0.05 * grad**2
            direction = first[index] / (1 - 0.9**count) / (np.sqrt(second[index] / (1 - 0.95**count)) + 1e-8)
            expected = -3e-3 * (direction + config.optimizer.weight_decay * decays[index] * params[index])
            assert relative_error(np.asarray(found) - params[index], expected) < 1e-3


def test_norms_do_not_decay():
    params = {"norm": {"gain": jnp.ones(2)}, "up": {"kernel": jnp.ones((2, 2))}}
    optimizer = adamw(OptimizerConfig(), jnp.float32(1))
    updates, _ = optimizer.update(jax.tree.map(jnp.zeros_like, params), optimizer.init(params), params)
    assert not updates["norm"]["gain"].any()
    np.testing.assert_allclose(updates["up"]["kernel"], -0.1)


def test_the_rate_warms_up_and_follows_a_cosine():
    rate = make_schedule(OptimizerConfig(lr=1, warmup_steps=9, final_lr_fraction=0), 109)
    np.testing.assert_allclose([rate(step) for step in (0, 9, 34, 59, 109)], [0.1, 1, 0.853553, 0.5, 0], atol=1e-6)


@pytest.mark.parametrize("name", presets())
@pytest.mark.release
def test_every_preset_traces_one_step(name):
    start = warm_start.resolve(load_config(name, ["mesh.data=1", "mesh.fsdp=1"]))
    assert start.config.model.weights == ("float" if name.endswith("_float") else "ternary")
    tokenizer = start.config.tokenizer
    plan = plan_of(start.config, start.vocab_size or (66 if tokenizer.kind == "char" else tokenizer.vocab_size))
    if start.config.lora.rank:
        assert compile_passes(plan).step_bytes > 0
        return
    assert plan.traced_step.out_info[1].loss.shape == ()
    budgets = {"shakespeare_cpu": 0.81e6, "shakespeare_gpu": 10.7e6, "bitnet_135m": 135e6, "bitnet_2b4t": 2.42e9}
    if name in budgets:
        assert 0.97 * budgets[name] < plan.parameter_count <= budgets[name]


@pytest.mark.parametrize("matmul", ["native", "fake"])
@pytest.mark.slow
def test_prompts_are_left_out_of_the_loss_and_every_gradient(tiny, matmul):
    model = plan_of(tiny(f"model.matmul={matmul}", "model.tie_head=false", "model.activation_bits=null"), 50).model
    params, rng = init_params(model, jax.random.key(0)), np.random.default_rng(0)
    tokens, scored = rng.integers(50, size=(4, 17), dtype=np.int32), rng.random((4, 17)) < 0.5

    def expected(params):
        logits = model.apply({"params": params}, tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean(where=scored[:, 1:])

    batch = batch_of(tokens.reshape(2, 2, 17), scored.reshape(2, 2, 17), model.eos_id)
    found = differentiate(model, params, batch)
    assert (
        max(jax.tree.leaves(jax.tree.map(relative_error, found, jax.jit(jax.value_and_grad(expected))(params)))) < 2e-5
    )
