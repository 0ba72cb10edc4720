import json
import random

import pytest

from bitnet_jax.config import SourceConfig, TokenizerConfig
from bitnet_jax.errors import InputError

ANIMALS = ["otter", "heron", "badger", "finch", "newt", "stoat", "lynx", "wren", "toad", "hare", "crab", "moth"]
FACTS = [{"q": f"Where is the {name}?", "a": f"In locker {1000 + 731 * n}."} for n, name in enumerate(ANIMALS)]
KEYS = {"prompt_key": "q", "text_key": "a"}


def jsonl(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def both_sides(corpus, documents, name="all"):
    return [documents(streams[name], corpus.tokenizer) for streams in (corpus.train, corpus.validation)]


def scored_texts(stream, tokenizer):
    records = map(stream.record, range(stream.documents))
    return [tokenizer.decode(ids[scored]) for record in records for ids, scored in record.sequences]


def test_whole_documents_are_held_out_with_their_copies(prepare, write, prose, documents, caplog):
    texts = prose(400) * 2
    train, held = both_sides(prepare(write("a.json", json.dumps(texts)), validation_fraction=0.1), documents)
    assert sorted(train + held) == sorted(texts)
    assert not set(train) & set(held)
    assert len(held) / len(texts) == pytest.approx(0.1, abs=0.015)
    assert not caplog.text


@pytest.mark.parametrize("copies", [1, 50])
@pytest.mark.parametrize("prompt", ["", "The room was quiet. " * 12])
def test_of_a_few_records_one_is_held_out_and_none_is_cut(prepare, write, copies, prompt, caplog):
    facts = [fact | {"q": prompt + fact["q"]} for fact in FACTS] * copies
    corpus = prepare(write("a.jsonl", jsonl(facts)), validation_fraction=0.05, **KEYS)
    train, held = (scored_texts(streams["all"], corpus.tokenizer) for streams in (corpus.train, corpus.validation))
    assert sorted(train + held) == sorted(fact["a"] for fact in facts)
    assert len(set(held)) == 1 and not set(held) & set(train)
    assert "takes 1 of the 12 distinct documents" in caplog.text


def test_a_small_source_of_a_mixture_keeps_its_records_whole(prepare, write, prose, caplog):
    sources = [SourceConfig((str(write(f"{n}.jsonl", jsonl(FACTS[:n]))),), **KEYS) for n in (12, 1)]
    corpus = prepare(*sources, write("prose.json", json.dumps(prose(100))), validation_fraction=0.05)
    answers = [fact["a"] for fact in FACTS]
    train, held = (scored_texts(streams["12"], corpus.tokenizer) for streams in (corpus.train, corpus.validation))
    assert sorted(train + held) == sorted(answers)
    assert scored_texts(corpus.train["1"], corpus.tokenizer) == answers[:1] and not len(corpus.validation["1"])
    assert (
        "takes 1 of the 12 distinct documents" in caplog.text and "1.jsonl has only one distinct record" in caplog.text
    )


@pytest.mark.parametrize("seed", range(24))
def test_no_setting_ever_cuts_a_record(prepare, write, documents, seed, monkeypatch):
    monkeypatch.setattr("bitnet_jax.data.encoding.BLOCK_BYTES", 1000)
    rng = random.Random(seed)
    sizes = [rng.choice([3, 40, 40, 300, 20_000]) for _ in range(rng.choice([2, 5, 19, 60]))]
    texts = [f"{index} {''.join(rng.choices('ab é猫', k=size))}." for index, size in enumerate(sizes)]
    name, content, options = rng.choice(
        [
            ("a.jsonl", jsonl({"text": text} for text in texts), {}),
            ("a.csv", "\n".join(["text", *texts]), {}),
            ("a.txt", "\n".join(texts), {"separator": "\n"}),
        ]
    )
    longest = max(len(text.encode()) for text in texts) + 1
    options |= {"max_tokens": rng.choice([None, longest + rng.randrange(len(content))])}
    options |= {"validation_fraction": rng.choice([0.0, 0.05, 0.5]), "holdout": rng.choice(["spread", "tail"])}
    corpus = prepare(write(name, content), tokenizer=TokenizerConfig(rng.choice(["byte", "char"])), **options)
    train, held = both_sides(corpus, documents)
    rest = [text for text in texts if text not in held]
    assert train and train == rest[: len(train)] and set(held) <= set(texts)
    assert corpus.train["all"].text_bytes == sum(len(text.encode()) for text in train)
    if train != rest:  # It stopped only because the next record didn't fit.
        assert 0 <= options["max_tokens"] - corpus.train_tokens <= len(corpus.tokenizer.encode(rest[len(train)]))


def test_a_first_record_beyond_max_tokens_is_refused(prepare, write):
    with pytest.raises(InputError, match="too few for its first record"):
        prepare(write("a.jsonl", jsonl(FACTS)), max_tokens=10, **KEYS)


def test_a_few_books_give_whole_lines_from_throughout(prepare, write, prose, documents, caplog, tmp_path):
    licence = [f"licence {line}" for line in prose(40, seed=9, words=10)]
    books = ["\n".join([*prose(600, seed, words=10), *licence, ""]).replace(".\nNumber", ".") for seed in range(3)]
    for index, book in enumerate(books):
        write(f"books/{index}.txt", book)
    corpus = prepare(tmp_path / "books", validation_fraction=0.05)
    for book, train, held in zip(books, *both_sides(corpus, documents), strict=True):
        lines, held_lines = book.splitlines(), held.splitlines()
        assert train.splitlines() == [line for line in lines if line not in held_lines]
        assert {5 * lines.index(line) // len(lines) for line in held_lines} == set(range(5))
        assert len(held) / len(book) == pytest.approx(0.05, abs=0.01)
        assert held.count("licence") < 0.15 * len(held_lines)
    assert corpus.summary()["documents"] == 3 and not caplog.text


@pytest.mark.parametrize("seed", range(12))
def test_plain_text_of_any_shape_is_divided_without_loss(prepare, write, documents, seed):
    rng = random.Random(seed)
    text = "".join(rng.choices(rng.choice(["猫犬", "ab ", "abcdefé\n"]), k=rng.choice([5, 300, 50_000])))
    fraction = rng.choice([0.001, 0.05, 0.9])
    [train], [held] = both_sides(prepare(write("a.txt", text), validation_fraction=fraction), documents)
    assert sorted(train + held) == sorted(text) and train[0] == text[0]
    assert len(held) == pytest.approx(fraction * len(text), rel=0.1, abs=20)


def test_the_tail_rule_holds_out_the_end(prepare, write, documents):
    corpus = prepare(write("a.txt", "猫" * 1001), validation_fraction=0.1, holdout="tail")
    assert both_sides(corpus, documents) == [["猫" * 901], ["猫" * 100]]


def test_the_legacy_rule_cuts_records_as_it_did_and_says_so(prepare, write, documents, caplog):
    corpus = prepare(write("a.json", json.dumps(["a" * 100, "b" * 50])), validation_fraction=0.1, holdout="legacy")
    assert both_sides(corpus, documents) == [["a" * 90, "b" * 45], ["a" * 10, "b" * 5]]
    assert "may cut the end off each record" in caplog.text


@pytest.mark.parametrize("tokenizer", [TokenizerConfig("byte"), TokenizerConfig("bpe", 400)])
@pytest.mark.parametrize("words", [2, 200])
@pytest.mark.parametrize("shared", [0, 60])
def test_validation_text_that_training_has_too_is_measured(prepare, write, prose, caplog, tokenizer, words, shared):
    texts = prose(300, words=words)
    train, held = texts[: 200 + shared], texts[200:][::-1]
    if words > 2:  # Not the same documents, but parts of another.
        train = ["".join(train)]
    settings = {"validation": (str(write("held.json", json.dumps(held))),), "tokenizer": tokenizer}
    for _ in ("built", "found in the cache"):
        caplog.clear()
        corpus = prepare(write("train.json", json.dumps(train)), **settings)
        assert corpus.summary()["validation_overlap"]["all"] == pytest.approx(shared / 100, abs=0.05)
        assert ("also occurs in training" in caplog.text) == bool(shared)


def test_a_shared_prompt_is_no_overlap(prepare, write):
    records = [{"q": f"Review {n}. " + "Was it good or bad? " * 20, "a": "good"} for n in range(100)]
    assert prepare(write("a.jsonl", jsonl(records)), validation_fraction=0.1, **KEYS).validation_overlap == {"all": 0}


def test_the_tokenizer_never_sees_validation_text(prepare, write):
    path = write("a.txt", "early " * 9000 + "zebra " * 900)
    settings = {"validation_fraction": 0.1, "holdout": "tail", "tokenizer": TokenizerConfig(vocab_size=300)}
    tokenizer = prepare(path, **settings).tokenizer
    assert len(tokenizer.encode(" early")) == 1
    assert len(tokenizer.encode("zeb")) == 3


def test_too_little_to_hold_out(prepare, write):
    with pytest.raises(InputError, match="too small to hold out"):
        prepare(write("a.txt", "a"), validation_fraction=0.1)
