"""Tokenizer folders in the forms of well-known models', each with a template of that model's style."""

import io
import json

import sentencepiece

from bitnet_jax.formats.gguf.tokenizer import _LLAMA3_PATTERN
from tests.chat.styles import STYLES
from tests.formats.models import python_source


def llama2(folder, **settings):
    """A SentencePiece model, with a space before a text and byte fallback."""
    model, lines = io.BytesIO(), iter(python_source("argparse").splitlines())
    options = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False, "byte_fallback": True}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines, model_writer=model, model_type="bpe", vocab_size=600, minloglevel=2, **options
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    usual = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "legacy": False, "unk_token": "<unk>"}
    return _with_settings(folder, STYLES["llama2"], **usual | settings, bos_token="<s>", eos_token="</s>")


def llama3(folder):
    """It puts a BOS token before every text, and ends a turn with another token than a text."""
    import tokenizers

    bos, end = "<|begin_of_text|>", "<|end_of_text|>"
    tokenizer = _byte_level([bos, end, "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"])
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(f"{bos} $A", special_tokens=[(bos, 0)])
    tokenizer.save(str(folder / "tokenizer.json"))
    return _with_settings(folder, STYLES["llama3"], bos_token=bos, eos_token=end)


def qwen3(folder):
    """Its tags for thoughts and tools are added tokens that aren't special."""
    tokenizer = _byte_level(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    tokenizer.add_tokens([f"<{slash}{tag}>" for tag in ("think", "tool_call", "tool_response") for slash in ("", "/")])
    tokenizer.save(str(folder / "tokenizer.json"))
    return _with_settings(folder, STYLES["qwen3"], eos_token="<|im_end|>")


def _byte_level(special_tokens):
    import tokenizers

    tokenizer, byte_level = (
        tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=True)),
        tokenizers.pre_tokenizers.ByteLevel,
    )
    words = tokenizers.pre_tokenizers.Split(tokenizers.Regex(_LLAMA3_PATTERN), "isolated")
    steps = [words, byte_level(add_prefix_space=False, use_regex=False)]
    tokenizer.pre_tokenizer, tokenizer.decoder = (
        tokenizers.pre_tokenizers.Sequence(steps),
        tokenizers.decoders.ByteLevel(),
    )
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=900, initial_alphabet=byte_level.alphabet(), special_tokens=special_tokens
    )
    tokenizer.train_from_iterator([python_source("argparse")], trainer)
    return tokenizer


def _with_settings(folder, template, **settings):
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template, **settings}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return str(folder)
