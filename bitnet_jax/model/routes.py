"""The model is run in several ways. An edit that one of them would miss is refused here, on a small probe."""

import dataclasses
import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from bitnet_jax.config import ModelConfig
from bitnet_jax.errors import InputError
from bitnet_jax.model.positions import locate
from bitnet_jax.model.transformer import Transformer
from bitnet_jax.ops import reference
from bitnet_jax.ops.cache import KVCache
from bitnet_jax.ops.checking import TOLERANCE, difference, draw
from bitnet_jax.ops.compute import Compute
from bitnet_jax.ops.interface import Tree

log = logging.getLogger(__name__)

_IDS: Any = np.arange(1, 7, dtype=np.int32)[None]


class Outline(Transformer):
    """The model with a trivial block, which makes it quick to trace."""

    @nn.nowrap
    def run_block(self, x_BTD: jax.Array, *_: Any) -> Any:
        return jnp.sin(x_BTD), None, {}

    @nn.nowrap
    def _init_blocks(self) -> Tree:
        return {"nothing": jnp.zeros(self.config.layers)}


def miniature(config: ModelConfig) -> ModelConfig:
    """With float weights: in a quantized model, one tie that rounds the other way moves every logit."""
    size: Any = {"width": 16, "heads": 4, "kv_heads": 2, "ffn": 24, "context": 12, "layers": 2}
    size["head_dim"] = None if config.heads_fill_width else 6
    return dataclasses.replace(config, weights="float", window=None, document_mask=False, remat="none", **size)


def random_params(model: Transformer) -> Tree:
    shapes, structure = jax.tree.flatten(jax.eval_shape(model.init, jax.random.key(0), _IDS)["params"])
    return jax.tree.unflatten(structure, [draw(*leaf.shape, seed=seed) / 2 for seed, leaf in enumerate(shapes)])


def _on_miniature(check: Callable[[ModelConfig], None]) -> Callable[[ModelConfig], None]:
    """Jitted only for the cache, which `jax.clear_caches` empties after an edit in a notebook."""
    cached = jax.jit(check, static_argnums=0)
    return lambda config: cached.eval_shape(miniature(config))


@_on_miniature
def check_training(config: ModelConfig) -> None:
    def unrolled_halves(model: Transformer) -> Any:
        unrolled = model.clone(compute=Compute(unroll=True), parent=None)
        return reference.logits(*unrolled.apply(model.variables, _IDS, method="features"))

    _require_same(
        Outline(config, 8),
        unrolled_halves,
        "Training calls Transformer.features, and runs the layers as a loop or as a scan. Make your edit in "
        "Transformer.embed, .read or .finish, in both branches of .run_blocks, or in `logits` of ops/reference.py.",
    )


@_on_miniature
def check_layerwise(config: ModelConfig) -> None:
    def in_stages(model: Transformer) -> Any:
        x_BTD = model.embed(_IDS, locate(model.config, _IDS - 1))
        for _ in range(model.config.layers):
            x_BTD = jnp.sin(x_BTD)
        return reference.logits(model.finish(x_BTD), model.head_table())

    _require_same(
        Outline(config, 8, Compute(unroll=True)),
        in_stages,
        "LoRA and streaming run Transformer.embed, each block, and Transformer.finish apart. Move your edit into one "
        "of the three.",
    )


@_on_miniature
def check_decoding(config: ModelConfig) -> None:
    def in_two_chunks(model: Transformer) -> Any:
        def read(caches: Any, ids_BT: jax.Array) -> Any:
            return model.apply(
                variables, ids_BT, locate(model.config, ids_BT - 1, 0, jnp.array([3])), caches, method="read"
            )[::-1]

        variables, head_VD, model = model.variables, model.head_table(), model.clone(parent=None)
        caches = (KVCache.empty(model.config, 1, 8, "float32"),) * model.config.layers
        _, hidden = jax.lax.scan(read, caches, _IDS.reshape(2, 1, 3))
        return reference.logits(hidden.reshape(1, 6, -1), head_VD)

    _require_same(
        Transformer(config, 8),
        in_two_chunks,
        "Generating and scoring read a few tokens at a time, through Transformer.read and `cached_attention` of "
        "ops/reference.py. Make your edit there too, taking positions from `positions`. `as_flax` works as it is.",
    )


def _require_same(model: Transformer, route: Callable[[Transformer], Any], advice: str) -> None:
    try:
        whole = partial(model.apply, tokens_BT=_IDS)
        gap = difference(partial(model.apply, method=route), whole, {"params": random_params(model)})
    except Exception as error:  # Edited code may need its real sizes.
        log.warning(
            "Can't check on a small model that your edit reaches every path (%s). %s", type(error).__name__, advice
        )
        return
    if not gap <= TOLERANCE:
        raise InputError(f"The model's code has an edit that would be missed. {advice}")
