"""Pretrained tokenizers: a SentencePiece model or a tokenizer.json, with the files that go with it."""

import abc
import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bitnet_jax.data.tokenizers.base import Passage, Place, Tokenizer
from bitnet_jax.data.tokenizers.bpe import MODEL_FILE, SPACE_MARK, load_sentencepiece, spell_pieces
from bitnet_jax.errors import InputError, import_extra

JSON_FILE = "tokenizer.json"
CONFIG_FILE = "tokenizer_config.json"
SPECIAL_TOKENS_FILE = "special_tokens_map.json"
TEMPLATE_FILE = "chat_template.jinja"

_USUAL_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[SEP]")
_BYTE_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# Pre-tokenizers split before a single space between letters. For scripts without spaces, a line end between two.
_SAFE_CUTS = (re.compile(r"(?s:.*)[^\W\d_]( )"), re.compile(r"(?s:.*)\S\n([^\W\d_])"))


class PretrainedTokenizer(Tokenizer):
    kind = "pretrained"
    longest_segment = 1 << 14

    def __init__(self, files: Mapping[str, bytes], eos_token: str | None) -> None:
        self._files = dict(files)
        self.settings: dict[str, Any] = {}
        """The content of special_tokens_map.json, updated with that of tokenizer_config.json."""
        for name in (SPECIAL_TOKENS_FILE, CONFIG_FILE):
            self.settings |= json.loads(files.get(name, b"{}"))
        own_end = self._load(files)
        usual = (token for token in _USUAL_END_TOKENS if token in self.special_tokens)
        self.eos_token = eos_token or self.named_token("eos_token") or own_end or next(usual, "")
        if self.eos_token not in self.special_tokens:
            problem = f"has no special token {self.eos_token}" if self.eos_token else "names no end-of-text token"
            raise InputError(
                f"The tokenizer {problem}. Set tokenizer.eos_token to one of its special tokens: "
                f"{', '.join(list(self.special_tokens)[:20]) or 'it has none, so add one'}."
            )
        self.eos_id = self.special_tokens[self.eos_token]
        sides = {each["content"]: (bool(each.get("lstrip")), bool(each.get("rstrip"))) for each in self.added_entries}
        self.stripping = {token: each for token, each in sides.items() if any(each)}

    @property
    def added_entries(self) -> list[dict[str, Any]]:
        """Each added token's `content` and flags."""
        return [each for each in (self.settings.get("added_tokens_decoder") or {}).values() if isinstance(each, dict)]

    def named_token(self, role: str) -> str | None:
        """The spelling of the token that has a role such as `bos_token` or `pad_token`."""
        token = self.settings.get(role)
        return token["content"] if isinstance(token, dict) else token

    @property
    def chat_template(self) -> str | None:
        if self.given_template:
            return self.given_template
        if TEMPLATE_FILE in self._files:
            return self._files[TEMPLATE_FILE].decode("utf-8-sig")
        return default_template(self.settings)

    @property
    @abc.abstractmethod
    def bos_id(self) -> int | None:
        """What transformers puts before a text. Many models name a BOS token that their tokenizer never adds."""

    @functools.cached_property
    def llama_spacing(self) -> str | None:
        """Where transformers' LlamaTokenizer puts a space, whatever the model's file says: Metaspace's name for it."""
        if self.settings.get("tokenizer_class") not in ("LlamaTokenizer", "LlamaTokenizerFast"):
            return None
        if b"\xff" not in self.token_bytes or not self._marks_spaces:
            return None
        if self.settings.get("add_prefix_space") is False:
            return "never"
        return "always" if self.settings.get("legacy") else "first"

    def encode_parts(self, parts: Sequence[tuple[bytes, Place]]) -> tuple[np.ndarray, np.ndarray]:
        segments, stops, spacing = list[Passage](), [0], self._spacing
        for text, place in parts:
            wants_space = place != "within" and (spacing == "always" or spacing == place == "first")
            text = b" " * (wants_space and not text.startswith(b" ")) + text
            segments += self._segments([(text, spacing is None and place != "within")])
            stops.append(len(segments))
        encoded = [np.zeros(0, np.int32), *self._encode_segments(segments)]
        return np.concatenate(encoded, dtype=np.int32), np.diff(np.cumsum([*map(len, encoded)])[stops])

    @property
    def _spacing(self) -> str | None:
        """None if `encode` does right by every part."""
        return self.llama_spacing

    @property
    def _marks_spaces(self) -> bool:
        return True

    def to_files(self) -> dict[str, bytes]:
        return self._files | self._description(eos_token=self.eos_token)

    def with_end(self, eos_token: str) -> "PretrainedTokenizer":
        return pretrained_from_files(self._files, eos_token).with_template(self.given_template, self.added_tokens)

    @abc.abstractmethod
    def _load(self, files: Mapping[str, bytes]) -> str | None:
        """Set `vocab_size` and `special_tokens`. Returns the end-of-text token, if the model itself names one."""

    def _last_safe_cut(self, text: str, start: int, reach: int) -> int | None:
        match = next(filter(None, (pattern.match(text, start, reach + 1) for pattern in _SAFE_CUTS)), None)
        return match.start(1) if match else None

    def _encode_segments(self, segments: Sequence[Passage]) -> list[np.ndarray]:
        # Many tokenizers put a space before their input, which is wrong in the middle of a document. So such a
        # segment is encoded after a dummy word, whose ids are then dropped.
        leads = ["" if starts else "a" if text.startswith(" ") else "a\n" for text, starts in segments]
        encoded = self._encode_plain([lead + segment.text for lead, segment in zip(leads, segments, strict=True)])
        for index, lead in enumerate(leads):
            if lead:
                lead_ids = self._lead_ids[lead]
                if np.array_equal(encoded[index][: len(lead_ids)], lead_ids):
                    encoded[index] = encoded[index][len(lead_ids) :]
                else:  # The dummy word merged with the text.
                    encoded[index] = self._encode_plain([segments[index].text])[0]
        return encoded

    @functools.cached_property
    def _lead_ids(self) -> dict[str, np.ndarray]:
        return {lead: self._encode_plain([lead])[0] for lead in ("a", "a\n")}

    @abc.abstractmethod
    def _encode_plain(self, texts: list[str]) -> list[np.ndarray]: ...


