"""`model.experts`: a mixture of ternary experts, as in Qwen3-MoE. A token computes only its own, and none is dropped.

Axes: N experts, K a token's experts, G groups of tokens that are sorted apart, R a group's rows: K for each token.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from bitnet_jax.architectures import float_linear
from bitnet_jax.core.model import Arithmetic, BitLinear, FeedForward, Weights, low_rank

_TILES_PER_EXPERT = 4
"""On average. Padding adds at most one more, so a quarter to the arithmetic."""


class Experts(FeedForward):
    @nn.compact
    def __call__(self, x_BTD: jax.Array) -> jax.Array:
        config, x_BTD = self.config, self.norm("ffn_norm")(x_BTD)
        rotated_BTD, (shares_GTK, chosen_GTK) = self.rotated(x_BTD), self.route(x_BTD)
        chosen_GR = chosen_GTK.reshape(len(chosen_GTK), -1)
        order_GR, sizes_GN = jnp.argsort(chosen_GR), jax.vmap(partial(jnp.bincount, length=config.experts))(chosen_GR)
        row_GTK = jax.vmap(lambda own: own.at[own].set(jnp.arange(len(own)), unique_indices=True))(order_GR).reshape(
            chosen_GTK.shape
        )
        rows_GRD = dispatch(rotated_BTD.reshape(*chosen_GTK.shape[:2], -1).astype(self.dtype), order_GR, row_GTK)

        def experts(name: str, features: int, rows: jax.Array) -> jax.Array:
            return self.linear(name, features, name == "down", GroupedLinear)(rows, sizes_GN)  # type: ignore[call-arg]

        hidden = self.gated(experts("gate", config.ffn, rows_GRD), experts("up", config.ffn, rows_GRD))
        hidden = self.norm("ffn_sub_norm")(hidden) if config.sub_norms else hidden
        out_GRD = experts("down", config.width, self.rotated(hidden))
        out_BTD = combine(out_GRD, shares_GTK, order_GR, row_GTK).reshape(x_BTD.shape)
        return out_BTD + self.shared(x_BTD, rotated_BTD) if config.shared_ffn else out_BTD

    def route(self, x_BTD: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Each token's experts, and their shares of its output. The balance loss is Switch Transformer's."""
        config, count = self.config, self.config.experts or 1
        probabilities = jax.nn.softmax(float_linear(self, "router", count)(x_BTD)).reshape(self.groups(), -1, count)
        chosen_GTK = jax.lax.top_k(probabilities, config.experts_per_token)[1]
        is_chosen_GTKN = jax.nn.one_hot(chosen_GTK, count)  # A masked sum's gradient needs no scatter.
        shares_GTK, load_N = (is_chosen_GTKN * probabilities[:, :, None]).sum(-1), is_chosen_GTKN.mean((0, 1, 2))
        self.sow("losses", "balance", config.balance_loss / config.layers * count * load_N @ probabilities.mean((0, 1)))
        self.sow("metrics", "load", load_N)
        self.sow("metrics", "busiest_load", load_N.max())
        return shares_GTK / shares_GTK.sum(-1, keepdims=True) if config.normalize_routing else shares_GTK, chosen_GTK

    @property
    def dtype(self) -> Any:
        """The experts' own. Rounding to it before the tokens are copied halves the copies."""
        params = self.parent.variables.get("params", {})  # type: ignore[union-attr]
        return params.get("gate", {}).get("arithmetic", Arithmetic()).dtype

    def groups(self) -> int:
        """A back end makes this the batch's shards, so that no token leaves its device."""
        return 1

    def shared(self, x_BTD: jax.Array, rotated_BTD: jax.Array) -> jax.Array:
        gate, up = (self.linear(f"shared_{name}", self.config.shared_ffn or 0)(rotated_BTD) for name in ("gate", "up"))
        hidden = self.gated(gate, up)
        hidden = self.norm("shared_sub_norm")(hidden) if self.config.sub_norms else hidden
        out_BTD = self.linear("shared_down", self.config.width, writes_residual=True)(self.rotated(hidden))
        return out_BTD * jax.nn.sigmoid(float_linear(self, "shared_router", 1)(x_BTD))


