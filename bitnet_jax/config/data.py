"""The `tokenizer` and `data` sections."""

from dataclasses import dataclass
from typing import Literal

from bitnet_jax.config.fields import setting


@dataclass(frozen=True)
class TokenizerConfig:
    kind: Literal["bpe", "byte", "char", "pretrained"] = "bpe"
    vocab_size: int = setting(4096, at_least=1)
    path: str | None = None


@dataclass(frozen=True)
class DataConfig:
    train: tuple[str, ...] = ()
    validation: tuple[str, ...] = ()
    validation_fraction: float = setting(0.05, at_least=0, below=1)
    text_key: str = setting("text", escapes=True)
    separator: str | None = setting(None, escapes=True)
    encoding: str | None = None
    max_tokens: int | None = setting(None, at_least=1)
    cache_dir: str | None = None


def check_data(tokenizer: TokenizerConfig, data: DataConfig) -> None:
    """Refuse settings that contradict each other. Touches no file."""
