"""`distill.teacher`: any MODEL, as a frozen Transformer on the student's mesh."""

import dataclasses
import hashlib
import json
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from bitnet_jax.config import Config
from bitnet_jax.data import Tokenizer
from bitnet_jax.errors import InputError
from bitnet_jax.formats import StoredModel, open_model
from bitnet_jax.formats.opening import find_pinned
from bitnet_jax.lora.adapters import adapters_of
from bitnet_jax.model import Transformer, Tree
from bitnet_jax.model.tensors import Tensor, block_tensors, outer_tensors
from bitnet_jax.training.distributed.sharding import MeshPlacement
from bitnet_jax.training.objective import Teacher
from bitnet_jax.weights.stored import row_ranges
from bitnet_jax.weights.variables import block_variables, frozen, outer_variables, with_blocks


def open_teacher(config: Config, fingerprint: str | None = None) -> StoredModel | None:
    """A student that resumes gives the `fingerprint` of the teacher that it began with."""
    if (name := config.distill.teacher) is None:
        return None
    try:
        pinned = find_pinned(name, lambda each: teacher_fingerprint(each) == fingerprint) if fingerprint else None
        stored = pinned or open_model(name)
        if fingerprint and stored.as_floats and teacher_fingerprint(stored) != fingerprint:
            stored = stored.as_floats  # The run may have begun before such a model loaded as ternary.
        if fingerprint and not pinned and teacher_fingerprint(stored) != fingerprint:
            raise InputError(
                f"{name} isn't the teacher that this run began with: its weights or settings differ. Nothing was "
                "changed. Name that teacher, or set run.dir to start a new run."
            )
    except InputError as error:
        raise InputError(f"distill.teacher: {error}") from error
    if stored.longest_context < config.model.context:
        raise InputError(f"The teacher's context is {stored.longest_context}. Set model.context to that or less.")
    return stored


def teacher_fingerprint(stored: StoredModel) -> str:
    """The same wherever the teacher lies. Settings at their defaults are left out, so that new ones change nothing."""
    config = stored.config
    digest = hashlib.sha256(json.dumps(config.changed_settings, sort_keys=True, default=str).encode())

    def add(arrays: Any) -> None:
        for array in jax.tree.leaves(arrays):
            digest.update(np.ascontiguousarray(array).data)

    for tensor in outer_tensors(config, stored.vocab_size, "table"):
        for rows in row_ranges(stored.vocab_size):
            add(stored.table(tensor.name, rows))
    add([stored.gain(None, tensor.name) for tensor in outer_tensors(config, stored.vocab_size, "float")])
    for layer in range(config.layers):
        add([stored.gain(layer, tensor.name) for tensor in block_tensors(config, "float")])
        for tensor in block_tensors(config, "projection"):
            latent, rounded = stored.projection(layer, tensor.name)
            add(rounded if latent is None else latent)  # Another machine may round a few weights the other way.
    if stored.adapters:
        add((stored.adapters.params, np.float32(stored.adapters.lora.scale)))
    return digest.hexdigest()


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
    model = student.clone(config=shape)

    def stacked(leaf: np.ndarray) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((shape.layers, *leaf.shape), leaf.dtype)

    variables = _variables(stored, 1, stacked, lambda tensor: jax.ShapeDtypeStruct(tensor.shape, np.float32))
    return Teacher(config.distill, model, placement.with_shardings(variables))


def load_variables(stored: StoredModel, described: Teacher) -> Tree:
    def place(whole: np.ndarray, leaf: jax.ShapeDtypeStruct) -> jax.Array:
        return jax.make_array_from_callback(leaf.shape, leaf.sharding, whole.__getitem__)

    variables = _variables(
        stored,
        stored.config.layers,
        lambda *layers: np.stack(layers),
        lambda tensor: stored.table(tensor.name, slice(None)),
    )
    return jax.tree.map(place, variables, described.variables)


def _variables(stored: StoredModel, layers: int, stack: Callable[..., Any], table: Callable[[Tensor], Any]) -> Tree:
    """Stacked, as in training. Only ternary projections have a compact form."""
    config, is_ternary = stored.config, stored.config.weights == "ternary"

    def latent(index: int, tensor: Tensor) -> Any:
        return stored.projection(index, tensor.name).latent

    def layer(index: int) -> Tree:
        variables = block_variables(
            config,
            lambda tensor: stored.gain(index, tensor.name),
            lambda tensor: frozen(stored.projection(index, tensor.name)) if is_ternary else latent(index, tensor),
        )
        variables = variables if is_ternary else _all_as_params(variables)
        return variables | adapters_of(stored, index)

    outer = outer_variables(config, stored.vocab_size, lambda tensor: stored.gain(None, tensor.name), table)
    if config.float_layers:  # Unlike layers can't be stacked.
        return with_blocks(_all_as_params(outer), [*map(layer, range(config.layers))])
    return with_blocks(_all_as_params(outer), [*map(layer, range(layers))], lambda blocks: jax.tree.map(stack, *blocks))


def _all_as_params(variables: Tree) -> Tree:
    return {"params": unflatten_dict(flatten_dict(variables["params"]) | flatten_dict(variables["quantized"]))}
