"""A tokenizer from its stored files, or from its settings."""

import contextlib
import json
from collections.abc import Iterator, Mapping

from bitnet_jax.config import TokenizerConfig
from bitnet_jax.data.tokenizers.base import DESCRIPTION_FILE, FORMAT_VERSION, Tokenizer
from bitnet_jax.data.tokenizers.bpe import MODEL_FILE, BpeTokenizer
from bitnet_jax.data.tokenizers.fetching import fetch_files
from bitnet_jax.data.tokenizers.pretrained import pretrained_from_files
from bitnet_jax.data.tokenizers.simple import ByteTokenizer, CharTokenizer
from bitnet_jax.errors import InputError, check_format_version

ESTIMATED_CHAR_VOCABULARY = 128


def tokenizer_from_files(files: Mapping[str, bytes], origin: str) -> Tokenizer:
    """Read back what `Tokenizer.to_files` gave. `origin` names the folder in messages."""
    with _explained(f"The tokenizer in {origin} is damaged", "Restore it from a copy."):
        description = json.loads(files[DESCRIPTION_FILE])
        check_format_version(description.get("format_version"), FORMAT_VERSION, f"The tokenizer in {origin}")
        match description["kind"]:
            case "byte":
                return ByteTokenizer()
            case "char":
                return CharTokenizer(description["characters"])
            case "bpe":
                return BpeTokenizer(files[MODEL_FILE])
            case "pretrained":
                return pretrained_from_files(files, description["eos_token"])
        raise ValueError(f"unknown kind {description['kind']!r}")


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
    if config.kind != "pretrained" or not config.path:
        return ByteTokenizer() if config.kind == "byte" else None
    files = fetch_files(config.path)
    if DESCRIPTION_FILE in files:
        stored = tokenizer_from_files(files, config.path)
        if config.eos_token is None:
            return stored
        if stored.kind != "pretrained":
            raise InputError(f"tokenizer.eos_token has no effect on the {stored.kind} tokenizer of a run. Remove it.")
    with _explained(f"{config.path} isn't a tokenizer", "Name a SentencePiece model or a tokenizer.json."):
        return pretrained_from_files(files, config.eos_token)


def planned_vocab_size(config: TokenizerConfig) -> int:
    """The vocabulary's size, without reading the corpus. For `char` it is an estimate: ASCII's 128."""
    if tokenizer := fixed_tokenizer(config):
        return tokenizer.vocab_size
    return config.vocab_size if config.kind == "bpe" else ESTIMATED_CHAR_VOCABULARY
