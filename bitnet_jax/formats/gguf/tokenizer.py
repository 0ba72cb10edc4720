"""A tokenizer as llama.cpp's `tokenizer.*` keys, and back."""

import json
import logging
import re
from collections.abc import Mapping
from typing import Any

from gguf import TokenType

from bitnet_jax.data.chat_templates import BUILT_IN
from bitnet_jax.data.rendering.conventions import Conventions
from bitnet_jax.data.rendering.probing import ANSWER, QUESTION
from bitnet_jax.data.rendering.renderer import Renderer
from bitnet_jax.data.tokenizer_loading import tokenizer_from_files
from bitnet_jax.data.tokenizers.base import DESCRIPTION_FILE, END_OF_TEXT, FORMAT_VERSION, Tokenizer
from bitnet_jax.data.tokenizers.bpe import MODEL_FILE, SPACE_MARK
from bitnet_jax.data.tokenizers.pretrained import JSON_FILE, steps_of
from bitnet_jax.errors import InputError
from bitnet_jax.formats import sampling, vocabulary
from bitnet_jax.formats.tensor_files import damaged, unsupported
from bitnet_jax.formats.vocabulary import BYTE_LEVEL, MARK_SPACES, PREPEND_MARK, Json, Pieces

log = logging.getLogger(__name__)

