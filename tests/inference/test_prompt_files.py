import dataclasses
import gzip
import io
import json

import pytest

import bitnet_jax
from bitnet_jax import cli
from bitnet_jax.data.rendering.conventions import Conventions

PROMPTS = ["the cat", "my café sees", '{a} "dog"']
FILES = {
    "lines.txt": "\ufeff" + "\r\n\r\n".join(PROMPTS),
    "records.jsonl.gz": "".join(json.dumps({"text": "other", "prompt": prompt}) + "\n" for prompt in PROMPTS),
    "texts.json": json.dumps([{"text": prompt} for prompt in PROMPTS], indent=1),
    "strings.jsonl": "\n".join(map(json.dumps, PROMPTS)),
    "table.csv": 'id,prompt\n1,the cat\n2,my café sees\n3,"{a} ""dog"""\n',
}


@pytest.fixture(scope="module")
def model(finished_run):
    return bitnet_jax.load(finished_run.run_dir)


@pytest.fixture
def generate(model, monkeypatch, capsys):
    def run(*flags, piped=b"", model=model):
        monkeypatch.setattr("bitnet_jax.inference.loading.load", lambda *_, **__: model)
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(piped)))
        status = cli.run(["generate", "MODEL", "--max-new-tokens", "5", "--seed", "3", *map(str, flags)])
        printed = capsys.readouterr()
        return [*map(json.loads, printed.out.splitlines())] if status == 0 else (status, printed.err)

    return run


@pytest.mark.parametrize("name", FILES)
def test_each_prompt_gets_a_line(generate, model, tmp_path, name):
    content = FILES[name].encode()
    (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    results = generate("--input", tmp_path / name)
    assert [each["prompt"] for each in results] == PROMPTS
    assert [each["text"] for each in results] == model.generate_batch(PROMPTS, 5, seed=3)
    if name not in ("strings.jsonl", "table.csv"):
        assert generate("--input", "-", piped=content) == results


def test_a_template_makes_the_prompts_and_logprobs_come_on_request(generate):
    flags = "--input", "-", "--set", "data.text_key={who} {does}", "--logprobs"
    results = generate(*flags, piped=b'{"who": "a dog", "does": "sees"}\n' * 3)
    assert results[0]["prompt"] == "a dog sees" and len(results[0]["ids"]) == len(results[0]["logprobs"]) == 5


def test_a_prompt_can_be_a_users_message(generate, model):
    template = "{{ messages[0].role }} {{ messages[0].content }}{{ ' sees' if add_generation_prompt }}"
    chatty = dataclasses.replace(model, conventions=Conventions(chat_template=template))
    [asked] = generate("--input", "-", "--logprobs", "--apply-chat-template", piped=b"the cat", model=chatty)
    [spelled] = generate("--input", "-", "--logprobs", piped=b"user the cat sees")
    assert asked == spelled | {"prompt": "the cat"}


@pytest.mark.parametrize(
    ("flags", "piped", "message"),
    [
        ("--input -", b"\n", "Standard input holds no prompt"),
        ("--input -", b'{"asked": "a"}', "line 1: there is no field 'prompt'"),
        ("--input -", b'{"prompt": "a"}\n{"title": "b"}', "line 2: there is no field 'prompt'"),
        ("--input -", b'{"text": "a"}\n{"text": ""}', "line 2: the field 'text' is empty"),
        ("--input -", b'{"prompt": null}', "line 1: the field 'prompt' is empty"),
        ("--input -", b'{"asked": "a", "answer": "b"}', "'answer'. Name the prompt's field"),
        ("--input -", b'{"prompt": "a", "history": [["b", "c"]]}', "several turns. Add --apply-chat-template"),
        ("--input - --set data.prompt_key=question", b"a", "data.prompt_key and data.packing are for"),
        ("--input - --apply-chat-template", b"a", "no chat template"),
        ("--logprobs", b"", "no effect without --input"),
    ],
)
def test_a_bad_file_is_explained(generate, flags, piped, message):
    status, error = generate(*flags.split(), piped=piped)
    assert status == 2 and message in error
