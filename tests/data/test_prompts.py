import json
import random

import numpy as np
import pytest

from bitnet_jax import InputError
from bitnet_jax.config import SourceConfig, TokenizerConfig
from bitnet_jax.data.flags import split_flags
from tests.steps import evaluation_batches

KEYS = {"prompt_key": "Q: {q}\nA:", "text_key": " {a}"}


def write_records(path, count, seed=0):
    rng = random.Random(seed)
    records = [{key: "".join(rng.choices("abc dé\n日", k=rng.randrange(30))) for key in "qa"} for _ in range(count)]
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return records


@pytest.mark.parametrize("tokenizer", [TokenizerConfig("byte"), TokenizerConfig("char"), TokenizerConfig("bpe", 280)])
def test_exactly_the_prompts_are_flagged_and_each_side_is_encoded_alone(prepare, tmp_path, tokenizer):
    records = write_records(tmp_path / "a.jsonl", 200)
    corpus = prepare(tmp_path / "a.jsonl", tokenizer=tokenizer, packing="legacy", **KEYS)
    encode, expected = corpus.tokenizer.encode, []
    for record in records:
        expected.append((corpus.tokenizer.eos_id, True))
        expected += [(token, False) for token in encode(f"Q: {record['q']}\nA:")]
        expected += [(token, True) for token in encode(f" {record['a']}")]
    [stream] = corpus.train.values()
    assert list(zip(*split_flags(stream.read()), strict=True)) == expected
    assert stream.text_bytes == sum(len(f"Q: {each['q']}\nA: {each['a']}".encode()) for each in records)
    assert not any("\ufdd0".encode() in piece or "\ufdd1".encode() in piece for piece in corpus.tokenizer.token_bytes)

    scored = [tokens[:, 1:][mask] for tokens, mask in evaluation_batches(stream, context=7, batch_size=3)]
    assert np.concatenate(scored).tolist() == [token for token, counts in expected[1:] if counts]


def test_a_cut_inside_a_prompt_still_leaves_it_out(prepare, tmp_path):
    (tmp_path / "a.csv").write_text(f"q,a\n{'p' * 90},rrr\n")
    released = {"holdout": "legacy", "packing": "legacy"}
    corpus = prepare(tmp_path / "a.csv", validation_fraction=0.5, prompt_key="q", text_key="a", **released)
    for streams, response in ((corpus.train, ""), (corpus.validation, "rrr")):
        ids, scored = split_flags(streams["all"].read())
        assert corpus.tokenizer.decode(ids[scored]) == response
        assert "ppp" in corpus.tokenizer.decode(ids)


def test_a_source_without_prompts_is_scored_whole_in_a_mixture(prepare, tmp_path):
    write_records(tmp_path / "a.jsonl", 50)
    (tmp_path / "b.txt").write_text("plain text")
    corpus = prepare(SourceConfig((str(tmp_path / "a.jsonl"),), **KEYS), tmp_path / "b.txt", max_tokens=400)
    assert [bool(split_flags(stream.read())[1].all()) for stream in corpus.train.values()] == [False, True]
    assert 100 < len(corpus.train["a"]) <= 200  # Whole records, within its half.


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"a": "x"}', "no field 'q'.*data.prompt_key"),
        ("a.jsonl", '{"q": "\\ufdd1", "a": "x"}', "line 1: .*U\\+FDD1"),
        ("a.txt", "text", "data.prompt_key has no effect"),
    ],
)
def test_bad_prompts_are_refused(prepare, tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=message):
        prepare(tmp_path / name, prompt_key="q", packing="legacy", **({"text_key": "a"} if name == "a.jsonl" else {}))
