"""The tokenizer files and the text conventions of a transformers folder, in and out."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bitnet_jax.config import TokenizerConfig
from bitnet_jax.data.rendering.conventions import TOKEN_ROLES, Conventions, conventions_of
from bitnet_jax.data.tokenizer_loading import fixed_tokenizer
from bitnet_jax.data.tokenizers.base import Tokenizer
from bitnet_jax.data.tokenizers.bpe import MODEL_FILE
from bitnet_jax.data.tokenizers.pretrained import (
    CONFIG_FILE,
    JSON_FILE,
    SPECIAL_TOKENS_FILE,
    TEMPLATE_FILE,
    PretrainedTokenizer,
)
from bitnet_jax.errors import InputError
from bitnet_jax.formats import sampling
from bitnet_jax.formats.tensor_files import json_bytes, read_json, unsupported
from bitnet_jax.formats.vocabulary import tokenizer_json
from bitnet_jax.weights.stored import StoredModel

GENERATION_FILE = "generation_config.json"
TEXT_FILES = (JSON_FILE, CONFIG_FILE, SPECIAL_TOKENS_FILE, TEMPLATE_FILE, GENERATION_FILE)


def read_tokenizer(folder: Path, config: Mapping[str, Any], origin: str) -> tuple[Tokenizer, Conventions]:
    path = next((folder / name for name in (JSON_FILE, MODEL_FILE) if (folder / name).is_file()), None)
    if path is None:
        raise InputError(f"{origin} has no {JSON_FILE} or {MODEL_FILE}. Save the model's tokenizer beside its weights.")
    tokenizer = fixed_tokenizer(TokenizerConfig("pretrained", path=str(path)))
    assert isinstance(tokenizer, PretrainedTokenizer)
    for token, added in (tokenizer.settings.get("added_tokens_decoder") or {}).items():
        # Only a chat template could call for a special token, such as 1bitLLM's for padding or Qwen3.5's for audio.
        is_special = isinstance(added, dict) and added.get("special")
        is_unused = is_special and str(added.get("content")) not in (tokenizer.chat_template or "")
        if token.isdecimal() and int(token) >= tokenizer.vocab_size and not is_unused:
            raise unsupported(origin, f"added tokens that its {path.name} lacks (added_tokens_decoder)")
    generation = read_json(folder / GENERATION_FILE) if (folder / GENERATION_FILE).is_file() else {}
    ends = [source.get("eos_token_id") for source in (config, generation)]
    stop_ids = [token for end in ends if end is not None for token in (end if isinstance(end, list) else [end])]
    if not all(isinstance(token, int) for token in stop_ids):
        raise InputError(f"{origin}: eos_token_id must be a whole number or a list of them, not {ends}. Correct it.")
    try:
        conventions = dataclasses.replace(conventions_of(tokenizer), stop_ids=frozenset(stop_ids))
    except InputError as error:
        raise InputError(f"{origin}: {error}") from error
    defaults = sampling.from_generation_config(generation, f"{origin}/{GENERATION_FILE}")
    conventions = dataclasses.replace(conventions, sampling=defaults)
    # A SentencePiece model whose settings name no BOS token still gets that of the model's config.
    if conventions.bos_id is None and path.name == MODEL_FILE and tokenizer.settings.get("add_bos_token", True):
        conventions = dataclasses.replace(conventions, bos_id=config.get("bos_token_id"))
    return tokenizer, conventions


def token_ids(model: StoredModel) -> dict[str, Any]:
    """For config.json and generation_config.json. With no prompt, transformers starts from the BOS id."""
    eos_id, bos_id = model.tokenizer.eos_id, model.conventions.bos_id
    others = sorted(model.conventions.stop_ids - {eos_id})
    return {
        "bos_token_id": eos_id if bos_id is None else bos_id,
        "eos_token_id": [eos_id, *others] if others else eos_id,
    }


def tokenizer_files(model: StoredModel) -> dict[str, bytes]:
    conventions, layout = model.conventions, tokenizer_json(model.tokenizer)
    spellings = {added["id"]: added["content"] for added in layout["added_tokens"]}
    end = spellings[model.tokenizer.eos_id]
    roles = {role: text for role, text in conventions.template_variables.items() if role in TOKEN_ROLES}
    if conventions.bos_id is not None:
        vocabulary = layout["model"]["vocab"]
        bos = spellings.get(conventions.bos_id) or next(
            key for key in vocabulary if vocabulary[key] == conventions.bos_id
        )
        roles["bos_token"], layout["post_processor"] = bos, _prepending(bos, conventions.bos_id)
    settings = {
        # Any other class may rebuild the tokenizer its own way.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "pad_token": end,
        **roles,
        "eos_token": end,
        "model_max_length": model.config.context,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }
    generation = token_ids(model) | {"pad_token_id": model.tokenizer.eos_id}
    generation |= sampling.to_generation_config(conventions.sampling)
    files = {JSON_FILE: json_bytes(layout), CONFIG_FILE: json_bytes(settings), GENERATION_FILE: json_bytes(generation)}
    return files | ({TEMPLATE_FILE: conventions.chat_template.encode()} if conventions.chat_template else {})


def _prepending(bos: str, bos_id: int) -> dict[str, Any]:
    def text(name: str, type_id: int) -> list[dict[str, Any]]:
        return [{"SpecialToken": {"id": bos, "type_id": type_id}}, {"Sequence": {"id": name, "type_id": type_id}}]

    return {
        "type": "TemplateProcessing",
        "single": text("A", 0),
        "pair": text("A", 0) + text("B", 1),
        "special_tokens": {bos: {"id": bos, "ids": [bos_id], "tokens": [bos]}},
    }
