"""Each variant that this CPU runs, against its pure-JAX twin."""

import ctypes
import dataclasses
import os
import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from bitnet_jax import InputError
from bitnet_jax.backends import native
from bitnet_jax.backends.checking import attention_probe
from bitnet_jax.backends.choosing import Compute, Setting, choose_compute
from bitnet_jax.backends.kernels import library
from bitnet_jax.backends.kernels.library import available_variants
from bitnet_jax.backends.native import Fusion, no_gain, project, project_packed
from bitnet_jax.backends.packed import pack
from bitnet_jax.config import ModelConfig, OptimizerConfig
from bitnet_jax.core.model import ACTIVATIONS
from bitnet_jax.core.quant import Quantized
from bitnet_jax.quant import quantize_weights
from bitnet_jax.training.native_optimizer import NativeOptimizer
from bitnet_jax.training.optimizers import NEWTON_SCHULZ, NEWTON_SCHULZ_STEPS, Optimizer, adamw
from bitnet_jax.training.optimizers import orthogonalize as orthogonalize_in_python
from tests.reference import relative_error
from tests.steps import cross_entropy, quantized_matmul
from tests.support import ROOT, kernel_variants

each_variant = pytest.mark.parametrize("variant", kernel_variants())


def worst_error(found, expected):
    return max(map(relative_error, jax.tree.leaves(found), jax.tree.leaves(expected)))


def normal(rng, *shape, dtype="float32"):
    return rng.normal(size=shape).astype(jnp.dtype(dtype))


@pytest.mark.core
def test_every_variant_that_this_cpu_runs_was_built():
    runnable = [name for name, flags in library.VARIANTS.items() if flags <= library.cpu_flags()]
    assert available_variants() == runnable


def for_the_twin(fusion):
    """The variants that round alike share one compile."""
    return fusion if fusion.variant == "avx2" and fusion.int8_backward else dataclasses.replace(fusion, variant="")


