"""What the quantized weights and their inputs look like, layer by layer."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict

from bitnet_jax.backends.attach import Accelerated
from bitnet_jax.backends.programs import program
from bitnet_jax.backends.tensors import layers_with
from bitnet_jax.core.model import BitLinear, Tree, each_projection, entries, with_entries
from bitnet_jax.core.objectives import Batch
from bitnet_jax.core.quant import Quantized
from bitnet_jax.runs.metrics_log import Row

SIGNS = {"negative": -1, "zero": 0, "positive": 1}
_TINY = 1e-30

Statistics = dict[int, dict[str, jax.Array]]
"""By layer and name. Float layers have none."""


@program
def quantized(model: Accelerated, params: Tree) -> dict[str, Quantized]:
    """Every quantized projection in its final form."""
    return each_projection(model.config, model.quantize, params["blocks"])


@program
def measure(model: Accelerated, params: Tree, before: dict[str, Quantized], batch: Batch) -> Statistics:
    """Over each layer's quantized projections. `flip_rate` is the share of codes that one update changed."""
    config, blocks = model.config, params["blocks"]
    rounded = quantized(model, params)

    def sums(matrix: tuple[jax.Array, Quantized, jax.Array]) -> dict[str, jax.Array]:
        latent, now, old_codes = matrix
        terms = {name: jnp.sign(now.codes) == sign for name, sign in SIGNS.items()}
        terms |= {"flip_rate": now.codes != old_codes, "scale": now.scale.mean(), "matrices": jnp.ones(())}
        terms |= {"error": jnp.square(latent - now.dequantize()), "energy": jnp.square(latent)}
        return {name: jnp.float32(term.sum()) for name, term in terms.items()} | {"size": jnp.float32(latent.size)}

    totals: dict[str, Any] = defaultdict(lambda: jnp.zeros(config.layers))
    for layers in sorted({layers_with(config, name) for name in rounded}):
        names = [name for name in rounded if layers_with(config, name) == layers]
        stacks = [(entries(blocks, name)["kernel"], rounded[name], before[name].codes) for name in names]
        # A layer at a time: all their masks at once would take more memory than a training step.
        for own in jax.lax.map(lambda matrices: [*map(sums, matrices)], stacks):
            totals |= {name: totals[name].at[jnp.array(layers)].add(values) for name, values in own.items()}
    found = {name: totals[name] / totals["size"] for name in (*SIGNS, "flip_rate")}
    found["scale"] = totals["scale"] / totals["matrices"]
    found["rounding_error"] = jnp.sqrt(totals["error"] / (totals["energy"] + _TINY))
    found["activation_outliers"] = _outliers(model, params, rounded, batch)
    found = jax.tree.map(model.placement.everywhere, found)
    held = sorted({layer for name in rounded for layer in layers_with(config, name) if not config.is_float(layer)})
    return {layer: {name: values[layer] for name, values in found.items()} for layer in held}


def _outliers(model: Accelerated, params: Tree, rounded: dict[str, Quantized], batch: Batch) -> jax.Array:
    """For each layer, at its worst projection's input: the mean over tokens of the largest magnitude over the RMS.

    The largest magnitude sets a token's scale, so this says how few levels are left for the rest.
    """

    def record(call: Callable[..., Any], args: Any, options: Any, context: Any) -> Any:
        own = context.module
        if isinstance(own, BitLinear) and context.method_name == "__call__" and not own.is_initializing():
            x = jnp.float32(args[0])
            own.sow("outliers", "ratio", (abs(x).max(-1) / jnp.sqrt((x * x).mean(-1) + _TINY)).mean())
        return call(*args, **options)

    # One row for each device, through a scan, so that this is quick to compile and to run.
    rows = batch.map(lambda field: field[0, : model.placement.batch_shards])
    variables = {"params": params | {"blocks": with_entries(params["blocks"], "rounded", rounded)}}
    with nn.intercept_methods(record):
        _, sown = model.clone(unroll=False).apply(variables, *rows.inputs, method="features", mutable="outliers")
    # Flax drops what a module under `nn.vmap` sows, so such projections are left out.
    found = flatten_dict(sown["outliers"]["blocks"], sep="/")
    worst_L = jnp.zeros(model.config.layers)
    for name in [name for name in rounded if f"{name}/ratio" in found]:
        worst_L = worst_L.at[jnp.array(layers_with(model.config, name))].max(found[f"{name}/ratio"][0])
    return worst_L


def statistics_row(statistics: Statistics) -> Row:
    layers = jax.device_get(statistics)
    names = next(iter(layers.values()))
    return {f"ternary/{name}/{layer}": float(f"{own[name]:.5g}") for name in names for layer, own in layers.items()}
