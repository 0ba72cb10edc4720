"""`distill.teacher`: any MODEL, as a frozen Transformer on the student's mesh."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from bitnet_jax.backends.attach import Accelerated
from bitnet_jax.backends.tensors import Tensor, one_of_each_kind
from bitnet_jax.config import Config
from bitnet_jax.core.model import Transformer, Tree, with_entries
from bitnet_jax.data.tokenizers.base import Tokenizer
from bitnet_jax.errors import InputError
from bitnet_jax.formats import StoredModel
from bitnet_jax.formats.dependency import Dependency
from bitnet_jax.lora.adapters import adapters_of
from bitnet_jax.weights.stored import block_params, outer_params


class Teacher(NamedTuple):
    model: Transformer
    params: Tree
    """Their shapes and shardings."""


def open_teacher(config: Config, fingerprint: str | None = None) -> StoredModel | None:
    if config.distill.teacher is None:
        return None
    stored = Dependency("distill.teacher", config.distill.teacher, "teacher").open(fingerprint)
    if stored.longest_context < config.model.context:
        raise InputError(f"The teacher's context is {stored.longest_context}. Set model.context to that or less.")
    return stored


def check_vocabulary(stored: StoredModel, tokenizer: Tokenizer, vocab_size: int) -> None:
    if stored.tokenizer.token_bytes != tokenizer.token_bytes or stored.vocab_size != vocab_size:
        raise InputError(
            f"The teacher ({stored.vocab_size:,} tokens) and the student ({vocab_size:,}) have different vocabularies. "
            "Set tokenizer.kind=pretrained with the teacher's tokenizer as tokenizer.path, or start from the teacher "
            "with model.init_from."
        )


def describe_teacher(stored: StoredModel, student: Accelerated, has_records: bool) -> Teacher:
    mask = stored.config.document_mask or has_records
    config = dataclasses.replace(stored.config, context=student.config.context, dropout=0.0, document_mask=mask)
    placement = dataclasses.replace(student.placement, config=config)

    def stacked(leaf: np.ndarray) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((config.layers, *leaf.shape), leaf.dtype)

    params = _params(stored, 1, stacked, lambda tensor: jax.ShapeDtypeStruct(tensor.shape, np.float32))
    return Teacher(student.clone(config=config, placement=placement), placement.with_shardings(params))


def load_teacher(stored: StoredModel, described: Teacher) -> Tree:
    def place(whole: np.ndarray, leaf: jax.ShapeDtypeStruct) -> jax.Array:
        return jax.make_array_from_callback(leaf.shape, leaf.sharding, whole.__getitem__)

    stack, table = (lambda *layers: np.stack(layers)), (lambda tensor: stored.table(tensor.name, slice(None)))
    return jax.tree.map(place, _params(stored, stored.config.layers, stack, table), described.params)


def _params(stored: StoredModel, layers: int, stack: Callable[..., Any], table: Callable[[Tensor], Any]) -> Tree:
    config = stored.config

    def layer(index: int) -> Tree:
        floats, projections = partial(stored.gain, index), partial(stored.projection, index)
        params = block_params(
            config, index, lambda tensor: floats(tensor.name), lambda tensor: projections(tensor.name).frozen
        )
        return with_entries(params, "adapter", adapters_of(stored, index))

    outer = outer_params(config, stored.vocab_size, lambda tensor: stored.gain(None, tensor.name), table)
    if config.float_layers or len(one_of_each_kind(config)) > 1:  # Unlike layers can't be stacked.
        return outer | {"blocks": tuple(map(layer, range(config.layers)))}
    return outer | {"blocks": jax.tree.map(stack, *map(layer, range(layers)))}
