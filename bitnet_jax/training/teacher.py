"""`distill.teacher`: any MODEL, as a frozen Transformer on the student's mesh."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from bitnet_jax.config import Config
from bitnet_jax.data import Tokenizer
from bitnet_jax.errors import InputError
from bitnet_jax.formats import StoredModel, open_model
from bitnet_jax.lora.identity import refuse_adapters
from bitnet_jax.model import Transformer, Tree
from bitnet_jax.model.shapes import norm_sizes, projection_shapes
from bitnet_jax.training.distributed.sharding import MeshPlacement
from bitnet_jax.training.objective import Teacher


def open_teacher(config: Config) -> StoredModel | None:
    if config.distill.teacher is None:
        return None
    try:
        stored = open_model(config.distill.teacher)
        refuse_adapters(stored)
    except InputError as error:
        raise InputError(f"distill.teacher: {error}") from error
    if stored.config.context < config.model.context:
        raise InputError(f"The teacher's context is {stored.config.context}. Set model.context to that or less.")
    return stored


def check_vocabulary(stored: StoredModel, tokenizer: Tokenizer, vocab_size: int) -> None:
    if stored.tokenizer.token_bytes != tokenizer.token_bytes or stored.vocab_size != vocab_size:
        raise InputError(
            f"The teacher ({stored.vocab_size:,} tokens) and the student ({vocab_size:,}) have different vocabularies. "
            "Set tokenizer.kind=pretrained with the teacher's tokenizer as tokenizer.path, or start from the teacher "
            "with model.init_from."
        )


def describe_teacher(config: Config, stored: StoredModel, student: Transformer, placement: MeshPlacement) -> Teacher:
    """With the shapes and shardings of its variables, and none of their values."""
    shape = dataclasses.replace(stored.config, context=config.model.context, dropout=0.0)
    # A float teacher ignores the path, and a ternary one needs no speed from it.
    compute = dataclasses.replace(
        student.compute, matmul="native" if student.compute.native else "fake", backward="float"
    )
    model = student.clone(config=shape, compute=compute)

    def unallocated(count: int, read: Callable[[int], Any]) -> Any:
        return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((count, *leaf.shape), leaf.dtype), read(0))

    shapes = _variables(
        stored, unallocated, lambda name: jax.ShapeDtypeStruct((stored.vocab_size, shape.width), np.float32)
    )
    return Teacher(config.distill, model, placement.with_shardings(shapes))


def load_variables(stored: StoredModel, described: Teacher) -> Tree:
    def stacked(count: int, read: Callable[[int], Any]) -> Any:
        return jax.tree.map(lambda *layers: np.stack(layers), *map(read, range(count)))

    def place(whole: np.ndarray, leaf: jax.ShapeDtypeStruct) -> jax.Array:
        return jax.make_array_from_callback(leaf.shape, leaf.sharding, whole.__getitem__)

    return jax.tree.map(
        place, _variables(stored, stacked, lambda name: stored.table(name, slice(None))), described.variables
    )


def _variables(
    stored: StoredModel, stack: Callable[[int, Callable[[int], Any]], Any], table: Callable[[str], Any]
) -> Tree:
    config, is_ternary = stored.config, stored.config.weights == "ternary"
    gains = stack(
        config.layers, lambda index: {name: {"gain": stored.gain(index, name)} for name in norm_sizes(config)}
    )

    def layer(index: int) -> Tree:
        projections = {name: stored.projection(index, name) for name in projection_shapes(config)}
        return {name: {"kernel": both.ternary if is_ternary else both.latent} for name, both in projections.items()}

    kernels = stack(config.layers, layer)
    params = {name: table(name) for name in ("embedding", "head")[: 2 - config.tie_head]}
    params |= {
        "final_norm": {"gain": stored.gain(None, "final_norm")},
        "blocks": gains if is_ternary else gains | kernels,
    }
    return {"params": params, "quantized": {"blocks": kernels if is_ternary else {}}}
