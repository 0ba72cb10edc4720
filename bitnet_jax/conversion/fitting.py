"""A first ternary block, without gradients: least squares and rounding, one projection after another.

Each is fitted on what the ternary model so far feeds it, to what the float model computes there. So each makes up for
some of the error before it.
"""

from collections.abc import Collection, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bitnet_jax.architectures.experts import by_expert
from bitnet_jax.backends.tensors import Tensor, block_tensors, first_of_kind
from bitnet_jax.config import ModelConfig
from bitnet_jax.conversion.blocks import BlockRunner, BlockWeights, Hidden
from bitnet_jax.conversion.rounding import WIDE_TOP, Rounded, round_matrix
from bitnet_jax.core.model import Layer

_RIDGE = 0.05
_LOUDEST_INPUT = 6
"""Times the median input. A louder one would set its token's int8 scale, and leave the others few levels."""
_WIDEST_FACTOR = 64


class Source(NamedTuple):
    """Where a projection's input comes from, so that a factor for each input can be folded in there."""

    norm: str
    producer: str | None = None
    """The projection whose outputs it reads, if that norm is absent."""
    float_readers: tuple[str, ...] = ()
    """Other matrices that read the norm's output."""


_SOURCES = {
    "query": Source("attention_norm"),
    "output": Source("attention_sub_norm", "value"),
    "gate": Source("ffn_norm"),
    "down": Source("ffn_sub_norm", "up"),
    "delta_qkv": Source("attention_norm", None, ("delta_beta/kernel", "delta_decay/kernel")),
    "shared_down": Source("shared_sub_norm", "shared_up"),
}

Stage = tuple[Tensor, ...]
"""Projections that read the same input."""


def stages_of(config: ModelConfig, layer: Layer) -> list[Stage]:
    tensors = block_tensors(config, "projection", first_of_kind(config, layer))
    return [
        tuple(each for each in tensors if each.input == first.name) for first in tensors if first.input == first.name
    ]


def fit_block(
    runner: BlockRunner, floats: BlockWeights, ours: Sequence[Hidden], theirs: Sequence[Hidden], wide: Collection[str]
) -> tuple[BlockWeights, list[Hidden]]:
    """The ternary block for the inputs `ours`, and what the float block makes of the inputs `theirs`.

    The projections in `wide` get four bits.
    """
    stages, weights = stages_of(runner.config, ours[0].layer), floats
    targets = [_targets(runner, floats, hidden) for hidden in theirs]
    for stage in stages:
        products = (
            _products(runner, stage, weights, x, own.get(stage[0].name))
            for x, (own, _) in zip(ours, targets, strict=True)
        )
        sums = reduce(_added, products)
        with jax.default_matmul_precision("highest"):
            weights = _fit_stage(runner.config, stage, weights, wide, *sums)
    return weights, [hidden._replace(x_BTD=output) for hidden, (_, output) in zip(theirs, targets, strict=True)]


_added = jax.jit(partial(jax.tree.map, jnp.add), donate_argnums=0)


@partial(jax.jit, static_argnums=0)
def _targets(runner: BlockRunner, floats: BlockWeights, hidden: Hidden) -> tuple[dict[str, jax.Array], jax.Array]:
    """For each stage, the residual stream that it should leave, or else the input that it should have had.

    Experts have none, as the two models may route a token differently.
    """
    seen, firsts = runner.activations(floats, hidden), (stage[0] for stage in stages_of(runner.config, hidden.layer))
    return {
        each.name: seen.after.get(each.name, seen.inputs[each.name][0]) for each in firsts if len(each.shape) == 2
    }, seen.output