PREFIX = "tokenizer.ggml."
TEMPLATE_KEY = "tokenizer.chat_template"
_TOOLS_TEMPLATE_KEY = f"{TEMPLATE_KEY}.tool_use"
"""llama.cpp takes this template for a request that has tools."""
# Ollama runs no Jinja. It recognizes a template only within 100 characters of one that it knows, as this one is.
_CHATML_WITHOUT_TOOLS = (
    "{% for message in messages %}{{ '<|im_start|>' + message.role + '\\n' + (message.content or '')"
    " + '<|im_end|>\\n' }}{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)

_UNSTRIPPED, _STRIPPED = "{%- set unstripped %}\n", "{{ '' }}{% endset %}{{ unstripped"

_GPT2_WORDS = BYTE_LEVEL | {"use_regex": True}
_LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|"
    r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LLAMA3_BOS = "<|begin_of_text|>"
_LLAMA3_WORDS = {"type": "Split", "pattern": {"Regex": _LLAMA3_PATTERN}, "behavior": "Isolated", "invert": False}
_QWEN_PATTERN = _LLAMA3_PATTERN.replace(r"\p{N}{1,3}", r"\p{N}")
_QWEN3_5_PATTERN = _QWEN_PATTERN.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")
_FALCON_E_WORDS = [
    _LLAMA3_WORDS | {"pattern": {"Regex": r"[\p{P}$+<=>^~|`]+"}},
    _GPT2_WORDS,
    _LLAMA3_WORDS | {"pattern": {"Regex": "[0-9]"}},
]
# GGUF holds only the name of a byte-level pre-tokenizer. These are its steps, and whether whole words skip the merges.
_SPLITTERS: dict[str, tuple[list[Json], bool]] = {
    **dict.fromkeys(("gpt-2", "olmo"), ([_GPT2_WORDS], False)),
    "smollm": ([{"type": "Digits", "individual_digits": True}, _GPT2_WORDS], False),
    "falcon_e": (_FALCON_E_WORDS, False),
    "qwen2": ([_LLAMA3_WORDS | {"pattern": {"Regex": _QWEN_PATTERN}}, BYTE_LEVEL], False),
    "qwen35": ([_LLAMA3_WORDS | {"pattern": {"Regex": _QWEN3_5_PATTERN}}, BYTE_LEVEL], False),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3", "falcon3", "falcon-h1"), ([_LLAMA3_WORDS, BYTE_LEVEL], True)),
}
# llama.cpp ends a generation at these, whatever the file says of them.
_TURN_ENDS = (
    *("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|im_end|>", "<|end|>", "<|endoftext|>", "<|end_of_text|>", "<EOT>"),
    *("[EOT]", "<end_of_turn>", "<end_of_utterance>", "<｜end▁of▁sentence｜>", "<|return|>", "<|call|>", "<|flush|>"),
    "<|calls|>",
)
_ENDS_BESIDE_END = ({"<|return|>", "<|call|>"}, {"<|flush|>", "<|calls|>"})
"""With both of a pair, <|end|> only ends a thought."""
# Microsoft's file of BitNet b1.58 2B4T has its converter's placeholder, and not the template that it was tuned in.
_PLACEHOLDER_ROLE = "BITNETAssistant"
_TEMPLATE_OF_2B4T = (
    "{% for message in messages %}{{ (message.role | capitalize) + ': ' + (message.content | trim) + '<|eot_id|>' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ 'Assistant: ' }}{% endif %}"
)


def vocabulary_keys(tokenizer: Tokenizer, rows: int) -> dict[str, Any]:
    """The vocabulary's keys, without their prefix. Refuses a tokenizer that llama.cpp would run differently."""
    files = tokenizer.to_files()
    if JSON_FILE in files or tokenizer.kind == "byte":
        pieces, keys = _from_json(vocabulary.tokenizer_json(tokenizer), tokenizer.vocab_size)
    else:
        pieces = vocabulary.sentencepiece_pieces(files[MODEL_FILE]) if MODEL_FILE in files else _characters(tokenizer)
        keys = {"model": "llama", "pre": "default"}
    added, spare = (
        tokenizer.added_tokens[: tokenizer.vocab_size - len(pieces.spellings)],
        range(tokenizer.vocab_size, rows),
    )
    return keys | {
        "tokens": [*pieces.spellings, *added, *(f"[PAD{token}]" for token in spare)],
        "scores": pieces.scores + [0.0] * (len(added) + len(spare)),
        "token_type": pieces.kinds + [TokenType.CONTROL] * len(added) + [TokenType.UNUSED] * len(spare),
        "add_space_prefix": pieces.adds_space,
    }


def tokenizer_metadata(tokenizer: Tokenizer, rows: int, conventions: Conventions) -> dict[str, Any]:
    bos_id = conventions.bos_id
    named_bos = conventions.special_tokens.get(conventions.template_variables.get("bos_token", ""), tokenizer.eos_id)
    by_name = {conventions.special_tokens.get(spelling) for spelling in _TURN_ENDS}
    stop_ids = sorted(conventions.stop_ids - {tokenizer.eos_id})
    stop_ids = sorted(stop_ids, key=by_name.__contains__) if len(stop_ids) > 2 else stop_ids  # GGUF has keys for two.
    keys = vocabulary_keys(tokenizer, rows) | {
        "bos_token_id": named_bos if bos_id is None else bos_id,
        "eos_token_id": tokenizer.eos_id,
        "add_bos_token": bos_id is not None,
        "add_eos_token": False,
        **dict(zip(("eot_token_id", "eom_token_id"), stop_ids, strict=False)),
    }
    if keys["pre"] == "falcon_e":
        log.warning("llama.cpp and Ollama don't know Falcon-E's pre-tokenizer, so run this file in bitnet.cpp.")
    template = conventions.chat_template and _without_stripped_space(Renderer(tokenizer, conventions))
    return {PREFIX + key: value for key, value in keys.items()} | _template_keys(template)


def _without_stripped_space(renderer: Renderer) -> str:
    """GGUF has no place for a token's lstrip and rstrip, so the template leaves out the white space that they take."""
    template, stripping = str(renderer.conventions.chat_template), renderer.tokenizer.stripping
    messages = [QUESTION, ANSWER, QUESTION]
    text, replaced = stripping and renderer.template.probe.tried(messages, add_generation_prompt=True), dict[str, str]()
    for token, (left, right) in stripping.items() if text else ():
        pattern = r"\s*" * left + re.escape(token) + r"\s*" * right
        replaced |= dict.fromkeys({*re.findall(pattern, str(text))} - {token}, token)
    if not replaced:
        return template
    pairs = sorted(replaced.items(), key=lambda pair: (-len(pair[0]), pair))
    filters = "".join(f" | replace({old!r}, {new!r})" for old, new in pairs)
    return _UNSTRIPPED + template.removesuffix("\n") + _STRIPPED + filters + " }}"


def _template_keys(template: str | None) -> dict[str, Any]:
    if template is None or not template.endswith(BUILT_IN["chatml"]):  # A BOS token may precede it.
        return {TEMPLATE_KEY: template} if template else {}
    short = template.replace(BUILT_IN["chatml"], _CHATML_WITHOUT_TOOLS)
    return {TEMPLATE_KEY: short, _TOOLS_TEMPLATE_KEY: template, "tokenizer.chat_templates": ["tool_use"]}


def read_template(metadata: Mapping[str, Any]) -> str | None:
    template, whole = metadata.get(TEMPLATE_KEY), metadata.get(_TOOLS_TEMPLATE_KEY)
    if isinstance(template, str) and template.startswith(_UNSTRIPPED):  # Its tokenizer has the flags again.
        return template.removeprefix(_UNSTRIPPED).rpartition(_STRIPPED)[0]
    return whole if isinstance(whole, str) and _template_keys(whole)[TEMPLATE_KEY] == template else template


def _characters(tokenizer: Tokenizer) -> Pieces:
    characters = [spelling.decode() for spelling in tokenizer.token_bytes[: tokenizer.eos_id]]
    if SPACE_MARK in characters:
        raise InputError(
            "llama.cpp can't tell this char tokenizer's U+2581 from a space. Train with tokenizer.kind=bpe or byte."
        )
    spellings = [*(character.replace(" ", SPACE_MARK) for character in characters), END_OF_TEXT]
    return Pieces(spellings, [0.0] * len(spellings), [*(TokenType.NORMAL for _ in characters), TokenType.CONTROL])


def _from_json(layout: Json, size: int) -> tuple[Pieces, dict[str, Any]]:
    model = layout["model"]
    normalizers, splitters = steps_of(layout.get("normalizer")), steps_of(layout.get("pre_tokenizer"))
    if "merges" not in model or model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        raise _no_match("isn't plain BPE")
    spellings, kinds = [f"[PAD{token}]" for token in range(size)], [int(TokenType.UNUSED)] * size
    for spelling, token in model["vocab"].items():
        is_byte = model.get("byte_fallback") and re.fullmatch(r"<0x[0-9A-F]{2}>", spelling)
        spellings[token], kinds[token] = spelling, TokenType.BYTE if is_byte else TokenType.NORMAL
    for added in layout.get("added_tokens") or ():
        special = TokenType.UNKNOWN if added["content"] == model.get("unk_token") else TokenType.CONTROL
        spellings[added["id"]] = added["content"]
        kinds[added["id"]] = special if added["special"] else TokenType.USER_DEFINED
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    if model.get("byte_fallback"):
        ranks = {"".join(merge): rank for rank, merge in reversed(list(enumerate(merges)))}
        scores = [-float(ranks.get(spelling, len(merges))) for spelling in spellings]
        pieces = Pieces(spellings, scores, kinds, _adds_space(normalizers + splitters))
        return pieces, {"model": "llama", "pre": "default"}
    # Offsets don't change ids, and files from before `use_regex` existed leave it out.
    defaults = {"use_regex": True}
    steps = [defaults | step | {"trim_offsets": False} if step["type"] == "ByteLevel" else step for step in splitters]
    if steps == [BYTE_LEVEL] and not merges and not normalizers:
        steps = [_GPT2_WORDS]  # With nothing to join, any split gives the same ids.
    merges = merges or [[END_OF_TEXT, END_OF_TEXT]]  # llama.cpp needs a merge, so it gets a dummy.
    # Qwen and GPT-NeoX compose accents first, which llama.cpp leaves out. Nearly all text has them composed already.
    names = ("qwen2", "qwen35", "olmo") if normalizers == [{"type": "NFC"}] else () if normalizers else _SPLITTERS
    name = next((name for name in names if _SPLITTERS[name] == (steps, bool(model.get("ignore_merges")))), None)
    if name is None:
        raise _no_match("splits or normalizes text unlike GPT-2, GPT-NeoX, SmolLM, Llama 3 and Qwen")
    return Pieces(spellings, [0.0] * size, kinds), {"model": "gpt2", "pre": name, "merges": [*map(" ".join, merges)]}


def _adds_space(steps: list[Json]) -> bool:
    if steps in ([MARK_SPACES], [PREPEND_MARK, MARK_SPACES]):
        return len(steps) == 2
    if len(steps) == 1 and steps[0]["type"] == "Metaspace" and steps[0].get("split") is False:
        return steps[0].get("prepend_scheme") != "never"
    raise _no_match("splits or normalizes text unlike SentencePiece")


def _no_match(reason: str) -> InputError:
    return InputError(
        f"llama.cpp would get other token ids, as this tokenizer.json {reason}. "
        "Train with tokenizer.kind=bpe, or export as hf."
    )


def read_tokenizer(metadata: Mapping[str, Any], origin: str) -> tuple[Tokenizer, Conventions]:
    """The tokenizer of a file that another program wrote."""
    keys = {key.removeprefix(PREFIX): value for key, value in metadata.items() if key.startswith(PREFIX)}
    model, name = keys.get("model"), keys.get("pre", "default")
    # Microsoft's file of BitNet b1.58 2B4T has Llama 3's tokenizer, and leaves out its name.
    if name == "default" and isinstance(keys.get("tokens"), list) and _LLAMA3_BOS in keys["tokens"][128_000:128_001]:
        name = "llama-bpe"
    if model not in ("llama", "gpt2"):
        raise unsupported(origin, f"the tokenizer {PREFIX}model={model}")
    if model == "gpt2" and name not in _SPLITTERS:
        raise unsupported(origin, f"the pre-tokenizer {PREFIX}pre={name}")
    for flag in ("add_eos_token", "remove_extra_whitespaces"):
        if keys.get(flag):
            raise unsupported(origin, PREFIX + flag)
    defaults = {"bos_token_id": 1, "eos_token_id": 2, "add_space_prefix": True}
    defaults = defaults if model == "llama" else {"bos_token_id": 11, "eos_token_id": 11}  # As in llama.cpp.
    keys = defaults | {"add_bos_token": model == "llama" or _SPLITTERS[name][1]} | keys
    try:
        spellings = keys["tokens"]
        kinds = list(map(int, keys.get("token_type", [TokenType.NORMAL] * len(spellings))))
        roles = [role for role in ("bos_token", "eos_token", "eot_token", "eom_token") if f"{role}_id" in keys]
        named = {role: spellings[keys[f"{role}_id"]] for role in roles}
        ends = {*_TURN_ENDS}.intersection(spellings)
        for token in (keys["eos_token_id"], *map(spellings.index, ends)):
            kinds[token] = TokenType.CONTROL
        if model == "llama":
            scores = list(map(float, keys.get("scores", [0] * len(spellings))))
            layout = vocabulary.pieces_json(Pieces(spellings, scores, kinds, keys["add_space_prefix"]))
        else:
            steps, whole_words = _SPLITTERS[name]
            # Left as "a b", which a tokenizer.json takes too: pairs would need three times the memory.
            merges = [merge for merge in keys["merges"] if merge != f"{END_OF_TEXT} {END_OF_TEXT}"]
            layout = vocabulary.bpe_json(spellings, kinds, merges, ignore_merges=whole_words)
            layout |= {"pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}, "decoder": BYTE_LEVEL}
        bos_id = keys["bos_token_id"] if keys["add_bos_token"] else None
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise damaged(origin, f"its tokenizer is incomplete ({error})") from error
    description = {"format_version": FORMAT_VERSION, "kind": "pretrained", "eos_token": named["eos_token"]}
    files = {JSON_FILE: json.dumps(layout).encode(), DESCRIPTION_FILE: json.dumps(description).encode()}
    special = {added["content"]: added["id"] for added in layout["added_tokens"] if added["special"]}
    stop_ids = {keys[f"{role}_id"] for role in roles if role != "bos_token"}
    ends -= {"<|end|>"} if any(pair <= ends for pair in _ENDS_BESIDE_END) else set()
    stop_ids |= {special[spelling] for spelling in ends}
    if _PLACEHOLDER_ROLE in str(template := read_template(metadata)) and "<|eot_id|>" in special:
        log.warning("%s has a placeholder for a chat template. BitNet b1.58 2B4T's own is used instead.", origin)
        template = _TEMPLATE_OF_2B4T
    variables: dict[str, str] = {role: named[role] for role in ("bos_token", "eos_token") if role in named}
    options = sampling.from_gguf(metadata, origin)
    conventions = Conventions(bos_id, frozenset(stop_ids), special, template, variables, options)
    return tokenizer_from_files(files, origin), conventions
