"""A vocabulary as a list of pieces, and its two forms elsewhere: a SentencePiece model and a tokenizer.json."""

import json
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from bitnet_jax.data import Tokenizer
from bitnet_jax.data.tokenizers.base import END_OF_TEXT
from bitnet_jax.data.tokenizers.bpe import MODEL_FILE, SPACE_MARK
from bitnet_jax.data.tokenizers.pretrained import JSON_FILE, byte_alphabet
from bitnet_jax.errors import InputError

Json = dict[str, Any]

MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE_MARK}
PREPEND_MARK = {"type": "Prepend", "prepend": SPACE_MARK}
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}


class Kind(IntEnum):
    """SentencePiece and GGUF number them alike."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


@dataclass(frozen=True)
class Pieces:
    """BPE as SentencePiece does it: of all neighbours that spell a piece, those with the highest score are joined."""

    spellings: list[str]
    scores: list[float]
    kinds: list[int]
    adds_space: bool = False


def sentencepiece_pieces(model: bytes) -> Pieces:
    """Reads the few fields of the ModelProto that matter, which the library doesn't all expose."""
    fields = list(_protobuf_fields(model))
    pieces = [dict(_protobuf_fields(value)) for number, value in fields if number == 1]
    trainer, normalizer = (dict(_protobuf_fields(dict(fields).get(number, b""))) for number in (2, 3))
    obstacles = {
        "isn't BPE": trainer.get(3, 1) != 2,
        "has no byte fallback": not trainer.get(35),
        "marks the ends of words": trainer.get(24),
        "normalizes text": normalizer.get(2) or normalizer.get(4, 1) or not normalizer.get(5, 1),
    }
    if found := [obstacle for obstacle, present in obstacles.items() if present]:
        raise InputError(
            f"Other programs would get other token ids from this SentencePiece model, as it {' and '.join(found)}. "
            "Train with tokenizer.kind=bpe, or name a tokenizer.json in tokenizer.path."
        )
    scores = [struct.unpack("<f", piece.get(2, bytes(4)))[0] for piece in pieces]
    kinds = [piece.get(3, Kind.NORMAL) for piece in pieces]
    return Pieces([piece[1].decode() for piece in pieces], scores, kinds, bool(normalizer.get(3, 1)))


def _protobuf_fields(message: bytes) -> Iterator[tuple[int, Any]]:
    at = 0

    def varint() -> int:
        nonlocal at
        start = at
        while message[at] & 0x80:
            at += 1
        at += 1
        return sum((byte & 0x7F) << 7 * place for place, byte in enumerate(message[start:at]))

    while at < len(message):
        number, wire_type = divmod(varint(), 8)
        if wire_type == 0:
            yield number, varint()
        else:
            size = varint() if wire_type == 2 else {1: 8, 5: 4}[wire_type]
            yield number, message[at : at + size]
            at += size


def tokenizer_json(tokenizer: Tokenizer) -> Json:
    """The content of a tokenizer.json that gives the same ids, and adds no special token."""
    files = tokenizer.to_files()
    if JSON_FILE in files:
        layout = json.loads(files[JSON_FILE]) | {"truncation": None, "padding": None, "post_processor": None}
        if layout["model"].get("dropout"):
            layout["model"]["dropout"] = None
        return layout
    if MODEL_FILE in files:
        return pieces_json(sentencepiece_pieces(files[MODEL_FILE]))
    kinds: list[int] = [*[Kind.NORMAL] * tokenizer.eos_id, Kind.CONTROL]
    if tokenizer.kind == "byte":
        alphabet = byte_alphabet()
        spellings = [*sorted(alphabet, key=alphabet.__getitem__), END_OF_TEXT]
        return bpe_json(spellings, kinds, []) | {"pre_tokenizer": BYTE_LEVEL, "decoder": BYTE_LEVEL}
    spellings = [spelling.decode() or END_OF_TEXT for spelling in tokenizer.token_bytes]
    return bpe_json(spellings, kinds, []) | {"decoder": {"type": "Fuse"}}


def pieces_json(pieces: Pieces) -> Json:
    entries = list(zip(pieces.spellings, pieces.scores, pieces.kinds, strict=True))
    normal = {spelling: score for spelling, score, kind in entries if kind == Kind.NORMAL}
    merges = [
        [spelling[:cut], spelling[cut:]]
        for spelling in sorted(normal, key=lambda spelling: -normal[spelling])
        for cut in range(len(spelling) - 1, 0, -1)
        if spelling[:cut] in normal and spelling[cut:] in normal
    ]
    unknown = next((spelling for spelling, _, kind in entries if kind == Kind.UNKNOWN), None)
    unmark = {"type": "Replace", "pattern": {"String": SPACE_MARK}, "content": " "}
    strip = [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] * pieces.adds_space
    return bpe_json(
        pieces.spellings, pieces.kinds, merges, byte_fallback=Kind.BYTE in pieces.kinds, unk_token=unknown
    ) | {
        "normalizer": {"type": "Sequence", "normalizers": [PREPEND_MARK] * pieces.adds_space + [MARK_SPACES]},
        "decoder": {"type": "Sequence", "decoders": [unmark, {"type": "ByteFallback"}, {"type": "Fuse"}, *strip]},
    }


def bpe_json(spellings: list[str], kinds: list[int], merges: list[list[str]], **options: Any) -> Json:
    exact = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [
        {"id": token, "content": spelling, **exact, "special": kind != Kind.USER_DEFINED}
        for token, (spelling, kind) in enumerate(zip(spellings, kinds, strict=True))
        if kind in (Kind.UNKNOWN, Kind.CONTROL, Kind.USER_DEFINED)
    ]
    vocab = {spelling: token for token, spelling in enumerate(spellings)}
    stages = ("truncation", "padding", "normalizer", "pre_tokenizer", "post_processor", "decoder")
    model = {"type": "BPE", **options, "vocab": vocab, "merges": merges}
    return {"version": "1.0", **dict.fromkeys(stages), "added_tokens": added, "model": model}


def steps_of(stage: Json | None) -> list[Json]:
    """A stage of a tokenizer.json as a flat list, whether it is absent, single or a Sequence."""
    if stage is None or stage["type"] != "Sequence":
        return [stage] if stage else []
    inner = next(value for value in stage.values() if isinstance(value, list))
    return [step for part in inner for step in steps_of(part)]
