"""transformers' config.json, in and out."""

import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

from bitnet_jax.config import ModelConfig, RopeScaling
from bitnet_jax.config.fields import convert
from bitnet_jax.config.rope import ROPE_TYPES
from bitnet_jax.errors import InputError
from bitnet_jax.formats.architectures import ARCHITECTURES, Architecture, architecture_of, describe_unknown
from bitnet_jax.formats.tensor_files import checked_size, layer_types_by_interval, model_config, unsupported

log = logging.getLogger(__name__)

_IMAGE_ROPE = ("mrope_section", "mrope_interleaved")
"""Text has the same position in each of an image's axes, so these change nothing for it."""
_NEUTRAL_ROPE = (("truncate", True), ("finetuned", True), ("finetuned", False))
_MUST_BE_OFF = ("attention_bias", "mlp_bias", "rope_interleaved", "use_sliding_window", "is_encoder_decoder")
_ALSO_READ = """model_type architectures auto_map vocab_size quantization_config attention_dropout rope_parameters
    original_max_position_embeddings sliding_window layer_types max_window_layers full_attention_interval
    num_local_experts"""
_WITHOUT_EFFECT = """_name_or_path _attn_implementation_autoset transformers_version transformers.js_config dtype
    torch_dtype use_cache initializer_range pretraining_tp is_llama_config is_bitnet_config bos_token_id eos_token_id
    pad_token_id intermediate_size output_router_logits router_aux_loss_coef mamba_ssm_dtype mtp_num_hidden_layers
    mtp_use_dedicated_embeddings"""


class Described(NamedTuple):
    """The model that a config.json describes. Its repr is hashed into the keys of layer stores, so keep the names."""

    config: ModelConfig
    vocab_size: int
    scale: str | None
    """What `weight_scale` does to packed codes: "multiplies" or "divides". None where the weights are floats."""


def read_config(content: Mapping[str, Any], origin: str, tensor_count: int) -> Described:
    architecture = check_architecture(content, origin)
    content, keys = text_config(content), architecture.keys("hf")
    values = {each.hf: each.default for each in architecture.settings.values() if each.hf and each.default is not ...}
    values |= {"num_experts": content.get("num_local_experts"), **content}
    values |= _rope(values, origin)
    if "layer_types" in keys and values.get("layer_types") is None:
        counts = {"num_hidden_layers": values.get("num_hidden_layers"), "full_attention_interval": 4}
        sizes = (checked_size(origin, key, convert(values.get(key, own), int, key)) for key, own in counts.items())
        values["layer_types"] = layer_types_by_interval(*sizes)
    values["hidden_act"] = "silu" if values["hidden_act"] == "swish" else values["hidden_act"]
    if values["hidden_act"] not in ("silu", "relu2"):
        raise unsupported(origin, f"hidden_act={values['hidden_act']}")
    weights, scale = _quantization(values.get("quantization_config"), origin)
    is_1bitllm = _is_1bitllm(content)
    fixed, weights = (ARCHITECTURES["bitnet"].fixed, "ternary") if is_1bitllm else (architecture.fixed, weights)
    config = model_config(origin, values, keys, tensor_count, weights=weights, **fixed)
    if "experts" in keys and not config.experts:
        raise InputError(f"{origin} doesn't state num_experts. Get a complete copy.")
    neutral = {"partial_rotary_factor": config.rope_fraction, "layer_types": config.resolved["layer_types"]}
    neutral |= {"attn_output_gate": config.attention_gate, "mlp_only_layers": [], "decoder_sparse_step": 1}
    neutral |= {"output_gate_type": "swish", "norm_topk_prob": config.normalize_routing}
    neutral |= {"weight_bits": 1, "input_bits": 8} if is_1bitllm else {}
    # Qwen may state a window, and has it only with use_sliding_window.
    neutral |= dict.fromkeys((*_MUST_BE_OFF, *["sliding_window"] * (not config.qk_norm)), False)
    for key, expected in neutral.items():
        if values.get(key) not in (None, expected):
            raise unsupported(origin, f"{key}={values[key]}")
    if weights == "ternary" and (config.is_hybrid or config.experts):
        raise unsupported(origin, "quantization_config with linear attention or experts")
    if values.get("attention_dropout"):
        log.warning("%s sets attention_dropout, which only training uses. Here that is model.dropout.", origin)
    known = {*keys.values(), *neutral, *f"{_ALSO_READ} {_WITHOUT_EFFECT}".split()}
    if unknown := sorted(set(content) - known):
        log.warning(
            "%s has keys that a %s model has no use for: %s.", origin, architecture.model_type, ", ".join(unknown)
        )
    vocab_size = convert(values.get("vocab_size"), int, f"{origin}: vocab_size")
    return Described(config, checked_size(origin, "vocab_size", vocab_size), scale)