class SentencePieceTokenizer(PretrainedTokenizer):
    def _load(self, files: Mapping[str, bytes]) -> str | None:
        self._processor = processor = load_sentencepiece(files[MODEL_FILE])
        self.vocab_size = len(processor)
        special = (token for token in range(len(processor)) if processor.is_control(token))
        self.special_tokens = {processor.id_to_piece(token): token for token in special}
        return processor.id_to_piece(processor.eos_id()) if processor.eos_id() >= 0 else None

    @property
    def bos_id(self) -> int | None:
        named = self.special_tokens.get(self.named_token("bos_token") or "")
        return named if self.settings.get("add_bos_token", True) else None

    def _encode_plain(self, texts: list[str]) -> list[np.ndarray]:
        return self._processor.encode(texts, return_type="numpy", num_threads=1)

    def _spell_tokens(self) -> list[bytes]:
        return spell_pieces(self._processor)

    def _decode(self, ids: list[int]) -> str:
        return self._processor.decode(ids)


class JsonTokenizer(PretrainedTokenizer):
    """Through Hugging Face `tokenizers`, in either its 0.2x or its 1.x interface."""

    def _load(self, files: Mapping[str, bytes]) -> None:
        library = import_extra("tokenizers", "hf", "A tokenizer.json")
        self._layout = layout = json.loads(files[JSON_FILE])
        try:
            backend = library.Tokenizer.from_str(json.dumps(plain_layout(layout)))
            if hasattr(backend, "compile"):
                self._backend = backend.compile()
                self._encode_batch = functools.partial(self._backend.encode_batch, encode_special_tokens=True)
            else:
                backend.encode_special_tokens = True
                self._backend, self._encode_batch = backend, backend.encode_batch_fast
        except Exception as error:  # before 1.0 the library raises nothing more specific
            raise ValueError(str(error)) from error
        # As Python objects, Qwen's vocabulary and merges take 40 MiB.
        layout["model"] = {key: value for key, value in layout["model"].items() if key not in ("vocab", "merges")}
        self._vocabulary: dict[str, int] = self._backend.get_vocab()
        self.vocab_size = max(self._vocabulary.values()) + 1
        self._added = {token["content"]: token["special"] for token in layout.get("added_tokens") or ()}
        self.special_tokens = {token: self._vocabulary[token] for token, special in self._added.items() if special}

    @property
    def added_entries(self) -> list[dict[str, Any]]:
        """transformers lets tokenizer_config.json override tokenizer.json."""
        return [*(self._layout.get("added_tokens") or ()), *super().added_entries]

    @property
    def bos_id(self) -> int | None:
        for step in steps_of(self._layout.get("post_processor")):
            if step["type"] == "TemplateProcessing":
                text_at = next((at for at, item in enumerate(step["single"]) if "Sequence" in item), 0)
                names = [item["SpecialToken"]["id"] for item in step["single"][:text_at]]
                ids = [token for name in names for token in step["special_tokens"][name]["ids"]]
                if len(ids) > 1:
                    raise InputError(
                        "The tokenizer puts several tokens before every text (post_processor), which is not "
                        "supported. Leave one there."
                    )
                return ids[0] if ids else None
        return None

    @property
    def _spacing(self) -> str | None:
        steps = steps_of(self._layout.get("pre_tokenizer"))
        return self.llama_spacing or next(("first" for step in steps if step.get("prepend_scheme") == "first"), None)

    @property
    def _marks_spaces(self) -> bool:
        return bool(self._layout["model"].get("byte_fallback"))

    def _encode_plain(self, texts: list[str]) -> list[np.ndarray]:
        found = self._encode_batch(texts, add_special_tokens=False)
        # 1.x hands over its ids without making a Python int of each.
        has_arrays = bool(found) and hasattr(found[0], "ids_dlpack")
        encoded = [np.asarray(np.from_dlpack(each.ids_dlpack) if has_arrays else each.ids, np.int32) for each in found]
        if encoded and self._is_reserved[np.concatenate(encoded)].any():
            return [self._as_text(ids) if self._is_reserved[ids].any() else ids for ids in encoded]
        return encoded

    @functools.cached_property
    def _is_reserved(self) -> np.ndarray:
        model = self._layout["model"]
        unknown = model.get("unk_id", self._vocabulary.get(model.get("unk_token")))
        reserved = np.zeros(self.vocab_size, bool)
        reserved[[token for token in self.special_tokens.values() if token != unknown]] = True
        return reserved

    def _as_text(self, ids: np.ndarray) -> np.ndarray:
        """Spell special tokens out again. Unigram and word models match them even when that is switched off."""
        spelled = []
        for token in ids.tolist():
            if not self._is_reserved[token]:
                spelled.append(token)
                continue
            for character in self._backend.id_to_token(token):
                own = self._vocabulary.get(character)
                spelled += self._encode_batch([character], add_special_tokens=False)[0].ids if own is None else [own]
        return np.array(spelled, np.int32)

    def _spell_tokens(self) -> list[bytes]:
        model = self._layout["model"]
        is_byte_level = '"ByteLevel"' in json.dumps([self._layout.get("decoder"), self._layout.get("pre_tokenizer")])
        inner, last = model.get("continuing_subword_prefix"), model.get("end_of_word_suffix")
        alphabet = byte_alphabet()

        def spell(token: str) -> bytes:
            if token in self._added:
                return b"" if self._added[token] else token.encode()
            if model.get("byte_fallback") and (match := _BYTE_PIECE.fullmatch(token)):
                return bytes.fromhex(match[1])
            if inner:
                token = token[len(inner) :] if token.startswith(inner) else f" {token}"
            if last and token.endswith(last):
                token = f"{token[: -len(last)]} "
            if is_byte_level:
                return b"".join(alphabet.get(character) or character.encode() for character in token)
            return token.replace(SPACE_MARK, " ").encode()

        spellings = [b""] * self.vocab_size
        for token, index in self._vocabulary.items():
            spellings[index] = spell(token)
        return spellings

    def _decode(self, ids: list[int]) -> str:
        return self._backend.decode(ids, skip_special_tokens=True)


