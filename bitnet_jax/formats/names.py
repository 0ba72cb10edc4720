"""What transformers and llama.cpp call our architectures and our tensors."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from bitnet_jax.backends.tensors import block_tensors, outer_tensors
from bitnet_jax.config import ModelConfig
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
}


class Architecture(NamedTuple):
    title: str
    sub_norms: bool
    qk_norm: bool

    @property
    def hf_class(self) -> str:
        return f"{self.title}ForCausalLM"

    @property
    def settings(self) -> dict[str, bool]:
        """Of ModelConfig."""
        return {"sub_norms": self.sub_norms, "qk_norm": self.qk_norm}


ARCHITECTURES = {
    "bitnet": Architecture("BitNet", sub_norms=True, qk_norm=False),
    "llama": Architecture("Llama", sub_norms=False, qk_norm=False),
    "qwen3": Architecture("Qwen3", sub_norms=False, qk_norm=True),
}
GGUF_RELU2 = ("bitnet-b1.58", "bitnet-25")
"""bitnet.cpp's names for `bitnet` with ReLU². The second is the older."""
_LACKING = {
    "moe|mixtral": "a mixture of experts",
    "^qwen2": "biases in its attention",
    "minicpm": "scalings of its embedding, residuals and logits",
}


def describe_unknown(name: object) -> str:
    """For refusing an architecture: its name, what it would need if that is known, and those that load."""
    needs = [f", with {need}" for pattern, need in _LACKING.items() if re.search(pattern, str(name).lower())]
    return f"{name}{''.join(needs[:1])} ({', '.join(ARCHITECTURES)} load)"


def gguf_architecture_of(config: ModelConfig) -> str:
    return GGUF_RELU2[0] if config.activation == "relu2" else architecture_of(config)


def architecture_of(config: ModelConfig) -> str:
    """`check_exportable` refuses a block that has both kinds of norm."""
    return "bitnet" if config.sub_norms else "qwen3" if config.qk_norm else "llama"


class Part(NamedTuple):
    """One of a model's tensors: a "table", a "gain" or a "projection". Both formats hold matrices [outputs, inputs]."""

    kind: str
    layer: int | None
    name: str
    shape: tuple[int, ...]


def parts(config: ModelConfig, vocab_size: int) -> Iterator[Part]:
    """Those of the model's tensors that the formats have a name for."""
    return (part for part in _all_parts(config, vocab_size) if part.name in _NAMES)


def matrices(config: ModelConfig, tensors: Mapping[str, Any], name_of: Callable[..., str], kind: str) -> list[Any]:
    """A file's tensors of one kind. `name_of` is `hf_name` or `gguf_name`."""
    return [tensors[name_of(part.layer, part.name)] for part in parts(config, 1) if part.kind == kind]


def unnamed_tensors(config: ModelConfig) -> list[str]:
    return sorted({part.name for part in _all_parts(config, 1)} - set(_NAMES))


def _all_parts(config: ModelConfig, vocab_size: int) -> Iterator[Part]:
    yield from (Part("table", None, each.name, each.shape) for each in outer_tensors(config, vocab_size, "table"))
    yield from (Part("gain", None, each.name, each.shape) for each in outer_tensors(config, vocab_size, "float"))
    gains, projections = block_tensors(config, "float"), block_tensors(config, "projection")
    for layer in range(config.layers):
        yield from (Part("gain", layer, each.name, each.shape) for each in gains)
        yield from (Part("projection", layer, each.name, each.shape[::-1]) for each in projections)


def hf_name(layer: int | None, name: str, suffix: str = "weight") -> str:
    return ("" if layer is None else f"model.layers.{layer}.") + f"{_names(name)[0]}.{suffix}"


def gguf_name(layer: int | None, name: str, suffix: str = "weight") -> str:
    return ("" if layer is None else f"blk.{layer}.") + f"{_names(name)[1]}.{suffix}"


def stored_as(tensors: Mapping[str, Any], stored_name: str) -> Any:
    """A file's tensor. It may lack one that the model has, such as a sub-norm."""
    if stored_name not in tensors:
        raise MissingTensorError(stored_name)
    return tensors[stored_name]


def _names(name: str) -> tuple[str, str]:
    if name not in _NAMES:
        raise MissingTensorError(name)
    return _NAMES[name]
