from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bitnet_jax.backends import packed
from bitnet_jax.backends.int8 import integer_matmul
from bitnet_jax.backends.native import Fusion, dense_matmul, no_gain, packed_table_matmul, project_packed
from bitnet_jax.backends.packed import Dense, Packed, pack, pack_base_3
from bitnet_jax.core.quant import Quantized, ternary_matmul
from tests import reference
from tests.reference import relative_error
from tests.support import kernel_variants

each_variant = pytest.mark.parametrize("variant", kernel_variants())
PACKED_SHAPES = [(1, 1, [1]), (1, 2563, [700, 31, 64]), (15, 50, [33, 5]), (143, 300, [70]), (70, 563, [1900, 40])]
GROUPED_CASES = [
    (1, 64, 9, 700, -1, "bfloat16"),
    (1, 16, 2, 5, -2, "float32"),
    (15, 48, 3, 33, -2, "bfloat16"),
    (143, 128, 2, 64, -1, "float32"),
    (3, 50, 1, 40, -2, "float32"),
    (33, 64, 2, 300, -1, "bfloat16"),
]


def random_codes(rng, inputs, outputs):
    return rng.integers(-1, 2, (inputs, outputs), np.int8)


@pytest.mark.parametrize("seed", range(5))
def test_packing_takes_two_bits_and_loses_nothing(seed):
    rng = np.random.default_rng(seed)
    codes = random_codes(rng, *rng.integers(1, 100, 2))
    np.testing.assert_array_equal(pack(Quantized(codes, np.float32(2))).unpack(len(codes)).codes, codes)
    assert pack(Quantized(random_codes(rng, 48, 64), np.float32(1))).words.nbytes * 8 == 2 * 48 * 64


