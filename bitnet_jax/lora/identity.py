"""A frozen base's packed layers, and the fingerprints that tie adapters to it. Runs store these, so none may change."""

import dataclasses
import hashlib
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from bitnet_jax.backends.grid import Grid, grid_of
from bitnet_jax.backends.packed import fits_two_bits, pack, per_matrix
from bitnet_jax.backends.tensors import Tensor, block_tensors, outer_tensors
from bitnet_jax.config import ModelConfig
from bitnet_jax.config.architecture import shortest_pattern
from bitnet_jax.config.schema import QUANTIZATION_SETTINGS
from bitnet_jax.core.model import Tree
from bitnet_jax.core.quant import Quantized
from bitnet_jax.errors import InputError
from bitnet_jax.migrations.configs import later_settings
from bitnet_jax.quantizers import ends_as_absmean
from bitnet_jax.weights.stored import BaseIdentity, StoredModel, block_params, row_ranges


def read_base(stored: StoredModel, take_layer: Callable[[int, Tree], object] = lambda *_: None) -> BaseIdentity:
    """Read the model once, handing over each layer as a block's parameters.

    One fingerprint is of the codes, which a packed export shares. A model with latent weights has a second one, of
    those: another machine may round a few of them the other way. A float model has one, of its weights as float32.
    """
    config = stored.config
    settings: list[object] = [config.heads, config.activation, config.activation_bits, config.tie_head]
    settings += [float(np.float32(value)) for value in (config.rope_base, config.norm_eps)]
    # Later settings count only where they are set. The codes already show those of the quantizer.
    layer_types = shortest_pattern(config.resolved["layer_types"])
    as_exported: Any = (config.linear_settings if config.is_hybrid else {}) | {"balance_loss": ModelConfig.balance_loss}
    later = later_settings(dataclasses.replace(config, layer_types=layer_types, **as_exported))
    rounding = {name: later.pop(name) for name in QUANTIZATION_SETTINGS if name in later}
    floats = hashlib.sha256(json.dumps([*settings, *later.items()]).encode())
    quantizer = "absmean" if ends_as_absmean(config.quantizer) else config.quantizer
    of_latent = hashlib.sha256(f"{quantizer} {config.per_channel}{rounding or ''}".encode())
    digests, grid = {"codes": hashlib.sha256()}, grid_of(config)
    for tensor in outer_tensors(config, stored.vocab_size, "float"):
        floats.update(_bytes(stored.gain(None, tensor.name)))
    for tensor in outer_tensors(config, stored.vocab_size, "table"):
        for rows in row_ranges(stored.vocab_size):
            floats.update(_bytes(stored.table(tensor.name, rows)))

    def read_packed(index: int, tensor: Tensor) -> Any:
        packed: Any
        if config.weights == "float":
            packed = np.ascontiguousarray(stored.projection(index, tensor.name).latent, "<f4")
        elif stored.packed:
            packed = stored.packed(index, tensor.name)
        else:
            projection = stored.projection(index, tensor.name)
            packed = _pack(projection.frozen, grid, stored.origin)
            if projection.latent is not None:
                digests.setdefault("latent", of_latent).update(_bytes(projection.latent))
        for array in jax.tree.leaves(packed):
            digests["codes"].update(np.ascontiguousarray(array).data)
        return packed

    def read_layer(index: int) -> Tree:
        # Stored fingerprints have the sub-norms last.
        tensors = sorted(block_tensors(config, "float", index), key=lambda tensor: "sub_norm" in tensor.name)
        gains = {tensor: np.asarray(stored.gain(index, tensor.name), np.float32) for tensor in tensors}
        floats.update(b"".join(map(_bytes, gains.values())))
        return block_params(config, index, gains.__getitem__, partial(read_packed, index))

    for index in range(config.layers):
        take_layer(index, read_layer(index))
    return identity_of(
        stored, [hashlib.sha256(floats.digest() + each.digest()).hexdigest() for each in digests.values()]
    )


def _pack(weights: Any, grid: Grid, origin: str) -> Any:
    """In the form that `LayerLayout` has room for."""
    if not isinstance(weights, Quantized) or not fits_two_bits(grid):
        return weights
    if not fits_two_bits(found := Grid.of(weights.codes)):
        raise InputError(f"{origin} has {found}, where its quantizer gave {grid} on trial weights. Clip its codes.")
    return per_matrix(pack, weights)


def identity_of(stored: StoredModel, fingerprints: list[str]) -> BaseIdentity:
    path = Path(stored.origin).expanduser()
    return BaseIdentity(str(path.resolve()) if path.exists() else stored.origin, stored.stamp, fingerprints)


def check_base(stored: StoredModel) -> None:
    if stored.config.float_layers:
        raise InputError(f"LoRA needs a base whose layers are alike, and {stored.origin} has model.float_layers.")


def check_same_base(trained_on: BaseIdentity, found: BaseIdentity, fix: str) -> None:
    if not set(trained_on.fingerprints) & set(found.fingerprints):
        raise InputError(
            f"{found.origin} isn't the base that these adapters were trained on. That was {trained_on.origin}, with "
            f"the fingerprint {trained_on.fingerprints[0][:16]}, and this has {found.fingerprints[0][:16]}. {fix}"
        )


def _bytes(values: np.ndarray) -> memoryview:
    return np.ascontiguousarray(values, "<f4").data
