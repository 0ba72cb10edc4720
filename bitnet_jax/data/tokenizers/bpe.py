"""SentencePiece BPE with byte fallback, set up so that every text decodes back exactly."""

import functools
import io
import itertools
import logging
import re
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from bitnet_jax.data.tokenizers.base import END_OF_TEXT, Passage, Tokenizer, Utf8Passage
from bitnet_jax.data.tokenizers.native import NativeEncoder, load_library
from bitnet_jax.data.tokenizers.simple import code_points

log = logging.getLogger(__name__)

MODEL_FILE = "tokenizer.model"
SPACE_MARK = "\u2581"  # how SentencePiece writes a space

_RESERVED_TOKENS = 258  # <unk>, end of text and the bytes
_CHARACTER_COVERAGE = 0.9999
_BULK_BYTES = 1 << 17  # less text, such as a prompt, isn't worth building merge.c's tables for
_COMPILING = threading.Lock()


class BpeTokenizer(Tokenizer):
    kind = "bpe"

    def __init__(self, model: bytes) -> None:
        self.model = model
        self._processor = load_sentencepiece(model)
        self.vocab_size = len(self._processor)
        self.eos_id = self._processor.eos_id()
        pieces = [spelling.decode() for spelling in self.token_bytes if len(spelling) > 1]
        self._joined_pairs = {piece[at : at + 2] for piece in pieces for at in range(len(piece) - 1)}
        self._mark_ids = np.array([self._processor.piece_to_id(f"<0x{byte:02X}>") for byte in SPACE_MARK.encode()])

    def to_files(self) -> dict[str, bytes]:
        return self._description() | {MODEL_FILE: self.model}

    def encode_utf8(self, passages: Sequence[Utf8Passage]) -> np.ndarray:
        if sum(len(content) for content, _ in passages) < _BULK_BYTES:
            return super().encode_utf8(passages)
        with _COMPILING:
            native = self._native
        if native is None:
            return super().encode_utf8(passages)
        # If no word is longer than a segment then every cut is a safe one, and makes no difference.
        ids = native.encode(passages)
        if ids is None:
            ids = native.encode([(text.encode(), starts) for text, starts in self._segments(passages)])
        assert ids is not None
        return ids

    @functools.cached_property
    def _native(self) -> NativeEncoder | None:
        if (library := load_library()) is None:
            return None
        byte_ids = [self._processor.piece_to_id(f"<0x{byte:02X}>") for byte in range(256)]
        learned = sorted(set(range(self.vocab_size)) - set(byte_ids))
        pieces = {self.token_bytes[token].decode(): token for token in learned if self.token_bytes[token]}
        return NativeEncoder(library, pieces, byte_ids, self.eos_id)

    def _last_safe_cut(self, text: str, start: int, reach: int) -> int | None:
        # No merge can join two characters that are neighbours in no piece.
        return next((at for at in range(reach, start, -1) if text[at - 1 : at + 1] not in self._joined_pairs), None)

    def _encode_segments(self, segments: Sequence[Passage]) -> list[np.ndarray]:
        texts = [segment.text for segment in segments]
        encoded = self._encode_plain(texts)
        for index, text in enumerate(texts):
            if SPACE_MARK in text:  # SentencePiece would take it for a space
                parts = [ids for part in self._encode_plain(text.split(SPACE_MARK)) for ids in (self._mark_ids, part)]
                encoded[index] = np.concatenate(parts[1:])
        return encoded

    def _encode_plain(self, texts: list[str]) -> list[np.ndarray]:
        return self._processor.encode(texts, return_type="numpy", num_threads=1)

    def _spell_tokens(self) -> list[bytes]:
        return spell_pieces(self._processor)


def load_sentencepiece(model: bytes) -> Any:
    import sentencepiece

    processor = sentencepiece.SentencePieceProcessor()
    processor.LoadFromSerializedProto(model)
    return processor


def spell_pieces(processor: Any) -> list[bytes]:
    def spell(token: int) -> bytes:
        if processor.is_control(token) or processor.is_unknown(token):
            return b""
        piece = processor.id_to_piece(token)
        return bytes.fromhex(piece[3:5]) if processor.is_byte(token) else piece.replace(SPACE_MARK, " ").encode()

    return [spell(token) for token in range(len(processor))]


def train_bpe(sample: Sequence[str], vocab_size: int) -> BpeTokenizer:
    """Learn a vocabulary of at most `vocab_size` from excerpts of the training text."""
    import sentencepiece

    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(_learnable_spans(sample, vocab_size)),
        model_writer=model,
        model_type="bpe",
        vocab_size=vocab_size,
        hard_vocab_limit=False,
        character_coverage=1.0,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        add_dummy_prefix=False,
        allow_whitespace_only_pieces=True,
        split_digits=True,
        max_sentence_length=1 << 16,
        unk_id=0,
        eos_id=1,
        eos_piece=END_OF_TEXT,
        bos_id=-1,
        num_threads=1,  # it is stored in the model, which must not depend on the machine
        minloglevel=2,
    )
    tokenizer = BpeTokenizer(model.getvalue())
    if tokenizer.vocab_size < vocab_size:
        log.warning(
            f"The training text yields only {tokenizer.vocab_size} tokens, so the vocabulary has that size "
            f"and not tokenizer.vocab_size={vocab_size}."
        )
    return tokenizer


def _learnable_spans(sample: Sequence[str], vocab_size: int) -> list[str]:
    """`sample`, split at the characters that are left to byte fallback.

    SentencePiece fails when the characters alone outnumber the vocabulary, so the choice among them is made here.
    """
    counts = np.bincount(code_points("".join(sample)), minlength=0x2600)
    # SentencePiece keeps NUL, tab and U+2585 for its own use, and would read U+2581 as a space.
    counts[[0, ord("\t"), ord(SPACE_MARK), 0x2585]] = 0
    ranked = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
    covering = int(np.searchsorted(np.cumsum(counts[ranked]), _CHARACTER_COVERAGE * counts.sum())) + 1
    room = (vocab_size - _RESERVED_TOKENS) * 3 // 4
    # Without a piece of its own, a space would fall back to the bytes of U+2581.
    kept = [" ", *(chr(point) for point in ranked[:covering] if point != ord(" "))][:room]
    span = re.compile(f"[{re.escape(''.join(kept))}]+")
    return [" ", *itertools.chain.from_iterable(map(span.findall, sample))]
