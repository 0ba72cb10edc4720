"""A vocabulary as a list of pieces, and its two forms elsewhere: a SentencePiece model and a tokenizer.json."""

import json
from dataclasses import dataclass
from typing import Any

from gguf import TokenType
from sentencepiece import sentencepiece_model_pb2

from bitnet_jax.data.tokenizers.base import END_OF_TEXT, Tokenizer
from bitnet_jax.data.tokenizers.bpe import MODEL_FILE, SPACE_MARK
from bitnet_jax.data.tokenizers.pretrained import JSON_FILE, PretrainedTokenizer, byte_alphabet, plain_layout
from bitnet_jax.errors import InputError

Json = dict[str, Any]

MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE_MARK}
PREPEND_MARK = {"type": "Prepend", "prepend": SPACE_MARK}
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}


@dataclass(frozen=True)
class Pieces:
    """BPE as SentencePiece does it: of all neighbours that spell a piece, those with the highest score are joined."""

    spellings: list[str]
    scores: list[float]
    kinds: list[int]
    """Each a TokenType. SentencePiece numbers them as GGUF does."""
    adds_space: bool = False


def sentencepiece_pieces(model: bytes) -> Pieces:
    proto = sentencepiece_model_pb2.ModelProto.FromString(model)  # type: ignore[attr-defined]
    trainer, normalizer = proto.trainer_spec, proto.normalizer_spec
    edits_spaces = normalizer.remove_extra_whitespaces or not normalizer.escape_whitespaces
    obstacles = {
        "isn't BPE": trainer.model_type != trainer.BPE,
        "has no byte fallback": not trainer.byte_fallback,
        "marks the ends of words": trainer.treat_whitespace_as_suffix,
        "normalizes text": normalizer.precompiled_charsmap or edits_spaces,
    }
    if found := [obstacle for obstacle, present in obstacles.items() if present]:
        raise InputError(
            f"Other programs would get other token ids from this SentencePiece model, as it {' and '.join(found)}. "
            "Train with tokenizer.kind=bpe, or name a tokenizer.json in tokenizer.path."
        )
    spellings, scores, kinds = ([getattr(piece, name) for piece in proto.pieces] for name in ("piece", "score", "type"))
    return Pieces(spellings, scores, kinds, normalizer.add_dummy_prefix)


def tokenizer_json(tokenizer: Tokenizer) -> Json:
    """The content of a tokenizer.json that gives the same ids, and adds no special token."""
    layout, own_size = _own_json(tokenizer), tokenizer.vocab_size - len(tokenizer.added_tokens)
    added = [_added_token(token, text, True) for token, text in enumerate(tokenizer.added_tokens, own_size)]
    layout["added_tokens"] = [*(layout.get("added_tokens") or ()), *added]
    if isinstance(tokenizer, PretrainedTokenizer) and (scheme := tokenizer.llama_spacing):
        spacing = {"type": "Metaspace", "replacement": SPACE_MARK, "prepend_scheme": scheme, "split": False}
        layout |= {"normalizer": None, "pre_tokenizer": spacing}
    return layout


def _own_json(tokenizer: Tokenizer) -> Json:
    files = tokenizer.to_files()
    if JSON_FILE in files:
        return plain_layout(json.loads(files[JSON_FILE]))
    if MODEL_FILE in files:
        return pieces_json(sentencepiece_pieces(files[MODEL_FILE]))
    kinds: list[int] = [*[TokenType.NORMAL] * tokenizer.eos_id, TokenType.CONTROL]
    if tokenizer.kind == "byte":
        alphabet = byte_alphabet()
        spellings = [*sorted(alphabet, key=alphabet.__getitem__), END_OF_TEXT]
        return bpe_json(spellings, kinds, []) | {"pre_tokenizer": BYTE_LEVEL, "decoder": BYTE_LEVEL}
    spellings = [spelling.decode() or END_OF_TEXT for spelling in tokenizer.token_bytes[: len(kinds)]]
    return bpe_json(spellings, kinds, []) | {"decoder": {"type": "Fuse"}}


def pieces_json(pieces: Pieces) -> Json:
    entries = list(zip(pieces.spellings, pieces.scores, pieces.kinds, strict=True))
    normal = {spelling: score for spelling, score, kind in entries if kind == TokenType.NORMAL}
    merges = [
        [spelling[:cut], spelling[cut:]]
        for spelling in sorted(normal, key=lambda spelling: -normal[spelling])
        for cut in range(len(spelling) - 1, 0, -1)
        if spelling[:cut] in normal and spelling[cut:] in normal
    ]
    unknown = next((spelling for spelling, _, kind in entries if kind == TokenType.UNKNOWN), None)
    unmark = {"type": "Replace", "pattern": {"String": SPACE_MARK}, "content": " "}
    strip = [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] * pieces.adds_space
    return bpe_json(
        pieces.spellings, pieces.kinds, merges, byte_fallback=TokenType.BYTE in pieces.kinds, unk_token=unknown
    ) | {
        "normalizer": {"type": "Sequence", "normalizers": [PREPEND_MARK] * pieces.adds_space + [MARK_SPACES]},
        "decoder": {"type": "Sequence", "decoders": [unmark, {"type": "ByteFallback"}, {"type": "Fuse"}, *strip]},
    }


def bpe_json(spellings: list[str], kinds: list[int], merges: list[Any], **options: Any) -> Json:
    added = [
        _added_token(token, spelling, kind != TokenType.USER_DEFINED)
        for token, (spelling, kind) in enumerate(zip(spellings, kinds, strict=True))
        if kind in (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
    ]
    vocab = {spelling: token for token, spelling in enumerate(spellings)}
    stages = ("truncation", "padding", "normalizer", "pre_tokenizer", "post_processor", "decoder")
    model = {"type": "BPE", **options, "vocab": vocab, "merges": merges}
    return {"version": "1.0", **dict.fromkeys(stages), "added_tokens": added, "model": model}


def _added_token(token: int, spelling: str, is_special: bool) -> Json:
    exact = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": token, "content": spelling, **exact, "special": is_special}