def check_architecture(content: Mapping[str, Any], origin: str) -> Architecture:
    """Needs no weights, so it can precede their download."""
    kind = content.get("model_type")
    found = [each for each in ARCHITECTURES.values() if kind and kind in (each.model_type, each.multimodal)]
    if not found:
        raise unsupported(origin, f"model_type={describe_unknown(kind or content.get('architectures'))}")
    is_1bitllm, classes = _is_1bitllm(content), ([found[0].hf_class], [f"{found[0].title}ForConditionalGeneration"])
    if not is_1bitllm and content.get("architectures") not in (None, *classes[: 1 + bool(found[0].multimodal)]):
        raise unsupported(origin, f"architectures={content['architectures']}")
    # Microsoft's release names code of its own for what transformers has since built in.
    if kind != "bitnet" and not is_1bitllm and content.get("auto_map"):
        raise unsupported(origin, "code of its own (auto_map)")
    _section(content.get("text_config"), "text_config", origin)
    _rope(text_config(content), origin)
    _quantization(content.get("quantization_config"), origin)
    return found[0]


def text_config(content: Mapping[str, Any]) -> Mapping[str, Any]:
    """Of a folder that may also hold a vision tower."""
    if not content.get("text_config"):
        return content
    outer = {
        key: content[key] for key in ("model_type", "tie_word_embeddings", "quantization_config") if key in content
    }
    return content["text_config"] | outer


def _is_1bitllm(content: Mapping[str, Any]) -> bool:
    """1bitLLM's code is BitNet with SiLU and latent weights, under Llama's model_type and with Llama's defaults."""
    return content["model_type"] == "llama" and content.get("architectures") == ["BitnetForCausalLM"]


def _rope(values: Mapping[str, Any], origin: str) -> dict[str, Any]:
    """RoPE's base, fraction and scaling. transformers 5 keeps them in `rope_parameters`, and prefers the old key."""
    key = "rope_scaling" if values.get("rope_scaling") else "rope_parameters"
    section = {name: value for name, value in _section(values.get(key), key, origin).items() if value is not None}
    base, kind = section.pop("rope_theta", values.get("rope_theta")), section.pop("type", "default")
    kind, usable = section.pop("rope_type", kind), RopeScaling.__annotations__
    if kind not in ("default", *ROPE_TYPES):
        raise unsupported(origin, f"{key} of the type {kind}")
    fraction = section.pop("partial_rotary_factor", values.get("partial_rotary_factor"))
    section = {key: own for key, own in section.items() if (key, own) not in _NEUTRAL_ROPE and key not in _IMAGE_ROPE}
    for name, value in section.items():
        if kind == "default" or name not in usable:
            raise unsupported(origin, f"{key}.{name}={value}")
    if kind in ("llama3", "yarn"):
        original = "original_max_position_embeddings"
        section[original] = values.get(original) or section.get(original, values.get("max_position_embeddings"))
    scaling = None if kind == "default" else {"rope_type": kind, **section}
    return {"rope_theta": base, "rope_scaling": scaling, "partial_rotary_factor": fraction}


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
    """transformers' layer has one scale for each matrix, rounds its activations, and replaces every nn.Linear."""
    if config.is_hybrid or config.experts or config.rotation:
        return False
    has_more = config.per_channel or config.scale_group or config.float_layers or config.float_projections
    return config.weights == "ternary" and config.activation_bits is not None and not has_more


def write_config(config: ModelConfig, vocab_size: int, packed: bool) -> dict[str, Any]:
    """Every size is written out, because transformers' defaults describe other models."""
    architecture, ours = architecture_of(config), config.resolved | config.linear_settings
    ours["rope_scaling"] = config.rope_scaling and config.rope_scaling.settings
    mode = "offline" if packed else "online"
    quantization = {"quant_method": "bitnet", "linear_class": "autobitlinear", "quantization_mode": mode}
    return {
        "model_type": architecture.model_type,
        "architectures": [architecture.hf_class],
        "vocab_size": vocab_size,
        **{key: ours[name] for name, key in architecture.keys("hf").items() if ours[name] is not None},
        "dtype": "float32",
        "torch_dtype": "float32",
        **({"quantization_config": quantization} if fits_bitlinear(config) else {}),
    }
