"""What the ternary weights look like, layer by layer."""

from functools import partial

import jax
import jax.numpy as jnp

from bitnet_jax.model import Transformer, Tree, ternarize
from bitnet_jax.runs.metrics_log import Row

Statistics = dict[str, jax.Array]


@partial(jax.jit, static_argnums=0)
def codes_of(model: Transformer, params: Tree) -> list[jax.Array]:
    return [layer["kernel"].codes for layer in ternarize(params, model)["blocks"].values()]


@partial(jax.jit, static_argnums=0)
def measure(model: Transformer, params: Tree, codes_before: list[jax.Array]) -> Statistics:
    """Over each layer's seven projections. `flip_rate` is the share of codes that one update changed."""
    matrices = [layer["kernel"] for layer in ternarize(params, model)["blocks"].values()]
    per_layer = sum(codes[0].size for codes, _ in matrices)

    def share(masks_LIO: list[jax.Array]) -> jax.Array:
        return sum((mask.sum((1, 2)) / per_layer for mask in masks_LIO), jnp.float32(0))

    values = {"negative": -1, "zero": 0, "positive": 1}
    statistics = {name: share([codes == value for codes, _ in matrices]) for name, value in values.items()}
    statistics["flip_rate"] = share([now.codes != before for now, before in zip(matrices, codes_before, strict=True)])
    statistics["scale"] = jnp.mean(jnp.stack([scale.mean((1, 2)) for _, scale in matrices]), 0)
    return jax.tree.map(model.placement.everywhere, statistics)


def statistics_row(statistics: Statistics) -> Row:
    lists = {name: values.tolist() for name, values in jax.device_get(statistics).items()}
    layers = range(len(lists["scale"]))
    return {f"ternary/{name}/{layer}": float(f"{lists[name][layer]:.5g}") for name in lists for layer in layers}
