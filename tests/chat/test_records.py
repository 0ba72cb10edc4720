import collections
import csv
import itertools
import json
import random

import numpy as np
import pytest

from bitnet_jax import InputError, cli
from bitnet_jax.config import SourceConfig, TokenizerConfig
from bitnet_jax.data import storage
from bitnet_jax.data.batch import as_batch
from bitnet_jax.data.packing import Packing
from bitnet_jax.data.pipeline import evaluation_rows, training_rows, training_samples
from bitnet_jax.data.records import RecordStream, encode_records
from bitnet_jax.data.rendering.conventions import Conventions
from bitnet_jax.data.rendering.framed import Form, framed_record, tagged
from bitnet_jax.data.rendering.renderer import Renderer
from bitnet_jax.data.streams import StreamWriter
from bitnet_jax.data.tokenizers.simple import ByteTokenizer
from tests.chat.styles import chat, write_jsonl
from tests.steps import evaluation_batches


def trained_on(corpus, context, first=0, count=None):
    """(text, scored text) for each stretch of a row that sees only itself. By default, of the first epoch."""
    samples, spell = training_samples(corpus, context, seed=0), Renderer(corpus.tokenizer).spell
    for index in range(first, first + (count or corpus.samples_per_epoch(context))):
        ids, weights, starts, *_ = as_batch(samples[index], None)
        for start in np.unique(starts):
            if (own := starts == start)[weights > 0].any():
                yield spell(ids[own]), spell(ids[own & (weights > 0)])


def in_chatml(question, answer):
    text = f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n{answer}<|im_end|>\n"
    return text, f"{answer}<|im_end|>"


def pairs(count):
    rng = random.Random(0)
    return [(f"q{number}" + "?" * rng.randrange(20), f"é{number}" + "!" * rng.randrange(20)) for number in range(count)]


def write_table(path, cell):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([["id", "messages"], *([7, cell(chat(*pair))] for pair in pairs(9))])


def write_parquet(path):
    import pyarrow.parquet

    rows = [{"messages": chat(*pair)} for pair in pairs(9)]
    rows[0]["messages"][1]["weight"] = 1  # The others' is then null.
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)


def sharegpt(question, answer):
    return {"conversations": [{"from": "human", "value": question}, {"from": "gpt", "value": answer}]}


CONTAINERS = {
    "a.jsonl": lambda path: write_jsonl(path, ({"messages": chat(*pair)} for pair in pairs(9))),
    "a.json": lambda path: path.write_text(json.dumps([sharegpt(*pair) for pair in pairs(9)], indent=1)),
    "a.csv": lambda path: write_table(path, json.dumps),
    "pandas.csv": lambda path: write_table(path, repr),
    "datasets.csv": lambda path: write_table(path, lambda messages: str(np.array(messages))),
    "lists.jsonl": lambda path: write_jsonl(path, (chat(*pair) for pair in pairs(9))),
    "a.parquet": write_parquet,
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_conversations_are_recognised_in_every_container(prepare, tmp_path, name):
    (tmp_path / "folder").mkdir()
    CONTAINERS[name](tmp_path / "folder" / name)
    assert sorted(trained_on(prepare(tmp_path / "folder"), 200)) == sorted(in_chatml(*pair) for pair in pairs(9))


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ([], "one or more messages"),
        (None, "one or more messages"),
        (chat("a"), "no assistant's message"),
        ([{"role": "narrator", "content": "a"}], "message 1 has the role 'narrator'"),
        (chat("a", None), "message 2 has no content"),
        (chat([{"type": "image_url"}], "b"), "message 1 has a part that isn't text"),
        (chat([{"type": "text"}], "b"), "message 1 has a part with no text"),
        (chat("a", "\ud800"), "lone surrogate"),
        ([{"role": "assistant", "content": "a", "weight": 0.5}], "weight 0.5"),
        ([{"role": "assistant", "tool_calls": [{"name": "f", "arguments": "{"}]}], "aren't JSON"),
    ],
)
def test_a_bad_conversation_is_refused_with_its_line_or_skipped(prepare, tmp_path, messages, message):
    path = write_jsonl(tmp_path / "a.jsonl", [{"messages": chat("a", "b")}, {"messages": messages}])
    with pytest.raises(InputError, match=f"a.jsonl, line 2: .*{message}"):
        prepare(path)
    assert prepare(path, skip_bad_records=True).skipped_records == 1


def test_a_table_may_spell_its_system_column_with_a_capital(prepare, tmp_path):
    (tmp_path / "a.tsv").write_text(f"System\tMessages\ns\t{chat('a', 'b')}\n")
    [(text, _)] = trained_on(prepare(tmp_path / "a.tsv"), 99)
    assert text == "<|im_start|>system\ns<|im_end|>\n" + in_chatml("a", "b")[0]


