"""A model as any format holds it. Tensors are read one at a time, so that a packed model is never expanded whole."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from bitnet_jax.config import DataConfig, ModelConfig
from bitnet_jax.data import Tokenizer
from bitnet_jax.quant import Quantized


class Projection(NamedTuple):
    """One matrix [inputs, outputs] in NumPy. A float model has only `latent`, and a packed one only `ternary`."""

    latent: np.ndarray | None
    ternary: Quantized | None


@dataclass(frozen=True)
class Conventions:
    """How a model expects its text to be framed."""

    bos_id: int | None = None
    """Put before every prompt."""
    stop_ids: frozenset[int] = frozenset()
    """What ends a generation, besides the tokenizer's end-of-text token."""
    special_tokens: Mapping[str, int] = field(default_factory=dict)
    chat_template: str | None = None
    template_variables: Mapping[str, str] = field(default_factory=dict)
    """Such as bos_token and eos_token."""


@dataclass(frozen=True, eq=False)
class StoredModel:
    origin: str
    config: ModelConfig
    vocab_size: int
    """The embedding's rows. They may outnumber the tokenizer's tokens."""
    tokenizer: Tokenizer
    table: Callable[[str, slice], np.ndarray]
    """Some rows of "embedding", or of an untied "head", in float32."""
    gain: Callable[[int | None, str], np.ndarray]
    """A layer's norm by its name in `norm_sizes`, or (None, "final_norm"), in float32."""
    projection: Callable[[int, str], Projection]
    """A layer's matrix by its name in `projection_shapes`."""
    conventions: Conventions = Conventions()
    reading: DataConfig = DataConfig()
    """How the training text was read, where that is known."""


def projection_shapes(config: ModelConfig) -> dict[str, tuple[int, int]]:
    width, kv_width, ffn = config.width, config.kv_head_count * config.head_dim, config.ffn
    attention = {"query": width, "key": kv_width, "value": kv_width, "output": width}
    return {name: (width, outputs) for name, outputs in (attention | {"gate": ffn, "up": ffn}).items()} | {
        "down": (ffn, width)
    }


def norm_sizes(config: ModelConfig) -> dict[str, int]:
    sub_norms = {"attention_sub_norm": config.width, "ffn_sub_norm": config.ffn} if config.sub_norms else {}
    return {"attention_norm": config.width, "ffn_norm": config.width, **sub_norms}
