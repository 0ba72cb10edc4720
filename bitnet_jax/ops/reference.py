"""The operations in plain JAX. This is their definition: a kernel runs only where it gives the same results.

Axes: B batch, T tokens, S keys, H heads, K KV heads, G heads in a group, E a head's size, D width, V vocabulary.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax

from bitnet_jax.config import OptimizerConfig
from bitnet_jax.ops import chunks
from bitnet_jax.ops.cache import KVCache
from bitnet_jax.ops.checking import agrees, draw, tie_free_rows
from bitnet_jax.ops.interface import Arithmetic, Ops, Placement, Positions, Prologue, Table, Tree, Update, Weights
from bitnet_jax.quant import Dense, Floats, Packed, Quantized, Quantizer, ternary_matmul
from bitnet_jax.quant.interface import FINISHED, Progress
from bitnet_jax.quant.products import einsum32, times_transposed

ADAM_EPS = 1e-8
NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)
NEWTON_SCHULZ_STEPS = 5

MakeOptimizer = Callable[[OptimizerConfig, jax.Array], optax.GradientTransformation]


def quantize(
    kernel_IO: jax.Array, quantizer: Quantizer, learned: Any = None, progress: Progress = FINISHED
) -> Quantized:
    return quantizer.rounded(kernel_IO, learned, progress)


def linear(how: Arithmetic, x: jax.Array, layers: Sequence[Weights], _: Prologue | None = None) -> list[jax.Array]:
    """`x` times each layer's weights. Only a kernel has a use for the prologue."""
    x = x.astype(how.result_dtype)
    path = "fake" if "int8" in how.matmul and not _integer_path_is_right() else how.matmul

    def multiply(latent: Any, ready: Any) -> jax.Array:
        if isinstance(ready, Dense):
            return ready.multiply(x)
        if how.matmul == "float" or isinstance(ready, Floats):
            return einsum32("...i,io->...o", x, Weights(latent, ready).floats.astype(x.dtype))
        if isinstance(ready, Packed):
            ready = ready.unpack(x.shape[-1])
        return ternary_matmul(x, latent, ready, path, how.activation_bits)

    return [multiply(*how.made_ready(weights)).astype(x.dtype) for weights in layers]


def _integer_path_is_right() -> bool:
    """Its backward pass is written by hand, so it doesn't follow an edit to the straight-through estimator."""
    integer, fake = (partial(ternary_matmul, path=path) for path in ("int8", "fake"))
    return agrees("int8", "the ternary matmul", integer, fake, tie_free_rows(32, 127), draw(32, 8), gradients=2)


def rotate(x_BTHE: jax.Array, positions: Positions) -> jax.Array:
    """RoPE, pairing dimension i with i + E / 2 as transformers does."""
    cos, sin = positions.cos_BTE[:, :, None], positions.sin_BTE[:, :, None]
    first, second = jnp.split(x_BTHE.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x_BTHE.dtype)


def masked_attention(q_BTHE: jax.Array, k_BSKE: jax.Array, v_BSKE: jax.Array, visible_BTS: jax.Array) -> jax.Array:
    """Scores and softmax are float32. It holds every score, so its memory grows with the square of the context."""
    batch, length, _, size = q_BTHE.shape
    dtype = q_BTHE.dtype
    q_BTKGE = q_BTHE.reshape(batch, length, k_BSKE.shape[2], -1, size)
    # With the keys given first, a row of scores lies together in memory, and a GPU's softmax is one kernel.
    scores = einsum32("bske,btkge->bkgts", k_BSKE.astype(dtype), q_BTKGE) * size**-0.5
    shares = jax.nn.softmax(jnp.where(visible_BTS[:, None, None], scores, -1e30)).astype(dtype)
    out = einsum32("bkgts,bske->btkge", shares, v_BSKE.astype(dtype))
    return out.reshape(q_BTHE.shape).astype(dtype)


def visible(positions: Positions, key_positions_BS: jax.Array) -> jax.Array:
    keys_B1S = key_positions_BS[:, None]
    return (keys_B1S >= positions.first_visible_BT[..., None]) & (keys_B1S <= positions.index_BT[..., None])


