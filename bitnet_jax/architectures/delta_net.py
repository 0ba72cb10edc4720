"""Gated DeltaNet (arXiv 2412.06464), as in Qwen3.5: linear attention, whose state has a fixed size.

Each head's state S maps keys to values. A token decays S, moves what S holds for its key a share beta of the way to
its value, and then reads S with its query. Axes: H value heads, E a key's size, V a value's, C a chunk's tokens,
M the channels of the queries, keys and values together, W the convolution's taps.
"""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from bitnet_jax.architectures import float_linear
from bitnet_jax.core.model import Positions, Sublayer, register_layer_type

CHUNK = 32
_L2_EPS = 1e-6


class DeltaState(NamedTuple):
    state_BHEV: jax.Array
    conv_inputs_BWM: jax.Array
    """Of the last W - 1 tokens."""


@register_layer_type
class LinearAttention(Sublayer):
    @nn.compact
    def __call__(self, x_BTD: jax.Array, positions: Positions, cache: DeltaState | None) -> tuple[jax.Array, Any]:
        sizes, x_BTD = self.config.linear_sizes, self.norm("attention_norm")(x_BTD)
        state, conv_inputs = cache or (None, None)
        rotated_BTD, block = self.rotated(x_BTD), self.parent
        assert isinstance(block, nn.Module)
        qkv_BTM = self.linear("delta_qkv", sizes.channels)(rotated_BTD)
        gate = self.linear("delta_gate", sizes.value_width)(rotated_BTD)
        beta_BTH = jax.nn.sigmoid(float_linear(self, "delta_beta", sizes.heads)(x_BTD))
        dt_bias_H = block.param("dt_bias", _dt_bias, sizes.heads)
        time_step_BTH = float_linear(self, "delta_decay", sizes.heads)(x_BTD) + dt_bias_H
        log_decay_BTH = -jnp.exp(block.param("a_log", _a_log, sizes.heads)) * jax.nn.softplus(time_step_BTH)

        taps_WM = block.param("delta_conv", _taps, sizes.taps, sizes.channels)
        qkv_BTM, conv_inputs = causal_conv(jnp.float32(qkv_BTM), taps_WM, positions, conv_inputs)
        q, k, v = jnp.split(jax.nn.silu(qkv_BTM), [sizes.key_width, 2 * sizes.key_width], axis=-1)
        q, k = (_unit(each.reshape(*x_BTD.shape[:2], sizes.key_heads, -1)) for each in (q, k))
        v = v.reshape(*x_BTD.shape[:2], sizes.heads, -1)
        out, state = self.recur(q * sizes.key_size**-0.5, k, v, log_decay_BTH, beta_BTH, positions, state)

        out = self.norm("delta_norm")(out).reshape(gate.shape) * jax.nn.silu(jnp.float32(gate))
        out = self.linear("delta_output", self.config.width, writes_residual=True)(self.rotated(out))
        return out, cache and DeltaState(state, conv_inputs)

    def recur(
        self, q: Any, k: Any, v: Any, log_decay_BTH: Any, beta_BTH: Any, positions: Positions, states: Any
    ) -> Any:
        """The outputs [B, T, H, V], and any cached `states` with these tokens added."""
        q, k = (jnp.repeat(each, v.shape[2] // each.shape[2], axis=2) for each in (q, k))
        is_first_BT = jnp.broadcast_to(_since_start(positions) == 0, v.shape[:2])
        if states is None:
            return delta_rule(q, k, v, log_decay_BTH, beta_BTH, is_first_BT)[0], None
        is_real_BT = jnp.arange(v.shape[1]) < positions.count_B[:, None]  # type: ignore[index]
        log_decay_BTH, beta_BTH = (jnp.where(is_real_BT[..., None], each, 0) for each in (log_decay_BTH, beta_BTH))
        out, state = delta_rule(
            q, k, v, log_decay_BTH, beta_BTH, is_first_BT & is_real_BT, _own_rows(states, positions)
        )
        return out, _with_rows(states, state, positions)

    def empty_cache(self, batch: int, slots: int, dtype: str) -> DeltaState:
        sizes = self.config.linear_sizes
        shapes = (sizes.heads, sizes.key_size, sizes.value_size), (sizes.taps - 1, sizes.channels)
        return DeltaState(*(jnp.zeros((batch, *shape), jnp.float32) for shape in shapes))


def causal_conv(x_BTM: jax.Array, taps_WM: jax.Array, positions: Positions, cached: Any) -> tuple[jax.Array, Any]:
    """Depthwise. No tap reaches back past the start of a document."""
    length, reach = x_BTM.shape[1], len(taps_WM) - 1
    earlier = jnp.zeros((len(x_BTM), reach, x_BTM.shape[2])) if cached is None else _own_rows(cached, positions)
    inputs, since_start_BT1 = jnp.concatenate([earlier, x_BTM], axis=1), _since_start(positions)[..., None]
    y_BTM: Any = sum(
        jnp.where(since_start_BT1 >= reach - tap, inputs[:, tap : tap + length], 0) * taps_WM[tap]
        for tap in range(reach + 1)
    )
    if cached is None:
        return y_BTM, None
    latest = jax.vmap(lambda row, count: jax.lax.dynamic_slice_in_dim(row, count, reach))(inputs, positions.count_B)
    return y_BTM, _with_rows(cached, latest, positions)


def delta_rule(q: Any, k: Any, v: Any, log_decay: Any, beta: Any, is_first_BT: Any, state_BHEV: Any = None) -> Any:
    """The outputs and the last state, a chunk at a time. The backward pass keeps one state for each chunk."""
    batch, length, heads, _ = v.shape
    size = min(CHUNK, 1 << (length - 1).bit_length())

    def chunks(x: jax.Array) -> jax.Array:
        """[chunks, B, H, C, ...]. Padding has no decay and a beta of 0, so it leaves the state as it is."""
        x = jnp.pad(x, [(0, 0), (0, -length % size), (0, 0), (0, 0)])
        return x.reshape(batch, -1, size, *x.shape[2:]).transpose(1, 0, 3, 2, 4)

    inputs = q, k, v, log_decay[..., None], beta[..., None], is_first_BT[..., None, None]
    state_BHEV = jnp.zeros((batch, heads, k.shape[3], v.shape[3])) if state_BHEV is None else state_BHEV
    state_BHEV, out = jax.lax.scan(jax.checkpoint(_chunk, prevent_cse=False), state_BHEV, [*map(chunks, inputs)])
    return out.transpose(1, 0, 3, 2, 4).reshape(batch, -1, *v.shape[2:])[:, :length], state_BHEV


def _chunk(state: jax.Array, inputs: Any) -> tuple[jax.Array, jax.Array]:
    """Each token's update depends on the earlier ones', so together they solve a triangular system."""
    q, k, v, log_decay, beta, is_first = inputs
    total, document = jnp.cumsum(log_decay, axis=2), jnp.cumsum(is_first, axis=2)
    is_visible = jnp.tril(document == document.mT)
    decay_CC = jnp.exp(jnp.where(is_visible, total - total.mT, -jnp.inf))
    state_decay = jnp.exp(total) * (document == 0)
    updates = _inverse(jnp.tril(beta * (k @ k.mT) * decay_CC, -1)) @ (beta * (v - state_decay * (k @ state)))
    out = state_decay * (q @ state) + (q @ k.mT * decay_CC) @ updates
    return state_decay[:, :, -1:] * state + (k.mT * decay_CC[:, :, -1:]) @ updates, out


def _inverse(lower: jax.Array) -> jax.Array:
    """Of I + `lower`, by forward substitution on diagonal blocks that double in size. It needs only matmuls."""
    place, inverse = jnp.arange(size := lower.shape[-1]), jnp.eye(lower.shape[-1])
    for level in range(size.bit_length() - 1):
        joining = jnp.where((place[:, None] ^ place) >> level == 1, lower, 0)
        with jax.default_matmul_precision("highest"):
            inverse -= inverse @ joining @ inverse if level else joining
    return inverse


def _since_start(positions: Positions) -> jax.Array:
    return positions.index_BT - (0 if positions.document_start_BT is None else positions.document_start_BT)


def _own_rows(cached: jax.Array, positions: Positions) -> jax.Array:
    return cached if positions.cache_row_B is None else cached[positions.cache_row_B]


def _with_rows(cached: jax.Array, rows: jax.Array, positions: Any) -> jax.Array:
    if positions.cache_row_B is None:
        return rows
    return cached.at[jnp.where(positions.count_B > 0, positions.cache_row_B, len(cached))].set(rows, mode="drop")


def _unit(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + _L2_EPS)


# Mamba 2's starting values, which give the heads memories from about one token to a thousand.
def _a_log(key: jax.Array, heads: int) -> jax.Array:
    return jnp.log(jax.random.uniform(key, (heads,), minval=1, maxval=16))


def _dt_bias(key: jax.Array, heads: int) -> jax.Array:
    return jnp.log(jnp.expm1(10 ** jax.random.uniform(key, (heads,), minval=-3, maxval=-1)))


def _taps(key: jax.Array, taps: int, channels: int) -> jax.Array:
    return jax.random.uniform(key, (taps, channels), minval=-1, maxval=1) * taps**-0.5
