import csv
import datetime
import json
import re

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from bitnet_jax import InputError
from bitnet_jax.data.pipeline import training_samples
from bitnet_jax.data.preparation import prepare_for
from bitnet_jax.data.records import read_record
from bitnet_jax.data.showing import first_rows
from bitnet_jax.training.objectives import check_objective, objective_of
from bitnet_jax.training.rewards import REWARDS, register_reward, reward_of
from bitnet_jax.training.startup.checks import count_steps
from tests.chat.styles import write_jsonl

CHATML = "tokenizer.chat_template=chatml"
GRPO = "train.objective=grpo grpo.reward=own grpo.samples=2 grpo.max_new_tokens=4"
EXACT = f"{GRPO} grpo.reward=exact_answer"
ASKED = "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"
SYSTEM = "<|im_start|>system\nS<|im_end|>\n"


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


@pytest.fixture
def configure(tiny, tmp_path):
    def configure(records, settings="", name="data.jsonl"):
        path = tmp_path / name
        if name.endswith(".parquet"):
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
        elif name.endswith(".csv"):
            with path.open("w", newline="") as file:
                rows = [[each if isinstance(each, str) else json.dumps(each) for each in r.values()] for r in records]
                csv.writer(file).writerows([records[0].keys(), *rows])
        else:
            write_jsonl(path, records)
        usual = (
            f"model.init_from=any data.train={path} data.validation_fraction=0 model.context=200 train.objective=dpo"
        )
        return tiny(*usual.split(), *settings.split())

    return configure


def seen(config):
    """The first row's sequences, with what is scored in brackets."""
    [row], sequences = first_rows(prepared(config), config, 1)["train_rows"], {}
    for part in row["parts"]:
        text = f"[{part['text']}]" if part["scored"] else part["text"]
        sequences[part["sees_from"]] = sequences.get(part["sees_from"], "") + text
    return [*sequences.values()]


PUBLISHED_PAIRS = {
    "texts": {"prompt": "Q", "chosen": "A", "rejected": "B"},
    "messages": {"prompt": [user("Q")], "chosen": [assistant("A")], "rejected": [assistant("B")]},
    "no prompt": {"chosen": [user("Q"), assistant("A")], "rejected": [user("Q"), assistant("B")]},
    "ultrafeedback": {
        "prompt": "Q",
        "chosen": [user("Q"), assistant("A")],
        "rejected": [user("Q"), assistant("B")],
        "messages": [user("Q"), assistant("A")],
    },
    "answers beside the chosen conversation": {
        "prompt": "Q",
        "chosen": "A",
        "rejected": "B",
        "messages": [user("Q"), assistant("A")],
    },
    "orca": {"system": "", "question": "Q", "chosen": "A", "rejected": "B"},
}