def attention(q: jax.Array, k: jax.Array, v: jax.Array, positions: Positions, _: Placement | None = None) -> jax.Array:
    """Causal attention with RoPE, within whole sequences that start at position 0."""
    return masked_attention(rotate(q, positions), rotate(k, positions), v, visible(positions, positions.index_BT))


def cached_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, positions: Positions, cache: KVCache
) -> tuple[jax.Array, KVCache]:
    """Append the real tokens' keys and values, then attend. The cache must have room for all that they see."""
    cache, key_positions_BS = cache.append(rotate(k, positions), v, positions)
    keys, values = cache.read(positions.cache_row_B)
    return masked_attention(rotate(q, positions), keys, values, visible(positions, key_positions_BS)), cache


def logits(hidden: jax.Array, head_VD: jax.Array | Table) -> jax.Array:
    """float32, multiplied in the precision of `hidden`."""
    return head_VD.multiply(hidden) if hasattr(head_VD, "multiply") else times_transposed(hidden, head_VD)


def token_loss(logits: jax.Array, targets: jax.Array) -> jax.Array:
    """Each target's negative log-likelihood, in nats."""
    # A masked sum, not a gather: its gradient needs no scatter, and it shards over the vocabulary.
    is_target = targets[..., None] == jnp.arange(logits.shape[-1])
    return jax.nn.logsumexp(logits, axis=-1) - jnp.where(is_target, logits, 0).sum(-1)


def cross_entropy(
    hidden_BTD: jax.Array,
    head_VD: Any,
    targets_BT: jax.Array,
    weights_BT: jax.Array,
    shards: int = 1,
    predict: Any = None,
) -> tuple[jax.Array, jax.Array]:
    """The weighted sum of the tokens' losses, and each one's loss.

    `shards` devices split the batch. A back end may pass its own `logits` as `predict`.
    """

    def losses_of(hidden: jax.Array, head_VD: Any, targets: jax.Array) -> jax.Array:
        return token_loss((predict or logits)(hidden, head_VD), targets)

    return chunks.weighted_sum(losses_of, hidden_BTD, head_VD, targets_BT, weights_BT, shards)


def gradient_norm(grads: Tree) -> jax.Array:
    return optax.tree.norm(grads)


def orthogonalize(x_LIO: jax.Array, precision: str = "float32") -> jax.Array:
    """For Muon: moves each matrix's singular values close to 1, by Newton-Schulz iterations."""
    if x_LIO.shape[1] > x_LIO.shape[2]:
        return orthogonalize(x_LIO.mT, precision).mT

    def times(left: jax.Array, right: jax.Array) -> jax.Array:
        return einsum32("lij,ljk->lik", left.astype(precision), right.astype(precision))

    a, b, c = NEWTON_SCHULZ
    x_LIO /= jnp.linalg.norm(x_LIO, axis=(1, 2), keepdims=True) + ADAM_EPS
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = times(x_LIO, x_LIO.mT)
        x_LIO = a * x_LIO + times(b * gram + c * times(gram, gram), x_LIO)
    return x_LIO


def decayed(params: Tree) -> Tree:
    """Which parameters get weight decay: the matrices, and no gain, bias or other added parameter."""
    return jax.tree.map_with_path(lambda path, _: path[-1].key in ("kernel", "embedding", "head"), params)


def update(make: MakeOptimizer, config: OptimizerConfig, step: Update, params: Tree, moments: Any) -> tuple[Tree, Any]:
    """The parameters and the optimizer's state after one step."""
    clipped = optax.tree.scale(step.clip_factor, step.grads)
    changes, new_moments = make(config, step.learning_rate).update(clipped, moments, params)
    return optax.tree.where(step.is_finite, (optax.apply_updates(params, changes), new_moments), (params, moments))


def ops() -> Ops:
    return Ops(
        quantize, linear, attention, cached_attention, logits, cross_entropy, gradient_norm, orthogonalize, update
    )
