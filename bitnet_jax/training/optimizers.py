"""Learning-rate schedules and optimizers. To add an optimizer, write one function and list it in OPTIMIZERS."""

from collections.abc import Callable

import jax
import optax

from bitnet_jax.config import OptimizerConfig
from bitnet_jax.model import Tree

MAX_DEFAULT_WARMUP = 2000
ADAM_EPS = 1e-8


def warmup_steps(config: OptimizerConfig, total_steps: int) -> int:
    return min(total_steps // 20, MAX_DEFAULT_WARMUP) if config.warmup_steps is None else config.warmup_steps


def make_schedule(config: OptimizerConfig, total_steps: int) -> optax.Schedule:
    """The rate of the update that follows `step` finished ones."""
    peak, warmup = config.lr, warmup_steps(config, total_steps)
    decay_steps = max(total_steps - warmup, 1)
    decay = {
        "cosine": optax.cosine_decay_schedule(peak, decay_steps, config.final_lr_fraction),
        "linear": optax.linear_schedule(peak, peak * config.final_lr_fraction, decay_steps),
        "constant": optax.constant_schedule(peak),
    }[config.schedule]
    # The ramp starts above zero, so that the first batch isn't wasted.
    return optax.join_schedules([optax.linear_schedule(peak / (warmup + 1), peak, max(warmup, 1)), decay], [warmup])


def all_but_norms(params: Tree) -> Tree:
    return jax.tree.map_with_path(lambda path, _: path[-1].key != "gain", params)


def adamw(config: OptimizerConfig, learning_rate: jax.Array) -> optax.GradientTransformation:
    return optax.adamw(
        learning_rate, config.beta1, config.beta2, ADAM_EPS, weight_decay=config.weight_decay, mask=all_but_norms
    )


def muon(config: OptimizerConfig, learning_rate: jax.Array) -> optax.GradientTransformation:
    """Muon for the projections, each layer's matrix on its own; AdamW for the embedding, head and norms."""

    def labels(params: Tree) -> Tree:
        return jax.tree.map_with_path(lambda path, _: "muon" if path[-1].key == "kernel" else "adamw", params)

    def stacked_matrices(params: Tree) -> Tree:
        return jax.tree.map(lambda _: optax.contrib.MuonDimensionNumbers(reduction_axis=1, output_axis=2), params)

    projections = optax.chain(
        optax.contrib.scale_by_muon(weight_dimension_numbers=stacked_matrices),
        optax.stateless_with_tree_map(lambda update, _: update * max(1, update.shape[2] / update.shape[1]) ** 0.5),
        optax.add_decayed_weights(config.weight_decay),
        optax.scale_by_learning_rate(learning_rate),
    )
    return optax.partition({"muon": projections, "adamw": adamw(config, learning_rate)}, labels)


# Each takes the rate as a value: the schedule follows the run's step, which also counts skipped updates.
OPTIMIZERS: dict[str, Callable[[OptimizerConfig, jax.Array], optax.GradientTransformation]] = {
    "adamw": adamw,
    "muon": muon,
}
