"""Where each token stands: its rotary angles, and how far back it sees."""

import jax
import jax.numpy as jnp

from bitnet_jax.config import ModelConfig
from bitnet_jax.ops.interface import Positions


def locate(
    config: ModelConfig, index_BT: jax.Array, document_start_BT: jax.Array | int = 0, count_B: jax.Array | None = None
) -> Positions:
    half, scaling = config.head_dim // 2, config.rope_scaling
    frequencies = config.rope_base ** (-jnp.arange(half, dtype=jnp.float32) / half)
    if scaling:
        frequencies /= jnp.array(scaling.slowdowns(config.head_dim, config.rope_base), jnp.float32)
    angles, amplitude = index_BT[..., None] * frequencies, scaling.amplitude if scaling else 1
    cos, sin = amplitude * jnp.cos(angles), amplitude * jnp.sin(angles)
    starts_BT = jnp.asarray(document_start_BT) if config.document_mask else None
    return Positions(index_BT, cos, sin, starts_BT, count_B, config.window)


def locate_rows(config: ModelConfig, document_start_BT: jax.Array) -> Positions:
    """For whole sequences, which start at position 0."""
    return locate(config, jnp.arange(document_start_BT.shape[1])[None], document_start_BT)


def document_starts(tokens_BT: jax.Array, eos_id: int) -> jax.Array:
    """For each token, the position of the end-of-text token that opens its document, or 0."""
    return jax.lax.cummax(jnp.where(tokens_BT == eos_id, jnp.arange(tokens_BT.shape[1]), 0), axis=1)
