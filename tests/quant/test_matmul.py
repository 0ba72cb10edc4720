import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bitnet_jax.core.quant import quantize_activations, straight_through, ternary_matmul
from bitnet_jax.quant import quantize_weights
from tests import reference
from tests.reference import relative_error
from tests.steps import quantized_matmul

pytestmark = [pytest.mark.core, pytest.mark.gpu]


def operands(seed):
    rng = np.random.default_rng(seed)
    tokens, inputs, outputs = rng.integers(1, 90, 3)
    x = rng.normal(size=(2, tokens, inputs)) * 10 ** rng.uniform(-2, 2, (2, tokens, 1))
    w = rng.normal(size=(inputs, outputs)) * 10 ** rng.uniform(-3, 1)
    return x.astype(np.float32), w.astype(np.float32), rng.normal(size=(2, tokens, outputs)).astype(np.float32)


def test_halves_round_to_even():
    assert quantize_activations(jnp.array([[127, 0.5, 1.5, 2.5, -0.5]])).codes.tolist() == [[127, 0, 2, 2, 0]]
    assert quantize_weights(jnp.array([[0.5, -0.5, 1.5, -1.5]])).codes.tolist() == [[0, 0, 1, -1]]


def test_zeros_stay_finite():
    assert not np.asarray(ternary_matmul(jnp.zeros((2, 4)), jnp.zeros((4, 3)))).any()


def test_the_estimator_stays_on_the_grid_and_passes_gradients():
    latent, quantized = jnp.array([1e8, 0.3]), jnp.array([1.0, 0.0])
    assert straight_through(latent, quantized).tolist() == [1, 0]
    assert jax.grad(lambda x: (straight_through(x, quantized) * 3).sum())(latent).tolist() == [3, 3]


@pytest.mark.parametrize("path", ["int8", "fake"])
@pytest.mark.parametrize("seed", range(4))
def test_values_and_gradients_follow_the_recipe(path, seed):
    x, w, dy = operands(seed)

    @jax.jit
    def both_ways(x, w):
        y, pull_back = jax.vjp(lambda x, w: quantized_matmul(x, w, path=path), x, w)
        return y, *pull_back(dy)

    y, dx, dw = both_ways(x, w)
    assert relative_error(y, reference.bit_linear(x, w)) < 1e-5
    assert relative_error(dx, dy @ reference.ternary(w).T) < 1e-5
    assert relative_error(dw, np.einsum("bti,bto->io", reference.eight_bit(x), dy)) < 1e-5


def test_the_backward_pass_keeps_only_int8_matrices():
    _, pull_back = jax.vjp(quantized_matmul, jnp.ones((8, 16)), jnp.ones((16, 32)))
    kept = [(leaf.shape, str(leaf.dtype)) for leaf in jax.tree.leaves(pull_back) if leaf.size > 8]
    assert sorted(kept) == [((8, 16), "int8"), ((16, 32), "int8")]
