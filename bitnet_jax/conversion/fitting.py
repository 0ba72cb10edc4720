"""A first ternary block, without gradients: least squares and rounding, one projection after another.

Each is fitted on what the ternary model so far feeds it, to what the float model computes there. So each makes up for
some of the error before it.
"""

from collections.abc import Collection, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bitnet_jax.conversion.blocks import BlockRunner, BlockWeights, Hidden
from bitnet_jax.conversion.rounding import WIDE_TOP, Rounded, round_matrix

_RIDGE = 0.05
_LOUDEST_INPUT = 6
"""Times the median input. A louder one would set its token's int8 scale, and leave the others few levels."""
_WIDEST_FACTOR = 64


class Stage(NamedTuple):
    """Projections that read the same input."""

    names: tuple[str, ...]
    norm: str
    producer: str | None = None
    """For one that writes to the residual stream: the projection whose outputs it reads, if that norm is absent."""


STAGES = (
    Stage(("query", "key", "value"), "attention_norm"),
    Stage(("output",), "attention_sub_norm", "value"),
    Stage(("gate", "up"), "ffn_norm"),
    Stage(("down",), "ffn_sub_norm", "up"),
)


def fit_block(
    runner: BlockRunner, floats: BlockWeights, ours: Sequence[Hidden], theirs: Sequence[Hidden], wide: Collection[str]
) -> tuple[BlockWeights, list[Hidden]]:
    """The ternary block for the inputs `ours`, and what the float block makes of the inputs `theirs`.

    The projections in `wide` get four bits.
    """
    targets, weights = [_targets(runner, floats, hidden) for hidden in theirs], floats
    for index, stage in enumerate(STAGES):
        inputs, width = len(floats.matrices[stage.names[0]]), runner.config.width
        sums = jnp.zeros((inputs, inputs)), jnp.zeros((inputs, width))
        for hidden, own in zip(ours, targets, strict=True):
            sums = _add_products(runner, stage, weights, hidden, own[index], sums)
        with jax.default_matmul_precision("highest"):
            weights = _fit_stage(runner, stage, weights, wide, *sums)
    return weights, [hidden._replace(x_BTD=own[-1]) for hidden, own in zip(theirs, targets, strict=True)]


@partial(jax.jit, static_argnums=0)
def _targets(runner: BlockRunner, floats: BlockWeights, hidden: Hidden) -> list[jax.Array]:
    """For each stage, the residual stream that it should leave, or else the input that it should have had."""
    seen = runner.activations(floats, hidden)
    return [(seen.after if stage.producer else seen.inputs)[stage.names[0]] for stage in STAGES]


@partial(jax.jit, static_argnums=(0, 1), donate_argnums=5)
def _add_products(
    runner: BlockRunner,
    stage: Stage,
    weights: BlockWeights,
    hidden: Hidden,
    target: jax.Array,
    sums: tuple[jax.Array, ...],
) -> tuple[jax.Array, jax.Array]:
    seen = runner.activations(weights, hidden)
    x = seen.inputs[stage.names[0]]
    if stage.producer:  # The next norm divides by the stream's size, so a token's error counts relative to that.
        share = jax.lax.rsqrt(jnp.square(target).mean(-1, keepdims=True) + runner.config.norm_eps)
        x, target = x * share, (target - seen.before[stage.names[0]]) * share
    x_TI, target_TD = (each.reshape(-1, each.shape[-1]) for each in (x, target))
    return sums[0] + x_TI.T @ x_TI, sums[1] + x_TI.T @ target_TD


def _fit_stage(
    runner: BlockRunner,
    stage: Stage,
    weights: BlockWeights,
    wide: Collection[str],
    gram_II: jax.Array,
    cross_ID: jax.Array,
) -> BlockWeights:
    gains, matrices = dict(weights.gains), dict(weights.matrices)
    config, float_IO = runner.config, jnp.concatenate([matrices[name] for name in stage.names], axis=1)
    w_IO, gram_II = _least_squares(gram_II, cross_ID if stage.producer else cross_ID @ float_IO, float_IO)

    # Dividing an input by a factor, and multiplying its weights by it, changes nothing until they are rounded.
    factor_I = _evening_factors(w_IO, gram_II)
    if stage.norm in gains:
        gains[stage.norm] /= factor_I
    else:
        assert stage.producer
        source = matrices[stage.producer]
        # Several heads may read the same value, and then need the same factor.
        shape = (config.kv_head_count, -1, config.head_size) if stage.producer == "value" else (1, 1, -1)
        shared = jnp.exp(jnp.log(factor_I).reshape(shape).mean(1, keepdims=True))
        factor_I = jnp.broadcast_to(shared, factor_I.reshape(shape).shape).reshape(-1)
        matrices[stage.producer] = source._replace(scale_GO=source.scale_GO / shared.reshape(-1))

    group, widths = config.scale_group or len(w_IO), [matrices[name].shape[1] for name in stage.names]
    tops = np.float32([WIDE_TOP if name in wide else 1 for name in stage.names])
    rounded = round_matrix(w_IO * factor_I[:, None], gram_II / factor_I / factor_I[:, None], group, tops.repeat(widths))
    pieces = (jnp.split(each, np.cumsum(widths[:-1], dtype=int), axis=-1) for each in rounded)
    matrices |= dict(zip(stage.names, map(Rounded, *pieces), strict=True))
    return BlockWeights(gains, matrices)


@jax.jit
def _least_squares(gram_II: jax.Array, cross_IO: jax.Array, float_IO: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Ridge regression toward the float weights, for inputs that the text barely excites. Also returns the Hessian."""
    energy_I = jnp.diag(gram_II)
    pull_I = _RIDGE * (energy_I + jnp.median(energy_I)) / 2 + 1e-6 * energy_I.mean() + 1e-12
    gram_II += jnp.diag(pull_I)
    return jax.scipy.linalg.solve(gram_II, cross_IO + pull_I[:, None] * float_IO, assume_a="pos"), gram_II


@jax.jit
def _evening_factors(w_IO: jax.Array, gram_II: jax.Array) -> jax.Array:
    """They give each input's weights the same size, as three levels need, but bring the loudest inputs down."""
    squares_IO = jnp.square(w_IO) + 1e-20
    factor_I, loudness_I = jax.lax.rsqrt((squares_IO / squares_IO.mean(0)).mean(1)), jnp.sqrt(jnp.diag(gram_II))
    factor_I = jnp.maximum(factor_I, loudness_I / (_LOUDEST_INPUT * jnp.median(loudness_I / factor_I)))
    return jnp.clip(factor_I / jnp.median(factor_I), 1 / _WIDEST_FACTOR, _WIDEST_FACTOR)
