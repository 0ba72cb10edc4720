"""One reader takes a record's question and answer for every objective, and for `generate --input`."""

import csv
import json
import logging

import pyarrow
import pyarrow.parquet
import pytest

from bitnet_jax import InputError
from bitnet_jax.config import DataConfig, TokenizerConfig
from bitnet_jax.data import preparation
from bitnet_jax.data.prompt_files import read_prompts
from bitnet_jax.data.rendering.renderer import Renderer
from bitnet_jax.training.rewards import reward_of
from tests.chat.styles import chat, write_jsonl

CHATML = TokenizerConfig("byte", chat_template="chatml")


def write(path, records):
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            rows = [[each if isinstance(each, str) else json.dumps(each) for each in r.values()] for r in records]
            csv.writer(file).writerows([records[0].keys(), *rows])
    else:
        write_jsonl(path, records)
    return str(path)


@pytest.fixture
def read(tmp_path):
    """Each sequence, as its text and its scored text."""

    def run(records, form="text", container="jsonl", tokenizer=CHATML, **settings):
        path = write(tmp_path / f"{form}.{container}", records)
        data = DataConfig((path,), validation_fraction=0.0, cache_dir=str(tmp_path / "cache"), **settings)
        corpus = preparation.prepare(data, tokenizer, form=form)
        spell, stream = Renderer(corpus.tokenizer).spell, corpus.train["all"]
        sequences = (each for number in range(stream.documents) for each in stream.record(number).sequences)
        return [(spell(ids), spell(ids[scored])) for ids, scored in sequences]

    return run


def in_chatml(*messages):
    return "".join(f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in messages) + "<|im_start|>assistant\n"


QUESTIONS = {
    "alpaca": ({"instruction": "Add 1", "input": "1"}, [("user", "Add 1\n\n1")]),
    "alpaca with no input": ({"instruction": "Go", "input": ""}, [("user", "Go")]),
    "dolly": ({"instruction": "Who?", "context": "Bob.", "category": "qa"}, [("user", "Bob.\n\nWho?")]),
    "trl": ({"prompt": "Q"}, [("user", "Q")]),
    "only an input": ({"input": "Q"}, [("user", "Q")]),
    "a question that the prompt repeats": ({"prompt": "Say: Q", "question": "Q"}, [("user", "Say: Q")]),
    "an instruction beside the question": ({"question": "Q", "instruction": "I"}, [("user", "Q\n\nI")]),
    "choices": ({"question": "Q", "choices": ["x", "y"]}, [("user", "Q\n\nA. x\nB. y")]),
    "arc": ({"question": "Q", "choices": {"text": ["x"], "label": ["7"]}}, [("user", "Q\n\n7. x")]),
    "system_prompt": ({"system_prompt": "S", "question": "Q"}, [("system", "S"), ("user", "Q")]),
    "a system in parts": ({"system": [{"type": "text", "text": "S"}], "prompt": "Q"}, [("system", "S"), ("user", "Q")]),
    "a system message": (
        {"system": {"role": "system", "content": "S"}, "prompt": "Q"},
        [("system", "S"), ("user", "Q")],
    ),
    "two system messages": (
        {"system": "S", "prompt": [{"role": "system", "content": "T"}, *chat("Q")]},
        [("system", "S\n\nT"), ("user", "Q")],
    ),
    "history": (
        {"instruction": "Q", "history": [["a", "b"]], "system": "S"},
        [("system", "S"), ("user", "a"), ("assistant", "b"), ("user", "Q")],
    ),
    "a passage": ({"question": "Q", "passage": "P"}, [("user", "P\n\nQ")]),
    "a context of objects": ({"question": "Q", "context": [{"text": "P"}]}, [("user", '[{"text": "P"}]\n\nQ')]),
    "an input that spells messages": (
        {"instruction": "Sum up", "input": json.dumps(chat("a"))},
        [("user", "Sum up\n\n" + json.dumps(chat("a")))],
    ),
    "an input that is the messages": ({"input": chat("Q")}, [("user", "Q")]),
    "a column for each choice": ({"question": "Q", "A": "x", "B": "y"}, [("user", "Q\n\nA. x\nB. y")]),
    "choices as NumPy prints them": ({"question": "Q", "choices": "['x' 'y']"}, [("user", "Q\n\nA. x\nB. y")]),
    "choices with their labels": ({"question": "Q", "options": ["A)3", "B)4"]}, [("user", "Q\n\nA. 3\nB. 4")]),
    "choices that the question lists": ({"question": "(A) x (B) y", "choices": ["x", "y"]}, [("user", "(A) x (B) y")]),
    "choices for the last question": (
        {"prompt": chat("a", "b", "Q"), "choices": ["x"], "history": []},
        [("user", "a"), ("assistant", "b"), ("user", "Q\n\nA. x")],
    ),
    "messages with a context": ({"prompt": chat("Q"), "context": "C"}, [("user", "C\n\nQ")]),
}


