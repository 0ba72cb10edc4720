"""A model's own BOS token, template and spacing, from its tokenizer's files through training to a prompt."""

import dataclasses
import json

import jax
import pytest
import sentencepiece
from gguf import TokenType

import bitnet_jax
from bitnet_jax.config import DataConfig, TokenizerConfig
from bitnet_jax.data.preparation import prepare
from bitnet_jax.data.rendering.conventions import conventions_of
from bitnet_jax.data.rendering.renderer import Renderer
from bitnet_jax.data.tokenizer_loading import fixed_tokenizer, with_chat_template
from bitnet_jax.data.tokenizers.pretrained import byte_alphabet
from bitnet_jax.data.tokenizers.simple import ByteTokenizer
from bitnet_jax.formats.exporting.export import export
from bitnet_jax.formats.opening import open_model
from bitnet_jax.formats.vocabulary import BYTE_LEVEL, bpe_json
from bitnet_jax.inference.loading import pack_model
from tests.chat import folders
from tests.chat.styles import STYLES, chat, write_jsonl
from tests.formats.models import random_model
from tests.steps import evaluation_batches


def model_with(tokenizer, **changes):
    return dataclasses.replace(random_model(tokenizer), conventions=conventions_of(tokenizer), **changes)


@pytest.mark.parametrize(("legacy", "bracket"), [(False, "["), (True, "▁[")])
def test_llama_2_has_a_space_after_a_special_token_only_if_it_is_legacy(tmp_path, legacy, bracket):
    stored = model_with(fixed_tokenizer(TokenizerConfig("pretrained", path=folders.llama2(tmp_path, legacy=legacy))))
    pieces = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model"))
    _, *rest = pieces.encode("[INST] hi [/INST]")
    for each in (stored, open_model(export(stored, "hf", tmp_path / "hf"))):
        ids = Renderer(each.tokenizer, each.conventions).render(chat("hi"), add_generation_prompt=True).ids
        assert ids == [1, pieces.piece_to_id(bracket), *rest]


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize("template", ["plain", "chatml"])
def test_a_template_that_is_given_its_bos_token_keeps_the_ids_of_training(tmp_path, template, legacy):
    config = TokenizerConfig("pretrained", path=folders.llama2(tmp_path, legacy=legacy), chat_template=template)
    file = write_jsonl(tmp_path / "a.jsonl", [{"messages": chat("a", "b")}])
    corpus = prepare(DataConfig((str(file),), validation_fraction=0.0), config)
    [(ids, _)] = corpus.train["all"].record(0).sequences
    assert corpus.conventions.chat_template.startswith("{{- bos_token }}")
    assert Renderer(corpus.tokenizer, corpus.conventions).render(chat("a", "b")).ids == ids.tolist()


def test_a_tokenizers_bos_token_and_template_reach_the_training_text(tmp_path):
    config = TokenizerConfig("pretrained", path=folders.llama2(tmp_path))
    (tmp_path / "a.txt").write_text("the parser")
    corpus = prepare(DataConfig((str(tmp_path / "a.txt"),), validation_fraction=0.0), config)
    words = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model")).encode("the parser")
    [(ids, scored)] = evaluation_batches(corpus.train["all"], context=len(words), batch_size=1)
    assert ids.tolist() == [[1, *words]] and scored.all()
    assert (corpus.conventions.bos_id, corpus.conventions.chat_template) == (1, STYLES["llama2"])


@pytest.mark.parametrize(("gap", "scored_text"), [("\n\n", "the"), (" ", " the"), ("\n", "the")])
def test_a_prompt_that_ends_inside_a_token_gets_a_warning_and_stays_unscored(tmp_path, caplog, gap, scored_text):
    """As in GPT-2's tokenizer, two line ends are one token only at the end of a text."""
    spellings, kinds = [*byte_alphabet(), "ĊĊ", "Ġt", "</s>"], [TokenType.NORMAL] * 258 + [TokenType.CONTROL]
    stages = {"pre_tokenizer": BYTE_LEVEL | {"use_regex": True}, "decoder": BYTE_LEVEL}
    (tmp_path / "tokenizer.json").write_text(json.dumps(bpe_json(spellings, kinds, ["Ċ Ċ", "Ġ t"]) | stages))
    template = "{% for m in messages %}{{ m.role }}:GAP{{ m.content }}</s>{% endfor %}"
    template += "{% if add_generation_prompt %}assistant:GAP{% endif %}"
    (tmp_path / "chat_template.jinja").write_text(template.replace("GAP", f"{{{{ {gap!r} }}}}"))
    file = write_jsonl(tmp_path / "a.jsonl", [{"messages": chat("a", "the")}])
    corpus = prepare(
        DataConfig((str(file),), validation_fraction=0.0), TokenizerConfig("pretrained", path=str(tmp_path))
    )
    [(ids, scored)] = corpus.train["all"].record(0).sequences
    assert Renderer(corpus.tokenizer).spell(ids[scored]) == f"{scored_text}</s>"
    assert ("ends in white space" in caplog.text) == (gap != "\n")


def test_generate_takes_as_tokens_those_that_its_prompt_key_spelled(tmp_path):
    tokenizer, prompt = with_chat_template(ByteTokenizer(), "chatml"), "<|im_start|>a<|im_end|>"
    file = write_jsonl(tmp_path / "a.jsonl", [{"q": "a", "text": "b"}])
    reading = DataConfig((str(file),), validation_fraction=0.0, prompt_key="<|im_start|>{q}<|im_end|>")
    [(ids, scored)] = prepare(reading, TokenizerConfig(), tokenizer).train["all"].record(0).sequences
    assert ids[~scored].tolist() == [257, 97, 258]
    for each, expected in ((reading, [257, 97, 258]), (DataConfig(), [*prompt.encode()])):
        assert pack_model(model_with(tokenizer, reading=each), jax.devices()[0])._prompt_ids(prompt) == expected


@pytest.mark.slow
def test_a_run_from_scratch_keeps_them_in_every_export(tiny, tmp_path):
    settings = "tokenizer.kind=pretrained", f"tokenizer.path={folders.llama2(tmp_path)}", "train.steps=2"
    run = bitnet_jax.train(tiny(*settings)).run_dir
    for model in (run, *(export(run, format, tmp_path / f"m.{format}") for format in ("hf", "hf-latent", "gguf"))):
        conventions = open_model(model).conventions
        assert (conventions.bos_id, conventions.chat_template) == (1, STYLES["llama2"])
