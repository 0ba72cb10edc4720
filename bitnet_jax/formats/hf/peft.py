"""LoRA adapters in PEFT's layout, in and out."""

import dataclasses
import math
from pathlib import Path
from typing import Any

import numpy as np

from bitnet_jax.backends.tensors import layers_with, projection_shapes
from bitnet_jax.config import LoraConfig, ModelConfig, TokenizerConfig
from bitnet_jax.config.fields import build
from bitnet_jax.data.chat_templates import load_template
from bitnet_jax.data.tokenizer_loading import fixed_tokenizer
from bitnet_jax.data.tokenizers.pretrained import CONFIG_FILE, JSON_FILE, TEMPLATE_FILE, default_template
from bitnet_jax.errors import InputError
from bitnet_jax.formats.checksums import EXPORT_FILE, check_export, write_export_file
from bitnet_jax.formats.details import describe, read_details
from bitnet_jax.formats.hf.safetensors import read_safetensors, write_safetensors
from bitnet_jax.formats.hf.tokenizer import GENERATION_FILE
from bitnet_jax.formats.names import hf_name
from bitnet_jax.formats.sampling import from_generation_config
from bitnet_jax.formats.tensor_files import TypeAndShape, check_inventory, damaged, json_bytes, read_json, unsupported
from bitnet_jax.lora.adapters import as_pairs, as_params
from bitnet_jax.weights.stored import Adapters, BaseIdentity, StoredModel

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"

# Anything else that is set would change what the adapters compute. Which layers are adapted shows in the tensors.
_UNDERSTOOD = """peft_type task_type r lora_alpha use_rslora base_model_name_or_path target_modules exclude_modules
    layers_to_transform layers_pattern
    lora_dropout inference_mode peft_version revision auto_mapping megatron_core qalora_group_size"""
_NEUTRAL = {"bias": ("none",), "init_lora_weights": (True, "gaussian")}


def write_peft(model: StoredModel, folder: Path) -> None:
    adapters = model.adapters
    assert adapters and adapters.lora.rank and adapters.base
    tensors = {
        _tensor_name(layer, name, side): np.asarray(matrix.T, "<f4")
        for name, pair in as_pairs(adapters.params).items()
        for side, stacked in zip("AB", pair, strict=True)
        for layer, matrix in zip(layers_with(model.config, name), stacked, strict=True)
    }
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": adapters.base.origin,
        "r": adapters.lora.rank,
        "lora_alpha": adapters.lora.scale * adapters.lora.rank,
        "target_modules": [
            hf_name(0, name).split(".", 4)[-1].removesuffix(".weight") for name in adapters.lora.targets
        ],
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": True,
    }
    folder.mkdir(parents=True)
    (folder / ADAPTER_CONFIG).write_bytes(json_bytes(config))
    layouts = {name: TypeAndShape("F32", array.shape) for name, array in tensors.items()}
    write_safetensors(folder / ADAPTER_WEIGHTS, layouts, tensors.items())
    reach = {"context": model.config.context, "window": model.config.window}
    base = {"stamp": adapters.base.stamp, "fingerprints": adapters.base.fingerprints}
    files = [ADAPTER_CONFIG, ADAPTER_WEIGHTS]
    if template := model.conventions.chat_template:
        (folder / TEMPLATE_FILE).write_bytes(template.encode())
        files.append(TEMPLATE_FILE)
    write_export_file(folder, describe(model) | {"base": base, "reach": reach}, files)


def read_base_identity(folder: Path) -> BaseIdentity:
    """It has no fingerprints if PEFT itself wrote the folder."""
    origin = str(read_json(folder / ADAPTER_CONFIG).get("base_model_name_or_path") or "")
    if not (folder / EXPORT_FILE).exists():
        return BaseIdentity(origin, None, [])
    try:
        return BaseIdentity(origin, **read_json(folder / EXPORT_FILE)["base"])
    except (KeyError, TypeError) as error:
        raise damaged(folder / EXPORT_FILE, "it doesn't describe the base") from error


