"""A model as any format holds it. Tensors are read one at a time, so that a packed model is never expanded whole."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from bitnet_jax.config import DataConfig, LoraConfig, ModelConfig
from bitnet_jax.data import Tokenizer
from bitnet_jax.model import Tree
from bitnet_jax.model.shapes import norm_sizes as norm_sizes
from bitnet_jax.model.shapes import projection_shapes as projection_shapes
from bitnet_jax.quant import Packed, Quantized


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


@dataclass(frozen=True)
class BaseIdentity:
    """Which model some adapters belong to. Two that share a fingerprint are the same."""

    origin: str
    stamp: str | None
    fingerprints: list[str]


class Adapters(NamedTuple):
    lora: LoraConfig
    params: Tree
    """As in `model.adapters`, in NumPy."""
    base: BaseIdentity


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
    adapters: Adapters | None = None
    """If there are any, the tensors above are their base's."""
    stamp: str | None = None
    """Changes whenever the weights may have, and is known without reading them."""
    packed: Callable[[int, str], Packed] | None = None
    """A faster way to a packed projection, if the source has one."""
