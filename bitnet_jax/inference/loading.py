"""From a stored model to one that is packed on a device."""

import os

import jax
import jax.numpy as jnp
import numpy as np

from bitnet_jax.config import ModelConfig
from bitnet_jax.data.rendering import Renderer
from bitnet_jax.errors import InputError
from bitnet_jax.formats import StoredModel, open_model
from bitnet_jax.inference.decoder import Decoder
from bitnet_jax.inference.language_model import LanguageModel
from bitnet_jax.lora.adapters import adapter_variables, layer_of
from bitnet_jax.model import Transformer, Tree
from bitnet_jax.ops.choosing import choose_for_inference
from bitnet_jax.quant import Dense, Packed, Quantized, pack
from bitnet_jax.quant.grid import Grid
from bitnet_jax.quant.packed_table import PackedTable, narrowed
from bitnet_jax.quant.packing import fits_two_bits
from bitnet_jax.quant.quantizers import MIN_SCALE
from bitnet_jax.system.devices import Device, explain_out_of_memory
from bitnet_jax.weights.latent import effective_weights
from bitnet_jax.weights.stored import Projection, row_ranges
from bitnet_jax.weights.variables import block_variables, outer_variables, packed_table, with_blocks

STORAGE_TYPES = ("auto", "int8", "bfloat16", "float32")


def load(
    model: str | os.PathLike[str],
    checkpoint: str | int = "best",
    precision: str = "auto",
    *,
    kv_cache: str = "auto",
    head: str = "auto",
    base: str | os.PathLike[str] | None = None,
) -> LanguageModel:
    """Open a run folder (at its "best" or "last" checkpoint, or a step), an export or a Hugging Face model.

    By default the KV cache and any groups' scales have 16 bits, and a ternary model's head is int8 or packed.
    `precision="float32"` keeps these, and all arithmetic but the ternary matmuls, in float32. `kv_cache` and `head`
    set one of them.
    LoRA adapters are applied to their base; `base` says where that is now, if it has moved.
    """
    for name, value, choices in (
        ("precision", precision, ("auto", "float32")),
        ("kv_cache", kv_cache, STORAGE_TYPES),
        ("head", head, STORAGE_TYPES),
    ):
        if value not in choices:
            raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")
    with explain_out_of_memory("Load the model on a machine with more."):
        return pack_model(open_model(model, checkpoint, base), jax.local_devices()[0], precision, kv_cache, head)


def pack_model(
    stored: StoredModel, device: Device, precision: str = "auto", kv_cache: str = "auto", head: str = "auto"
) -> LanguageModel:
    config = stored.config
    float_type = "float32" if precision == "float32" else "bfloat16"
    if head == "auto":
        rounded = "int8" if precision == "auto" and config.weights == "ternary" else float_type
        head = "packed" if stored.table_group else rounded

    def layer(index: int) -> Tree:
        variables = block_variables(
            config,
            lambda tensor: stored.gain(index, tensor.name),
            lambda tensor: _ready(stored.projection(index, tensor.name), config, float_type),
        )
        if adapters := stored.adapters:
            variables["adapters"] = adapter_variables(layer_of(adapters.params, index), adapters.lora)
        return jax.device_put(variables, device)

    # The tables come first: each briefly exists twice, and the layers aren't in memory yet.
    outer = outer_variables(
        config,
        stored.vocab_size,
        lambda tensor: jax.device_put(stored.gain(None, tensor.name), device),
        lambda tensor: jax.block_until_ready(jax.device_put(_table(stored, tensor.name, head), device)),
    )
    weights = with_blocks(outer, [layer(index) for index in range(config.layers)])
    compute, tokenizer = choose_for_inference(config, precision, device), stored.tokenizer
    model = Transformer(config, stored.vocab_size, compute, eos_id=_opening_id(stored))
    decoder = Decoder(
        model, float_type if kv_cache == "auto" else kv_cache, tokenizer.vocab_size, device.platform == "cpu"
    )
    return LanguageModel(decoder, weights, stored.tokenizer, stored.conventions, stored.reading)


def _opening_id(stored: StoredModel) -> int:
    """For `model.document_mask`. No token is -1, with which a chat model keeps its earlier turns in sight."""
    if not stored.config.document_mask or stored.reading.packing == "legacy":
        return stored.tokenizer.eos_id
    token = Renderer(stored.tokenizer, stored.conventions).opening_id()
    return -1 if token is None else token


def _ready(projection: Projection, config: ModelConfig, float_type: str) -> Packed | Quantized | Dense:
    ternary = projection.ternary
    if ternary is not None and fits_two_bits(Grid.of(ternary.codes)):
        words, scale = pack(ternary)
        if ternary.groups > 1 and float_type != "float32":
            # Decoding is bound by what it reads, and a float32 scale for each 64 inputs would add a quarter.
            scale = narrowed(scale)
            scale = scale if scale.itemsize == 2 else scale.astype(jnp.dtype(float_type))
        return Packed(words, scale)
    if ternary is not None and config.activation_bits:
        return ternary
    if ternary is not None and ternary.groups == 1:
        codes_IO, scale = ternary
        return Dense(np.ascontiguousarray(codes_IO.T), scale.reshape(-1) * np.ones(codes_IO.shape[1], np.float32))  # type: ignore[arg-type]
    values_OI = np.ascontiguousarray(effective_weights(projection).T, jnp.dtype(float_type))
    return Dense(values_OI, np.ones(len(values_OI), np.float32))  # type: ignore[arg-type]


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
