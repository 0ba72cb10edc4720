"""A tokenizer from its stored files, or from its settings: a file, a folder or the Hugging Face Hub."""

import codecs
import contextlib
import json
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path

from bitnet_jax.config import TokenizerConfig
from bitnet_jax.data.chat_templates import load_template
from bitnet_jax.data.rendering.probing import written_tokens
from bitnet_jax.data.tokenizers.base import DESCRIPTION_FILE, TEMPLATE_VERSION, Tokenizer
from bitnet_jax.data.tokenizers.bpe import MODEL_FILE, BpeTokenizer
from bitnet_jax.data.tokenizers.pretrained import (
    CONFIG_FILE,
    JSON_FILE,
    SPECIAL_TOKENS_FILE,
    TEMPLATE_FILE,
    PretrainedTokenizer,
    pretrained_from_files,
)
from bitnet_jax.data.tokenizers.simple import ByteTokenizer, CharTokenizer
from bitnet_jax.errors import InputError, check_format_version
from bitnet_jax.system.files import explain_read_errors
from bitnet_jax.system.hub import hub_file
from bitnet_jax.system.jinja_sandbox import TemplateLimitError

ESTIMATED_CHAR_VOCABULARY = 128
_MODEL_NAMES = (JSON_FILE, MODEL_FILE, "spiece.model", "sentencepiece.bpe.model")
_COMPANIONS = (CONFIG_FILE, SPECIAL_TOKENS_FILE, TEMPLATE_FILE)
_HUB_NAME = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:@(.+))?")
_LARGEST_FILE_BYTES = 256 << 20
_Locate = Callable[[str], Path | None]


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
    if template == tokenizer.given_template:
        return tokenizer
    try:
        written = written_tokens(template, tokenizer)
    except TemplateLimitError as error:
        raise TemplateLimitError(f"tokenizer.chat_template={name}: {error}") from None
    missing = [token for token in written if token not in tokenizer.special_tokens]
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


def fetch_files(location: str) -> dict[str, bytes]:
    """The content of each file, under the name that it has in a stored tokenizer."""
    path = Path(location).expanduser()
    if path.is_file():
        content = _read(path) or b""
        is_json = path.suffix.lower() == ".json" or content.removeprefix(codecs.BOM_UTF8).startswith(b"{")
        # Only a file with a standard name is read with the files beside it, which may belong to another tokenizer.
        companions = _read_all(_COMPANIONS, path.parent.joinpath) if path.name in _MODEL_NAMES else {}
        return companions | {JSON_FILE if is_json else MODEL_FILE: content}
    if path.is_dir():
        in_run = path / "tokenizer"
        locate: _Locate = (in_run if (in_run / DESCRIPTION_FILE).is_file() else path).joinpath
        if own := _read_all((DESCRIPTION_FILE,), locate):
            return own | _read_all((JSON_FILE, MODEL_FILE, *_COMPANIONS), locate)
    elif (name := _HUB_NAME.fullmatch(location)) and path.suffix not in (".json", ".model"):
        locate = partial(hub_file, name[1], revision=name[2])
    else:
        raise InputError(f"tokenizer.path={location} doesn't exist. Name a file, a folder or a Hugging Face model.")
    for model in _MODEL_NAMES:
        if (found := _read(locate(model))) is not None:
            return _read_all(_COMPANIONS, locate) | {model if model == JSON_FILE else MODEL_FILE: found}
    raise InputError(f"{location} has no {JSON_FILE} or {MODEL_FILE}. Check the name in tokenizer.path.")


def _read_all(names: tuple[str, ...], locate: _Locate) -> dict[str, bytes]:
    return {name: content for name in names if (content := _read(locate(name))) is not None}


def _read(path: Path | None) -> bytes | None:
    with explain_read_errors(path):
        if path is None or not path.exists():
            return None
        if path.stat().st_size > _LARGEST_FILE_BYTES:
            raise InputError(f"{path} is too large to be a tokenizer. Check tokenizer.path.")
        return path.read_bytes()
