"""What the ternary weights look like, layer by layer."""

from functools import partial

import jax
import jax.numpy as jnp

from bitnet_jax.model import Transformer, Tree, ternarize
from bitnet_jax.runs.metrics_log import Row

CODE_NAMES = {"negative": -1, "zero": 0, "positive": 1}

Statistics = dict[str, jax.Array]


@partial(jax.jit, static_argnums=0)
def codes_of(model: Transformer, params: Tree) -> list[jax.Array]:
    return [layer["kernel"].codes for layer in ternarize(params, model)["blocks"].values()]


@partial(jax.jit, static_argnums=0)
def measure(model: Transformer, params: Tree, codes_before: list[jax.Array]) -> Statistics:
    """Over each layer's seven projections. `flip_rate` is the share of codes that one update changed."""
    matrices = [layer["kernel"] for layer in ternarize(params, model)["blocks"].values()]

    def of_layer(layer: tuple[list[jax.Array], list[jax.Array]]) -> Statistics:
        now, before = layer
        masks = {name: [codes == value for codes in now] for name, value in CODE_NAMES.items()}
        masks["flip_rate"] = [new != old for new, old in zip(now, before, strict=True)]
        size = float(sum(codes.size for codes in now))
        return {name: jnp.stack([mask.sum() for mask in found]).sum() / size for name, found in masks.items()}

    # A layer at a time: all their masks at once would take more memory than a training step.
    statistics = jax.lax.map(of_layer, ([codes for codes, _ in matrices], codes_before))
    statistics["scale"] = jnp.mean(jnp.stack([scale.mean((1, 2)) for _, scale in matrices]), 0)
    return jax.tree.map(model.placement.everywhere, statistics)


def statistics_row(statistics: Statistics) -> Row:
    lists = {name: values.tolist() for name, values in jax.device_get(statistics).items()}
    layers = range(len(lists["scale"]))
    return {f"ternary/{name}/{layer}": float(f"{lists[name][layer]:.5g}") for name in lists for layer in layers}
