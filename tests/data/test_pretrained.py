import io
import json
import random

import numpy as np
import pytest
import sentencepiece

from bitnet_jax.config import TokenizerConfig
from bitnet_jax.data.tokenizer_loading import fixed_tokenizer, planned_vocab_size, tokenizer_from_files
from bitnet_jax.data.tokenizers.bpe import train_bpe
from bitnet_jax.errors import InputError
from experiments.benchmarks.data_peer import byte_level_json

tokenizers = pytest.importorskip("tokenizers")


def load(path, eos_token=None):
    return fixed_tokenizer(TokenizerConfig("pretrained", path=str(path), eos_token=eos_token))


def special(index, content):
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": index, "content": content, "special": True, **flags}


def library_ids(content, text):
    reference = tokenizers.Tokenizer.from_str(json.dumps(json.loads(content) | {"truncation": None}))
    reference = reference.compile() if hasattr(reference, "compile") else reference
    return reference.encode(text, add_special_tokens=False).ids


@pytest.fixture
def model_folder(write, prose):
    layout = json.loads(byte_level_json(train_bpe(prose(50), 400).token_bytes))
    size = len(layout["model"]["vocab"])
    layout["added_tokens"] = [special(size, "<|endoftext|>"), special(size + 1, "<|im_end|>")]
    layout["truncation"] = {"direction": "Right", "max_length": 8, "strategy": "LongestFirst", "stride": 0}
    write("model/tokenizer_config.json", json.dumps({"eos_token": {"content": "<|im_end|>"}, "chat_template": "old"}))
    write("model/chat_template.jinja", "{{ messages }}")
    return write("model/tokenizer.json", json.dumps(layout)).parent


def test_a_folder_keeps_its_special_tokens_and_chat_template(model_folder):
    tokenizer = load(model_folder)
    stored = tokenizer_from_files(tokenizer.to_files(), "here")
    assert stored.fingerprint == tokenizer.fingerprint == load(model_folder / "tokenizer.json").fingerprint
    assert stored.chat_template == "{{ messages }}"
    assert stored.eos_id == stored.special_tokens["<|im_end|>"] == stored.vocab_size - 1
    assert load(model_folder, "<|endoftext|>").eos_id == stored.vocab_size - 2
    assert planned_vocab_size(TokenizerConfig("pretrained", path=str(model_folder))) == stored.vocab_size


def test_text_that_spells_a_special_token_stays_text(model_folder, awkward_text):
    tokenizer, text = load(model_folder), "<|im_end|>" + awkward_text(random.Random(0), 9000)
    ids = tokenizer.encode(text)
    assert not set(ids) & set(tokenizer.special_tokens.values())
    assert tokenizer.decode(ids) == text
    assert b"".join(tokenizer.token_bytes[token] for token in ids) == text.encode()


def test_a_unigram_model_doesn_t_find_special_tokens_either(write):
    pieces = [["<unk>", 0.0], ["</s>", 0.0], *([character, -5.0] for character in "</s>a")]
    model = {"type": "Unigram", "unk_id": 0, "vocab": pieces}
    layout = {"version": "1.0", "added_tokens": [special(0, "<unk>"), special(1, "</s>")], "model": model}
    assert load(write("t.json", json.dumps(layout))).encode("a</s>") == [6, 2, 3, 4, 5]


def test_a_long_document_gets_the_library_s_ids(model_folder, prepare, write, prose):
    text = "\n".join(prose(3000))
    corpus = prepare(write("a.txt", text), tokenizer=TokenizerConfig("pretrained", path=str(model_folder)))
    expected = library_ids((model_folder / "tokenizer.json").read_bytes(), text)
    np.testing.assert_array_equal(corpus.train["all"].read(1), expected)


@pytest.mark.parametrize("between", [" ", "\n"])
def test_sentencepiece_adds_its_prefix_once_for_a_document(between, write, prose):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(prose(50)),
        model_writer=model,
        model_type="bpe",
        vocab_size=400,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    tokenizer, text = load(write("any.model", model.getvalue())), " ".join(prose(200)).replace(" ", between) + "</s>"
    reference = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    assert tokenizer.encode(text) == reference.encode(text)
    assert tokenizer.decode(tokenizer.encode(text)) == text
    assert tokenizer.eos_id == reference.eos_id()


def test_a_run_s_tokenizer_can_be_used_again(write, prose, tmp_path):
    own = train_bpe(prose(20), 300)
    for name, content in own.to_files().items():
        write(f"run/tokenizer/{name}", content)
    assert load(tmp_path / "run").fingerprint == load(tmp_path / "run/tokenizer").fingerprint == own.fingerprint


def test_what_is_not_a_tokenizer_is_refused(write, model_folder, tmp_path):
    for name, content in (("a.model", "junk"), ("b.json", '{"a": 1}'), ("c.json", '{"model": {}}'), ("d.model", "")):
        with pytest.raises(InputError, match="isn't a tokenizer"):
            load(write(name, content))
    with pytest.raises(InputError, match="doesn't exist"):
        load(tmp_path / "none")
    with pytest.raises(InputError, match=r"has no tokenizer\.json"):
        load(tmp_path)
    with pytest.raises(InputError, match=r"no special token <end>.*im_end"):
        load(model_folder, "<end>")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "eos_token", "is_chat"),
    [("openai-community/gpt2", "<|endoftext|>", False), ("HuggingFaceTB/SmolLM2-135M-Instruct", "<|im_end|>", True)],
)
def test_hub_names(name, eos_token, is_chat, prose):
    tokenizer, text = load(name), "\n".join(prose(300)) + " 猫 👩‍👩‍👧"
    assert tokenizer.eos_token == eos_token
    assert bool(tokenizer.chat_template) == is_chat
    ids = tokenizer.encode(text)
    assert ids == library_ids(tokenizer.to_files()["tokenizer.json"], text)
    assert tokenizer.byte_lengths()[ids].sum() == len(text.encode())
    assert tokenizer.decode(tokenizer.encode(eos_token)) == eos_token
