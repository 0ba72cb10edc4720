"""The interface, and each shipped quantizer against its formula in NumPy."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bitnet_jax import InputError, quantizers, register_quantizer
from bitnet_jax.backends.grid import grid_of
from bitnet_jax.config import ModelConfig
from bitnet_jax.core.quant import Quantized, Quantizer, round_to_ternary
from bitnet_jax.quant import quantize_weights
from bitnet_jax.weights.latent import from_codes, latent_weights

SMALL = ModelConfig(width=32)
RNG = np.random.default_rng(0)
W, D_W = np.float32(RNG.normal(0, 0.02, (2, 24, 10)))
SCALE = np.abs(W).mean(0, keepdims=True)
STEPS = W / SCALE
CODES = np.clip(np.rint(STEPS), -1, 1)


def values_and_gradients(name, progress=0.0, learned=None, options=()):
    quantizer = Quantizer(name, per_channel=True, options=options)

    def run(w, learned):
        gradients = jax.vjp(lambda *both: quantizer.surrogate(*both, progress), w, learned)[1](D_W)
        return quantizer(w, learned, progress).dequantize(), *gradients

    return jax.jit(run)(W, learned or {})


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-7)


@pytest.mark.core
@pytest.mark.parametrize("seed", range(3))
def test_groups_are_quantized_as_matrices_of_their_own(seed):
    rng = np.random.default_rng(seed)
    group, groups, outputs = map(int, rng.integers(2, 9, 3))
    w = np.float32(rng.standard_t(3, (2, groups * group, outputs)))
    found = jax.jit(lambda w: quantize_weights(w, scale_group=group))(w)
    for layer, index in np.ndindex(2, groups):
        rows = slice(index * group, (index + 1) * group)
        scale = np.abs(w[layer, rows]).mean(0)
        assert_close(found.scale[layer, index], scale)
        assert_close(
            np.asarray(found.dequantize())[layer, rows], np.clip(np.rint(w[layer, rows] / scale), -1, 1) * scale
        )


@pytest.mark.parametrize("settings", [{}, {"per_channel": True}, {"scale_group": 8}], ids=str)
def test_given_codes_and_scales_come_back_from_their_latent_weights(settings):
    rng, quantizer = np.random.default_rng(0), Quantizer(**settings)
    codes = np.int8(rng.integers(-1, 2, (32, 40)) * (rng.random((32, 40)) < np.linspace(0, 1, 40)))
    scale = np.float32(np.exp(rng.normal(-4, 1, quantizer.scale_shape(32, 40))))
    found = jax.jit(quantizer.rounded)(latent_weights(from_codes(codes, scale)))
    np.testing.assert_array_equal(found.codes, codes)
    np.testing.assert_allclose(found.dequantize(), codes * np.repeat(scale, 32 // len(scale), axis=0), rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "levels"), [("binary", [-1, 1]), ("two_bit", range(-2, 2)), ("four_bit", range(-8, 8))]
)
def test_a_baseline_uses_its_whole_grid_with_the_best_scale_for_normal_weights(name, levels):
    w, levels = np.float32(np.random.default_rng(0).normal(size=(200, 200))), np.array(levels)
    codes, scale = jax.device_get(jax.jit(Quantizer(name).rounded)(w))
    assert np.unique(codes).tolist() == levels.tolist()
    errors = [np.square(w[..., None] - levels * scale.item() * f).min(-1).mean() for f in (0.93, 1, 1.07)]
    assert np.square(w - codes * scale).mean() == pytest.approx(errors[1]) and errors[1] == min(errors)


def test_a_learned_scale_has_the_learned_step_size_gradient():
    factor = np.float32(RNG.normal(0, 0.3, SCALE.shape))
    scale = SCALE * np.exp(factor)
    codes, inside = np.clip(np.rint(W / scale), -1, 1), np.abs(W / scale) <= 1.5
    values, d_w, d_learned = values_and_gradients("learned_scale", learned={"log_factor": factor})
    assert_close(values, codes * scale)
    assert_close(d_w, D_W * inside)
    assert_close(d_learned["log_factor"], (D_W * (codes * scale - W * inside)).sum(0, keepdims=True))


@pytest.mark.parametrize(("progress", "share"), [(0.2, 0.75), (0.9, 0)])
def test_the_float_path_fades(progress, share):
    values, d_w, _ = values_and_gradients("fading_float", progress)
    assert_close((values, d_w), (CODES * SCALE + share * W, (1 + share) * D_W))


@pytest.mark.parametrize("name", ["absmean", "fading_float", "trust_mask", "grid_pull", "median", "learned_scale"])
def test_a_quantizer_that_is_said_to_end_as_absmean_does(name):
    quantizer = Quantizer(name, per_channel=True)
    found = quantizer.rounded(W, jax.tree.map(jnp.ones_like, quantizer.init(W, jax.random.key(0))))
    assert quantizers.ends_as_absmean(name) == np.allclose(found.dequantize(), CODES * SCALE)


def test_the_trust_mask_stops_the_gradient_of_badly_rounded_weights():
    values, d_w, _ = values_and_gradients("trust_mask", options=("limit=0.3",))
    assert_close((values, d_w), (CODES * SCALE, D_W * (np.abs(STEPS - CODES) <= 0.3)))


@pytest.mark.parametrize(("progress", "pull"), [(0.5, 0), (0.9, 0.1)])
def test_the_pull_toward_the_grid_starts_late(progress, pull):
    found = Quantizer("grid_pull").definition.apply({}, W, (0,), progress, 0.1, method="after_update")
    assert_close(found, W - pull * (W - CODES * SCALE))


def test_with_int8_codes_a_parameter_learns_through_the_scale():
    @register_quantizer
    class OwnStep(nn.Module):
        @nn.compact
        def __call__(self, w, axes):
            return round_to_ternary(w, self.param("step", lambda _: jnp.abs(w).mean(axes, keepdims=True)))

    learned = Quantizer("own_step", per_channel=True).init(W, jax.random.key(0))
    assert_close(learned["step"], SCALE)
    _, d_w, d_learned = values_and_gradients("own_step", learned=learned)
    assert_close(d_w, D_W)
    assert_close(d_learned["step"], (D_W * CODES).sum(0, keepdims=True))


def mean(w, axes):
    return jnp.abs(w).mean(axes, keepdims=True)


class Counting(nn.Module):
    @nn.compact
    def __call__(self, w, axes):
        self.variable("counts", "calls", jnp.zeros, ())
        return round_to_ternary(w, mean(w, axes))


UNUSABLE = {
    "whole numbers, unless": lambda w, axes: Quantized(jnp.tanh(w), mean(w, axes)),
    "whole numbers once progress is 1": lambda w, axes, progress: Quantized(jnp.tanh(w * progress), mean(w, axes)),
    "NaN or infinity": lambda w, axes, progress: Quantized(jnp.tanh(0 * w / (1 - progress)), mean(w, axes)),
    "Clip them to 8 bits": lambda w, axes: Quantized(jnp.round(w * 1e4), mean(w, axes)),
    "no gradient": lambda w, axes: Quantized(jnp.clip(jnp.round(w / mean(w, axes)), -1, 1), mean(w, axes)),
    r"a scale \(1, 1\), not": lambda w, axes: round_to_ternary(w, mean(w, 0)),
    "not int32 codes": lambda w, axes: Quantized(jnp.int32(w), mean(w, axes)),
    "keeps counts": Counting,
}


@pytest.mark.parametrize("message", UNUSABLE)
def test_a_quantizer_that_could_not_train_or_load_is_refused(message):
    definition = UNUSABLE[message]
    definition.__name__ = f"unusable_{list(UNUSABLE).index(message)}"
    register_quantizer(definition)
    with pytest.raises(InputError, match=f"{definition.__name__} .*{message}"):
        grid_of(dataclasses.replace(SMALL, quantizer=definition.__name__))


def test_the_grid_includes_codes_that_only_grown_weights_reach():
    @register_quantizer
    class WideStep(nn.Module):
        @nn.compact
        def __call__(self, w, axes):
            step = self.param("step", lambda _: jnp.abs(w).max(axes, keepdims=True))
            return Quantized(jnp.clip(jnp.round(w / step), -4, 3).astype(jnp.int8), step)

    assert grid_of(dataclasses.replace(SMALL, quantizer="wide_step")) == (-4, 3)


def test_a_plug_in_may_have_the_name_of_a_built_in(monkeypatch, caplog):
    monkeypatch.setattr(jax, "clear_caches", lambda: None)  # Other tests would have to compile again.

    def binary(w, axes):
        return round_to_ternary(w, 2 * mean(w, axes))

    try:
        register_quantizer(binary)
        assert "replaces the built-in one" in caplog.text
        assert_close(quantize_weights(W, "binary", True).scale, 2 * SCALE)
    finally:
        register_quantizer(quantizers.binary)
