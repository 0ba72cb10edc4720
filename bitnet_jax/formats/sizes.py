"""The checks that every reader makes on the sizes that a file states."""

import itertools
from collections.abc import Mapping
from typing import Any

from bitnet_jax.config import ModelConfig
from bitnet_jax.config.checks import check_model
from bitnet_jax.config.fields import build
from bitnet_jax.data import Tokenizer
from bitnet_jax.errors import InputError
from bitnet_jax.weights.stored import Conventions

MAX_SIZE = 1 << 22


def checked_size(origin: str, key: str, size: int) -> int:
    """The tensors to expect are found by tracing the model, and a wild size would crash there."""
    if not 1 <= size <= MAX_SIZE:
        raise InputError(f"{origin} has an invalid {key}: no model has one of {size:,}. Correct it.")
    return size


def model_config(
    origin: str, values: Mapping[str, Any], keys: Mapping[str, str], tensor_count: int, **known: Any
) -> ModelConfig:
    """`keys` gives, for each of our settings, its name in `values`."""
    for ours, theirs in keys.items():
        if theirs not in values:
            raise InputError(f"{origin} doesn't state {theirs}. Get a complete copy.")
        try:
            build(ModelConfig, {ours: values[theirs]})
        except InputError as error:
            raise InputError(f"{origin} has an invalid {theirs}: {error} Correct it.") from error
    settings = {ours: values[theirs] for ours, theirs in keys.items()} | known
    config = build(ModelConfig, settings)
    if config.heads_fill_width and config.head_dim % 2 == 0:  # Left unset, it follows a new width.
        config = build(ModelConfig, settings | {"head_dim": None})
    try:
        check_model(config)
    except InputError as error:
        raise InputError(f"{origin} has sizes that don't fit together: {error}") from error
    for ours in ("width", "ffn", "heads", "head_dim"):
        checked_size(origin, keys[ours], getattr(config, ours))
    if config.layers > tensor_count:
        raise InputError(f"{origin} states {config.layers} layers and has {tensor_count} tensors. Get a complete copy.")
    return config


def check_vocabulary(origin: str, rows: int, tokenizer: Tokenizer, conventions: Conventions) -> None:
    used = itertools.chain([tokenizer.vocab_size - 1, conventions.bos_id or 0], conventions.special_tokens.values())
    if (largest := max(used)) >= rows:
        raise InputError(
            f"{origin} is inconsistent: its tokenizer has ids up to {largest:,}, and its embedding only {rows:,} rows. "
            "Use the tokenizer that came with these weights."
        )
