import itertools

import jax
import numpy as np
import pytest

from bitnet_jax.backends import native
from bitnet_jax.backends.kernels.library import available_variants
from bitnet_jax.inference.sampling import NOT_FINITE, Sampler, choose_tokens

VOCABULARY, DRAWS = 300, 2000
in_xla = jax.jit(Sampler.choose)


@pytest.fixture(params=["XLA", "XLA, specialized", *available_variants()])
def choose(request):
    if request.param in available_variants():
        return lambda sampler, *arrays: native.choose_tokens(request.param, *arrays, *sampler[:4])
    return lambda sampler, *arrays: in_xla(sampler if request.param == "XLA" else sampler.specialized(), *arrays)


def by_full_sort(logits, temperature=1.0, top_k=None, top_p=1.0, min_p=0.0):
    order = np.argsort(-logits, kind="stable")[:top_k]
    odds = np.exp((np.float64(logits[order]) - logits.max()) / temperature)
    odds *= (odds.cumsum() - odds < top_p * odds.sum()) & (odds >= min_p)
    return np.bincount(order, odds / odds.sum(), len(logits))


OPTIONS = [
    {"temperature": 0.7},
    {"top_p": 0.9},
    {"top_p": 0.2, "temperature": 3},
    {"top_p": 0.95, "min_p": 0.1},
    {"top_p": 0.1005, "temperature": 1e30},
    {"top_k": 40},
    {"top_k": 256, "top_p": 0.8, "temperature": 2},
    {"top_k": 257, "temperature": 3},
]


def test_the_distribution_is_that_of_a_full_sort(choose):
    """Evenly spaced draws give each token its share of them, to within one."""
    draws = np.float32(np.arange(0.5, DRAWS) / DRAWS)
    for options, decimals in itertools.product(OPTIONS, (0, 6)):
        logits = np.float32(np.random.default_rng(0).normal(0, 1.5, VOCABULARY).round(decimals))
        tokens = choose(Sampler.of(**options), np.tile(logits, (DRAWS, 1)), draws)
        counts, expected = np.bincount(tokens, minlength=VOCABULARY), by_full_sort(logits, **options)
        assert not counts[expected == 0].any() and abs(counts - DRAWS * expected).max() < 1.001, options


def test_a_large_vocabulary_gives_the_tokens_of_a_full_sort(choose):
    rng, size = np.random.default_rng(0), 49_153
    peaked, masked = -2 * np.log(rng.permutation(size) + 1), np.where(rng.random(size) < 0.001, rng.random(size), -1e30)
    extreme = np.where(rng.random(size) < 0.5, 3e38, -3e38)
    logits = np.float32([rng.normal(size=size), rng.normal(-9, 4, size).round(1), peaked, masked, 0 * peaked, extreme])
    for options in ({"top_p": 0.9}, {"top_k": 1}, {"top_k": 100}, {"top_k": 3000, "top_p": 0.5}, {"min_p": 0.05}):
        draws = rng.random(len(logits), np.float32)
        for row, draw, token in zip(logits, draws, choose(Sampler.of(**options), logits, draws).tolist(), strict=True):
            shares = by_full_sort(row, **options)
            assert shares[token] > 0 and shares[:token].sum() - 1e-5 <= draw <= shares[: token + 1].sum() + 1e-5


@pytest.mark.edits
@pytest.mark.skipif(not available_variants(), reason="needs the native kernels")
def test_an_edited_sampler_runs_in_place_of_the_kernel(monkeypatch, caplog):
    arguments = available_variants()[0], Sampler.of(0), np.float32([[1, 3, 0, 2]]), np.float32([0.5])
    assert choose_tokens(*arguments).tolist() == [1] and not caplog.text
    monkeypatch.setattr(Sampler, "choose", lambda self, logits, draws: logits.argmin(-1))
    assert choose_tokens(*arguments).tolist() == [2] and "Running the Python for the sampler" in caplog.text


def test_a_rows_token_depends_only_on_its_own_logits_and_draw(choose):
    rng, sampler = np.random.default_rng(0), Sampler.of(top_p=0.3)
    logits, draws = np.float32(rng.normal(0, 1, (8, VOCABULARY))), rng.random(8, np.float32)
    logits[3, 5] = np.nan
    alone = [int(choose(sampler, logits[row, None], draws[row, None])[0]) for row in range(8)]
    assert choose(sampler, logits, draws).tolist() == alone and alone[3] == NOT_FINITE
    assert choose(Sampler.of(top_p=1e-45), logits, draws)[0] == logits[0].argmax()