@each_variant
def test_base_3_holds_every_run_of_ten_digits_at_five_to_a_byte(variant):
    digits = np.int8(np.arange(3**10) // 3 ** np.arange(10)[:, None] % 3 - 1)
    codes = np.concatenate([digits.reshape(5, 2, -1), digits.reshape(5, 2, -1)[..., ::-1]], axis=1).reshape(20, -1)
    weights = pack_base_3(Quantized(codes, np.float32(1)))
    assert weights.words.nbytes * 5 == 20 * (3**10 + -(3**10) % 32)
    np.testing.assert_array_equal(weights.unpack(20).codes, codes)
    [found] = project_packed(Fusion(variant, 0), [127 * np.eye(20, dtype=np.float32)], no_gain(), [weights])
    np.testing.assert_array_equal(found, 127.0 * codes)


@each_variant
@pytest.mark.parametrize(("tokens", "width"), [(1, 64), (2, 576), (7, 2560), (70, 128), (3, 50)])
def test_an_int8_head_keeps_sixteen_bits_of_its_input(variant, tokens, width):
    rng = np.random.default_rng(tokens)
    x, codes = np.float32(rng.normal(size=(tokens, width))), rng.integers(-128, 128, (301, width), np.int8)
    x[0], codes[0], scales = -1, -128, np.float32(rng.uniform(1, 2, 301))
    errors = dense_matmul(variant, x, Dense(codes, scales), bits=16) - np.float64(x) @ codes.T * scales
    assert (abs(errors) < 2e-4 * np.linalg.norm(codes * scales[:, None], axis=1)).all()


@each_variant
@pytest.mark.parametrize("pack", [pack, pack_base_3])
@pytest.mark.parametrize(("tokens", "width", "outputs"), PACKED_SHAPES)
def test_packed_sums_equal_the_twins(variant, tokens, width, outputs, pack):
    rng = np.random.default_rng(0)
    x = np.float32(rng.integers(-127, 128, (tokens, width)))
    x[0], x[:, 0] = -127, 127  # A peak of 127 makes each token's scale 1.
    matrices = [random_codes(rng, width, size) for size in outputs]
    matrices[0][:, 0] = 1
    packed = [pack(Quantized(codes, np.float32(1))) for codes in matrices]
    for found, codes, weights in zip(
        project_packed(Fusion(variant, 0), [x], no_gain(), packed), matrices, packed, strict=True
    ):
        np.testing.assert_array_equal(found, x @ codes)
        np.testing.assert_array_equal(found, jax.jit(ternary_matmul)(x, None, weights.unpack(width)))


@each_variant
def test_the_packed_kernel_gates_norms_and_scales(variant):
    rng = np.random.default_rng(0)
    (gate, up), gain = np.float32(rng.normal(size=(2, 5, 77))), np.float32(rng.normal(size=77))
    codes, scale = random_codes(rng, 77, 45), np.float32(rng.uniform(size=(1, 45)))
    [found] = project_packed(Fusion(variant, 1e-5, "silu"), [gate, up], gain, [pack(Quantized(codes, scale))])
    normed = reference.rms_norm(reference.gate_activation(np.float64(gate), "silu") * up, gain)
    assert relative_error(found, reference.eight_bit(normed) @ codes * scale) < 1e-5


@each_variant
@pytest.mark.parametrize(("tokens", "group", "groups", "outputs", "lowest", "scale_type"), GROUPED_CASES)
def test_grouped_scales_and_a_fourth_code(variant, tokens, group, groups, outputs, lowest, scale_type):
    rng = np.random.default_rng(tokens)
    x = np.float32(rng.integers(-127, 128, (tokens, group * groups)))
    x[:, 0] = 127
    codes = rng.integers(lowest, lowest + 4, (group * groups, outputs), np.int8)
    scale = (2.0 ** rng.integers(-2, 3, (groups, outputs))).astype(np.float32)  # So that every sum is exact.
    words, packed_scale = pack(Quantized(codes, scale))
    packed = Packed(words, packed_scale.astype(jnp.dtype(scale_type)))
    expected = np.float64(x) @ (codes * np.repeat(scale, group, axis=0))
    np.testing.assert_array_equal(project_packed(Fusion(variant, 0), [x], no_gain(), [packed])[0], expected)
    np.testing.assert_array_equal(x @ packed.unpack(group * groups).dequantize(), expected)


@each_variant
@pytest.mark.parametrize("tokens", [1, 3, 70])
@pytest.mark.parametrize(("bits", "bound"), [(16, 2e-4), (32, 1e-6)])
def test_activations_that_are_not_rounded_keep_their_bits(variant, tokens, bits, bound):
    rng = np.random.default_rng(tokens)
    x, codes = np.float32(rng.normal(size=(tokens, 576))), random_codes(rng, 576, 77)
    scale = np.float16(rng.normal(size=(3, 77)) * 10.0 ** rng.integers(-6, 3, 77))  # Some are subnormal.
    packed = Packed(pack(Quantized(codes, scale)).words, scale)
    [found] = project_packed(Fusion(variant, 0, activation_bits=None, unrounded_bits=bits), [x], no_gain(), [packed])
    weights = np.float64(codes) * np.repeat(scale, 192, axis=0)
    assert (abs(found - x @ weights) < bound * np.linalg.norm(weights, axis=0)).all()


@each_variant
@pytest.mark.parametrize(
    ("group", "scale_type"), [(16, "float32"), (128, "bfloat16"), (384, "float16"), (768, "float32")]
)
@pytest.mark.parametrize("bits", [8, 16, 32])
@pytest.mark.parametrize("highest", [1, 2])
def test_many_tokens_get_what_each_gets_alone(variant, group, scale_type, bits, highest):
    """With AVX2 the many are looked up in tables, unless there is a code of 2."""
    rng = np.random.default_rng(group)
    x, codes = np.float32(rng.normal(size=(37, 768))), random_codes(rng, 768, 1901)
    x[0], codes[:, :2], codes[700, -1] = 1, (1, -1), highest
    words, scale = pack(Quantized(codes, np.float32(rng.uniform(1, 2, (768 // group, 1901)))))
    fusion = Fusion(variant, 0, activation_bits=8 if bits == 8 else None, unrounded_bits=bits)
    project = jax.jit(
        lambda x: project_packed(fusion, [x], no_gain(), [Packed(words, scale.astype(jnp.dtype(scale_type)))])[0]
    )
    np.testing.assert_allclose(project(x), np.concatenate([project(row[None]) for row in x]), rtol=2e-6, atol=5e-5)


@each_variant
@pytest.mark.parametrize("group", [32, 96])
def test_a_packed_table_gives_its_floats_rows_logits_and_gradient(variant, group, monkeypatch):
    monkeypatch.setattr(packed, "MAX_WIDENED_VALUES", 3000)
    rng = np.random.default_rng(0)
    floats = np.float32(random_codes(rng, 75, 96) * np.float16(rng.uniform(size=(75, 96 // group))).repeat(group, 1))
    table = jax.device_put(packed.pack_table([floats[:64], floats[64:]], floats.shape, group))
    indices, x, d_y = rng.integers(75, size=(2, 9)), *(np.float32(rng.normal(size=(5, size))) for size in (96, 75))
    np.testing.assert_array_equal(jax.jit(table.rows)(indices), floats[indices])
    for multiply in (lambda x: packed.times_table(x, table), lambda x: packed_table_matmul(variant, 32, x, table)):
        y, [d_x] = jax.jit(lambda x, f=multiply: (f(x), jax.vjp(f, x)[1](d_y)))(x)
        assert relative_error(y, x @ floats.T) < 1e-6 and relative_error(d_x, d_y @ floats) < 1e-5
    with pytest.raises(ValueError, match="isn't ternary"):
        packed.pack_table([floats + 1], floats.shape, group)


def test_codes_that_two_bits_cannot_hold_are_never_packed():
    with pytest.raises(ValueError, match="from -2 to 2"):
        pack(Quantized(np.array([[-2, 2]], np.int8), np.float32(1)))


@each_variant
@pytest.mark.parametrize(("integer", "bound"), [(False, 1e-5), (True, 2e-2)])
def test_a_frozen_grouped_projections_gradient_matches_numpy(variant, integer, bound):
    rng = np.random.default_rng(0)
    x, d_y = np.float32(rng.normal(size=(9, 336))), np.float32(rng.normal(size=(9, 75)))
    codes, scale = rng.integers(-2, 2, (336, 75), np.int8), np.float32(rng.uniform(0.3, 1, (7, 75)))
    fusion, packed = Fusion(variant, 0, int8_backward=integer), [pack(Quantized(codes, scale))]
    [found] = jax.jit(lambda x: jax.vjp(lambda x: project_packed(fusion, [x], no_gain(), packed), x)[1]([d_y]))(x)
    assert relative_error(found, d_y @ (codes * np.repeat(scale, 48, axis=0)).T) < bound


@each_variant
@pytest.mark.parametrize("dtype", ["int8", "bfloat16", "float32"])
@pytest.mark.parametrize(("tokens", "width"), [(1, 205), (7, 205), (7, 208), (53, 205)])
def test_dense_matmul(variant, dtype, tokens, width):
    rng = np.random.default_rng(0)
    x, scale = np.float32(rng.normal(size=(tokens, width))), np.float32(rng.uniform(size=1301))
    values = rng.uniform(-127, 127, (1301, width)).astype(jnp.dtype(dtype))
    expected = np.float64(x) @ np.float64(values).T * scale
    assert relative_error(dense_matmul(variant, x, Dense(values, scale)), expected) < 1e-6
    assert relative_error(Dense(values, scale).multiply(x), expected) < 1e-6


@each_variant
@pytest.mark.parametrize(
    ("tokens", "width", "outputs", "gate"), [(1, 1, [1], None), (530, 150, [70, 33], None), (9, 77, [4200], "silu")]
)
@pytest.mark.parametrize(
    ("dtype", "integer", "bound"), [("float32", False, 1e-5), ("float32", True, 1e-3), ("bfloat16", False, 2e-2)]
)
def test_a_frozen_packed_projections_gradient_is_its_twins(
    variant, tokens, width, outputs, gate, dtype, integer, bound
):
    rng = np.random.default_rng(0)
    inputs = [jnp.asarray(x, dtype) for x in rng.normal(size=(2 if gate else 1, tokens, width))]
    gain = np.float32(rng.normal(size=width))
    weights = [Quantized(random_codes(rng, width, size), np.float32(rng.uniform(size=(1, size)))) for size in outputs]
    d_outputs = [jnp.asarray(rng.normal(size=(tokens, size)), dtype) for size in outputs]

    def twin(inputs):
        x = jax.nn.silu(jnp.float32(inputs[0])) * inputs[1] if gate else jnp.float32(inputs[0])
        x = x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 0.5) * gain
        matmul = partial(integer_matmul, "all_int8") if integer else ternary_matmul
        return [matmul(x, None, each).astype(dtype) for each in weights]

    def native(inputs):
        return project_packed(Fusion(variant, 0.5, gate, dtype, integer), inputs, gain, [*map(pack, weights)])

    found, expected = (jax.jit(lambda x, f=f: jax.vjp(f, x)[1](d_outputs)[0])(inputs) for f in (native, twin))
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(np.float32(ours), np.float32(theirs), atol=bound * np.abs(np.float32(theirs)).max())