@pytest.mark.parametrize("container", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize("name", QUESTIONS)
def test_every_reader_has_the_whole_question(read, tmp_path, name, container):
    record, messages = QUESTIONS[name]
    asked = in_chatml(*messages)
    [(text, scored)] = read([record | {"output": "yes"}], "text", container)
    assert text == f"{asked}yes<|im_end|>\n" and scored == "b<|im_end|>" * (name == "history") + "yes<|im_end|>"
    pair = read([record | {"chosen": "yes", "rejected": "no"}], "pairs", container)
    assert pair == [(f"{asked}{answer}<|im_end|>\n", f"{answer}<|im_end|>") for answer in ("yes", "no")]
    assert read([record], "prompts", container) == [(asked, "")]
    [prompt] = read_prompts(write(tmp_path / f"input.{container}", [record]), DataConfig())
    assert [(each["role"], each["content"]) for each in prompt.messages] == messages


def test_the_fields_are_reported_once_also_from_the_cache(read, caplog):
    for _ in range(2):
        caplog.clear()
        with caplog.at_level(logging.INFO):
            read([{"instruction": "Q", "context": context, "response": "A", "id": 1} for context in ("", "C")])
        said = [each.message.partition(": ")[2] for each in caplog.records if "Fields used" in each.message]
        assert said == ["Fields used: context, instruction, response. Left out of the text: id."]


def test_alpacas_own_text_gives_way_to_a_chat_template(read, prepare, tmp_path):
    record = {"instruction": "Q", "output": "A", "text": "### Q\n### A"}
    assert read([record]) == [(in_chatml(("user", "Q")) + "A<|im_end|>\n", "A<|im_end|>")]
    path = write_jsonl(tmp_path / "a.jsonl", [record])
    for settings in ({"tokenizer": TokenizerConfig("byte")}, {"text_key": "{text}"}):
        assert bytes(prepare(path, **settings).train["all"].read(1).tolist()) == b"### Q\n### A"


@pytest.mark.parametrize("mark", [{"label": False}, {"train": False}, {"loss_weight": 0}, {"weight": 0.0}])
@pytest.mark.parametrize("container", ["jsonl", "csv", "parquet"])
def test_an_answer_that_is_marked_as_bad_is_never_trained(read, mark, container, caplog):
    good = {key: type(value)(1) for key, value in mark.items()}
    cases = [
        ([{"messages": chat("q", "9"), **mark}, {"messages": chat("q", "7"), **good}], {}),
        ([{"prompt": "q", "completion": "9", **mark}, {"prompt": "q", "completion": "7", **good}], {}),
        ([{"q": "q", "text": "9", **mark}, {"q": "q", "text": "7", **good}], {"prompt_key": "q"}),
        ([{"messages": [*chat("q"), {"role": "assistant", "content": "9", **mark}, *chat("q", "7")]}], {}),
    ]
    for records, settings in cases:
        [(_, scored)] = read(records, "text", container, **settings)
        assert scored.partition("<")[0] == "7"
    with pytest.raises(InputError, match="marked as bad, and left out: 1"):
        read(cases[0][0][:1], "text", container)


def test_a_class_label_marks_nothing(read):
    assert len(read([{"prompt": "q", "completion": "a", "label": 0, "weight": 0.3}])) == 1


A, B = ([{"role": "assistant", "content": text}] for text in "AB")


@pytest.mark.parametrize(
    ("record", "settings"),
    [
        ({"input": {"messages": chat("Q")}, "preferred_output": A, "non_preferred_output": B}, {}),
        ({"prompt": "Q", "good": "A", "bad": "B", "chosen": 1}, {"chosen_key": "good", "rejected_key": "bad"}),
        ({"prompt": "Q", "answers": ["B", "A"]}, {"chosen_key": "answers.1", "rejected_key": "answers.0"}),
        ({"prompt": "Q", "chosen": [A[0] | {"label": True}], "rejected": [B[0] | {"label": False}]}, {}),
    ],
)
def test_other_forms_of_a_pair(read, record, settings):
    expected = [(in_chatml(("user", "Q")) + f"{side}<|im_end|>\n", f"{side}<|im_end|>") for side in "AB"]
    assert read([record], "pairs", **settings) == expected


@pytest.mark.parametrize("container", ["jsonl", "csv"])
def test_an_answer_that_spells_messages_stays_text(read, container):
    logs = {side: json.dumps(chat("Hi", side)) for side in ("chosen", "rejected")}
    found = read([{"prompt": "Write a log", **logs}], "pairs", container)
    assert [scored for _, scored in found] == [f"{each}<|im_end|>" for each in logs.values()]


def test_parts_bare_tools_and_parquets_padding(read):
    def record(arguments):
        call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
        asked = {"role": "user", "content": [{"type": "text", "value": "Q"}]}
        tool = {"name": "f", "parameters": dict.fromkeys(arguments, "text")}
        return {"messages": [asked, {"role": "assistant", "tool_calls": [call]}], "tools": [tool]}

    records = [record({"a": "x"}), record({"b": "y"})]
    found = read(records, container="parquet")
    assert found == read(records) and '"arguments": {"a": "x"}}' in found[0][1] and "user\nQ<" in found[0][0]
    assert '[{"type": "function", "function": {"name": "f", "parameters": {"a": "text"}}}]' in found[0][0]


@pytest.mark.parametrize(
    ("record", "problem"),
    [
        (A, "an answer, and no question"),
        ({"prompt": "Q", "completion": ""}, "'completion' is empty"),
        ({"prompt": "Q", "answer": ["a", "b"]}, "the answer is a list"),
        ({"prompt": "Q", "output": "A", "history": ["a"]}, "history must hold"),
        ({"messages": chat("Q", "A"), "chat_template_kwargs": 3}, "must be an object"),
        ({"messages": chat("Q", "A"), "system": 3}, "neither text nor"),
    ],
)
def test_a_bad_record_is_refused_with_its_line(read, record, problem):
    with pytest.raises(InputError, match=f"line 2: .*{problem}"):
        read([{"messages": chat("a", "b")}, record])


def test_a_choice_is_named_by_its_label_or_its_text(read):
    record = {"question": "Q", "choices": ["sky", "rose"], "answer": 1}
    assert read([record])[0][1] == "B. rose<|im_end|>"
    assert [reward_of("exact_answer", each, record) for each in ("B", "rose", "B. rose", "A", "sky")] == [1, 1, 1, 0, 0]


def test_a_number_is_a_choices_place_and_a_table_that_cannot_tell_is_refused(read):
    record = {"question": "Q", "choices": ["8", "2", "24"], "answer": 2}
    assert read([record])[0][1] == "C. 24<|im_end|>" and read([record | {"answer": "2"}])[0][1] == "B. 2<|im_end|>"
    assert [reward_of("exact_answer", each, record) for each in ("C", "24", "B", "2")] == [1, 1, 0, 0]
    assert read([record | {"choices": ["B", "A"], "answer": "A"}])[0][1] == "A. B<|im_end|>"
    assert read([record | {"choices": [8, 2, 24]}])[0][1] == "B. 2<|im_end|>"
    with pytest.raises(InputError, match="a choice's text or its place"):
        read([record], "text", "csv")


SYSTEM = {"role": "system", "content": "S"}


@pytest.mark.parametrize(
    ("record", "same"),
    [
        ({"messages": chat("Q", "in the old red barn"), "context": "the old red barn"}, None),
        ({"messages": chat("Q", "A"), "context": {"a": 1}, "options": {"seed": 1}, "history": "new"}, chat("Q", "A")),
        ({"messages": chat("a", "b", "Q", "A"), "history": [["a", "b"]]}, chat("a", "b", "Q", "A")),
        ({"messages": [SYSTEM, *chat("Q", "A")], "history": [["a", "b"]]}, [SYSTEM, *chat("a", "b", "Q", "A")]),
        ({"messages": [SYSTEM, *A], "question": "Q"}, [SYSTEM, *chat("Q", "A")]),
        ({"messages": chat("a", "b", "Q"), "answer": "A"}, chat("a", "b", "Q", "A")),
        (
            {"question": "Q", "input": float("nan"), "choices": {"label": None, "text": None}, "answer": "A"},
            chat("Q", "A"),
        ),
    ],
)
def test_fields_beside_a_conversation(read, record, same):
    assert read([record]) == read([{"messages": same or chat("the old red barn\n\nQ", "in the old red barn")}])


@pytest.mark.parametrize("others", [{"instruction": "", "output": ""}, {"instruction": "Sum", "output": "short"}])
def test_a_text_that_holds_more_than_its_instruction_stays(prepare, tmp_path, others):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": "Sum this up", **others}])
    assert bytes(prepare(path).train["all"].read(1).tolist()) == b"Sum this up"


def test_only_a_run_that_began_on_an_earlier_readers_tokens_keeps_them(tmp_path, monkeypatch):
    path = write_jsonl(tmp_path / "a.jsonl", [{"messages": chat("q", text), "label": text == "7"} for text in "97"])
    data = DataConfig((str(path),), validation_fraction=0.0, cache_dir=str(tmp_path / "cache"))
    with monkeypatch.context() as earlier_release:
        keys = preparation.CorpusPlan.cache_keys
        earlier_release.setattr(preparation.CorpusPlan, "cache_keys", lambda *args: (keys(*args)[1], *keys(*args)[1:]))
        earlier_release.setattr("bitnet_jax.data.reading.records.is_bad", lambda _: False)
        earlier = preparation.prepare(data, CHATML)
    assert earlier.train["all"].documents == 2 and preparation.prepare(data, CHATML).train["all"].documents == 1
    assert preparation.prepare(data, CHATML, resumes=earlier.fingerprint).folder == earlier.folder
