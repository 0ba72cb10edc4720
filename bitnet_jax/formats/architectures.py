"""The kinds of block that transformers and llama.cpp both have, under the name that both use."""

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


def architecture_of(config: ModelConfig) -> str:
    """`check_exportable` refuses a block that has both kinds of norm."""
    return "bitnet" if config.sub_norms else "qwen3" if config.qk_norm else "llama"
