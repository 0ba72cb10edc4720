import jax
import numpy as np
import pytest
from scipy import stats

from bitnet_jax.inference.sampling import NOT_FINITE, Sampler

VOCABULARY, DRAWS = 300, 5000
choose = jax.jit(Sampler.choose)


def by_full_sort(logits, temperature=1.0, top_k=VOCABULARY, top_p=1.0, min_p=0.0):
    order = np.argsort(-logits, kind="stable")[:top_k]
    odds = np.exp((np.float64(logits[order]) - logits.max()) / temperature)
    odds *= (odds.cumsum() - odds < top_p * odds.sum()) & (odds >= min_p)
    return np.bincount(order, odds / odds.sum(), VOCABULARY)


@pytest.mark.parametrize("has_ties", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"top_p": 0.9},
        {"top_p": 0.2, "temperature": 3},
        {"top_p": 0.95, "min_p": 0.1},
        {"top_p": 0.1005, "temperature": 1e30},
        {"top_k": 40},
        {"top_k": 256, "top_p": 0.8, "temperature": 2},
        {"top_k": 257, "temperature": 3},
    ],
)
def test_the_distribution_is_that_of_a_full_sort(options, has_ties):
    rng = np.random.default_rng(0)
    logits = np.float32(rng.normal(0, 1.5, VOCABULARY).round(0 if has_ties else 6)) + np.float32(0)
    tokens = choose(Sampler.of(**options), np.tile(logits, (DRAWS, 1)), rng.random(DRAWS, np.float32))
    counts, expected = np.bincount(tokens, minlength=VOCABULARY), by_full_sort(logits, **options)
    assert ((counts > 0) == (expected > 0)).all()
    assert stats.chisquare(counts[expected > 0], DRAWS * expected[expected > 0]).pvalue > 1e-3


def test_a_rows_token_depends_only_on_its_own_logits_and_draw():
    rng, sampler = np.random.default_rng(0), Sampler.of(top_p=0.3)
    logits, draws = np.float32(rng.normal(0, 1, (8, VOCABULARY))), rng.random(8, np.float32)
    logits[3, 5] = np.nan
    alone = [int(choose(sampler, logits[row, None], draws[row, None])[0]) for row in range(8)]
    assert choose(sampler, logits, draws).tolist() == alone and alone[3] == NOT_FINITE
    assert choose(Sampler.of(top_p=1e-45), logits, draws)[0] == logits[0].argmax()
