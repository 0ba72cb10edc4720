"""What the quantized weights and their inputs look like, layer by layer."""

from collections.abc import Callable
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict

from bitnet_jax.backends.attach import Accelerated
from bitnet_jax.core.model import BitLinear, Tree, each_projection, entries, with_entries
from bitnet_jax.core.objectives import Batch
from bitnet_jax.core.quant import Quantized
from bitnet_jax.runs.metrics_log import Row

SIGNS = {"negative": -1, "zero": 0, "positive": 1}
_TINY = 1e-30

Statistics = dict[int, dict[str, jax.Array]]
"""By layer and name. Float layers have none."""


@partial(jax.jit, static_argnums=0)
def quantized(model: Accelerated, params: Tree) -> dict[str, Quantized]:
    """Every quantized projection in its final form."""
    return each_projection(model.config, model.quantize, params["blocks"])


@partial(jax.jit, static_argnums=0)
def measure(model: Accelerated, params: Tree, before: dict[str, Quantized], batch: Batch) -> Statistics:
    """Over each layer's quantized projections. `flip_rate` is the share of codes that one update changed."""
    config, blocks = model.config, params["blocks"]
    rounded = quantized(model, params)

    def of_layer(matrices: list[tuple[jax.Array, Quantized, jax.Array]]) -> dict[str, jax.Array]:
        def total(term: Callable[[jax.Array, Quantized, jax.Array], jax.Array]) -> jax.Array:
            return jnp.stack([term(*matrix).sum() for matrix in matrices]).sum(dtype=jnp.float32)

        size = float(sum(latent.size for latent, _, _ in matrices))
        error = total(lambda latent, now, _: jnp.square(latent - now.dequantize()))
        return {
            **{name: total(partial(_has_sign, sign)) / size for name, sign in SIGNS.items()},
            "flip_rate": total(lambda _, now, before: now.codes != before) / size,
            "scale": total(lambda _, now, __: now.scale.mean()) / len(matrices),
            "rounding_error": jnp.sqrt(error / (total(lambda latent, *_: jnp.square(latent)) + _TINY)),
        }

    # A layer at a time: all their masks at once would take more memory than a training step.
    found = jax.lax.map(
        of_layer, [(entries(blocks, name)["kernel"], rounded[name], before[name].codes) for name in rounded]
    )
    found["activation_outliers"] = _outliers(model, params, rounded, batch)
    found = jax.tree.map(model.placement.everywhere, found)
    layers = [layer for layer in range(config.layers) if not config.is_float(layer)]
    return {layer: {name: values[layer] for name, values in found.items()} for layer in layers}


def _has_sign(sign: int, _: jax.Array, now: Quantized, __: jax.Array) -> jax.Array:
    return jnp.sign(now.codes) == sign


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
    # Flax drops what a module under `nn.vmap` sows, so stacked experts are left out.
    found = flatten_dict(sown["outliers"]["blocks"], sep="/")
    ratios = [found[f"{name}/ratio"][0] for name in rounded if f"{name}/ratio" in found]
    return jnp.stack(ratios or [jnp.zeros(model.config.layers)]).max(0)


def statistics_row(statistics: Statistics) -> Row:
    layers = jax.device_get(statistics)
    names = next(iter(layers.values()))
    return {f"ternary/{name}/{layer}": float(f"{own[name]:.5g}") for name in names for layer, own in layers.items()}
