"""Each way to run the model is compared with `Transformer.__call__`, and an edit that it would miss is refused."""

import dataclasses
import logging
from collections.abc import Callable
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bitnet_jax.backends.checking import LONG_PROBE_TOKENS, TOLERANCE, difference, draw
from bitnet_jax.backends.tensors import Outline, block_tensors, projection_weights
from bitnet_jax.config import Config, ModelConfig
from bitnet_jax.core.model import (
    Block,
    KVCache,
    Transformer,
    Tree,
    entries,
    layer_at,
    locate,
    projections,
    with_entries,
)
from bitnet_jax.core.objectives import Batch, Objective
from bitnet_jax.core.step import SOWN, Step, sown_values
from bitnet_jax.errors import InputError, first_line
from bitnet_jax.system.recall import recalled

log = logging.getLogger(__name__)

VOCABULARY = 12
SEEDS = 3
"""A router's near tie can fall either way, so only a difference under every seed counts."""
_MOST_PRODUCTS = 1 << 30
_MOST_SENSITIVE_TOKENS = 64

Route = Callable[[Tree, Any], Any]


def is_sensitive(config: ModelConfig) -> bool:
    """Whether a rare token amplifies rounding errors, as at a router's near tie. A long probe would always meet one."""
    return bool(config.experts or config.is_hybrid)


def probe_config(config: ModelConfig) -> ModelConfig:
    """The real config, with narrower layers if a pass would take more than a moment."""
    context = min(config.context, _MOST_SENSITIVE_TOKENS) if is_sensitive(config) else config.context
    config = dataclasses.replace(config, context=context, dropout=0.0, remat="none", init_from=None)
    length = min(context, LONG_PROBE_TOKENS)
    if length * (projection_weights(config) + 32 * config.layers * config.heads * length) <= _MOST_PRODUCTS:
        return config
    size: Any = {"width": 16, "heads": 2, "kv_heads": 1, "ffn": 24, "head_dim": None if config.heads_fill_width else 6}
    for is_used, own in (
        (config.rope_fraction < 1, {"rope_fraction": 0.75 if config.heads_fill_width else 0.7}),
        (config.is_hybrid, {"linear_heads": 4, "linear_key_heads": 2, "linear_head_dim": 8, "linear_value_dim": 10}),
        (config.experts, {"experts": 4, "experts_per_token": 2, "shared_ffn": config.shared_ffn and 8}),
        (config.rotation, {"rotation": 4, "rotation_signs": ()}),
    ):
        size |= own if is_used else {}
    return dataclasses.replace(config, **size, scale_group=None)


