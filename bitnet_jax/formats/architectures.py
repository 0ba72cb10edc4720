"""The kinds of block that transformers and llama.cpp both have, under the name that both use."""

import re
from typing import NamedTuple

from bitnet_jax.config import ModelConfig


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
