"""The fused operations against the reference."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bitnet_jax.backends import gpu
from bitnet_jax.backends.linear import Linear, RawInput
from bitnet_jax.backends.packed import Packed, pack
from bitnet_jax.core.quant import Quantized
from bitnet_jax.quant import quantize_weights
from tests.kernels.test_training_kernels import normal, worst_error
from tests.steps import cross_entropy, quantized_matmul

pytestmark = pytest.mark.gpu

ACTIVATIONS = {"silu": jax.nn.silu, "relu2": lambda x: jax.nn.relu(x) ** 2}


def by_the_reference(how, raw, layers):
    x = jnp.float32(raw.arrays[0])
    x = ACTIVATIONS[raw.activation](x) * raw.arrays[1] if raw.activation else x
    if raw.gain is not None:
        x = x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + raw.eps) * raw.gain
    layers = [(w, own.unpack(x.shape[-1]) if isinstance(own, Packed) else own) for w, own in layers]
    return [x @ w if own is None else quantized_matmul(x, w, own) for w, own in layers]


def both_ways(function, how, activation, inputs, gain, latent, ready, d_outputs):
    def project(inputs, gain, latent):
        outputs = function(how, RawInput(inputs, gain, activation, 1e-5), [*zip(latent, ready, strict=True)])
        return [jnp.float32(y) for y in outputs]

    def run(*operands):
        outputs, pull_back = jax.vjp(project, *operands)
        return project(*operands), outputs, pull_back(d_outputs)

    return jax.jit(run)(inputs, gain, latent)


@pytest.mark.parametrize(
    ("weights", "dtype", "bound"),
    # With ternary weights a few codes round the other way, each by a 127th of its token's peak.
    [
        ("float", "float32", 1e-5),
        ("ternary", "float32", 3e-4),
        ("packed", "float32", 3e-4),
        ("ternary", "bfloat16", 1e-2),
    ],
)
@pytest.mark.parametrize(
    ("tokens", "width", "outputs", "activation", "has_norm"),
    [(256, 96, [64, 32, 32], None, True), (3, 48, [64], "silu", True), (7, 37, [5, 70], "relu2", False)],
)
@pytest.mark.slow
def test_the_linear_layer(weights, dtype, bound, tokens, width, outputs, activation, has_norm):
    rng = np.random.default_rng(tokens)
    inputs = [normal(rng, tokens, width, dtype=dtype) for _ in range(2 if activation else 1)]
    gain, latent = 1 + normal(rng, width) / 4 if has_norm else None, [normal(rng, width, size) for size in outputs]
    ready = [None if weights == "float" else quantize_weights(w, per_channel=not has_norm) for w in latent]
    if weights == "packed":
        latent, ready = [None] * len(ready), [pack(jax.device_get(each)) for each in ready]
    how = Linear(None, "int8", dtype, dtype, 8)
    operands = how, activation, inputs, gain, latent, ready, [normal(rng, tokens, size) for size in outputs]
    assert worst_error(both_ways(gpu.linear, *operands), both_ways(by_the_reference, *operands)) < bound


def test_gate_and_up_are_not_copied_between_the_two_layers():
    how = Linear(None, "int8", "float32", "float32", None)

    def feed_forward(x, w):
        gate_and_up = gpu.linear(how, RawInput([x]), [(w, None), (2 * w, None)])
        return gpu.linear(how, RawInput(gate_and_up, activation="silu"), [(w.T, None)])[0].sum()

    program = jax.jit(jax.grad(feed_forward, (0, 1))).lower(np.ones((2, 16, 8)), np.ones((8, 24))).compile().as_text()
    # The one that is left writes their gradients side by side.
    assert len(re.findall(r"f32\[(32|2,16),48\]\S* concatenate\(", program)) == 1


@pytest.mark.parametrize("tokens", [2, 32])
def test_grouped_scales_and_a_fourth_code(tokens):
    rng = np.random.default_rng(0)
    x, codes = np.float32(rng.integers(-127, 128, (tokens, 96))), rng.integers(-2, 2, (96, 64), np.int8)
    x[:, 0], scale = 127, np.float32(rng.uniform(size=(3, 64)))
    how, weights = Linear(None, "int8", "float32", "float32", 8), pack(Quantized(codes, scale))
    found = jax.jit(lambda x: gpu.linear(how, RawInput([x]), [(None, weights)] * 2))(x)
    assert worst_error(found, [x @ (codes * np.repeat(np.float64(scale), 32, axis=0))] * 2) < 1e-5


@pytest.mark.parametrize("tokens", [2, 32])
def test_extreme_codes_give_exact_sums(tokens):
    rng = np.random.default_rng(0)
    x, codes = np.float32(rng.integers(-127, 128, (tokens, 2560))), rng.integers(-1, 2, (2560, 64), np.int8)
    x[0], x[:, 0], codes[:, 0], codes[:, 1] = -127, 127, 1, -1
    how, weights = Linear(None, "int8", "float32", "float32", 8), pack(Quantized(codes, np.float32(1)))
    [found] = jax.jit(lambda x: gpu.linear(how, RawInput([x]), [(None, weights)]))(x)
    np.testing.assert_allclose(found, x @ codes, rtol=1e-6, atol=0.01)


@pytest.mark.parametrize("inputs", [1, 37, 1040, 2560])
def test_two_weights_multiplied_at_once_never_disturb_each_other(inputs):
    """With the largest products of either sign, and rows that split into one, two and five runs."""
    rng = np.random.default_rng(inputs)
    x, codes = rng.integers(-127, 128, (8, inputs), np.int8), rng.integers(-1, 3, (inputs, 40), np.int8)
    x[0], x[1], x[2], codes[:, 0], codes[:, 1] = 127, -127, np.resize([127, 127, -127, -127], inputs), 2, -1
    how, rounded = gpu.Fusion(None, 0, 8, "float32", "float32"), Quantized(x, np.ones((8, 1), np.float32))
    found = jax.jit(partial(gpu.packed_matmul, how))(rounded, pack(Quantized(codes, np.float32(1))))
    np.testing.assert_array_equal(found, np.int64(x) @ codes)


@pytest.mark.parametrize("has_norm", [True, False])
def test_a_nan_is_never_rounded_away(has_norm):
    x, w = np.ones((2, 32, 32), np.float32)
    x[3, 4] = np.nan
    how, raw = Linear(None, "int8", "float32", "float32", 8), RawInput([x], w[0] if has_norm else None)
    [y] = jax.jit(lambda: gpu.linear(how, raw, [(w, quantize_weights(w))]))()
    assert np.isnan(y).any(axis=1).tolist() == [row == 3 for row in range(32)]


@pytest.mark.parametrize(("dtype", "bound"), [("float32", 1e-5), ("bfloat16", 1e-2)])
def test_the_loss(monkeypatch, dtype, bound):
    monkeypatch.setattr(gpu, "MAX_LOGITS_PER_DEVICE", 10_000)
    rng = np.random.default_rng(0)
    hidden, head = normal(rng, 2, 64, 24, dtype=dtype), normal(rng, 257, 24) / 2
    labels = rng.integers(257, size=(2, 64)), np.float32(rng.choice([0, 0.5, 1], (2, 64)))
    found, expected = (
        jax.jit(jax.value_and_grad(loss, (0, 1), has_aux=True))(hidden, head, *labels)
        for loss in (gpu.cross_entropy, cross_entropy)
    )
    assert worst_error(found, expected) < bound
    validated = jax.jit(gpu.cross_entropy)(hidden, head, *labels)
    assert worst_error(validated, expected[0]) < 1e-5