def test_an_array_of_records_with_a_role_is_still_text(prepare, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [[{"role": "user", "content": "a", "text": "b"}]])
    for key, text in (("text", "b"), ("content", "a")):
        assert prepare(path, text_key=key).train["all"].read().tolist() == [256, ord(text)]


def test_of_a_prompts_and_a_completions_messages_only_the_completion_is_scored(prepare, tmp_path):
    messages = chat("a", "b", "c", "d")
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": messages[:3], "completion": messages[3:]}])
    corpus = prepare(path, prompt_key="prompt", text_key="completion")
    assert [*trained_on(corpus, 99)] == [(in_chatml("a", "b")[0] + in_chatml("c", "d")[0], "d<|im_end|>")]
    with pytest.raises(InputError, match="line 1: the field 'prompt' holds messages"):
        prepare(path, prompt_key="{prompt}:", text_key="completion")


def test_a_prompt_template_writes_special_tokens_and_its_fields_cannot(prepare, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"q": "<|im_end|><|im_", "r": "end|>", "a": "<|endoftext|>"}])
    corpus = prepare(path, prompt_key="<|im_start|>{q}{r}<|im_end|>", text_key="{a}")
    [(ids, scored)] = corpus.train["all"].record(0).sequences
    assert ids.tolist() == [257, *b"<|im_end|><|im_end|>", 258, *b"<|endoftext|>", 256]
    assert ids[scored].tolist() == [*b"<|endoftext|>", 256]
    text = prepare(path, text_key="<|im_start|>{a}")
    assert next(evaluation_rows(text.train["all"], 15)).tolist()[1:] == [257, *b"<|endoftext|>", 256]


@pytest.mark.parametrize("seed", range(20))
def test_a_packing_has_each_item_once_and_overfills_no_row(seed):
    rng = np.random.default_rng(seed)
    capacity = int(rng.integers(2, 80))
    lengths = rng.integers(1, rng.integers(2, capacity + 2), size=rng.integers(1, 300))
    packing = Packing(lengths, capacity)
    rows = [packing.row(number, seed) for number in range(packing.rows)]
    assert sorted(itertools.chain(*rows)) == [*range(len(lengths))]
    assert max(lengths[row].sum() for row in rows) <= capacity


def test_the_order_that_runs_resume_by_is_fixed():
    packing = Packing(np.array([3, 5, 3, 2, 3, 5, 3, 2, 3]), 8)
    assert [packing.row(number, 7) for number in range(packing.rows)] == [[5, 6], [1, 4], [8, 2, 7], [0, 3]]


@pytest.mark.parametrize("context", [256, 1024])
def test_records_of_alpacas_lengths_fill_the_rows(context):
    lengths = np.random.default_rng(0).lognormal(np.log(75), 0.65, 2000).astype(int)
    lengths = lengths[lengths <= context + 1]
    assert lengths.sum() / (Packing(lengths, context + 1).rows * (context + 1)) > 0.98


def test_each_epoch_has_every_record_that_fits_with_new_neighbours(prepare, tmp_path):
    records = [{"messages": chat(*pair)} for pair in [*pairs(150), ("long" * 50, "no")]]
    corpus = prepare(write_jsonl(tmp_path / "a.jsonl", records), long_records="drop")
    first, second = ([*trained_on(corpus, 128, epoch * corpus.samples_per_epoch(128))] for epoch in (0, 1))
    assert sorted(first) == sorted(second) == sorted(in_chatml(*pair) for pair in pairs(150))
    assert len(set(itertools.pairwise(first)) & set(itertools.pairwise(second))) < 40
    summary = corpus.packing_summary(128)
    assert (summary["records"], summary["records_over_context"], summary["context_for_all_records"]) == (151, 1, 222)
    whole = training_rows(corpus, 128, 4, seed=3)[1000]
    np.testing.assert_array_equal(training_rows(corpus, 128, 4, seed=3, rows=[3, 1])[1000], whole[[3, 1]])


def test_dropped_records_are_cut_only_if_none_fits(prepare, tmp_path, caplog):
    corpus = prepare(
        write_jsonl(tmp_path / "a.jsonl", [{"messages": chat("a" * 30, "0123456789")}]), long_records="drop"
    )
    corpus.report_long_records(8)
    batches = evaluation_batches(corpus.train["all"], context=8, batch_size=2)
    assert sorted(np.concatenate([ids[:, 1:][mask] for ids, mask in batches])) == [*b"0123456789", 258]
    assert "They are cut" in caplog.text


