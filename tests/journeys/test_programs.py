"""A tune in the programs where people run it: llama.cpp and Ollama. With -s, it prints what they answer."""

import dataclasses

import pytest

from bitnet_jax.config import TokenizerConfig
from bitnet_jax.data.chat_templates import BUILT_IN
from bitnet_jax.data.rendering.conventions import conventions_of
from bitnet_jax.data.rendering.renderer import Renderer
from bitnet_jax.data.tokenizer_loading import fixed_tokenizer
from bitnet_jax.formats.exporting.export import export
from bitnet_jax.formats.opening import open_model
from experiments import facts
from tests.chat import folders
from tests.chat.styles import chat
from tests.formats.models import random_model
from tests.journeys import journey
from tests.journeys.journey import NEW, OLD
from tests.journeys.ollama_server import Ollama

pytestmark = pytest.mark.peer

ARCHITECTURES = {
    "bitnet": "model.width=256 model.kv_heads=2 model.context=96 tokenizer.vocab_size=512",  # Wide enough for TQ2_0.
    "llama": "model.sub_norms=false model.kv_heads=2 model.context=96 tokenizer.vocab_size=512",
    "qwen3": "model.sub_norms=false model.qk_norm=true tokenizer.kind=byte model.context=160 tokenizer.vocab_size=4096",
}


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with Ollama(tmp_path_factory.mktemp("ollama")).serving() as server:
        yield server


def right_in_llama_cpp(path, which, adapter=None):
    import llama_cpp

    adapter = adapter and str(adapter)
    model = llama_cpp.Llama(str(path), lora_path=adapter, n_ctx=256, n_threads=1, n_threads_batch=1, verbose=False)
    replies = (model.create_chat_completion(chat(fact.test_question), max_tokens=32, temperature=0) for fact in which)
    return sum(
        reply["choices"][0]["message"]["content"] == fact.answer for reply, fact in zip(replies, which, strict=True)
    )


def right_in_ollama(ollama, folder, which):
    ollama.create(name := f"{folder.parent.name[-12:].strip('_')}-{folder.name}", folder)
    return sum(ollama.chat(name, chat(fact.test_question))["message"]["content"] == fact.answer for fact in which)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_lora_keeps_its_answers_merged_and_as_an_adapter(architecture, ollama, tmp_path):
    times = 2 if architecture == "qwen3" else 1  # It reads bytes, so a step holds fewer chats.
    settings = f"model.width=128 model.ffn=256 tokenizer.chat_template=chatml train.steps={250 * times}"
    tuned = journey.train(tmp_path / "chat", settings, ARCHITECTURES[architecture], data=facts.chats(OLD)).run_dir
    lora = journey.teach_new_facts(tmp_path / "lora", tuned, f"train.steps={150 * times}").run_dir
    ternary_type = None if architecture == "bitnet" else "Q4_0"
    plain = export(tuned, "gguf", tmp_path / "bare/model.gguf", ternary_type=ternary_type)
    right = {
        "the run": len(journey.known(lora, NEW)),
        "llama.cpp, merged": right_in_llama_cpp(export(lora, "gguf", tmp_path / "merged.gguf", merge=True), NEW),
        "llama.cpp, adapter": right_in_llama_cpp(plain, NEW, export(lora, "gguf-adapter", tmp_path / "adapter.gguf")),
        "Ollama, merged": right_in_ollama(ollama, export(lora, "ollama", tmp_path / "merged", merge=True), NEW),
        "Ollama, as exported": right_in_ollama(ollama, export(lora, "ollama", tmp_path / "apart"), NEW),
    }
    print(f"\n{architecture}, right of 24: {right}")
    assert right["the run"] >= 22 and all(abs(count - right["the run"]) <= 1 for count in right.values())
    assert (tmp_path / "apart/adapter.gguf").exists() == (architecture != "qwen3")
    assert right_in_llama_cpp(plain, NEW) <= 6

    (plain.parent / "Modelfile").write_text("FROM ./model.gguf\n")
    assert right_in_ollama(ollama, plain.parent, OLD[:20]) >= len(journey.known(tuned, OLD[:20])) - 1 >= 17


def test_ternary_adapters_give_the_runs_answers_from_a_file_as_small_as_their_base(tmp_path):
    settings = "model.ffn=256 tokenizer.chat_template=chatml train.steps=250"
    tuned = journey.train(tmp_path / "chat", settings, ARCHITECTURES["bitnet"], data=facts.chats(OLD)).run_dir
    base = export(tuned, "gguf", tmp_path / "base.gguf")
    lora = journey.teach_new_facts(tmp_path / "lora", base, "lora.ternary=true").run_dir
    merged = export(lora, "gguf", tmp_path / "tune.gguf", merge=True)
    right = len(journey.known(lora, NEW)), right_in_llama_cpp(merged, NEW)
    print(f"\nlora.ternary, right of 24 here and in llama.cpp: {right}")
    assert right[0] == right[1] >= 22 and merged.stat().st_size == pytest.approx(base.stat().st_size, abs=512)


@pytest.mark.parametrize("style", ["plain", "llama2", "llama3", "qwen3", "quotes"])
def test_ollama_renders_the_prompt_that_training_had(style, ollama, tmp_path):
    tokenizer = fixed_tokenizer(TokenizerConfig("pretrained", path=getattr(folders, style, folders.llama3)(tmp_path)))
    conventions = conventions_of(tokenizer)
    templates = {"plain": BUILT_IN["plain"], "quotes": BUILT_IN["plain"].replace(":\\n", ' """ }} {{ \\\\ \\n')}
    conventions = dataclasses.replace(conventions, chat_template=templates.get(style, conventions.chat_template))
    folder = export(
        dataclasses.replace(random_model(tokenizer), conventions=conventions), "ollama", tmp_path / "folder"
    )
    ollama.create(style, folder)
    renderer = Renderer(tokenizer, open_model(folder / "model.gguf").conventions)
    bos = "" if conventions.bos_id is None else renderer.spell([conventions.bos_id])
    for messages in (chat("a"), [{"role": "system", "content": "b"}, *chat("c", "d", "e")]):
        rendered = ollama.chat(style, messages, _debug_render_only=True, truncate=False)["_debug_info"][
            "rendered_template"
        ]
        assert bos + rendered == renderer.render(messages, add_generation_prompt=True).text
