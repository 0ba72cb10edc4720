"""Conversations in the real transformers and llama.cpp. With -s, the tuned model's test prints what it measured."""

import dataclasses
import functools
import os
import random

import pytest

import bitnet_jax
from bitnet_jax.config import DataConfig, TokenizerConfig
from bitnet_jax.data.preparation import prepare
from bitnet_jax.data.rendering.renderer import Renderer
from bitnet_jax.formats.exporting.export import export
from bitnet_jax.inference import Chat
from tests.chat import folders
from tests.chat.styles import answers, chat, conversations, write_jsonl
from tests.formats.models import random_model

pytestmark = pytest.mark.peer

TOKENIZERS = {
    "smollm": lambda _: "HuggingFaceTB/SmolLM2-135M-Instruct",
    "llama2": folders.llama2,
    "llama2 legacy": functools.partial(folders.llama2, legacy=True),
    "llama3": folders.llama3,
    "qwen3": folders.qwen3,
}


@pytest.mark.parametrize("name", TOKENIZERS)
def test_training_ids_are_transformers_and_the_assistants_are_scored(tmp_path, name):
    from transformers import AutoTokenizer

    style, path = name.split()[0], TOKENIZERS[name](tmp_path)
    dialogs = [*conversations(style, 200)]
    file = write_jsonl(tmp_path / "a.jsonl", ({"messages": messages} for messages in dialogs))
    corpus = prepare(DataConfig((str(file),), validation_fraction=0.0), TokenizerConfig("pretrained", path=path))
    model = dataclasses.replace(random_model(corpus.tokenizer), conventions=corpus.conventions)
    theirs, exported = map(AutoTokenizer.from_pretrained, (path, export(model, "hf", tmp_path / "export")))
    renderer = Renderer(corpus.tokenizer, corpus.conventions)
    for number, messages in enumerate(dialogs):
        [(ids, scored)] = corpus.train["all"].record(number).sequences
        assert renderer.spell(ids[scored]) == "".join(answers(style, messages, theirs.eos_token))
        prompt = renderer.render(messages[:-1], add_generation_prompt=True).ids
        for tokenizer in (theirs, exported):
            assert tokenizer.apply_chat_template(messages)["input_ids"] == ids.tolist()
            assert tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True)["input_ids"] == prompt


@pytest.mark.parametrize("template", ["plain", "chatml"])
def test_an_export_gives_the_training_ids_of_a_template_that_lacked_the_bos_token(tmp_path, template):
    from transformers import AutoTokenizer

    file = write_jsonl(tmp_path / "a.jsonl", [{"messages": (messages := chat("a", "b", "c", "d"))}])
    config = TokenizerConfig("pretrained", path=folders.llama2(tmp_path), chat_template=template)
    corpus = prepare(DataConfig((str(file),), validation_fraction=0.0), config)
    model = dataclasses.replace(random_model(corpus.tokenizer), conventions=corpus.conventions)
    exported = AutoTokenizer.from_pretrained(export(model, "hf", tmp_path / "export"))
    [(ids, _)] = corpus.train["all"].record(0).sequences
    assert exported.apply_chat_template(messages)["input_ids"] == ids.tolist()


def test_a_tuned_model_answers_and_stops_in_all_three_programs(tiny, tmp_path):
    """The template adds tokens, and leaves out the tokenizer's BOS token, as BitNet b1.58 2B4T's does."""
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    import llama_cpp
    import torch
    import transformers

    rng = random.Random(0)
    table = {f"{letter}{digit}?": f"is {rng.randrange(100)}" for letter in "abcdef" for digit in range(10)}
    file = write_jsonl(tmp_path / "a.jsonl", ({"messages": chat(*pair)} for pair in table.items()))
    tokenizer = f"tokenizer.kind=pretrained tokenizer.path={folders.llama3(tmp_path)} tokenizer.chat_template=chatml"
    settings = f"""{tokenizer} data.train={file} data.validation_fraction=0 model.width=64 model.ffn=128
        model.context=64 train.steps=400 train.batch_size=8 train.log_every=100 optimizer.name=muon optimizer.lr=0.01
        eval.every=0 checkpoint.every_steps=0"""
    run = bitnet_jax.train(tiny(*settings.split())).run_dir

    model, folder = bitnet_jax.load(run), export(run, "hf", tmp_path / "hf")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    their_tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    path = export(run, "gguf", tmp_path / "m.gguf")
    llama = llama_cpp.Llama(str(path), n_ctx=64, n_threads=1, n_threads_batch=1, verbose=False)

    def in_ours(question):
        return "".join(Chat(model).reply(question, max_new_tokens=20, temperature=0))

    def in_transformers(question):
        prompt = their_tokenizer.apply_chat_template(chat(question), add_generation_prompt=True, return_tensors="pt")
        assert prompt["input_ids"][0].tolist() == Chat(model).encode(chat(question))
        ids = theirs.generate(**prompt, max_new_tokens=20, do_sample=False)[0, prompt["input_ids"].shape[1] :]
        return len(ids) < 20 and their_tokenizer.decode(ids, skip_special_tokens=True)

    def in_llama_cpp(question):
        reply = llama.create_chat_completion(chat(question), max_tokens=20, temperature=0)
        assert reply["usage"]["prompt_tokens"] == len(Chat(model).encode(chat(question)))
        [choice] = reply["choices"]
        return choice["finish_reason"] == "stop" and choice["message"]["content"]

    # An answer has at most 5 of the 20 tokens, so one that is right has ended by itself.
    right = {
        ask.__name__: sum(ask(question) == answer for question, answer in table.items())
        for ask in (in_ours, in_transformers, in_llama_cpp)
    }
    print(f"\nRight, of 60: {right}")
    assert min(right.values()) >= 58