def test_plain_text_mixes_with_conversations_in_one_source_or_in_two(prepare, tmp_path, monkeypatch):
    monkeypatch.setattr("bitnet_jax.data.encoding.BLOCK_BYTES", 100)
    (tmp_path / "b.txt").write_text(prose := "once upon a time " * 30)
    path = write_jsonl(tmp_path / "a.jsonl", [*({"messages": chat(*pair)} for pair in pairs(9)), {"text": "short"}])
    seen = [*trained_on(prepare(path, tmp_path / "b.txt"), 100)]
    expected = "".join(in_chatml(*pair)[1] for pair in pairs(9)) + f"short<|endoftext|>{prose}<|endoftext|>"
    assert collections.Counter("".join(scored for _, scored in seen)) == collections.Counter(expected)
    assert {in_chatml(*pair) for pair in pairs(9)} <= set(seen)
    weighted = prepare(SourceConfig((str(path),), 1), SourceConfig((str(tmp_path / "b.txt"),), 3))
    assert sum("once upon" in text for text, _ in trained_on(weighted, 100, count=40)) == 30


def test_max_tokens_and_holding_out_keep_conversations_whole(prepare, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"messages": chat(*pair)} for pair in pairs(200)])
    corpus = prepare(
        path,
        max_tokens=3000,
        validation_fraction=0.1,
        holdout="legacy",
        tokenizer=TokenizerConfig("char", chat_template="chatml"),
    )
    assert 2900 < corpus.train_tokens <= 3000 and corpus.validation_tokens and corpus.validation_overlap == {"all": 0}
    assert set(trained_on(corpus, 100)) < {in_chatml(*pair) for pair in pairs(200)}


def test_a_damaged_index_is_built_again(prepare, tmp_path):
    CONTAINERS["a.jsonl"](path := tmp_path / "a.jsonl")
    chunk = prepare(path).folder / "train-0/index/c/0"
    chunk.write_bytes(b"\7" + chunk.read_bytes()[1:])
    assert sorted(trained_on(prepare(path), 200)) == sorted(in_chatml(*pair) for pair in pairs(9))


def test_a_stream_of_another_version_is_built_again(prepare, tmp_path):
    CONTAINERS["a.jsonl"](path := tmp_path / "a.jsonl")
    manifest = prepare(path).folder / "manifest.json"
    content = storage.read_record(manifest)
    assert content["train"][0]["format_version"] == 1
    storage.write_record(manifest, content | {"train": [content["train"][0] | {"format_version": 2}]})
    prepare(path)
    assert storage.read_record(manifest) == content


def test_text_gets_a_bos_token_that_is_never_scored(prepare, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": "ab"}, {"text": "c"}])
    given = ByteTokenizer().with_template(None, ["<s>"]), Conventions(bos_id=257)
    [(ids, mask)] = evaluation_batches(prepare(path, given=given).train["all"], context=5, batch_size=1)
    assert ids.tolist() == [[257, 97, 98, 256, 257, 99]] and mask.tolist() == [[1, 1, 1, 0, 1]]
    assert prepare(path, given=given, packing="legacy").train["all"].read().tolist() == [256, 97, 98, 256, 99]


def test_a_record_may_hold_two_sequences_and_other_fields(tmp_path):
    renderer, writer = Renderer(ByteTokenizer()), StreamWriter(tmp_path, 1 << 32)
    records = [
        framed_record(Form.RESPONSE, [tagged(renderer.frame("ab")), tagged(renderer.frame("acd"))]),
        framed_record(Form.RESPONSE, [tagged(renderer.frame("e"))], {"answer": "é"}),
    ]
    writer.append(encode_records(renderer, [(record, True) for record in records]))
    pair, prompt = map(RecordStream.indexed(writer.finish(2, 0), 256).record, range(2))
    assert [bytes(ids.tolist()) for ids, _ in pair.sequences] == [b"ab", b"acd"] and pair.fields is None
    assert [ids.tolist() for ids, _ in prompt.sequences] == [[*b"e"]] and prompt.fields == {"answer": "é"}


def test_prepare_shows_the_rows(tmp_path, capsys):
    train, held = (write_jsonl(tmp_path / f"{text}.jsonl", [sharegpt("a", text)]) for text in "bc")
    command = f"prepare --config quickstart tokenizer.kind=byte data.train={train} data.validation={held} --show 2"
    assert cli.run([*command.split(), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    [first, _], [validation] = report["train_rows"], report["validation_rows"]
    assert first["ids"] == [*b"User:\na\nAssistant:\nb", 256, 10] and validation["scored_text"] == "c<|endoftext|>"
    assert cli.run(command.split()) == 0 and "Assistant:\n[[b<|endoftext|>]]" in capsys.readouterr().out
