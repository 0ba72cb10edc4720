"""Prompts: text that the model reads, and that the loss leaves out.

With `data.packing=legacy` a prompt stands between two marks in the spool. Otherwise its record is `framed`.
"""

import re
from collections.abc import Sequence

import numpy as np

from bitnet_jax.data.flags import PROMPT_FLAG, split_flags
from bitnet_jax.data.streams import CHUNK_TOKENS, TokenStream
from bitnet_jax.data.tokenizers.base import Tokenizer, Utf8Passage
from bitnet_jax.errors import InputError

# Unicode keeps these two for a program's internal use.
OPENING, CLOSING = "\ufdd0", "\ufdd1"
MAX_PROMPT_BYTES = 1 << 20
"""A longer one could span a whole block of the encoder, which would then see neither mark."""

_MARKS = re.compile(f"({OPENING}|{CLOSING})".encode())


def require_scored_text(stream: TokenStream, tokenizer: Tokenizer, what: str) -> None:
    byte_lengths = tokenizer.byte_lengths()
    for start in range(0, len(stream), CHUNK_TOKENS):
        ids, scored = split_flags(stream.read(start, start + CHUNK_TOKENS))
        if byte_lengths[ids[scored]].any():
            return
    raise InputError(f"{what} holds only prompts, so there is nothing to learn or score. Check data.text_key.")


def without_marks(text: str) -> str:
    return text.replace(OPENING, "").replace(CLOSING, "")


def encode_with_prompts(tokenizer: Tokenizer, passages: Sequence[Utf8Passage]) -> np.ndarray:
    """A prompt is encoded apart from its response, as it is when the model is asked to respond."""
    parts = []
    for content, starts_document in passages:
        pieces = [b"", *_MARKS.split(content), b""]
        for before, text, after in zip(pieces[:-1:2], pieces[1::2], pieces[2::2], strict=True):
            if text:
                ids = tokenizer.encode_utf8([(text, starts_document)])
                if before == OPENING.encode() or after == CLOSING.encode():
                    ids[starts_document:] |= PROMPT_FLAG  # The end-of-text token closes the response before.
                parts.append(ids)
                starts_document = False
    return np.concatenate([np.zeros(0, np.int32), *parts])
