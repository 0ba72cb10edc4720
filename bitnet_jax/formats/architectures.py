"""The architectures that load and export: a table for each, with its settings and what the other programs call them."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from bitnet_jax.config import ModelConfig


class Setting(NamedTuple):
    """One of ModelConfig's. `default` is what transformers assumes if config.json leaves it out."""

    hf: str | None
    gguf: str | None
    default: Any = ...


class Architecture(NamedTuple):
    title: str
    model_type: str
    gguf: str
    settings: Mapping[str, Setting]
    fixed: Mapping[str, Any]
    """Settings that its files don't state, as it has only one value for each."""
    gguf_names: Mapping[str, str] = {}
    """Of the tensors that it doesn't name as the others do."""
    has_offset_norms: bool = False
    """Whether transformers stores most gains less 1."""
    multimodal: str | None = None
    """The model_type of a folder that holds it beside a vision tower."""

    @property
    def hf_class(self) -> str:
        return f"{self.title}ForCausalLM"

    def keys(self, format: str) -> dict[str, str]:
        """By our setting's name, its key in "hf" or "gguf"."""
        return {name: getattr(each, format) for name, each in self.settings.items() if getattr(each, format)}


def _block(
    kv_heads: int | None, rope_base: float, norm_eps: float, context: int, **defaults: Any
) -> dict[str, Setting]:
    return {
        "width": Setting("hidden_size", "embedding_length"),
        "layers": Setting("num_hidden_layers", "block_count"),
        "heads": Setting("num_attention_heads", "attention.head_count"),
        "kv_heads": Setting("num_key_value_heads", "attention.head_count_kv", kv_heads),
        "ffn": Setting("intermediate_size", "feed_forward_length"),
        "context": Setting("max_position_embeddings", "context_length", context),
        "activation": Setting("hidden_act", None, defaults.get("activation", "silu")),
        "tie_head": Setting("tie_word_embeddings", None, False),
        "rope_base": Setting("rope_theta", "rope.freq_base", rope_base),
        "norm_eps": Setting("rms_norm_eps", "attention.layer_norm_rms_epsilon", norm_eps),
        "head_dim": Setting("head_dim", "attention.key_length", defaults.get("head_dim")),
        "rope_scaling": Setting("rope_scaling", None, None),
    }


_EXPERTS = {
    "ffn": Setting("moe_intermediate_size", "expert_feed_forward_length"),
    "experts": Setting("num_experts", "expert_count"),
    "experts_per_token": Setting("num_experts_per_tok", "expert_used_count", 8),
}
_HYBRID = {
    "layer_types": Setting("layer_types", "attention.recurrent_layers"),
    "rope_fraction": Setting("partial_rotary_factor", None, 0.25),
    "linear_heads": Setting("linear_num_value_heads", "ssm.time_step_rank", 32),
    "linear_key_heads": Setting("linear_num_key_heads", "ssm.group_count", 16),
    "linear_head_dim": Setting("linear_key_head_dim", "ssm.state_size", 128),
    "linear_value_dim": Setting("linear_value_head_dim", None, 128),
    "linear_conv": Setting("linear_conv_kernel_dim", "ssm.conv_kernel", 4),
}
_LLAMA = {"sub_norms": False, "qk_norm": False, "attention_gate": False}
_QWEN3 = _LLAMA | {"qk_norm": True}
_QWEN3_5: Any = {"gguf_names": {"ffn_norm": "post_attention_norm"}, "has_offset_norms": True}
_EXPERT_NAMES = {name: f"ffn_{name}_exps" for name in ("gate", "up", "down")}

ARCHITECTURES = {
    "bitnet": Architecture(
        "BitNet", "bitnet", "bitnet", _block(5, 5e5, 1e-5, 2048, activation="relu2"), _LLAMA | {"sub_norms": True}
    ),
    "llama": Architecture("Llama", "llama", "llama", _block(None, 1e4, 1e-6, 2048), _LLAMA),
    "qwen3": Architecture("Qwen3", "qwen3", "qwen3", _block(32, 1e4, 1e-6, 32_768, head_dim=128), _QWEN3),
    "qwen3_moe": Architecture(
        *("Qwen3Moe", "qwen3_moe", "qwen3moe"),
        _block(4, 1e4, 1e-6, 32_768) | _EXPERTS | {"normalize_routing": Setting("norm_topk_prob", None, False)},
        _QWEN3,
        _EXPERT_NAMES,
    ),
    "qwen3_5": Architecture(
        *("Qwen3_5", "qwen3_5_text", "qwen35"),
        _block(4, 1e4, 1e-6, 32_768, head_dim=256) | _HYBRID,
        _QWEN3 | {"attention_gate": True},
        **_QWEN3_5,
        multimodal="qwen3_5",
    ),
    "qwen3_5_moe": Architecture(
        *("Qwen3_5Moe", "qwen3_5_moe_text", "qwen35moe"),
        _block(2, 1e4, 1e-6, 32_768, head_dim=256)
        | _HYBRID
        | _EXPERTS
        | {"shared_ffn": Setting("shared_expert_intermediate_size", "expert_shared_feed_forward_length")},
        _QWEN3 | {"attention_gate": True, "normalize_routing": True},
        **_QWEN3_5 | {"gguf_names": _QWEN3_5["gguf_names"] | _EXPERT_NAMES},
        multimodal="qwen3_5_moe",
    ),
}
GGUF_RELU2 = ("bitnet-b1.58", "bitnet-25")
"""bitnet.cpp's names for `bitnet` with ReLU². The second is the older."""
_LACKING = {
    "moe|mixtral": "another kind of mixture of experts",
    "^qwen2": "biases in its attention",
    "minicpm": "scalings of its embedding, residuals and logits",
}


def architecture_name(config: ModelConfig) -> str:
    """The nearest. `check_exportable` refuses a model that doesn't have its fixed settings."""
    if config.is_hybrid or config.attention_gate or config.rope_fraction < 1 or config.shared_ffn:
        return "qwen3_5_moe" if config.experts else "qwen3_5"
    return "qwen3_moe" if config.experts else "bitnet" if config.sub_norms else "qwen3" if config.qk_norm else "llama"


def architecture_of(config: ModelConfig) -> Architecture:
    return ARCHITECTURES[architecture_name(config)]


def gguf_architecture_of(config: ModelConfig) -> str:
    return GGUF_RELU2[0] if config.activation == "relu2" else architecture_of(config).gguf


def describe_unknown(name: object) -> str:
    """For refusing an architecture: its name, what it would need if that is known, and those that load."""
    needs = [f", with {need}" for pattern, need in _LACKING.items() if re.search(pattern, str(name).lower())]
    return f"{name}{''.join(needs[:1])} ({', '.join(ARCHITECTURES)} load)"
