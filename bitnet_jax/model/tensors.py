"""The model's list of its tensors, found by tracing it. Sharding, packing, LoRA and the formats follow it."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict

from bitnet_jax.config import ModelConfig
from bitnet_jax.errors import InputError
from bitnet_jax.model.positions import document_starts, locate_rows
from bitnet_jax.model.sublayer import PROJECTIONS
from bitnet_jax.model.transformer import Transformer, init_block
from bitnet_jax.ops import reference
from bitnet_jax.ops.checking import TOLERANCE, difference, draw
from bitnet_jax.ops.interface import Tree


@jax.tree_util.register_static
@dataclass(frozen=True)
class Tensor:
    """A "projection" is ternary in a ternary model. A "table" is the embedding or the head. All else stays "float"."""

    kind: Literal["projection", "table", "float"]
    path: tuple[str, ...]
    """In the parameters of a block, or of the model outside its blocks."""
    shape: tuple[int, ...]
    writes_residual: bool = False

    @property
    def name(self) -> str:
        """Such as "query", "ffn_norm" or "attention/temperature"."""
        return self.path[0] if self.kind == "projection" else "/".join(self.path).removesuffix("/gain")


def block_tensors(config: ModelConfig, kind: str) -> list[Tensor]:
    """One layer's, in the order in which the block makes them."""
    return [tensor for tensor in _trace_block.eval_shape(config) if tensor.kind == kind]


def outer_tensors(config: ModelConfig, vocab_size: int, kind: str) -> list[Tensor]:
    """Those outside the blocks."""
    return [tensor for tensor in _trace_outline.eval_shape(config, vocab_size) if tensor.kind == kind]


def refuse_missed_edits(model: Transformer) -> None:
    _trace_outline.eval_shape(model.config, model.vocab_size)


def projection_shapes(config: ModelConfig) -> dict[str, Any]:
    """(inputs, outputs) by name."""
    return {tensor.name: tensor.shape for tensor in block_tensors(config, "projection")}


def init_params(model: Transformer, key: jax.Array) -> Tree:
    unplaced = Transformer(model.config, model.vocab_size)
    return dict(unplaced.init(key, jnp.zeros((1, 1), jnp.int32))["params"])


def ternarize(params: Tree, model: Transformer) -> Tree:
    """The "quantized" collection: every projection quantized once, for any number of forward passes."""
    config = model.config
    if config.weights == "float":
        return {}
    quantize = partial(model.compute.ops.quantize, quantizer=config.quantizer, per_channel=config.per_channel)
    return {
        "blocks": {name: {"kernel": quantize(params["blocks"][name]["kernel"])} for name in projection_shapes(config)}
    }


# Jitted for the cache, which `jax.clear_caches` empties after an edit in a notebook.
@partial(jax.jit, static_argnums=0)
def _trace_block(config: ModelConfig) -> list[Tensor]:
    variables = init_block(config, jax.random.key(0))
    declared = {(name, "kernel"): facts["writes_residual"][0] for name, facts in variables[PROJECTIONS].items()}
    return [
        Tensor("projection" if path in declared else "float", path, leaf.shape, declared.get(path, False))
        for path, leaf in flatten_dict(variables["params"]).items()
    ]


class _Outline(Transformer):
    """The model with a trivial block, which makes it quick to trace."""

    @nn.nowrap
    def run_block(self, x_BTD: jax.Array, *_: Any) -> Any:
        return jnp.sin(x_BTD), None, {}

    @nn.nowrap
    def _init_blocks(self) -> Tree:
        return {"nothing": jnp.zeros(self.config.layers)}


@partial(jax.jit, static_argnums=(0, 1))
def _trace_outline(config: ModelConfig, vocab_size: int) -> list[Tensor]:
    outline, tokens_BT = _Outline(config, vocab_size), jnp.zeros((1, 1), jnp.int32)
    params = outline.init(jax.random.key(0), tokens_BT)["params"]

    def in_two_halves(model: Transformer, tokens_BT: jax.Array) -> jax.Array:
        positions = locate_rows(config, document_starts(tokens_BT, model.eos_id))
        return reference.logits(model.read(tokens_BT, positions)[0], model.head_table())

    whole, halves = (
        jax.make_jaxpr(partial(outline.apply, method=method))({"params": params}, tokens_BT)
        for method in (None, in_two_halves)
    )
    if str(whole) != str(halves):
        raise InputError(
            "Training and generating don't run Transformer.__call__ or .features whole, so they would miss an edit "
            "there. Make it in Transformer.embed, .read or .finish, or in `logits` of ops/reference.py."
        )
    return [
        Tensor("table" if path in (("embedding",), ("head",)) else "float", path, leaf.shape)
        for path, leaf in flatten_dict(params).items()
        if path[0] != "blocks"
    ]


def runs_in_stages(config: ModelConfig) -> bool:
    """Whether the model is no more than `embed`, each block in turn, and `finish`."""
    outline, tokens_BT = _Outline(config, 8), jnp.zeros((1, 4), jnp.int32)
    shapes = jax.eval_shape(outline.init, jax.random.key(0), tokens_BT)

    def in_stages(model: Transformer, tokens_BT: jax.Array) -> jax.Array:
        return model.finish(jax.lax.fori_loop(0, config.layers, lambda _, x: jnp.sin(x), model.embed(tokens_BT)))

    def whole(model: Transformer, tokens_BT: jax.Array) -> jax.Array:
        return model.features(tokens_BT)[0]

    probe = jax.tree.map(lambda leaf: draw(*leaf.shape), shapes), np.arange(4, dtype=np.int32)[None]
    return difference(*(partial(outline.apply, method=method) for method in (in_stages, whole)), *probe) <= TOLERANCE
