import json

import pytest

from bitnet_jax.config import TokenizerConfig
from bitnet_jax.errors import InputError


def test_whole_documents_are_held_out_with_their_copies(prepare, write, prose, documents):
    texts = prose(400) * 2
    corpus = prepare(write("a.json", json.dumps(texts)), validation_fraction=0.1)
    train, held = (documents(streams["all"], corpus.tokenizer) for streams in (corpus.train, corpus.validation))
    assert sorted(train + held) == sorted(texts)
    assert not set(train) & set(held)
    assert len(held) / len(texts) == pytest.approx(0.1, abs=0.015)


def test_of_a_few_documents_each_one_s_tail_is_held_out(prepare, write, documents):
    texts = ["猫" * 1001, "ab" * 500]
    corpus = prepare(write("a.json", json.dumps(texts)), validation_fraction=0.1)
    train, held = (documents(streams["all"], corpus.tokenizer) for streams in (corpus.train, corpus.validation))
    assert [head + tail for head, tail in zip(train, held, strict=True)] == texts
    assert list(map(len, held)) == [100, 100]
    assert corpus.summary()["documents"] == 2


def test_the_tokenizer_never_sees_validation_text(prepare, write):
    path = write("a.txt", "early " * 9000 + "zebra " * 900)
    tokenizer = prepare(path, validation_fraction=0.1, tokenizer=TokenizerConfig(vocab_size=300)).tokenizer
    assert len(tokenizer.encode(" early")) == 1
    assert len(tokenizer.encode("zeb")) == 3


def test_too_little_to_hold_out(prepare, write):
    with pytest.raises(InputError, match="too small to hold out"):
        prepare(write("a.txt", "a"), validation_fraction=0.1)