def with_peft_adapters(base: StoredModel, folder: Path, identity: BaseIdentity) -> StoredModel:
    if not (folder / ADAPTER_WEIGHTS).exists():
        raise InputError(f"{folder} has no {ADAPTER_WEIGHTS}. Pickled weights are never loaded: save it again in PEFT.")
    tensors = read_safetensors(folder / ADAPTER_WEIGHTS)
    if base.config.rotation:
        raise unsupported(folder, "a base with model.rotation")
    shapes = {name: shape for name, shape in projection_shapes(base.config).items() if len(shape) == 2}
    places = [(layer, name) for name in shapes for layer in layers_with(base.config, name)]
    adapted = [place for place in places if _tensor_name(*place, "A") in tensors] or places[:1]
    targets = [name for name in shapes if any(name == own for _, own in adapted)]
    lora = _read_lora(folder / ADAPTER_CONFIG, targets)
    rank = lora.rank or 0

    def shape(name: str, side: str) -> tuple[int, int]:
        return (rank, shapes[name][0]) if side == "A" else (shapes[name][1], rank)

    expected = {_tensor_name(layer, name, side): shape(name, side) for layer, name in adapted for side in "AB"}
    check_inventory(str(folder), tensors, expected)
    check_export(folder, ADAPTER_WEIGHTS)

    def stacked(name: str, side: str) -> np.ndarray:
        """A layer that PEFT left alone gets adapters that change nothing, and that can still learn."""
        found = (tensors.get(_tensor_name(layer, name, side)) for layer in layers_with(base.config, name))
        unused = np.random.default_rng(0).normal(0, shapes[name][0] ** -0.5, shape(name, side)) * (side == "A")
        return np.stack([(each.floats() if each else unused.astype(np.float32)).T for each in found])

    params = as_params({name: (stacked(name, "A"), stacked(name, "B")) for name in targets})
    model = dataclasses.replace(base, origin=str(folder), adapters=Adapters(lora, params, identity), checkpoint=None)
    if not (folder / EXPORT_FILE).exists():
        return _with_own_text_files(model, folder)
    content = read_json(folder / EXPORT_FILE)
    details, reach = read_details(content, str(folder)), build(ModelConfig, content.get("reach") or {})
    config = dataclasses.replace(
        model.config, document_mask=details.document_mask, context=reach.context, window=reach.window
    )
    model = dataclasses.replace(model, conventions=details.conventions)
    return dataclasses.replace(model, config=config, reading=details.reading, source_context=base.longest_context)


def _with_own_text_files(model: StoredModel, folder: Path) -> StoredModel:
    """Trainers save the tokenizer beside the adapters, with the template and the end token that they tuned with."""
    conventions = model.conventions
    settings, generation = (
        read_json(folder / name) if (folder / name).is_file() else {} for name in (CONFIG_FILE, GENERATION_FILE)
    )
    if (folder / JSON_FILE).is_file():
        own = fixed_tokenizer(TokenizerConfig("pretrained", path=str(folder / JSON_FILE)))
        if own and own.token_bytes[: model.tokenizer.vocab_size] != model.tokenizer.token_bytes[: own.vocab_size]:
            raise InputError(f"{folder} has another tokenizer than its base. Name the right base with --base.")
        if own and (
            added := own.special_tokens.keys()
            - conventions.special_tokens.keys()
            - model.tokenizer.special_tokens.keys()
        ):
            raise unsupported(folder, f"tokens that its base lacks ({', '.join(sorted(added)[:5])})")
    template = (
        load_template(str(folder / TEMPLATE_FILE)) if (folder / TEMPLATE_FILE).is_file() else default_template(settings)
    )
    special, ends = model.tokenizer.special_tokens | dict(conventions.special_tokens), generation.get("eos_token_id")
    stop_ids = {token for token in (ends if isinstance(ends, list) else [ends]) if isinstance(token, int)}
    variables = dict(conventions.template_variables)
    if end := settings.get("eos_token"):
        variables["eos_token"] = end = end["content"] if isinstance(end, dict) else end
        if end not in special:
            raise unsupported(folder, f"an end token that its base lacks ({end})")
        stop_ids.add(special[end])
    conventions = dataclasses.replace(
        conventions,
        chat_template=template or conventions.chat_template,
        stop_ids=conventions.stop_ids | stop_ids,
        template_variables=variables,
        sampling=from_generation_config(generation, f"{folder}/{GENERATION_FILE}") or conventions.sampling,
    )
    return dataclasses.replace(model, conventions=conventions)


def _read_lora(path: Path, targets: list[str]) -> LoraConfig:
    content: dict[str, Any] = read_json(path)
    if content.get("peft_type") != "LORA":
        raise unsupported(path, f"the method {content.get('peft_type')} (LORA loads)")
    for key, value in content.items():
        if value and key not in _UNDERSTOOD.split() and value not in _NEUTRAL.get(key, ()):
            raise unsupported(path, f"{key}={value}")
    try:
        settings = {"rank": content.get("r") or 8, "alpha": content.get("lora_alpha", 8), "targets": targets}
        lora = build(LoraConfig, settings)
    except InputError as error:
        raise InputError(f"{path} has an invalid r or lora_alpha: {error} Correct it.") from error
    assert lora.alpha and lora.rank
    return dataclasses.replace(lora, alpha=lora.alpha * math.sqrt(lora.rank)) if content.get("use_rslora") else lora


def _tensor_name(layer: int, name: str, side: str) -> str:
    return "base_model.model." + hf_name(layer, name, f"lora_{side}.weight")