class GroupedLinear(BitLinear):
    """A BitLinear for each expert, on rows that are sorted by expert."""

    @nn.compact
    def __call__(self, x_GRI: jax.Array, sizes_GN: jax.Array) -> jax.Array:  # type: ignore[override]
        weights = self.weights(sizes_GN.shape[1], x_GRI.shape[2])
        y_GRO = self.multiply_groups(x_GRI, weights, sizes_GN)
        if adapter := self.variables["params"].get("adapter"):
            change_GRO = by_expert(partial(low_rank, weights.arithmetic.dtype), x_GRI, adapter, sizes_GN)
            y_GRO = (y_GRO + change_GRO).astype(y_GRO.dtype)
        return checkpoint_name(y_GRO, "projection")

    def multiply_groups(self, x_GRI: jax.Array, weights: Weights, sizes_GN: jax.Array) -> jax.Array:
        return by_expert(self.multiply, x_GRI, weights, sizes_GN)


def by_expert(multiply: Callable[..., jax.Array], x_GRI: jax.Array, stacked: Any, sizes_GN: jax.Array) -> jax.Array:
    """`multiply(rows, one expert's part of stacked)`. For fixed shapes, an expert's rows are padded to tiles."""
    rows, experts = x_GRI.shape[1], sizes_GN.shape[1]
    size = -(-rows // (_TILES_PER_EXPERT * experts))
    tiles = (rows + experts * (size - 1)) // size

    @jax.checkpoint  # Or each tile's copy of its weights would be kept.
    def of_tile(tile: jax.Array, expert: jax.Array) -> jax.Array:
        return multiply(tile, jax.tree.map(lambda each: jnp.asarray(each)[expert], stacked))

    def of_group(x_RI: jax.Array, sizes_N: jax.Array) -> jax.Array:
        padding_N, expert_of = -sizes_N % size, partial(jnp.searchsorted, side="right", method="compare_all")
        expert_R = expert_of(jnp.cumsum(sizes_N), jnp.arange(rows))
        place_R = jnp.arange(rows) + (jnp.cumsum(padding_N) - padding_N)[expert_R]
        padded = jnp.zeros((tiles * size, x_RI.shape[1]), x_RI.dtype).at[place_R].set(x_RI, unique_indices=True)
        tile_experts = expert_of(jnp.cumsum(sizes_N + padding_N), size * jnp.arange(tiles)).clip(max=experts - 1)
        results = jax.vmap(of_tile)(padded.reshape(tiles, size, -1), tile_experts)
        return results.reshape(tiles * size, -1).at[place_R].get(unique_indices=True)

    return jax.vmap(of_group)(x_GRI, sizes_GN)


# `order_GR` and `row_GTK` are inverse permutations, so these two have gathers as gradients, and need no scatter.
@jax.custom_vjp
def dispatch(x_GTD: jax.Array, order_GR: jax.Array, row_GTK: jax.Array) -> jax.Array:
    return _gather(x_GTD, order_GR // row_GTK.shape[2])


@jax.custom_vjp
def combine(y_GRD: jax.Array, shares_GTK: jax.Array, order_GR: jax.Array, row_GTK: jax.Array) -> Any:
    return sum(y_GTD * shares_GTK[..., k, None] for k, y_GTD in enumerate(_by_choice(y_GRD, row_GTK)))


def _combine_backward(kept: Any, d_GTD: jax.Array) -> Any:
    y_GRD, shares_GTK, order_GR, row_GTK = kept
    d_GRD = dispatch(d_GTD, order_GR, row_GTK) * _gather(shares_GTK.reshape(*order_GR.shape, 1), order_GR)
    d_shares = [(y_GTD * d_GTD).sum(-1) for y_GTD in _by_choice(y_GRD, row_GTK)]
    return d_GRD.astype(y_GRD.dtype), jnp.stack(d_shares, axis=2), None, None


dispatch.defvjp(
    lambda *inputs: (dispatch(*inputs), inputs[2]), lambda row_GTK, d_GRD: (sum(_by_choice(d_GRD, row_GTK)), None, None)
)
combine.defvjp(lambda *inputs: (combine(*inputs), inputs), _combine_backward)


def _by_choice(y_GRD: jax.Array, row_GTK: jax.Array) -> list[jax.Array]:
    return [_gather(y_GRD, row_GT) for row_GT in jnp.unstack(row_GTK, axis=2)]


def _gather(x_GTD: jax.Array, indices: jax.Array) -> jax.Array:
    return jax.vmap(lambda x_TD, own: x_TD.at[own].get(mode="promise_in_bounds"))(x_GTD, indices)
