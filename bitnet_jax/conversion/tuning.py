"""Gradient steps on a ternary block's codes, scales and gains, toward what the float model computes."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from bitnet_jax.conversion.blocks import BlockRunner, BlockWeights, Hidden, OuterWeights
from bitnet_jax.conversion.rounding import Rounded

_CODE_RATE = 0.02
"""In steps of the grid."""
_SCALE_RATE = 0.01
"""As a share of a scale or a gain."""
_WARMUP_STEPS = 10
_HEAD_TOKENS = 256
"""In a step of the last block: a token costs far more in the head than in a block."""

_ADAM = optax.scale_by_adam(0.9, 0.99, eps=1e-12)

# (the runner, the student's output, the teacher's, the student's outer, the teacher's) -> a number
Loss = Callable[[BlockRunner, Hidden, Hidden, Any, Any], jax.Array]


def tune_block(
    runner: BlockRunner, weights: BlockWeights, inputs: Sequence[Hidden], targets: Sequence[Hidden], steps: int
) -> BlockWeights:
    return _tune(runner, _error, weights, None, [*zip(inputs, targets, strict=True)], steps)[0]


def tune_last_block(
    runner: BlockRunner,
    weights: BlockWeights,
    outer: OuterWeights,
    inputs: Sequence[Hidden],
    targets: Sequence[Hidden],
    steps: int,
) -> tuple[BlockWeights, jax.Array]:
    """Toward the float model's predictions, which also tunes the final norm. Returns that norm's gain too."""
    rows = max(_HEAD_TOKENS // inputs[0].x_BTD.shape[1], 1)
    pairs = jax.tree.map(
        lambda x: x[:rows, :_HEAD_TOKENS] if np.ndim(x) else x, [*zip(inputs, targets, strict=True)][:steps]
    )
    weights, tuned = _tune(runner, _divergence, weights, outer, pairs, steps)
    return weights, tuned.gain_D


def median_error(ours: Sequence[Hidden], theirs: Sequence[Hidden]) -> float:
    """Not the mean: a block can blow up one token a hundredfold, which would hide all the others."""
    return float(np.median([_token_errors(*pair) for pair in zip(ours, theirs, strict=True)]))


@jax.jit
def _token_errors(ours: Hidden, theirs: Hidden) -> jax.Array:
    """Each token's squared error as a share of its own size, so that a few huge ones don't decide."""
    return jnp.square(ours.x_BTD - theirs.x_BTD).sum(-1) / (jnp.square(theirs.x_BTD).sum(-1) + 1e-12)


def _error(_: BlockRunner, ours: Hidden, theirs: Hidden, *__: Any) -> jax.Array:
    return _token_errors(ours, theirs).mean()


def _divergence(
    runner: BlockRunner, ours: Hidden, theirs: Hidden, our_outer: OuterWeights, their_outer: OuterWeights
) -> jax.Array:
    features = runner.features(our_outer, ours), runner.features(their_outer, theirs)
    found, wanted = (jax.nn.log_softmax(head.logits(hidden_BTD)) for hidden_BTD, head in features)
    return (jnp.exp(wanted) * (wanted - found)).sum(-1).mean()


def _tune(
    runner: BlockRunner,
    loss: Loss,
    weights: BlockWeights,
    outer: Any,
    pairs: Sequence[tuple[Hidden, Hidden]],
    steps: int,
) -> tuple[BlockWeights, Any]:
    changes = jax.tree.map(jnp.zeros_like, (weights, outer and outer.gain_D))
    moments = _ADAM.init(changes)
    for step in range(steps):
        rate = min((step + 1) / _WARMUP_STEPS, 1 - step / steps)
        changes, moments = _step(runner, loss, weights, outer, changes, moments, pairs[step % len(pairs)], rate)
        jax.block_until_ready(changes)  # Or Ctrl-C would have to wait for all the steps.
    return _changed(weights, outer, changes)


@partial(jax.jit, static_argnums=(0, 1), donate_argnums=(4, 5))
def _step(
    runner: BlockRunner,
    loss: Loss,
    weights: BlockWeights,
    outer: Any,
    changes: Any,
    moments: Any,
    pair: Any,
    rate: float,
) -> tuple[Any, Any]:
    def loss_of(changes: Any) -> jax.Array:
        our_weights, our_outer = _changed(weights, outer, changes)
        return loss(runner, runner.run(our_weights, pair[0], with_gradients=True), pair[1], our_outer, outer)

    directions, moments = _ADAM.update(jax.grad(loss_of)(changes), moments)
    return optax.tree.add_scale(changes, -rate, directions), moments


def _changed(weights: BlockWeights, outer: Any, changes: Any) -> tuple[BlockWeights, Any]:
    """Adam moves each of the `changes` by about 1 a step. The learning rates turn that into the weights' units."""

    def scaled(values: jax.Array, change: jax.Array) -> jax.Array:
        return values * jnp.exp(_SCALE_RATE * change)

    def moved(matrix: Rounded, change: Rounded) -> Rounded:
        steps_IO = matrix.steps_IO + _CODE_RATE * change.steps_IO
        return matrix._replace(steps_IO=steps_IO, scale_GO=scaled(matrix.scale_GO, change.scale_GO))

    block, final_gain = changes
    matrices = {name: moved(matrix, block.matrices[name]) for name, matrix in weights.matrices.items()}
    tuned_outer = outer and outer._replace(gain_D=scaled(outer.gain_D, final_gain))
    return BlockWeights(jax.tree.map(scaled, weights.gains, block.gains), matrices), tuned_outer
