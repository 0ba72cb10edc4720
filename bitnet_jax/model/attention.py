"""Causal grouped-query attention, and its back ends.

Axes: B batch, T queries, S keys, H heads, K KV heads, G heads in a group, E a head's size.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp

from bitnet_jax.config import ModelConfig
from bitnet_jax.model.compute import Compute, Placement
from bitnet_jax.model.positions import Positions, rotate
from bitnet_jax.ops.blockwise import blockwise_attention
from bitnet_jax.ops.cpu import attention as kernels
from bitnet_jax.quant.products import einsum32

SPLASH_BLOCKS = (512, 256, 128)


def attend(
    config: ModelConfig, compute: Compute, placement: Placement, qkv: list[jax.Array], positions: Positions
) -> jax.Array:
    """Attention within whole sequences that start at position 0. It applies RoPE."""
    if compute.attention == "native":
        assert compute.kernels
        rotation = [positions.cos_BTE[0], positions.sin_BTE[0]]
        return kernels.attention(compute.kernels, qkv, rotation, positions.first_visible_BT)
    q, k, v = rotate(qkv[0], positions), rotate(qkv[1], positions), qkv[2]
    first_visible_BT = jnp.broadcast_to(positions.first_visible_BT, q.shape[:2])
    if compute.attention == "dense":
        return dense_attention(q, k, v, first_visible_BT)
    flash: dict[str, Callable[..., jax.Array]] = {
        "blockwise": blockwise_attention,
        "cudnn": partial(cudnn_attention, window=config.window),
        "splash": partial(splash_attention, window=config.window, documents=config.document_mask),
    }
    return placement.on_each_shard(flash[compute.attention])(q, k, v, first_visible_BT)


def masked_attention(q_BTHE: jax.Array, k_BSKE: jax.Array, v_BSKE: jax.Array, visible_BTS: jax.Array) -> jax.Array:
    """Scores and softmax are float32."""
    batch, length, _, size = q_BTHE.shape
    dtype = q_BTHE.dtype
    q_BTKGE = q_BTHE.reshape(batch, length, k_BSKE.shape[2], -1, size)
    scores = einsum32("btkge,bske->bkgts", q_BTKGE, k_BSKE.astype(dtype))
    shares = jax.nn.softmax(jnp.where(visible_BTS[:, None, None], scores * size**-0.5, -1e30)).astype(dtype)
    out = einsum32("bkgts,bske->btkge", shares, v_BSKE.astype(dtype))
    return out.reshape(q_BTHE.shape).astype(dtype)


def dense_attention(q: jax.Array, k: jax.Array, v: jax.Array, first_visible_BT: jax.Array) -> jax.Array:
    """The reference. It holds every score, so its memory grows with the square of the context."""
    index = jnp.arange(q.shape[1])
    return masked_attention(q, k, v, (index <= index[:, None]) & (index >= first_visible_BT[..., None]))


def cudnn_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    first_visible_BT: jax.Array,
    window: int | None,
    implementation: str = "cudnn",
) -> jax.Array:
    """It knows windows, but not documents. A window's bounds are inclusive."""
    bounds = (window - 1, 0) if window else None
    options: dict = {"is_causal": True, "local_window_size": bounds, "implementation": implementation}
    return jax.nn.dot_product_attention(q, k, v, **options)


def splash_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    first_visible_BT: jax.Array,
    window: int | None,
    documents: bool,
    interpret: bool = False,
) -> jax.Array:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    _, length, heads, size = q.shape
    shape = (length, length)
    mask = splash.LocalMask(shape, (window - 1, 0), 0) if window else splash.CausalMask(shape)
    block = next(block for block in SPLASH_BLOCKS if length % block == 0)
    names = ("q", "kv", "kv_compute", "q_dkv", "kv_dkv", "kv_dkv_compute", "q_dq", "kv_dq")
    blocks = splash.BlockSizes(**{f"block_{name}": block for name in names})  # type: ignore[arg-type]
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask] * heads), block_sizes=blocks, interpret=interpret
    )
    # A token that sees only itself opens a document.
    segments_BT = jnp.cumsum(first_visible_BT == jnp.arange(length), axis=1)
    segments = splash.SegmentIds(segments_BT, segments_BT) if documents else None
    scaled = (q.astype(jnp.float32) * size**-0.5).astype(q.dtype)
    return jax.vmap(kernel)(*(x.swapaxes(1, 2) for x in (scaled, k, v)), segments).swapaxes(1, 2)
