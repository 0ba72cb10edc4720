"""What transformers and llama.cpp call our tensors, and the shapes that they give them."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from bitnet_jax.backends.tensors import block_tensors, outer_tensors
from bitnet_jax.config import ModelConfig
from bitnet_jax.formats.architectures import architecture_of
from bitnet_jax.weights.stored import MissingTensorError

_NAMES = {
    "embedding": ("model.embed_tokens", "token_embd"),
    "head": ("lm_head", "output"),
    "final_norm": ("model.norm", "output_norm"),
    "attention_norm": ("input_layernorm", "attn_norm"),
    "attention_sub_norm": ("self_attn.attn_sub_norm", "attn_sub_norm"),
    "ffn_norm": ("post_attention_layernorm", "ffn_norm"),
    "ffn_sub_norm": ("mlp.ffn_sub_norm", "ffn_sub_norm"),
    "query_norm": ("self_attn.q_norm", "attn_q_norm"),
    "key_norm": ("self_attn.k_norm", "attn_k_norm"),
    "query": ("self_attn.q_proj", "attn_q"),
    "key": ("self_attn.k_proj", "attn_k"),
    "value": ("self_attn.v_proj", "attn_v"),
    "output": ("self_attn.o_proj", "attn_output"),
    "gate": ("mlp.gate_proj", "ffn_gate"),
    "up": ("mlp.up_proj", "ffn_up"),
    "down": ("mlp.down_proj", "ffn_down"),
    "delta_qkv": ("linear_attn.in_proj_qkv", "attn_qkv"),
    "delta_gate": ("linear_attn.in_proj_z", "attn_gate"),
    "delta_output": ("linear_attn.out_proj", "ssm_out"),
    "delta_beta/kernel": ("linear_attn.in_proj_b", "ssm_beta"),
    "delta_decay/kernel": ("linear_attn.in_proj_a", "ssm_alpha"),
    "delta_conv": ("linear_attn.conv1d", "ssm_conv1d"),
    "delta_norm": ("linear_attn.norm", "ssm_norm"),
    "dt_bias": ("linear_attn.dt_bias", "ssm_dt.bias"),
    "a_log": ("linear_attn.A_log", "ssm_a"),
    "router/kernel": ("mlp.gate", "ffn_gate_inp"),
    "shared_router/kernel": ("mlp.shared_expert_gate", "ffn_gate_inp_shexp"),
    "shared_gate": ("mlp.shared_expert.gate_proj", "ffn_gate_shexp"),
    "shared_up": ("mlp.shared_expert.up_proj", "ffn_up_shexp"),
    "shared_down": ("mlp.shared_expert.down_proj", "ffn_down_shexp"),
}
_WITHOUT_SUFFIX = ("dt_bias", "a_log")


class Part(NamedTuple):
    """One of a model's tensors: a "table", a "gain" (any other floats) or a "projection".

    Both formats hold matrices [outputs, inputs], and `shape` is in that order, after any axis for experts.
    """

    kind: str
    layer: int | None
    name: str
    shape: tuple[int, ...]

    @property
    def experts(self) -> list[int | None]:
        return [*range(self.shape[0])] if self.kind == "projection" and len(self.shape) > 2 else [None]


def parts(config: ModelConfig, vocab_size: int) -> Iterator[Part]:
    """Those of the model's tensors that the formats have a name for."""
    return (part for part in _all_parts(config, vocab_size) if part.name in _NAMES)


def unnamed_tensors(config: ModelConfig) -> list[str]:
    return sorted({part.name for part in _all_parts(config, 1)} - set(_NAMES))


def _all_parts(config: ModelConfig, vocab_size: int) -> Iterator[Part]:
    yield from (Part("table", None, each.name, each.shape) for each in outer_tensors(config, vocab_size, "table"))
    yield from (Part("gain", None, each.name, each.shape) for each in outer_tensors(config, vocab_size, "float"))
    kinds = ("gain", block_tensors(config, "float")), ("projection", block_tensors(config, "projection"))
    for layer in range(config.layers):
        for kind, tensors in kinds:
            held = (each for each in tensors if layer in each.layers)
            yield from (Part(kind, layer, each.name, (*each.shape[:-2], *each.shape[:-3:-1])) for each in held)


def hf_name(layer: int | None, name: str, suffix: str = "weight", expert: int | None = None) -> str:
    own = _names(name)[0] if expert is None else _names(name)[0].replace("mlp.", f"mlp.experts.{expert}.")
    return ("" if layer is None else f"model.layers.{layer}.") + own + f".{suffix}" * (name not in _WITHOUT_SUFFIX)


def gguf_name(config: ModelConfig, layer: int | None, name: str, suffix: str = "weight") -> str:
    own = architecture_of(config).gguf_names.get(name, _names(name)[1])
    return ("" if layer is None else f"blk.{layer}.") + own + f".{suffix}" * (name not in _WITHOUT_SUFFIX)


def stored_as(tensors: Mapping[str, Any], stored_name: str) -> Any:
    """A file's tensor. It may lack one that the model has, such as a sub-norm."""
    if stored_name not in tensors:
        raise MissingTensorError(stored_name)
    return tensors[stored_name]


def _names(name: str) -> tuple[str, str]:
    if name not in _NAMES:
        raise MissingTensorError(name)
    return _NAMES[name]
