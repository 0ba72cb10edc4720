"""RoPE scaling in GGUF. Linear scaling and YaRN are keys, and Llama 3's is a tensor with each wave's slowdown."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from bitnet_jax.config import ModelConfig, RopeScaling
from bitnet_jax.config.fields import build
from bitnet_jax.config.rope import check_rope_scaling
from bitnet_jax.errors import InputError
from bitnet_jax.formats.architectures import architecture_name, gguf_architecture_of
from bitnet_jax.formats.tensor_files import damaged, unsupported

SLOWDOWNS_TENSOR = "rope_freqs.weight"
SCALING_KEYS = {
    "rope_type": "rope.scaling.type",
    "factor": "rope.scaling.factor",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
}
_SETTINGS_KEY = "bitnet_jax.rope_scaling"


def beyond_gguf(config: ModelConfig) -> list[str]:
    if not (scaling := config.rope_scaling):
        return []
    if scaling.rope_type == "llama3" and architecture_name(config) != "llama":
        return ["llama.cpp has llama3 scaling only without sub-norms and model.qk_norm. Use yarn, or export as hf."]
    usual = RopeScaling(scaling.rope_type, scaling.factor, scaling.original_max_position_embeddings)
    if scaling.rope_type == "yarn" and scaling != usual:
        return ["GGUF has no place for YaRN's beta_fast, beta_slow and attention_factor. Export as hf."]
    return []


def scaling_metadata(config: ModelConfig) -> dict[str, Any]:
    if not (scaling := config.rope_scaling):
        return {}
    if scaling.rope_type == "llama3":
        return {_SETTINGS_KEY: json.dumps(scaling.settings)}
    ours = scaling.settings | {"factor": float(scaling.factor)}
    return {f"{gguf_architecture_of(config)}.{key}": ours[name] for name, key in SCALING_KEYS.items() if name in ours}


def scaling_tensors(config: ModelConfig) -> dict[str, np.ndarray]:
    if not (scaling := config.rope_scaling) or scaling.rope_type != "llama3":
        return {}
    return {SLOWDOWNS_TENSOR: np.array(scaling.slowdowns(config.head_size, config.rope_base), "<f4")}


def scaling_from_keys(keys: Mapping[str, Any], config: ModelConfig, origin: str) -> RopeScaling | None:
    """`keys` lack the architecture's prefix. What they leave out is taken as llama.cpp takes it."""
    defaults = {"rope_type": "linear", "factor": 0, "original_max_position_embeddings": config.context}
    settings = {name: keys.get(key, defaults[name]) for name, key in SCALING_KEYS.items()}
    kind = str(settings["rope_type"])
    if kind not in ("none", "linear", "yarn"):
        raise unsupported(origin, f"{SCALING_KEYS['rope_type']}={kind}")
    if kind == "none" or (kind == "linear" and np.isscalar(settings["factor"]) and settings["factor"] in (0, 1)):
        return None
    if kind == "linear":
        del settings["original_max_position_embeddings"]
    return _checked(settings, origin)


def scaling_from_tensor(
    slowdowns: np.ndarray, metadata: Mapping[str, Any], config: ModelConfig, origin: str
) -> RopeScaling:
    """The settings that give these slowdowns. Another program's file doesn't state them."""

    def candidates() -> Iterator[RopeScaling]:
        if _SETTINGS_KEY in metadata:
            try:
                yield _checked(dict(json.loads(metadata[_SETTINGS_KEY])), origin)
            except (ValueError, TypeError) as error:
                raise damaged(origin, f"{_SETTINGS_KEY} is unreadable") from error
        factor = max(1.0, float(f"{slowdowns.max():.6g}"))
        yield from (RopeScaling("llama3", factor, 2**power) for power in range(1, 31))

    if len(slowdowns) != config.head_size // 2:
        raise damaged(origin, f"{SLOWDOWNS_TENSOR} doesn't fit heads of {config.head_size:,} values")
    for scaling in candidates():
        if np.allclose(slowdowns, scaling.slowdowns(config.head_size, config.rope_base), rtol=1e-4, atol=0):
            return scaling
    raise unsupported(origin, f"a {SLOWDOWNS_TENSOR} that isn't Llama 3's scaling")


def _checked(settings: Mapping[str, Any], origin: str) -> RopeScaling:
    try:
        check_rope_scaling(scaling := build(RopeScaling, settings))
    except InputError as error:
        raise InputError(f"{origin} has invalid RoPE scaling: {error}") from error
    return scaling