def rounded_for_short_sums(d_y):
    """For up to 256 tokens. Each sum takes the first or the last two of every four, from 32 tokens."""
    tokens = np.arange(len(d_y))
    sums = [d_y[(tokens // 32 == run) & (tokens % 4 // 2 == half)] for run in range(8) for half in (0, 1)]
    peak = np.max([np.maximum(sign * values, 0).sum(0) for values in sums for sign in (1, -1)], axis=0)
    return np.rint(d_y * (120 / peak)) * np.float64(peak / 120)


def twin(fusion, inputs, gain, kernels, codes):
    x = jnp.float32(inputs[0])
    x = ACTIVATIONS[fusion.gate](x) * inputs[1] if fusion.gate else x
    if len(gain):
        x = x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + fusion.eps) * gain
    if not codes:
        return [(x @ kernel).astype(fusion.dtype) for kernel in kernels]
    compute = Compute(matmul="native", backward="int8" if fusion.int8_backward else "float", kernels=fusion.variant)
    return [
        quantized_matmul(x, *pair, compute.ternary_path).astype(fusion.dtype)
        for pair in zip(kernels, codes, strict=True)
    ]


@partial(jax.jit, static_argnums=(0, 1))
def both_ways(function, fusion, inputs, gain, kernels, codes, d_outputs):
    outputs, pull_back = jax.vjp(lambda *trained: function(fusion, *trained, codes), inputs, gain, kernels)
    d_inputs, d_gain, d_kernels = pull_back(d_outputs)
    return outputs, d_inputs, [d_gain] * bool(len(gain)), d_kernels


PRECISIONS = [
    ("float", "float32", 1e-5),
    ("float", "bfloat16", 1e-2),
    # A few codes round the other way, each by a 127th of its token's peak.
    ("ternary", "float32", 3e-4),
    ("ternary", "bfloat16", 1e-2),
    ("int8 backward", "float32", 3e-4),
]
# Sizes that leave tails in every direction, and cross the kernels' blocks of tokens, rows and depth.
SHAPES = [
    (1, 13, [5], None, True),
    (301, 70, [33, 130, 7], "silu", True),
    (67, 701, [40], "relu2", False),
    (9, 17, [4200], None, True),
]


@each_variant
@pytest.mark.parametrize(("tokens", "width", "outputs", "gate", "has_norm"), SHAPES)
@pytest.mark.parametrize(("weights", "dtype", "bound"), PRECISIONS)
def test_projection(variant, tokens, width, outputs, gate, has_norm, weights, dtype, bound):
    rng = np.random.default_rng(tokens)
    inputs = [normal(rng, tokens, width, dtype=dtype) for _ in range(2 if gate else 1)]
    gain = 1 + normal(rng, width) / 4 if has_norm else no_gain()
    kernels = [normal(rng, width, size) for size in outputs]
    codes = [] if weights == "float" else [quantize_weights(kernel) for kernel in kernels]
    if codes and gate:
        codes[0] = Quantized(codes[0].codes, 1 + normal(rng, 1, outputs[0]) ** 2)
    operands = inputs, gain, kernels, codes, [normal(rng, tokens, size, dtype=dtype) for size in outputs]
    fusion = Fusion(variant, 1e-5, gate, dtype, weights == "int8 backward")
    expected = both_ways(twin, for_the_twin(fusion), *operands)
    assert worst_error(both_ways(project, fusion, *operands), expected) < bound


@each_variant
def test_extreme_codes_give_exact_integer_sums(variant):
    rng = np.random.default_rng(0)
    x, d_y = np.float32(rng.choice([-127, 127], (2, 256, 128)))
    codes = rng.integers(-1, 2, (128, 128), np.int8)
    x[0], codes[:, 0], codes[:, 1], d_y[:, 0], x[:, 0] = 127, 1, -1, 127, 127
    operands = [x], no_gain(), [np.float32(codes)], [Quantized(codes, np.ones((1, 1), np.float32))], [d_y]
    [y], [d_x], _, [d_w] = both_ways(project, Fusion(variant, 0, int8_backward=True), *operands)
    np.testing.assert_array_equal(y, x @ codes)
    np.testing.assert_array_equal(d_x, d_y @ codes.T)
    if variant == "avx2":
        np.testing.assert_allclose(d_w, x.T @ rounded_for_short_sums(d_y), rtol=2e-7, atol=1e-6)
    else:
        np.testing.assert_array_equal(d_w, x.T @ d_y)


@pytest.mark.skipif("avx2" not in available_variants(), reason="Only AVX2 sums the weights' gradient in 16 bits.")
@pytest.mark.parametrize("tokens", [31, 64, 256])
def test_the_largest_short_sums_do_not_overflow(tokens):
    """Columns where every code rounds up, where one or two tokens have it all, and with heavy tails."""
    rng = np.random.default_rng(tokens)
    x, d_y = np.full((tokens, 20), 127, np.float32), np.float32(rng.standard_cauchy((tokens, 24)))
    x[:, 1], x[:, 2:] = -127, rng.choice([-127, 127], (tokens, 18))
    d_y[:, :4] = 7.625, 0, 0, 1
    d_y[::32, 0], d_y[2::32, 0], d_y[:2, 1], d_y[0, 2] = 5.625, 5.625, (60.5625, 59.4375), 120
    d_y[:, 4:8] = -d_y[:, :4]
    codes = Quantized(np.ones((20, 24), np.int8), np.ones((1, 1), np.float32))
    operands = [x], no_gain(), [np.float32(codes.codes)], [codes], [d_y]
    [d_w] = both_ways(project, Fusion("avx2", 0, int8_backward=True), *operands)[3]
    np.testing.assert_allclose(d_w, x.T @ rounded_for_short_sums(d_y), rtol=1e-6, atol=1e-6)


@each_variant
@pytest.mark.parametrize(
    ("lowest", "highest", "groups"), [(-1, 1, 7), (-2, 1, 1), (-2, 2, 1), (-8, 7, 3), (-128, 127, 1), (-128, 127, 7)]
)
@pytest.mark.parametrize("int8_backward", [False, True])
def test_any_grid_and_grouped_scales(variant, lowest, highest, groups, int8_backward):
    rng = np.random.default_rng(groups)
    x, d_y = np.float32(rng.choice([-127, 127], (70, 336))), np.float32(rng.choice([-127, 127], (70, 45)))
    codes = rng.integers(lowest, highest + 1, (336, 45), np.int8)
    x[0], d_y[0], codes[:, 0], codes[:, 1], codes[0] = 127, -127, lowest, highest, lowest
    scale = np.float32(rng.uniform(0.5, 1, (groups, 45)) if groups > 1 else np.ones((1, 45)))
    weights = codes * np.repeat(np.float64(scale), 336 // groups, axis=0)
    operands = [x], no_gain(), [np.float32(weights)], [Quantized(codes, scale)], [d_y]
    fusion = Fusion(variant, 0, int8_backward=int8_backward)
    found = [y], [d_x], _, [d_w] = both_ways(project, fusion, *operands)
    rounded = rounded_for_short_sums(d_y) if variant == "avx2" and int8_backward else d_y
    assert relative_error(y, x @ weights) < 1e-6 and relative_error(d_w, x.T @ rounded) < 1e-6
    # With groups, the int8 pass rounds the weights and the scaled gradient.
    assert relative_error(d_x, d_y @ weights.T) < (1e-2 if int8_backward and groups > 1 else 1e-6)
    assert worst_error(found, both_ways(twin, for_the_twin(fusion), *operands)) < 3e-4


def test_the_int8_backward_pass_is_close_to_the_float_one():
    rng = np.random.default_rng(0)
    kernel, d_y = normal(rng, 64, 96), normal(rng, 600, 96) * np.exp(normal(rng, 600, 1))
    operands = [normal(rng, 600, 64)], np.ones(64, np.float32), [kernel], [quantize_weights(kernel)], [d_y]
    rounded, exact = (both_ways(twin, Fusion("", 1e-5, int8_backward=flag), *operands) for flag in (True, False))
    assert 1e-3 < worst_error(rounded, exact) < 3e-2


@pytest.mark.parametrize("spread", [0, 1, 2])
def test_short_sums_cost_about_what_float8_does(spread):
    rng = np.random.default_rng(0)
    x, kernel, d_y = (
        normal(rng, 600, 64),
        normal(rng, 64, 96),
        normal(rng, 600, 96) * np.exp(spread * normal(rng, 600, 1)),
    )

    def gradient(path, d_y):
        return jax.vjp(partial(quantized_matmul, x, path=path), kernel)[1](d_y)[0]

    exact, in_float8 = (gradient("int8", each) for each in (d_y, np.float32(d_y.astype(jnp.float8_e5m2))))
    assert 1e-3 < relative_error(gradient("all_int8_short_sums", d_y), exact) < relative_error(in_float8, exact)


@each_variant
@pytest.mark.parametrize("poisoned", ["input", "gradient"])
def test_a_nan_is_never_rounded_away(variant, poisoned):
    x, d_y, kernel = np.ones((3, 20, 20), np.float32)
    (x if poisoned == "input" else d_y)[3, 4] = np.nan
    operands = [x], np.ones(20, np.float32), [kernel], [quantize_weights(kernel)], [d_y]
    [y], [d_x], _, [d_w] = both_ways(project, Fusion(variant, 1e-5, int8_backward=True), *operands)
    assert np.isnan(d_x).any() and np.isnan(d_w).any() and np.isnan(y).any() == (poisoned == "input")


@each_variant
@pytest.mark.parametrize(("dtype", "bound"), [("float32", 1e-5), ("bfloat16", 1e-2)])
@pytest.mark.parametrize(("tokens", "width", "vocab"), [(1, 5, 3), (131, 70, 257), (300, 8, 20001)])
def test_head(variant, dtype, bound, tokens, width, vocab):
    rng = np.random.default_rng(0)
    hidden, head = normal(rng, 2, tokens, width, dtype=dtype), normal(rng, vocab, width) / 2
    targets, weights = rng.integers(vocab, size=(2, tokens)), np.float32(rng.choice([0, 0.5, 1], (2, tokens)))
    weights[0, 0] = 1

    @partial(jax.jit, static_argnums=0)
    def results(loss, hidden, head):
        gradients = jax.value_and_grad(loss, (0, 1), has_aux=True)(hidden, head, targets, weights)
        return loss(hidden, head, targets, weights), gradients

    found = results(partial(native.cross_entropy, variant), hidden, head)
    assert worst_error(found, results(cross_entropy, hidden, head)) < bound


@each_variant
@pytest.mark.parametrize(("tokens", "width", "vocab"), [(1, 5, 3), (131, 70, 257), (300, 8, 20001)])
@pytest.mark.parametrize("size", [1e-6, 1, 4])
def test_the_head_in_sixteen_bits_is_as_precise_as_in_bfloat16(variant, tokens, width, vocab, size):
    rng = np.random.default_rng(0)
    hidden, head = size * normal(rng, 2, tokens, width), normal(rng, vocab, width) / 2
    targets, weights = rng.integers(vocab, size=(2, tokens)), np.float32(rng.choice([0, -1e-4, 1e-3], (2, tokens)))
    weights[0, 0] = 1e-3
    found, expected = (
        jax.jit(jax.value_and_grad(loss, (0, 1), has_aux=True))(hidden, head, targets, weights)
        for loss in (partial(native.cross_entropy, variant, sixteen_bits=True), cross_entropy)
    )
    assert worst_error(found, expected) < 2**-9


@each_variant
def test_the_head_in_sixteen_bits_keeps_the_sum_of_tiny_chances(variant):
    """Only tokens that are 100,000 times less likely than the first have a second coordinate."""
    head, hidden = np.zeros((4096, 2), np.float32), np.tile(np.float32([np.log(1e5), 0]), (1, 64, 1))
    head[0, 0], head[2:, 1] = 1, 1
    operands = head, np.full((1, 64), 1), np.ones((1, 64), np.float32)
    d_hidden = jax.grad(lambda x: native.cross_entropy(variant, x, *operands, sixteen_bits=True)[0])(hidden)
    assert d_hidden[0, :, 1].mean() == pytest.approx(4094 / (4095 + 1e5), abs=2e-4)


@each_variant
def test_ternarize_and_the_gradient_norm(variant):
    weights = normal(np.random.default_rng(0), 3, 211, 170) * np.float32([1, 1e-3, 0])[:, None, None]
    (codes, scale), expected = native.ternarize(variant, weights), quantize_weights(weights)
    np.testing.assert_allclose(scale, expected.scale, rtol=1e-6)
    np.testing.assert_array_equal(codes, np.clip(np.rint(weights / np.float64(scale)), -1, 1))
    assert native.gradient_norm(variant, {"w": weights}) == pytest.approx(
        np.linalg.norm(np.float64(weights).ravel()), rel=1e-6
    )


@each_variant
def test_adamw(variant):
    rng, config = np.random.default_rng(0), OptimizerConfig()
    draw = lambda: {"norm": {"gain": normal(rng, 7)}, "up": {"kernel": normal(rng, 2, 150, 151)}}  # noqa: E731
    params = draw()
    on_kernel = through_optax = params, adamw(config, jnp.float32(0)).init(params)
    optimizers = NativeOptimizer(config, 1, variant=variant)._adamw, Optimizer(config, 1).apply
    kernel, python = (jax.jit(partial(each, config)) for each in optimizers)
    for wanted in (True, False, True):
        update = (jnp.bool(wanted), jnp.float32(0.5), jnp.float32(0.1)), draw()
        on_kernel, through_optax = kernel(*update, *on_kernel), python(*update, *through_optax)
    assert (
        jax.tree.structure(on_kernel) == jax.tree.structure(through_optax) and optax.tree.get(on_kernel, "count") == 2
    )
    assert worst_error(on_kernel, through_optax) < 1e-6


@each_variant
@pytest.mark.parametrize("name", ["muon", "normuon"])
def test_muon(variant, name):
    rng, config = np.random.default_rng(0), OptimizerConfig(name=name, adamw_lr=0.01)
    shapes = {"up": (2, 37, 151), "down": (2, 3, 150, 20), "key": (3, 50, 67)}
    draw = lambda: {"head": normal(rng, 9, 7)} | {key: {"kernel": normal(rng, *shapes[key])} for key in shapes}  # noqa: E731
    params = draw()
    on_kernel = through_optax = params, Optimizer(config, 1).make(config, jnp.float32(0)).init(params)
    optimizers = NativeOptimizer(config, 1, variant=variant)._muon, Optimizer(config, 1).apply
    kernel, python = (jax.jit(partial(each, config)) for each in optimizers)
    for wanted in (True, False, True):
        update = (jnp.bool(wanted), jnp.float32(0.5), jnp.float32(3)), draw()
        on_kernel, through_optax = kernel(*update, *on_kernel), python(*update, *through_optax)
    assert jax.tree.structure(on_kernel) == jax.tree.structure(through_optax)
    assert worst_error(on_kernel, through_optax) < 1e-5


@each_variant
@pytest.mark.parametrize("decay", [0, 0.5, 1, 3])
def test_orthogonalize_follows_a_decaying_spectrum(variant, decay):
    """An iteration maps each singular value on its own. Muon that holds X in bfloat16 is off by up to 30% here."""
    rng, values = np.random.default_rng(0), np.arange(1.0, 193) ** -decay
    left, right = (np.linalg.qr(rng.normal(size=(size, 192)))[0] for size in (576, 192))
    x, values = np.float32(left * values @ right.T)[None], values / np.linalg.norm(values)
    for _ in range(NEWTON_SCHULZ_STEPS):
        values = values * np.polyval(NEWTON_SCHULZ[::-1], values**2)
    for precision, bound in (("float32", 1e-4), ("bfloat16", 0.03)):
        [found] = np.asarray(orthogonalize(variant, x, precision))
        assert relative_error(found, left * values @ right.T) < bound and np.linalg.norm(found, 2) < 1.22


@each_variant
@pytest.mark.parametrize("sixteen_bits", [False, True])
def test_frozen_weights_get_no_gradient_and_change_no_other(variant, sixteen_bits):
    rng = np.random.default_rng(0)
    operands, targets = (normal(rng, 1, 9, 20), normal(rng, 20, 24), normal(rng, 50, 24)), rng.integers(50, size=(1, 9))

    def loss(x, kernel, head):
        [hidden] = project(Fusion(variant, 0), [x], no_gain(), [kernel], [])
        return native.cross_entropy(variant, hidden, head, targets, jnp.ones((1, 9)), sixteen_bits=sixteen_bits)[0]

    def results(arguments):
        calls = [
            each for each in jax.make_jaxpr(jax.grad(loss, arguments))(*operands).eqns if "ffi" in each.primitive.name
        ]
        return {result.aval.shape for each in calls for result in each.outvars}

    assert results((0, 1, 2)) - results(0) == {(20, 24), (50, 24)}
    np.testing.assert_array_equal(jax.grad(loss)(*operands), jax.grad(loss, (0, 1, 2))(*operands)[0])


@each_variant
@pytest.mark.parametrize(("precision", "bound"), [("float32", 1e-5), ("bfloat16", 2e-2)])
@pytest.mark.parametrize("shape", [(2, 37, 70), (3, 70, 37)])
def test_orthogonalize(variant, precision, bound, shape):
    x = normal(np.random.default_rng(0), *shape)
    expected = orthogonalize_in_python(
        x, precision if variant in ("amx", "avx512_bf16") else "float32"
    )  # No other has bfloat16 dots.
    assert relative_error(orthogonalize(variant, x, precision), expected) < bound


@each_variant
@pytest.mark.parametrize("shape", [(1, 130, 1100), (2, 70, 70), (1, 1, 9)])
@pytest.mark.parametrize("kind", ["noise", "one direction", "one entry", "zero"])
def test_orthogonalize_in_sixteen_bits_is_as_precise_as_in_bfloat16(variant, shape, kind):
    rng = np.random.default_rng(0)
    x = normal(rng, *shape) * (kind != "zero")
    x += 30 * (kind == "one direction") * normal(rng, shape[1], 1) * normal(rng, shape[2])
    x[:, 0, 0] += 1e4 * (kind == "one entry")
    exact, rounded = (np.asarray(orthogonalize_in_python(x, precision)) for precision in ("float32", "bfloat16"))
    found = orthogonalize(variant, x, sixteen_bits=True)
    assert np.linalg.norm(found - exact) <= max(np.linalg.norm(rounded - exact), 2e-3 * np.linalg.norm(exact))


@each_variant
def test_no_kernel_that_cuts_its_work_by_the_threads_changes_a_bit(variant):
    rng = np.random.default_rng(0)
    x, gain, kernel, head = normal(rng, 800, 70), normal(rng, 70), normal(rng, 70, 600), normal(rng, 9000, 70)
    scored, codes, d_y = (
        (rng.integers(9000, size=(1, 800)), np.ones((1, 800), np.float32)),
        quantize_weights(kernel),
        normal(rng, 800, 600),
    )
    packed, with_a_two = pack(jax.device_get(codes)), np.array(codes.codes)
    with_a_two[0, -1] = 2
    mixed, unrounded = pack(Quantized(with_a_two, np.float32(0.3))), Fusion(variant, 0, activation_bits=None)
    momenta = normal(rng, 14, 70, 130)  # Twelve threads take one each, and share the last two.
    qkv, positions = (probe := attention_probe(6, 2, 24, length=700, window=300))[:3], probe[3]

    def attend(*qkv):
        return jnp.square(native.attention(variant, *qkv, positions)[0]).sum()

    def results(threads):
        library.load(variant).bitnet_set_threads(ctypes.c_long(threads))
        found = [project_packed(Fusion(variant, 0), [x[:40]], gain, [packed])]
        found.append(project_packed(unrounded, [x[:40]], gain, [mixed]))
        found += [orthogonalize(variant, each, "bfloat16") for each in (momenta, head[None, :1500].reshape(1, -1, 210))]
        found.append(jax.grad(attend, (0, 1, 2))(*qkv))
        for narrow in (False, True):
            found.append(orthogonalize(variant, momenta, sixteen_bits=narrow))
            found.append(
                both_ways(project, Fusion(variant, 0, int8_backward=narrow), [x], gain, [kernel], [codes], [d_y])
            )
            found.append(
                jax.grad(
                    lambda *each, narrow=narrow: native.cross_entropy(variant, *each, *scored, sixteen_bits=narrow)[0],
                    (0, 1),
                )(x[None], head)
            )
        return jax.device_get(found)

    try:
        jax.tree.map(np.testing.assert_array_equal, results(1), results(12))
    finally:
        library.load(variant).bitnet_set_threads(ctypes.c_long(library.thread_count()))


@pytest.mark.release
def test_the_thread_count_changes_no_bit(text_file, tmp_path):
    script = (
        "import sys, bitnet_jax; from tests.support import tiny_overrides as tiny; "
        "larger = 'model.context=96 train.batch_size=8 train.precision=auto train.steps=3'.split(); "
        "larger.append('optimizer.name=muon'); "
        "print(bitnet_jax.train(bitnet_jax.load_config('quickstart', tiny(*sys.argv[1:]) + larger)).weights_sha256)"
    )
    hashes = {
        subprocess.run(
            [sys.executable, "-c", script, text_file, tmp_path / threads],
            env=os.environ | {"BITNET_JAX_THREADS": threads},
            cwd=ROOT,
            capture_output=True,
            check=True,
        ).stdout
        for threads in ("1", "5")
    }
    assert len(hashes) == 1


def test_without_the_kernels_it_says_which_path_it_took(monkeypatch, caplog):
    monkeypatch.setattr(library, "_path", lambda variant: None)
    with caplog.at_level("INFO"):
        compute = choose_compute(ModelConfig(), "auto", Setting(jax.devices()[:1]))
    assert compute.kernels is None and compute.matmul in ("int8", "fake") and "C++17 compiler" in caplog.text
    with pytest.raises(InputError, match="weren't built"):
        choose_compute(ModelConfig(matmul="native"), "auto", Setting(jax.devices()[:1]))


@each_variant
def test_a_variant_can_be_forced(variant, monkeypatch):
    monkeypatch.setenv("BITNET_JAX_KERNELS", variant)
    assert choose_compute(ModelConfig(matmul="native"), "auto", Setting(jax.devices()[:1])).kernels == variant
    monkeypatch.setenv("BITNET_JAX_KERNELS", "avx9000")
    with pytest.raises(InputError, match=variant):
        library.chosen_variant()


def orthogonalize(variant, x, *arguments, **options):
    return native.orthogonalize(
        variant, native.NewtonSchulz(NEWTON_SCHULZ_STEPS, NEWTON_SCHULZ, *arguments, **options), x
    )
