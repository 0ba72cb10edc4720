"""Tokenizers: byte-level BPE, bytes, characters, and other people's."""

from bitnet_jax.data.tokenizers.base import Tokenizer
from bitnet_jax.data.tokenizers.loading import (
    fixed_tokenizer,
    planned_vocab_size,
    tokenizer_from_files,
    with_chat_template,
)
from bitnet_jax.data.tokenizers.pretrained import PretrainedTokenizer

__all__ = [
    "PretrainedTokenizer",
    "Tokenizer",
    "fixed_tokenizer",
    "planned_vocab_size",
    "tokenizer_from_files",
    "with_chat_template",
]
