"""A tokenizer from its stored files, or from its settings."""

import contextlib
import json
from collections.abc import Iterator, Mapping

from bitnet_jax.config import TokenizerConfig
from bitnet_jax.data.chat_templates import load_template, spelled_tokens
from bitnet_jax.data.tokenizers.base import DESCRIPTION_FILE, TEMPLATE_VERSION, Tokenizer
from bitnet_jax.data.tokenizers.bpe import MODEL_FILE, BpeTokenizer
from bitnet_jax.data.tokenizers.fetching import fetch_files
from bitnet_jax.data.tokenizers.pretrained import PretrainedTokenizer, pretrained_from_files
from bitnet_jax.data.tokenizers.simple import ByteTokenizer, CharTokenizer
from bitnet_jax.errors import InputError, check_format_version

ESTIMATED_CHAR_VOCABULARY = 128


def tokenizer_from_files(files: Mapping[str, bytes], origin: str) -> Tokenizer:
    """Read back what `Tokenizer.to_files` gave. `origin` names the folder in messages."""
    with _explained(f"The tokenizer in {origin} is damaged", "Restore it from a copy."):
        description = json.loads(files[DESCRIPTION_FILE])
        check_format_version(description.get("format_version"), TEMPLATE_VERSION, f"The tokenizer in {origin}")
        tokenizer: Tokenizer
        match description["kind"]:
            case "byte":
                tokenizer = ByteTokenizer()
            case "char":
                tokenizer = CharTokenizer(description["characters"])
            case "bpe":
                tokenizer = BpeTokenizer(files[MODEL_FILE])
            case "pretrained":
                tokenizer = pretrained_from_files(files, description["eos_token"])
            case unknown:
                raise ValueError(f"unknown kind {unknown!r}")
        return tokenizer.with_template(description.get("chat_template"), description.get("added_tokens", ()))


def with_chat_template(tokenizer: Tokenizer, name: str | None) -> Tokenizer:
    """With the template that `tokenizer.chat_template` names, and a special token for each that it spells."""
    if name is None:
        return tokenizer
    template = load_template(name)
    missing = [token for token in spelled_tokens(template) if token not in tokenizer.special_tokens]
    if tokenizer.kind == "pretrained":  # It may have one as an ordinary token.
        missing = [token for token in missing if token.encode() not in tokenizer.token_bytes]
    return tokenizer.with_template(template, missing)


@contextlib.contextmanager
def _explained(cause: str, fix: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (KeyError, ValueError, TypeError, AttributeError, RuntimeError) as error:
        problem = f"{error} is missing" if isinstance(error, KeyError) else error
        raise InputError(f"{cause} ({problem}). {fix}") from error


def fixed_tokenizer(config: TokenizerConfig) -> Tokenizer | None:
    """The tokenizer that `config` names, or None if it must be learned from the corpus."""
    tokenizer = _named_tokenizer(config)
    return tokenizer and with_chat_template(tokenizer, config.chat_template)


def _named_tokenizer(config: TokenizerConfig) -> Tokenizer | None:
    if config.kind != "pretrained" or not config.path:
        return ByteTokenizer() if config.kind == "byte" else None
    files = fetch_files(config.path)
    if DESCRIPTION_FILE in files:
        stored = tokenizer_from_files(files, config.path)
        if config.eos_token is None:
            return stored
        if not isinstance(stored, PretrainedTokenizer):
            raise InputError(f"tokenizer.eos_token has no effect on the {stored.kind} tokenizer of a run. Remove it.")
        return stored.with_end(config.eos_token)
    with _explained(f"{config.path} isn't a tokenizer", "Name a SentencePiece model or a tokenizer.json."):
        return pretrained_from_files(files, config.eos_token)


def planned_vocab_size(config: TokenizerConfig) -> int:
    """The vocabulary's size, without reading the corpus. For `char` it is an estimate: ASCII's 128."""
    if tokenizer := fixed_tokenizer(config):
        return tokenizer.vocab_size
    added = with_chat_template(ByteTokenizer(), config.chat_template).added_tokens
    return (config.vocab_size if config.kind == "bpe" else ESTIMATED_CHAR_VOCABULARY) + len(added)
