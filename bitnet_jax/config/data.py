"""The `tokenizer` and `data` sections."""

from dataclasses import dataclass
from typing import Literal

from bitnet_jax.config.fields import JsonObject, setting
from bitnet_jax.errors import InputError

Format = Literal["auto", "text", "jsonl", "json", "csv", "tsv", "parquet"]
HoldoutRule = Literal["spread", "tail", "legacy"]
Packing = Literal["whole", "legacy"]

# The keys of `data` that decide which text a file holds.
READING_KEYS = ("format", "text_key", "prompt_key", "separator", "delimiter", "quotes", "encoding", "keep_line_ends")
SMALLEST_BPE_VOCABULARY = 260  # 256 bytes, 2 special tokens, and room for something learned


@dataclass(frozen=True)
class TokenizerConfig:
    kind: Literal["bpe", "byte", "char", "pretrained"] = "bpe"
    vocab_size: int = setting(4096, at_least=1, at_most=1 << 20)
    path: str | None = None
    eos_token: str | None = None
    sample_bytes: int = setting(8_000_000, at_least=1000)
    chat_template: str | None = None
    chat_template_kwargs: JsonObject | None = None


@dataclass(frozen=True)
class SourceConfig:
    """One part of a mixture. A reading option that is left out comes from the `data` section."""

    path: tuple[str, ...]
    weight: float | None = setting(None, above=0)
    name: str | None = None
    format: Format | None = None
    text_key: str | None = setting(None, escapes=True)
    separator: str | None = setting(None, escapes=True)
    delimiter: str | None = setting(None, escapes=True)
    quotes: bool | None = None
    encoding: str | None = None
    prompt_key: str | None = setting(None, escapes=True)
    chosen_key: str | None = None
    rejected_key: str | None = None


@dataclass(frozen=True)
class DataConfig:
    train: tuple[str | SourceConfig, ...] = ()
    validation: tuple[str | SourceConfig, ...] = ()
    validation_fraction: float = setting(0.05, at_least=0, below=1)
    format: Format = "auto"
    text_key: str = setting("text", escapes=True)
    separator: str | None = setting(None, escapes=True)
    delimiter: str | None = setting(None, escapes=True)
    quotes: bool | None = None
    encoding: str | None = None
    keep_line_ends: bool = False
    skip_bad_records: bool = False
    max_record_bytes: int = setting(64 << 20, at_least=1)
    max_tokens: int | None = setting(None, at_least=1, at_most=1e300)
    cache_dir: str | None = None
    prompt_key: str | None = setting(None, escapes=True)
    holdout: HoldoutRule = "spread"
    packing: Packing = "whole"
    long_records: Literal["keep", "drop"] = setting("keep", change="start")
    chosen_key: str = "chosen"
    rejected_key: str = "rejected"

    @property
    def is_cache_shared(self) -> bool:
        return (self.cache_dir or "").startswith("gs://")


def check_data(tokenizer: TokenizerConfig, data: DataConfig) -> None:
    """Refuse settings that contradict each other. Touches no file."""
    _check_tokenizer(tokenizer)
    _check_reading("data", data)
    for key, entries in (("data.train", data.train), ("data.validation", data.validation)):
        for index, entry in enumerate(entries):
            paths = (entry,) if isinstance(entry, str) else entry.path
            if not paths or not all(paths):
                raise InputError(f"{key}[{index}] has an empty path. Name a file, a folder, a glob or a URL.")
            if isinstance(entry, SourceConfig):
                _check_reading(f"{key}[{index}]", entry)
    if len({_is_weighted(entry) for entry in data.train}) > 1:
        raise InputError(
            "Only some sources of data.train have a weight. Write each as {path: ..., weight: ...}, "
            "or give no weights to draw from each in proportion to its size."
        )
    if any(map(_is_weighted, data.validation)):
        raise InputError("A source of data.validation takes no weight, as each is scored whole. Remove it.")
    if data.chosen_key == data.rejected_key:
        raise InputError(f"data.chosen_key and data.rejected_key are both {data.chosen_key}. Name two fields.")
    if tokenizer.chat_template_kwargs and data.packing == "legacy":
        raise InputError("tokenizer.chat_template_kwargs has no effect with data.packing=legacy. Remove one.")
    if data.cache_dir and "://" in data.cache_dir and not data.is_cache_shared:
        raise InputError(f"data.cache_dir must be a local or mounted folder or a gs:// URL, not {data.cache_dir}.")


def _is_weighted(entry: str | SourceConfig) -> bool:
    return isinstance(entry, SourceConfig) and entry.weight is not None


def _check_tokenizer(tokenizer: TokenizerConfig) -> None:
    if tokenizer.kind == "pretrained" and not tokenizer.path:
        raise InputError(
            "tokenizer.kind=pretrained needs tokenizer.path: a SentencePiece model, a tokenizer.json, "
            "a run's tokenizer folder or a Hugging Face name."
        )
    for key in ("path", "eos_token"):
        if tokenizer.kind != "pretrained" and getattr(tokenizer, key) is not None:
            raise InputError(
                f"tokenizer.{key} has no effect with tokenizer.kind={tokenizer.kind}. "
                "Set tokenizer.kind=pretrained, or remove it."
            )
    if tokenizer.chat_template == "":
        raise InputError("tokenizer.chat_template is empty. Name a template such as chatml, or remove it.")
    if tokenizer.kind == "bpe" and tokenizer.vocab_size < SMALLEST_BPE_VOCABULARY:
        raise InputError(
            f"tokenizer.vocab_size must be at least {SMALLEST_BPE_VOCABULARY} for bpe, which holds all 256 bytes, "
            f"not {tokenizer.vocab_size}. For a smaller vocabulary set tokenizer.kind=char."
        )


def _check_reading(key: str, options: DataConfig | SourceConfig) -> None:
    for name in ("text_key", "prompt_key", "separator"):
        if getattr(options, name) == "":
            raise InputError(f"{key}.{name} is empty. Give it a value, or remove it.")
    if options.delimiter is not None and (len(options.delimiter) != 1 or options.delimiter in '"\r\n'):
        raise InputError(f"{key}.delimiter must be one character, such as ; or \\t, not {options.delimiter!r}.")
    if options.encoding is not None:
        try:
            "a".encode(options.encoding)
        except (LookupError, ValueError) as error:
            raise InputError(
                f"{key}.encoding={options.encoding} is not a text encoding. "
                "Use a name such as utf-8, cp1252, latin-1, utf-16-le or shift_jis."
            ) from error