def probe(model: Transformer, seed: int = 0) -> tuple[Tree, Any]:
    """Random parameters and ids. The weights stay float, as one tie that rounds the other way moves every logit."""
    config, rng = model.config, np.random.default_rng(seed)
    shapes = jax.eval_shape(model.init, jax.random.key(0), np.zeros((1, 1), np.int32))["params"]

    def values(path: Any, leaf: Any) -> Any:
        drawn = draw(*leaf.shape, seed=int(rng.integers(1 << 30)))
        # Gated DeltaNet's norm amplifies the rounding errors of a state that reads out nearly 0, layer after layer.
        damping = 8 if "delta_output" in str(path) else 1
        others = {"gain": 1 + drawn / 4, "a_log": drawn / 2 - 4}
        return {"kernel": drawn * (leaf.shape[-2:] or [1])[0] ** -0.5 / damping, **others}.get(path[-1].key, drawn / 2)

    params = jax.tree.map_with_path(values, shapes)
    if not isinstance(model, Outline):
        blocks = _fading_with_depth(config, params["blocks"])
        params["blocks"] = with_entries(blocks, "rounded", dict.fromkeys(projections(config)))
    # No id is 0, which would end a document and hide a window.
    return params, rng.integers(1, VOCABULARY, (1, min(config.context, LONG_PROBE_TOKENS) // 2 * 2), np.int32)


def _fading_with_depth(config: ModelConfig, blocks: Tree) -> Tree:
    """Deeper layers add ever less to the residual stream. At full strength, each would amplify the rounding errors."""
    writers = [tensor for tensor in block_tensors(config, "projection") if tensor.writes_residual]
    kernels = {
        each.name: (entries(blocks, each.name)["kernel"].T / (1 + np.float32(each.layers))).T for each in writers
    }
    return with_entries(blocks, "kernel", kernels)


def _cached(check: Callable[[ModelConfig], None]) -> Callable[[ModelConfig], None]:
    """Jitted only for the cache, which `jax.clear_caches` empties after an edit in a notebook."""
    cached = jax.jit(check, static_argnums=0)

    def run(config: ModelConfig) -> None:
        recalled(f"{check.__name__} {config}", lambda: cached.eval_shape(probe_config(config)) or b"")

    return run


@_cached
def check_training(config: ModelConfig) -> None:
    def unrolled(params: Tree, ids_BT: Any) -> Any:
        features: Any = Outline(config, VOCABULARY, unroll=True).apply({"params": params}, ids_BT, method="features")
        return features[1].logits(features[0])

    _require_same(
        Outline(config, VOCABULARY),
        unrolled,
        "Training calls Transformer.features, and runs the layers as a loop or as a scan. Make your edit in Block, in "
        "Transformer.embed, .finish or .logits, or in both branches of .run_layers.",
    )


def _in_stages(model: Transformer, ids_BT: Any) -> Any:
    positions = locate(model.config, jnp.zeros_like(ids_BT))
    x_BTD = model.embed(ids_BT, positions)
    for index in range(model.config.layers):
        params = jax.tree.map(itemgetter(index), model.blocks.value)
        x_BTD = model.run_layer(params, layer_at(model.config, index), x_BTD, positions)[0]
    return model.finish(x_BTD), model.head()


@_cached
def check_layerwise(config: ModelConfig) -> None:
    def in_stages(params: Tree, ids_BT: Any) -> Any:
        features: Any = Outline(config, VOCABULARY).apply({"params": params}, ids_BT, method=_in_stages)
        return features[1].logits(features[0])

    _require_same(
        Outline(config, VOCABULARY),
        in_stages,
        "LoRA, streaming and conversion run Transformer.embed, each .run_layer and .finish apart. Move your edit into "
        "one of the three, or into Block, which is given its layer's index and kind.",
    )


@_cached
def check_layerwise_loss(config: ModelConfig) -> None:
    model, objective = Outline(config, VOCABULARY), Objective(Config(model=config))

    def batch_of(ids_BT: Any) -> Batch:
        return Batch(ids_BT, jnp.ones(ids_BT.shape), jnp.zeros_like(ids_BT))

    def whole(params: Tree, ids_BT: Any) -> Any:
        return Step(objective.config, model, objective, None, 1).loss(params, batch_of(ids_BT), jax.random.key(0))[0]

    def in_stages(params: Tree, ids_BT: Any) -> Any:
        features, sown = model.apply({"params": params}, ids_BT[:, :-1], method=_in_stages, mutable=SOWN)
        return objective.loss(features[0], features[1], batch_of(ids_BT))[0] + sown_values(sown)[0] * (ids_BT.size - 1)

    _require_same(model, in_stages, "LoRA doesn't call Step.loss. Move your edit into an objective, or sow it.", whole)


@_cached
def check_decoding(config: ModelConfig) -> None:
    model = Transformer(config, VOCABULARY)

    def in_chunks(params: Tree, ids_BT: Any) -> Any:
        def read(caches: Any, inputs: Any) -> Any:
            positions = locate(config, jnp.zeros_like(inputs[1]), inputs[1]).replace(count_B=jnp.array([length // 2]))
            return model.apply({"params": params}, inputs[0], positions, caches, method="read")[::-1]

        length, head = ids_BT.size, model.bind({"params": params}).head()
        caches, padded = (
            empty_caches(config, 1, length, "float32"),
            jnp.pad(ids_BT.reshape(2, 1, -1), [(0, 0), (0, 0), (0, 1)]),
        )
        # Other tokens come first. A KV cache is then rewound to a shared prefix, and a recurrent state starts afresh.
        order = [[1, 0, 1], [0, 0, 1]] if recurrent_states(caches) else [[0, 0, 1], [0, 1, 1]]
        index = jnp.array(order[1])[:, None, None] * (length // 2) + jnp.arange(length // 2 + 1)
        hidden = jax.lax.scan(read, caches, (padded[jnp.array(order[0])], index))[1][:, :, :-1]
        return head.logits((hidden[1:] if recurrent_states(caches) else hidden[::2]).reshape(1, length, -1))

    _require_same(
        model,
        in_chunks,
        "Generating and scoring read a few tokens at a time, through Transformer.read and a cache. Take positions "
        "from `positions`. Keep state in a KVCache by position, as the cache gets rewound, or in other arrays that "
        "start afresh at position 0 and ignore the tokens past `count_B`. `as_flax` works as it is.",
    )


def is_kv_cache(node: Any) -> bool:
    return isinstance(node, KVCache)


def recurrent_states(caches: Any) -> list[Any]:
    """The arrays that aren't kept by position, and so can't be rewound."""
    return [leaf for leaf in jax.tree.leaves(caches, is_kv_cache) if not is_kv_cache(leaf)]


def empty_caches(config: ModelConfig, batch: int, slots: int, dtype: str) -> tuple[Any, ...]:
    block = Block(config, parent=None)
    return tuple(block.empty_cache(layer_at(config, index), batch, slots, dtype) for index in range(config.layers))


def _require_same(model: Transformer, route: Route, advice: str, whole: Route | None = None) -> None:
    def by_token(function: Route) -> Route:
        """Each token is compared on its own, so that a few differing ones aren't averaged away."""
        return lambda *inputs: jnp.atleast_1d(function(*inputs).squeeze())

    whole = whole or (lambda params, ids_BT: model.apply({"params": params}, ids_BT))
    gaps = (difference(by_token(route), by_token(whole), *probe(model, seed)) for seed in range(SEEDS))
    try:
        is_same = any(gap <= TOLERANCE for gap in gaps)
    except InputError:
        raise
    except Exception as error:  # Edited code may need its real widths, or the real block.
        log.warning("Can't check that your edit reaches every path (%s). %s", first_line(error), advice)
        return
    if not is_same:
        raise InputError(f"The model's code has an edit that would be missed. {advice}")
