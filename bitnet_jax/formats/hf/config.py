"""transformers' config.json, in and out."""

import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

from bitnet_jax.config import ModelConfig, RopeScaling
from bitnet_jax.config.fields import convert
from bitnet_jax.config.rope import ROPE_TYPES
from bitnet_jax.errors import InputError
from bitnet_jax.formats.names import ARCHITECTURES, architecture_of, describe_unknown
from bitnet_jax.formats.tensor_files import checked_size, model_config, unsupported

log = logging.getLogger(__name__)

_KEYS = {
    "width": "hidden_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "ffn": "intermediate_size",
    "context": "max_position_embeddings",
    "activation": "hidden_act",
    "tie_head": "tie_word_embeddings",
    "rope_base": "rope_theta",
    "norm_eps": "rms_norm_eps",
    "head_dim": "head_dim",
    "rope_scaling": "rope_scaling",
}
# What transformers assumes for a key that is left out. The model's main sizes must be stated.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "bitnet": {"hidden_act": "relu2", "rms_norm_eps": 1e-5, "rope_theta": 500_000.0, "num_key_value_heads": 5},
    "llama": {"hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 10_000.0, "num_key_value_heads": None},
    "qwen3": {
        **{"hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 10_000.0, "num_key_value_heads": 32},
        **{"head_dim": 128, "max_position_embeddings": 32_768},
    },
}
_NEUTRAL_ROPE = (("partial_rotary_factor", 1), ("truncate", True), ("finetuned", True), ("finetuned", False))
_MUST_BE_OFF = ("attention_bias", "mlp_bias", "rope_interleaved", "use_sliding_window", "is_encoder_decoder")
_ALSO_READ = """model_type architectures auto_map vocab_size quantization_config attention_dropout rope_parameters
    original_max_position_embeddings sliding_window layer_types max_window_layers"""
_WITHOUT_EFFECT = """_name_or_path _attn_implementation_autoset transformers_version transformers.js_config dtype
    torch_dtype use_cache initializer_range pretraining_tp is_llama_config is_bitnet_config bos_token_id eos_token_id
    pad_token_id"""


class Described(NamedTuple):
    """The model that a config.json describes. Its repr is hashed into the keys of layer stores, so keep the names."""

    config: ModelConfig
    vocab_size: int
    scale: str | None
    """What `weight_scale` does to packed codes: "multiplies" or "divides". None where the weights are floats."""


def read_config(content: Mapping[str, Any], origin: str, tensor_count: int) -> Described:
    check_architecture(content, origin)
    kind = content["model_type"]
    values: dict[str, Any] = {"max_position_embeddings": 2048, "tie_word_embeddings": False, "head_dim": None}
    values |= {**_DEFAULTS[kind], **content}
    values |= _rope(values, origin)
    values["hidden_act"] = "silu" if values["hidden_act"] == "swish" else values["hidden_act"]
    if values["hidden_act"] not in ("silu", "relu2"):
        raise unsupported(origin, f"hidden_act={values['hidden_act']}")
    weights, scale = _quantization(values.get("quantization_config"), origin)
    is_1bitllm = _is_1bitllm(content)
    block = ARCHITECTURES["bitnet" if is_1bitllm else kind].settings
    config = model_config(origin, values, _KEYS, tensor_count, weights="ternary" if is_1bitllm else weights, **block)
    neutral = {"partial_rotary_factor": 1, "layer_types": ["full_attention"] * config.layers}
    neutral |= {"weight_bits": 1, "input_bits": 8} if is_1bitllm else {}
    # Qwen3 may state a window, and has it only with use_sliding_window.
    neutral |= dict.fromkeys((*_MUST_BE_OFF, *["sliding_window"] * (kind != "qwen3")), False)
    for key, expected in neutral.items():
        if values.get(key) not in (None, expected):
            raise unsupported(origin, f"{key}={values[key]}")
    if values.get("attention_dropout"):
        log.warning("%s sets attention_dropout, which only training uses. Here that is model.dropout.", origin)
    known = {*_KEYS.values(), *neutral, *f"{_ALSO_READ} {_WITHOUT_EFFECT}".split()}
    if unknown := sorted(set(content) - known):
        log.warning("%s has keys that a %s model has no use for: %s.", origin, kind, ", ".join(unknown))
    vocab_size = convert(values.get("vocab_size"), int, f"{origin}: vocab_size")
    return Described(config, checked_size(origin, "vocab_size", vocab_size), scale)


def check_architecture(content: Mapping[str, Any], origin: str) -> None:
    """Needs no weights, so it can precede their download."""
    kind = content.get("model_type")
    if not isinstance(kind, str) or kind not in ARCHITECTURES:
        raise unsupported(origin, f"model_type={describe_unknown(kind or content.get('architectures'))}")
    is_1bitllm = _is_1bitllm(content)
    if not is_1bitllm and content.get("architectures") not in (None, [ARCHITECTURES[kind].hf_class]):
        raise unsupported(origin, f"architectures={content['architectures']}")
    # Microsoft's release names code of its own for what transformers has since built in.
    if kind != "bitnet" and not is_1bitllm and content.get("auto_map"):
        raise unsupported(origin, "code of its own (auto_map)")
    _rope(content, origin)
    _quantization(content.get("quantization_config"), origin)


def _is_1bitllm(content: Mapping[str, Any]) -> bool:
    """1bitLLM's code is BitNet with SiLU and latent weights, under Llama's model_type and with Llama's defaults."""
    return content["model_type"] == "llama" and content.get("architectures") == ["BitnetForCausalLM"]


def _rope(values: Mapping[str, Any], origin: str) -> dict[str, Any]:
    """`rope_theta`, and our `rope_scaling`. transformers 5 keeps both in `rope_parameters`, and prefers the old key."""
    key = "rope_scaling" if values.get("rope_scaling") else "rope_parameters"
    section = {name: value for name, value in _section(values.get(key), key, origin).items() if value is not None}
    base, kind = section.pop("rope_theta", values.get("rope_theta")), section.pop("type", "default")
    kind, usable = section.pop("rope_type", kind), RopeScaling.__annotations__
    if kind not in ("default", *ROPE_TYPES):
        raise unsupported(origin, f"{key} of the type {kind}")
    section = {name: value for name, value in section.items() if (name, value) not in _NEUTRAL_ROPE}
    for name, value in section.items():
        if kind == "default" or name not in usable:
            raise unsupported(origin, f"{key}.{name}={value}")
    if kind in ("llama3", "yarn"):
        original = "original_max_position_embeddings"
        section[original] = values.get(original) or section.get(original, values.get("max_position_embeddings"))
    return {"rope_theta": base, "rope_scaling": None if kind == "default" else {"rope_type": kind, **section}}


def _quantization(section: Any, origin: str) -> tuple[str, str | None]:
    if section is None:
        return "float", None
    settings = _section(section, "quantization_config", origin)
    allowed: dict[str, tuple[Any, ...]] = {
        "quant_method": ("bitnet",),
        "linear_class": ("bitlinear", "autobitlinear"),
        "quantization_mode": ("offline", "online"),
        "use_rms_norm": (False, None),
    }
    # Only projections are ever converted here, so it may name the head and the embedding.
    if isinstance(kept := settings.get("modules_to_not_convert") or [], list):
        is_usual = all(str(name).removeprefix("model.") in ("lm_head", "embed_tokens") for name in kept)
        allowed["modules_to_not_convert"] = (None, kept) * is_usual
    for key, value in {"quant_method": None, **settings}.items():
        if key != "rms_norm_eps" and value not in allowed.get(key, ()):
            raise unsupported(origin, f"quantization_config.{key}={value}")
    if settings.get("linear_class", "bitlinear") == "bitlinear":
        return "ternary", "divides"
    return "ternary", None if settings.get("quantization_mode") == "online" else "multiplies"


def _section(section: Any, key: str, origin: str) -> dict[str, Any]:
    if not isinstance(section, dict | None):
        raise InputError(f"{origin}: {key} must hold keys and values, not {section!r}. Correct it.")
    return section or {}


def fits_bitlinear(config: ModelConfig) -> bool:
    """transformers' layer has one scale for each matrix, rounds its activations, and replaces every projection."""
    has_more = config.per_channel or config.scale_group or config.float_layers or config.float_projections
    return config.weights == "ternary" and config.activation_bits is not None and not has_more


def write_config(config: ModelConfig, vocab_size: int, packed: bool) -> dict[str, Any]:
    """Every size is written out, because transformers' defaults describe other models."""
    kind, ours = architecture_of(config), config.resolved
    ours["rope_scaling"] = config.rope_scaling and config.rope_scaling.settings
    mode = "offline" if packed else "online"
    quantization = {"quant_method": "bitnet", "linear_class": "autobitlinear", "quantization_mode": mode}
    return {
        "model_type": kind,
        "architectures": [ARCHITECTURES[kind].hf_class],
        "vocab_size": vocab_size,
        **{key: ours[name] for name, key in _KEYS.items() if ours[name] is not None},
        "dtype": "float32",
        "torch_dtype": "float32",
        **({"quantization_config": quantization} if fits_bitlinear(config) else {}),
    }
