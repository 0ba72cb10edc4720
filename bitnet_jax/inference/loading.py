"""From a stored model to one that is packed on a device."""

import os
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bitnet_jax.backends import routes
from bitnet_jax.backends.attach import attach
from bitnet_jax.backends.choosing import choose_for_inference
from bitnet_jax.backends.grid import TERNARY, Grid
from bitnet_jax.backends.kernels.library import AVX512_VARIANTS
from bitnet_jax.backends.packed import (
    Dense,
    Packed,
    PackedTable,
    fits_two_bits,
    narrowed,
    pack,
    pack_base_3,
    per_matrix,
)
from bitnet_jax.backends.tensors import projection_weights
from bitnet_jax.config import ModelConfig, StreamingConfig
from bitnet_jax.core.model import Tree, with_entries
from bitnet_jax.core.quant import MIN_SCALE, Quantized
from bitnet_jax.data.rendering.renderer import Renderer
from bitnet_jax.errors import InputError
from bitnet_jax.formats import StoredModel
from bitnet_jax.formats.opening import open_model
from bitnet_jax.inference.decoder import Decoder
from bitnet_jax.inference.language_model import LanguageModel
from bitnet_jax.inference.streamed import StreamedDecoder, StreamedWeights
from bitnet_jax.lora.adapters import adapters_of
from bitnet_jax.lora.base import open_layers
from bitnet_jax.system.console import format_bytes
from bitnet_jax.system.devices import Device, explain_out_of_memory, memory_limit
from bitnet_jax.weights.latent import effective_weights
from bitnet_jax.weights.stored import Projection, block_params, outer_params, packed_table, row_ranges

STORAGE_TYPES = ("auto", "int8", "bfloat16", "float32")
BASE_3_WEIGHTS = 1 << 28
"""A smaller model is read mostly from the CPU's caches, where unpacking base 3 costs more than its bytes save."""


def load(
    model: str | os.PathLike[str],
    checkpoint: str | int = "best",
    precision: str = "auto",
    *,
    kv_cache: str = "auto",
    head: str = "auto",
    base: str | os.PathLike[str] | None = None,
    stream: bool | Sequence[str | os.PathLike[str]] = False,
) -> LanguageModel:
    """Open a run folder (at its "best" or "last" checkpoint, or a step), an export or a Hugging Face model.

    By default the KV cache and any groups' scales have 16 bits, and a ternary model's head is int8 or packed.
    `precision="float32"` keeps these, and all arithmetic but the ternary matmuls, in float32. `kv_cache` and `head`
    set one of them.
    LoRA adapters are applied to their base; `base` says where that is now, if it has moved.
    With `stream`, only a few layers are in memory at a time. They are read from a layer store: in the cache, or in
    the folders that `stream` lists.
    """
    for name, value, choices in (
        ("precision", precision, ("auto", "float32")),
        ("kv_cache", kv_cache, STORAGE_TYPES),
        ("head", head, STORAGE_TYPES),
    ):
        if value not in choices:
            raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")
    with explain_out_of_memory("Stream its layers from the disk, with --stream or load(..., stream=True)."):
        stored, device = open_model(model, checkpoint, base), jax.local_devices()[0]
        return pack_model(stored, device, precision, kv_cache, head, _streaming(stream))


def _streaming(stream: Any) -> StreamingConfig | None:
    if isinstance(stream, bool):
        return StreamingConfig("disk") if stream else None
    folders = [os.fspath(each) for each in ([stream] if isinstance(stream, str | os.PathLike) else stream)]
    if any(not folder or "://" in folder for folder in folders):
        raise InputError(f"Layers are streamed from local or mounted folders, not {folders}.")
    return StreamingConfig("disk", tuple(folders))