def default_template(settings: Mapping[str, Any]) -> str | None:
    """Of a tokenizer_config.json, which may list several."""
    if isinstance(template := settings.get("chat_template"), list):
        return next((entry["template"] for entry in template if entry["name"] == "default"), None)
    return template


def pretrained_from_files(files: Mapping[str, bytes], eos_token: str | None) -> PretrainedTokenizer:
    return (JsonTokenizer if JSON_FILE in files else SentencePieceTokenizer)(files, eos_token)


def plain_layout(layout: dict[str, Any]) -> dict[str, Any]:
    """The content of a tokenizer.json without the stages that drop text, add tokens or make the ids random."""
    model = layout["model"] | {"dropout": None} if layout["model"].get("dropout") else layout["model"]
    return layout | {"truncation": None, "padding": None, "post_processor": None, "model": model}


def steps_of(stage: dict[str, Any] | None) -> list[dict[str, Any]]:
    """A stage of a tokenizer.json as a flat list, whether it is absent, single or a Sequence."""
    if stage is None or stage["type"] != "Sequence":
        return [stage] if stage else []
    inner = next(value for value in stage.values() if isinstance(value, list))
    return [step for part in inner for step in steps_of(part)]


def byte_alphabet() -> dict[str, bytes]:
    """GPT-2's stand-ins for bytes: a visible one is itself, and the others follow U+0100 in order."""
    visible = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [value for value in range(256) if value not in visible]
    points = [*visible, *range(0x100, 0x100 + len(others))]
    return {chr(point): bytes([value]) for point, value in zip(points, visible + others, strict=True)}