@partial(jax.jit, static_argnums=(0, 1))
def _products(runner: BlockRunner, stage: Stage, weights: BlockWeights, hidden: Hidden, target: Any) -> Any:
    """The inputs' Gram matrix, and their products with the outputs that the stage should give."""
    seen, name = runner.activations(weights, hidden), stage[0].name
    (x, *sizes), float_IO = seen.inputs[name], _side_by_side(stage, weights)
    if sizes:  # The gradient of x @ w for each expert, given x itself.
        multiply = partial(by_expert, jnp.matmul, x, sizes_GN=sizes[0])
        [gram_NII] = jax.vjp(multiply, jnp.zeros((*float_IO.shape[:-1], x.shape[-1])))[1](x)
        return gram_NII, None
    if name in seen.after:  # The next norm divides by the stream's size, so a token's error counts relative to that.
        share = jax.lax.rsqrt(jnp.square(target).mean(-1, keepdims=True) + runner.config.norm_eps)
        x, target = x * share, (target - seen.before[name]) * share
    x_TI, target_TD = (each.reshape(-1, each.shape[-1]) for each in (x, target))
    cross_ID = x_TI.T @ target_TD
    return x_TI.T @ x_TI, {"outputs" if name in seen.after else "inputs": cross_ID}


def _side_by_side(stage: Stage, weights: BlockWeights) -> jax.Array:
    return jnp.concatenate([weights.matrices[each.name] for each in stage], axis=-1)


def _fit_stage(
    config: ModelConfig, stage: Stage, weights: BlockWeights, wide: Collection[str], gram_II: jax.Array, cross: Any
) -> BlockWeights:
    float_IO, widths = _side_by_side(stage, weights), [each.shape[-1] for each in stage]
    tops = np.float32([WIDE_TOP if each.name in wide else 1 for each in stage]).repeat(widths)
    group = config.scale_group or float_IO.shape[-2]
    if cross is None:
        each = (
            round_matrix(*_least_squares(gram, gram @ w, w), group, tops)
            for gram, w in zip(gram_II, float_IO, strict=True)
        )
        rounded = jax.tree.map(lambda *experts: jnp.stack(experts), *each)._replace(top=jnp.asarray(tops))
    else:
        w_IO, gram_II = _least_squares(
            gram_II, cross["outputs"] if "outputs" in cross else cross["inputs"] @ float_IO, float_IO
        )
        weights, factor_I = _evened(config, stage[0].name, weights, _evening_factors(w_IO, gram_II))
        rounded = round_matrix(w_IO * factor_I[:, None], gram_II / factor_I / factor_I[:, None], group, tops)
    pieces = (jnp.split(each, np.cumsum(widths[:-1], dtype=int), axis=-1) for each in rounded)
    fitted = dict(zip((each.name for each in stage), map(Rounded, *pieces), strict=True))
    return weights._replace(matrices=weights.matrices | fitted)


def _evened(config: ModelConfig, name: str, weights: BlockWeights, factor_I: jax.Array) -> tuple[BlockWeights, Any]:
    """Divides each input by a factor, where there is a place for that. Returns the factors that it used.

    With its weights multiplied by the same factor, nothing changes until they are rounded.
    """
    if config.rotation or not (source := _SOURCES.get(name)):
        return weights, jnp.ones_like(factor_I)
    gains, matrices = dict(weights.gains), dict(weights.matrices)
    if source.norm in gains:
        gains[source.norm] /= factor_I
        gains |= {reader: gains[reader] * factor_I[:, None] for reader in source.float_readers}
    else:
        assert source.producer
        # Several heads may read the same value, and then need the same factor.
        shape = (config.kv_head_count, -1, config.head_size) if source.producer == "value" else (1, 1, -1)
        shared = jnp.exp(jnp.log(factor_I).reshape(shape).mean(1, keepdims=True))
        factor_I = jnp.broadcast_to(shared, factor_I.reshape(shape).shape).reshape(-1)
        producer = matrices[source.producer]
        matrices[source.producer] = producer._replace(scale_GO=producer.scale_GO / shared.reshape(-1))
    return BlockWeights(gains, matrices), factor_I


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
