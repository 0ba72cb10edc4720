import collections
import itertools
import json

import numpy as np
import pytest

import bitnet_jax
from bitnet_jax.config import TokenizerConfig
from bitnet_jax.config.data import SourceConfig
from bitnet_jax.errors import InputError
from tests.steps import evaluation_batches, training_batches


@pytest.fixture
def counting(prepare, write):
    """A corpus whose ids are 999, then 0 to 998: a token tells its place."""
    return prepare(write("a.txt", "".join(map(chr, range(0x4E00, 0x4E00 + 999)))), tokenizer=TokenizerConfig("char"))


def take(corpus, steps, **options):
    batches = training_batches(corpus, **{"context": 10, "batch_size": 4, "seed": 0, **options})
    return np.concatenate(list(itertools.islice(batches, steps)))


@pytest.mark.core
def test_each_epoch_has_every_token_as_a_target_once_in_a_new_order(counting):
    epochs = take(counting, 75).reshape(3, 100, 11)
    for epoch in epochs:
        assert sorted(epoch[:, 1:].ravel()) == list(range(1000))
        assert (np.diff(epoch) % 1000 == 1).all()
        assert abs(np.corrcoef(epoch[:, 1], np.arange(100))[0, 1]) < 0.4
    assert len({tuple(np.argsort(epoch[:, 0])) for epoch in epochs}) == 3


@pytest.mark.core
def test_a_sample_depends_only_on_the_seed_and_its_number(counting):
    samples = take(counting, 60)
    np.testing.assert_array_equal(take(counting, 20, start_step=40), samples[160:])
    np.testing.assert_array_equal(take(counting, 30, batch_size=8), samples)
    np.testing.assert_array_equal(take(counting, 60, rows=[1, 3]), samples[1::2])
    assert (take(counting, 60, seed=1) != samples).mean() > 0.9


@pytest.mark.parametrize(("context", "batch_size"), [(7, 3), (999, 1), (333, 3), (2000, 2)])
def test_evaluation_scores_every_token_once(context, batch_size, counting):
    batches = evaluation_batches(counting.train["all"], context=context, batch_size=batch_size)
    assert [token for tokens, real in batches for token in tokens[:, 1:][real]] == list(range(999))


def test_a_corpus_too_small_for_a_batch(counting):
    with pytest.raises(InputError, match="too small for one batch"):
        take(counting, 1, batch_size=100)


@pytest.mark.parametrize(("weights", "counts"), [((0.6, 0.3, 0.1), (240, 120, 40)), ((None,) * 3, (100, 100, 200))])
def test_a_mixture_follows_its_weights_or_else_its_sizes(weights, counts, prepare, write):
    paths = write("a.txt", "a" * 999), write("b.txt", "b" * 999), write("c.txt", "c" * 1999)
    corpus = prepare(*(SourceConfig((str(path),), weight) for path, weight in zip(paths, weights, strict=True)))
    drawn = collections.Counter(chr(row.min()) for row in take(corpus, 100))
    assert drawn == dict(zip("abc", counts, strict=True))


def test_a_run_on_a_mixture_reports_validation_for_each_source(tiny, text_file, write, prose):
    records = write("faq.jsonl", "\n".join(json.dumps({"q": text}) for text in prose(100)))
    mixture = [
        {"path": str(text_file), "weight": 3, "name": "story"},
        {"path": str(records), "weight": 1, "text_key": "q"},
    ]
    rows = []
    bitnet_jax.train(tiny(f"data.train={json.dumps(mixture)}"), rows.append)
    row = next(row for row in reversed(rows) if "val_loss" in row)
    losses = sorted([row["val_loss/story"], row["val_loss/faq"]])
    assert losses[0] < row["val_loss"] < losses[1]
    assert {"val_bits_per_byte/story", "val_bits_per_byte/faq"} <= row.keys()