@pytest.mark.parametrize("container", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize("form", PUBLISHED_PAIRS)
def test_pairs_as_published_reach_a_chat_model_in_its_template(configure, form, container):
    config = configure([PUBLISHED_PAIRS[form]], CHATML, f"data.{container}")
    assert seen(config) == [f"{ASKED}[{side}<|im_end|>]\n" for side in "AB"]


@pytest.mark.parametrize(
    ("record", "settings", "expected"),
    [
        ({"prompt": "Q:", "chosen": " A", "rejected": ""}, "", ["Q:[ A<|endoftext|>]", "Q:[<|endoftext|>]"]),
        ({"chosen": "Q: Yes", "rejected": "Q: Yet"}, "", ["Q:[ Yes<|endoftext|>]", "Q:[ Yet<|endoftext|>]"]),
        (
            {"q": "Q", "chosen": "A", "rejected": '[{"b": 1}]'},
            f"{CHATML} data.prompt_key={{q}}?",
            ["Q?[A<|endoftext|>]", 'Q?[[{"b": 1}]<|endoftext|>]'],
        ),
        (
            {"q": "Q", "system": "S", "chosen": "A", "rejected": "A"},
            f"{CHATML} data.text_key=q",
            [f"{SYSTEM}{ASKED}[A<|im_end|>]\n"] * 2,
        ),
        (
            {
                "conversations": [{"from": who, "value": "Q"} for who in ("human", "gpt", "human")],
                "chosen": {"from": "gpt", "value": "A"},
                "rejected": {"from": "gpt", "value": "B"},
            },
            CHATML,
            [f"{ASKED}Q<|im_end|>\n{ASKED}[{side}<|im_end|>]\n" for side in "AB"],
        ),
        ({"nums": [1, 2.5], "target": 7}, f"{GRPO} data.text_key={{nums}}={{target}}", ["[1, 2.5]=7"]),
        ({"question": "Q"}, GRPO, ["Q"]),
        ("Q", f"{GRPO} {CHATML}", [ASKED]),
        ({"messages": [user("Q"), assistant("the answer")], "system": "S"}, f"{GRPO} {CHATML}", [SYSTEM + ASKED]),
        ({"a": "Q"}, f"{GRPO} {CHATML} data.text_key={{a}}!", [ASKED.replace("Q", "Q!")]),
    ],
)
def test_what_the_model_is_given(configure, record, settings, expected):
    assert seen(configure([record], settings)) == expected


@pytest.mark.parametrize("container", ["jsonl", "csv", "parquet"])
def test_an_epoch_has_each_prompt_that_leaves_room_once_with_all_its_fields(configure, container, caplog):
    records = [{"question": "q" * size, "answer": "é" * 99 + str(size)} for size in range(1, 20)]
    config = configure(records, f"{GRPO} model.context=16 train.epochs=2 data.long_records=drop", f"data.{container}")
    corpus = prepared(config)
    assert count_steps(config, corpus) == 13 and "6 of 19 prompts" in caplog.text and "context=22" in caplog.text
    samples = training_samples(corpus, 16, seed=0)
    drawn = [read_record(samples[index]) for index in range(13)]
    assert sorted((each.fields for each in drawn), key=lambda own: len(own["question"])) == records[:13]
    assert all(bytes(each.sequences[0][0].tolist()).decode() == each.fields["question"] for each in drawn)


def test_a_date_reaches_the_reward_as_text(configure):
    corpus = prepared(configure([{"prompt": "Q", "day": datetime.date(2020, 1, 2)}], GRPO, "data.parquet"))
    assert corpus.train["all"].record(0).fields == {"prompt": "Q", "day": "2020-01-02"}


PAIR = PUBLISHED_PAIRS["texts"]


@pytest.mark.parametrize(
    ("record", "settings", "message"),
    [
        ({"prompt": "Q", "chosen": "A"}, "", "line 2: DPO needs a text or messages in the field 'rejected'"),
        ({"q": "Q", "chosen": "Ay", "rejected": "Ax"}, "", "line 2: the record has no prompt.*data.text_key"),
        (PUBLISHED_PAIRS["messages"], "", "line 2: .* no chat template"),
        (PAIR | {"system": "S"}, "", "line 2: .* no chat template"),
        (PAIR | {"chosen": [user("Q")], "rejected": [user("Q")]}, CHATML, "line 2: .* no assistant's message"),
        (PAIR | {"prompt": [user("Q"), assistant("So")]}, CHATML, "line 2: the prompt ends with an assistant's"),
        (PUBLISHED_PAIRS["no prompt"] | {"prompt": [user("R")]}, CHATML, "line 2: .* lack some of the messages"),
        (PAIR, EXACT, "line 1: grpo.reward=exact_answer needs .* 'answer', and finds None"),
        (PAIR, "model.context=4", "2 of 2 pairs are longer.*model.context=5"),
        (PAIR, "data.format=text", "needs records"),
        (PAIR, "train.objective=next_token", "set train.objective=dpo"),
        (PAIR, "model.init_from=null", "Name a MODEL"),
        (PAIR, "model.dropout=0.1", "model.dropout doesn't work"),
        (PAIR, "data.prompt_key=prompt data.text_key=chosen", "data.text_key beside"),
        (PAIR, "grpo.kl=1", "without train.objective=grpo"),
        (PAIR, f"{GRPO} dpo.beta=1", "without train.objective=dpo"),
        (PAIR, "train.objective=grpo", "needs grpo.reward"),
        (PAIR, f"{GRPO} grpo.reward=mine", "register_reward"),
        (PAIR, f"{GRPO} grpo.samples=3", "must divide"),
        (PAIR, f"{GRPO} grpo.max_new_tokens=201", "2 of 2 prompts.*lower grpo.max_new_tokens"),
        ({"q": "Q"}, GRPO, "line 2: the record has no prompt. Its fields are: q"),
        ({"messages": [assistant("A")]}, f"{GRPO} {CHATML}", "line 2: .* no message for the assistant"),
    ],
)
def test_bad_input_is_named(configure, record, settings, message, monkeypatch):
    monkeypatch.setitem(REWARDS._all, "own", len)
    with pytest.raises(InputError, match=message):
        config = configure([PAIR, record], settings)
        check_objective(config)
        count_steps(config, prepared(config))


@pytest.mark.parametrize(
    ("record", "settings", "warning"),
    [
        (PUBLISHED_PAIRS["ultrafeedback"], "", None),
        (PUBLISHED_PAIRS["ultrafeedback"], "data.text_key={prompt}!", "text_key and prompt_key aren't used"),
        (PUBLISHED_PAIRS["no prompt"] | {"chosen": [user("R"), assistant("A")]}, "", "answer different questions"),
        (PAIR | {"prompt": ASKED}, "", "spells the chat template's <|im_end|>"),
        ({"text": f"{ASKED}A<|im_end|>"}, "train.objective=next_token", "spells the chat template's <|im_end|>"),
    ],
)
def test_what_may_be_a_mistake_is_said_once(configure, record, settings, warning, caplog, tmp_path):
    prepared(configure([record] * 3, f"{CHATML} {settings} data.cache_dir={tmp_path}/cache"))
    said = [each.message for each in caplog.records if "data.jsonl: " in each.message]
    assert [warning in each for each in said] == [True] * bool(warning)


@pytest.mark.parametrize("prompt", ["Q", [user("Q")]])
def test_an_answer_is_not_trained_without_its_question(configure, prompt):
    records, tuning = [{"prompt": prompt, "completion": [assistant("A")]}], f"{CHATML} train.objective=next_token"
    for settings in ("", "data.text_key=completion", "data.text_key=completion data.prompt_key=prompt"):
        assert seen(configure(records, f"{tuning} {settings}")) == [f"{ASKED}[A<|im_end|>]\n"]
    with pytest.raises(InputError, match="line 1: the conversation has an answer, and no question"):
        prepared(configure([{"q": prompt, "completion": [assistant("A")]}], f"{tuning} data.text_key=completion"))


@pytest.mark.parametrize("settings", ["", CHATML, GRPO])
def test_no_prompt_is_both_trained_on_and_held_out(configure, settings):
    records = [{"prompt": f"Q{n // 6}?", "chosen": f"A{n}", "rejected": "B"} for n in range(300)]
    corpus = prepared(configure(records, f"{settings} data.validation_fraction=0.2"))

    def prompts(stream):
        texts = (corpus.tokenizer.decode(stream.record(n).sequences[0][0].tolist()) for n in range(stream.documents))
        return {re.search(r"Q\d+", text)[0] for text in texts}

    train, held = prompts(corpus.train["all"]), prompts(corpus.validation["all"])
    assert 8 <= len(held) <= 12 and len(train) == 50 - len(held)


@pytest.mark.parametrize("expected", ["18", " 18\n", 18, 18.0, ["eighteen", "18"]])
def test_exact_answer(expected):
    rewards = [reward_of("exact_answer", answer, {"answer": expected}) for answer in (" 18 ", "180", "1", "")]
    assert rewards == [1, 0, 0, 0]


@pytest.mark.parametrize("value", [None, "1", float("nan"), [1, 2], 10**400], ids=lambda value: repr(value)[:9])
def test_a_reward_must_be_a_finite_number(value, monkeypatch):
    monkeypatch.setattr("jax.clear_caches", lambda: None)
    register_reward(lambda answer, record: record["value"])
    assert reward_of("<lambda>", "A", {"value": np.True_}) == 1
    with pytest.raises(InputError, match=f"returned {re.escape(repr(value)[:9])}"):
        reward_of("<lambda>", "A", {"value": value})


def prepared(config):
    return prepare_for(config, objective_of(config).data, None, None)
