import json
import random

import numpy as np
import pytest
import sentencepiece

from bitnet_jax.config import TokenizerConfig
from bitnet_jax.data import encoding
from bitnet_jax.data.tokenizer_loading import tokenizer_from_files
from bitnet_jax.data.tokenizers import bpe, native
from bitnet_jax.data.tokenizers.simple import ByteTokenizer
from bitnet_jax.errors import InputError

pytestmark = pytest.mark.core


@pytest.fixture(scope="module")
def learned(prose, awkward_text):
    rng = random.Random(0)
    return bpe.train_bpe([*prose(200), *(awkward_text(rng, 40) for _ in range(100))], 900)


@pytest.mark.parametrize("kind", ["bpe", "byte"])
def test_every_string_comes_back(kind, learned, awkward_text):
    tokenizer, rng = learned if kind == "bpe" else ByteTokenizer(), random.Random(1)
    for length in [*range(200), 3000, 40_000]:
        text = awkward_text(rng, length) + rng.choice(["", "\r\n", "\ufeff"])
        ids = tokenizer.encode(text)
        assert tokenizer.decode(ids) == text
        assert tokenizer.eos_id not in ids
        assert tokenizer.byte_lengths()[ids].sum() == len(text.encode())


def test_every_code_point_comes_back(learned):
    text = "".join(map(chr, [*range(0xD800), *range(0xE000, 0x110000, 7)]))
    assert learned.decode(learned.encode(text)) == text


@pytest.mark.parametrize("seed", range(3))
def test_bulk_encoding_equals_sentencepiece_on_the_whole_text(seed, learned, prose, awkward_text):
    rng = random.Random(seed)
    text = "".join(part + awkward_text(rng, 30) for part in prose(400, seed)).replace("▁", "")
    assert len(text) > bpe._BULK_BYTES
    assert learned.encode(text) == sentencepiece.SentencePieceProcessor(model_proto=learned.model).encode(text)


@pytest.mark.parametrize("run", [4095, 4096, 4097, 8193])
def test_bulk_encoding_makes_the_same_forced_cuts(run, learned):
    text = f"x\t{'a' * run}\ty"
    assert learned.encode_utf8([(text.encode(), False)] * 40).tolist() == learned.encode(text) * 40


def test_without_a_compiler_the_ids_are_the_same(learned, awkward_text, monkeypatch, caplog):
    rng = random.Random(2)
    texts = [awkward_text(rng, 40_000), "", "a" * 20_001, "吾輩は猫である" * 2000]
    passages = [(text.encode(), True) for text in texts]
    compiled = learned.encode_utf8(passages)
    monkeypatch.setattr(native, "_LIBRARY", "no_such_library")
    monkeypatch.setattr(bpe, "load_library", native.load_library.__wrapped__)
    np.testing.assert_array_equal(bpe.BpeTokenizer(learned.model).encode_utf8(passages), compiled)
    assert "wasn't built" in caplog.text


@pytest.mark.parametrize("kind", ["bpe", "byte", "char"])
def test_the_cache_holds_what_encode_gives(kind, prepare, write, prose, awkward_text, monkeypatch):
    monkeypatch.setattr(encoding, "BLOCK_BYTES", 20_000)
    texts = [" ".join(prose(900)), "a" * 300_001, "吾輩は猫" * 30_000, f"x{awkward_text(random.Random(3), 9000)}", "b"]
    path = write("a.jsonl", "\n".join(json.dumps({"text": text}) for text in texts))
    corpus = prepare(path, tokenizer=TokenizerConfig(kind, 500, sample_bytes=50_000))
    tokenizer = corpus.tokenizer
    expected = [token for text in texts for token in (tokenizer.eos_id, *tokenizer.encode(text))]
    np.testing.assert_array_equal(corpus.train["all"].read(), expected)
    assert tokenizer_from_files(tokenizer.to_files(), "here").encode(texts[3]) == tokenizer.encode(texts[3])


def test_char_has_just_the_corpus_s_characters(prepare, write):
    tokenizer = prepare(write("a.txt", "abca 猫"), tokenizer=TokenizerConfig("char")).tokenizer
    assert tokenizer.vocab_size == len("abc 猫") + 1
    with pytest.raises(InputError, match=r"'é' \(U\+00E9"):
        tokenizer.encode("aé")


@pytest.mark.parametrize(
    "text", ["a", "\t\t\0", "".join(map(chr, range(0x4E00, 0x6000))) * 3], ids=["tiny", "unlearnable", "cjk"]
)
def test_bpe_training_copes(text, prepare, write, documents):
    corpus = prepare(write("a.txt", "word " + text), tokenizer=TokenizerConfig(vocab_size=400))
    assert corpus.tokenizer.vocab_size <= 400
    assert documents(corpus.train["all"], corpus.tokenizer) == ["word " + text]


def test_bpe_samples_the_end_of_the_corpus_too(prepare, write):
    path = write("a.txt", "early " * 50_000 + "zebra " * 50_000)
    tokenizer = prepare(path, tokenizer=TokenizerConfig(vocab_size=300, sample_bytes=10_000)).tokenizer
    assert len(tokenizer.encode(" early zebra")) == 2


def test_bad_ids_text_and_files(learned):
    with pytest.raises(InputError, match="outside the vocabulary"):
        learned.decode([-1])
    with pytest.raises(InputError, match="surrogate"):
        learned.encode("a\ud800")
    with pytest.raises(InputError, match="damaged"):
        tokenizer_from_files(learned.to_files() | {"tokenizer.model": b"junk"}, "here")
    with pytest.raises(InputError, match="format version 99"):
        tokenizer_from_files({"bitnet_tokenizer.json": b'{"format_version": 99}'}, "here")
