"""Attention in memory linear in the context: cuDNN's on a GPU, splash on a TPU, and `blockwise` anywhere."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from bitnet_jax.backends.blockwise import blockwise_attention
from bitnet_jax.backends.placement import Placement
from bitnet_jax.core.model import Positions, rotate

SPLASH_BLOCKS = (512, 256, 128)


def attention(name: str, q: Any, k: Any, v: Any, positions: Positions, placement: Placement) -> jax.Array:
    attend = kernel(name, positions.window, positions.document_start_BT is not None)
    return _with_rope(placement.on_each_shard(attend), q, k, v, positions)


def standard_attention(q: Any, k: Any, v: Any, positions: Positions, cache: None) -> tuple[jax.Array, None]:
    """Stands in for all three kernels in the check of edits, as it runs anywhere and in float32."""
    attend = partial(cudnn_attention, window=positions.window, documents=False, implementation="xla")
    return _with_rope(attend, q, k, v, positions), cache


def _with_rope(attend: Callable[..., jax.Array], q: Any, k: Any, v: Any, positions: Positions) -> jax.Array:
    q, k = (rotate(x, positions).astype(v.dtype) for x in (q, k))
    return attend(q, k, v, jnp.broadcast_to(positions.first_visible_BT, q.shape[:2]))


def kernel(name: str, window: int | None, documents: bool) -> Callable[..., jax.Array]:
    """A function of the rotated queries and keys, the values, and each token's first visible position."""
    if name == "blockwise":
        return blockwise_attention
    return partial({"cudnn": cudnn_attention, "splash": splash_attention}[name], window=window, documents=documents)


def cudnn_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    first_visible_BT: jax.Array,
    window: int | None,
    documents: bool,
    implementation: Any = "cudnn",
) -> jax.Array:
    """Documents go in as one mask for all the heads and layers, which holds the window too."""
    mask_B1TS = (jnp.arange(q.shape[1]) >= first_visible_BT[..., None])[:, None] if documents else None
    bounds = (window - 1, 0) if window and not documents else None  # The bounds are inclusive.
    return jax.nn.dot_product_attention(
        q, k, v, mask=mask_B1TS, is_causal=True, local_window_size=bounds, implementation=implementation
    )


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