def pack_model(
    stored: StoredModel,
    device: Device,
    precision: str = "auto",
    kv_cache: str = "auto",
    head: str = "auto",
    streaming: StreamingConfig | None = None,
    repeatable: bool = False,
) -> LanguageModel:
    config = stored.config
    if not streaming:
        _require_room(config, device)
    float_type = "float32" if precision == "float32" else "bfloat16"
    if head == "auto":
        rounded = "int8" if precision == "auto" and config.weights == "ternary" else float_type
        head = "packed" if stored.table_group else rounded

    compute, tokenizer = choose_for_inference(precision, device, repeatable), stored.tokenizer
    in_base_3 = compute.native in AVX512_VARIANTS and projection_weights(config) >= BASE_3_WEIGHTS
    ready = partial(_ready, config=config, float_type=float_type, in_base_3=in_base_3)

    def layer(index: int) -> Tree:
        params = block_params(
            config,
            index,
            lambda tensor: stored.gain(index, tensor.name),
            lambda tensor: ready(stored.projection(index, tensor.name)),
        )
        return jax.device_put(with_entries(params, "adapter", adapters_of(stored, index)), device)

    # The tables come first: each briefly exists twice, and the layers aren't in memory yet.
    outer = outer_params(
        config,
        stored.vocab_size,
        lambda tensor: jax.device_put(stored.gain(None, tensor.name), device),
        lambda tensor: jax.block_until_ready(jax.device_put(_table(stored, tensor.name, head), device)),
    )
    if streaming:
        weights: Tree = _streamed(stored, outer, streaming, device)
    else:
        weights = {"params": outer | {"blocks": tuple(map(layer, range(config.layers)))}}
    model = attach(config, stored.vocab_size, compute, eos_id=_opening_id(stored))
    decoder = (StreamedDecoder if streaming else Decoder)(
        model, float_type if kv_cache == "auto" else kv_cache, tokenizer.vocab_size, device.platform == "cpu"
    )
    return LanguageModel(decoder, weights, stored.tokenizer, stored.conventions, stored.reading)


def _require_room(config: ModelConfig, device: Device) -> None:
    """A host grants more memory than it has, and then the kernel kills the process with no message."""
    bits = 2 if config.weights == "ternary" else 16
    least = projection_weights(config) * bits // 8
    if (limit := memory_limit(device)) is not None and least > limit:
        raise MemoryError(f"the model's layers need {format_bytes(least)}, and the device has {format_bytes(limit)}")


def _streamed(stored: StoredModel, outer: Tree, streaming: StreamingConfig, device: Device) -> StreamedWeights:
    if stored.config.float_layers:
        raise InputError(f"Streaming needs layers that are alike, and {stored.origin} has model.float_layers.")
    routes.check_layerwise(stored.config)
    base = open_layers(stored, streaming, device, lambda _: None)
    adapters = [adapters_of(stored, layer) for layer in range(stored.config.layers)]
    return StreamedWeights(outer, base.layers, jax.device_put(adapters, device))


def _opening_id(stored: StoredModel) -> int:
    """For `model.document_mask`. -1 matches no token, so a chat model still attends to earlier turns."""
    if not stored.config.document_mask or stored.reading.packing == "legacy":
        return stored.tokenizer.eos_id
    token = Renderer(stored.tokenizer, stored.conventions).opening_id()
    return -1 if token is None else token


def _ready(projection: Projection, config: ModelConfig, float_type: str, in_base_3: bool) -> Packed | Quantized | Dense:
    ternary = projection.ternary
    if ternary is not None and in_base_3 and ternary.groups == 1 and Grid.of(ternary.codes).within(TERNARY):
        return per_matrix(pack_base_3, ternary)
    if ternary is not None and fits_two_bits(Grid.of(ternary.codes)):
        words, scale = per_matrix(pack, ternary)
        if ternary.groups > 1 and float_type != "float32":
            # Decoding is bound by what it reads, and a float32 scale for each 64 inputs would add a quarter.
            scale = narrowed(scale)
            scale = scale if scale.itemsize == 2 else scale.astype(jnp.dtype(float_type))
        return Packed(words, scale)
    if ternary is not None and config.activation_bits:
        return ternary
    if ternary is not None and ternary.groups == 1:
        values_OI = np.ascontiguousarray(np.swapaxes(ternary.codes, -1, -2))
        return Dense(values_OI, ternary.scale[..., 0, :] * np.ones(values_OI.shape[:-1], np.float32))  # type: ignore[arg-type]
    values_OI = np.ascontiguousarray(effective_weights(projection).mT, jnp.dtype(float_type))
    return Dense(values_OI, np.ones(values_OI.shape[:-1], np.float32))  # type: ignore[arg-type]


def _table(stored: StoredModel, name: str, dtype: str) -> Dense | PackedTable:
    if dtype == "packed":
        return packed_table(stored, name)
    values = np.empty((stored.vocab_size, stored.config.width), jnp.dtype(dtype))
    scales = np.ones(stored.vocab_size, np.float32)
    for rows in row_ranges(stored.vocab_size):
        floats = stored.table(name, rows)
        if dtype == "int8":
            scales[rows] = np.maximum(np.abs(floats).max(axis=1), MIN_SCALE) / 127
            floats = np.rint(floats / scales[rows, None])
        values[rows] = floats
    return Dense(values, scales)  # type: ignore[arg-type]
