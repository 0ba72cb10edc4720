"""The rounding against NumPy: GPTQ as its paper has it, and plain rounding."""

import numpy as np
import pytest

from bitnet_jax.conversion import rounding


def problem(seed, inputs=96, outputs=20):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(500, 24)) @ rng.normal(size=(24, inputs)) + rng.normal(size=(500, inputs))
    x *= np.exp(rng.normal(size=inputs) / 2)
    return np.float32(rng.standard_t(6, (inputs, outputs))), np.float32(x.T @ x / 500)


def ternary(w, scale):
    return np.clip(np.rint(w / scale), -1, 1) * scale


def gptq(w, gram, scale):
    order = np.argsort(-np.diag(gram))
    w, scale = np.float64(w[order]), scale[order]
    upper = np.linalg.cholesky(np.linalg.inv(np.float64(gram)[order][:, order])).T
    for row in range(len(w)):
        w[row:] -= np.outer(upper[row, row:], (w[row] - ternary(w[row], scale[row])) / upper[row, row])
    return w[np.argsort(order)]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("group", [16, 96])
def test_it_beats_gptq_at_that_ones_best_scale(seed, group):
    w, gram = problem(seed)

    def error(q):
        return np.trace((q - w).T @ gram @ (q - w))

    steps, scale, _ = map(np.asarray, rounding.round_matrix(w, gram, group))
    assert scale.shape == (96 // group, 20) and (scale > 0).all()
    mean = np.repeat(abs(w).reshape(-1, group, 20).mean(1), group, axis=0)
    plain, best = (
        min(map(error, each))
        for each in zip(
            *[(ternary(w, factor * mean), gptq(w, gram, factor * mean)) for factor in np.arange(1, 2.6, 0.2)],
            strict=True,
        )
    )
    assert error(np.clip(np.rint(steps), -1, 1) * np.repeat(scale, group, axis=0)) < best < plain / 2


def test_a_matrix_that_is_ternary_already_stays_as_it_is():
    rng, (_, gram) = np.random.default_rng(0), problem(0)
    codes, scale = rng.integers(-1, 2, (96, 20)), np.exp(rng.normal(size=(3, 20)))
    codes[:32, 0] = 0
    w = np.float32(codes * np.repeat(scale, 32, axis=0))
    found = rounding.round_matrix(w, gram, 32)
    np.testing.assert_allclose(found.codes_IO * np.repeat(found.scale_GO, 32, axis=0), w, rtol=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_wide_outputs_beat_plain_four_bit_rounding_and_leave_the_others_ternary(seed):
    w, gram = problem(seed)
    mixed, narrow = (rounding.round_matrix(w, gram, 32, top) for top in (np.float32([1] * 10 + [7] * 10), 1.0))
    np.testing.assert_array_equal(mixed.codes_IO[:, :10], narrow.codes_IO[:, :10])
    step = np.repeat(abs(w).reshape(3, 32, 20).max(1), 32, axis=0) / 7
    ours, plain = (
        np.einsum("io,ij,jo->", (q - w)[:, 10:], gram, (q - w)[:, 10:])
        for q in (mixed.codes_IO * np.repeat(mixed.scale_GO, 32, axis=0), np.rint(w / step) * step)
    )
    assert abs(mixed.codes_IO).max() == 7 and ours < plain / 2
