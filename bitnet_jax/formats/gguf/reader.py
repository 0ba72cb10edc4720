"""A GGUF file as a StoredModel."""

import dataclasses
import json
import logging
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bitnet_jax.config import DataConfig, ModelConfig
from bitnet_jax.config.checks import check_model
from bitnet_jax.core.quant import Quantizer
from bitnet_jax.data.tokenizer_loading import tokenizer_from_files
from bitnet_jax.errors import InputError
from bitnet_jax.formats import sampling
from bitnet_jax.formats.checksums import check_seal
from bitnet_jax.formats.details import ExportDetails, read_details
from bitnet_jax.formats.gguf import layout, rope
from bitnet_jax.formats.gguf import tokenizer as gguf_tokenizer
from bitnet_jax.formats.gguf.blocks import GRID_SOURCE, decode_codes, decode_floats
from bitnet_jax.formats.gguf.container import PRISM_TYPES, TQ_TYPES, read_whole_gguf
from bitnet_jax.formats.gguf.settings import DETAILS_KEY, SHAPE_OF_2B4T, read_settings
from bitnet_jax.formats.grids import find_sharing, find_table_group, found_ternary
from bitnet_jax.formats.names import Part, gguf_name, parts, stored_as
from bitnet_jax.formats.tensor_files import (
    Tensor,
    check_inventory,
    check_vocabulary,
    checked_size,
    damaged,
    stamp_of_model,
    unsupported,
)
from bitnet_jax.weights.latent import from_codes
from bitnet_jax.weights.stored import Projection, StoredModel, by_expert

log = logging.getLogger(__name__)

TOKENIZER_FILE_PREFIX = "bitnet_jax.tokenizer."
_EMBEDDING = "token_embd.weight"


def open_gguf(path: Path) -> StoredModel:
    origin, (metadata, stored) = str(path), read_whole_gguf(path)
    if metadata.get("general.type") == "adapter":
        raise InputError(f"{origin} holds only adapters, for llama.cpp's --lora. Name their run, or a peft export.")
    config = read_settings(metadata, tensors := dict(stored), origin)
    if _EMBEDDING not in tensors:
        raise damaged(path, "it has no embedding")
    vocab_size = checked_size(origin, "vocabulary", tensors[_EMBEDDING].shape[0])
    if any(each.type == "I2_S" and len(each.shape) > 2 for each in tensors.values()):
        raise unsupported(origin, "experts in I2_S")
    tensors = layout.by_matrix(config, vocab_size, tensors)
    expected = {name: values.shape for name, values in rope.scaling_tensors(config).items()}
    for part in parts(config, vocab_size):
        expected |= {layout.matrix_name(config, part, expert): layout.gguf_shape(part)[-2:] for expert in part.experts}
        if part.kind == "projection" and (scale := gguf_name(config, part.layer, part.name, "scale")) in tensors:
            expected[scale] = (1,)
    check_inventory(origin, tensors, expected)
    if len({each.path for each in stored.values()}) == 1:
        check_seal(next(iter(stored.values())).path, metadata, stored)

    if DETAILS_KEY in metadata:
        details = _own_details(metadata, origin)
        files = {
            key.removeprefix(TOKENIZER_FILE_PREFIX): bytes(value)
            for key, value in metadata.items()
            if key.startswith(TOKENIZER_FILE_PREFIX)
        }
        tokenizer = tokenizer_from_files(files, origin)
    else:
        tokenizer, conventions = gguf_tokenizer.read_tokenizer(metadata, origin)
        details = ExportDetails("float", False, DataConfig(), conventions)
        if (config.width, config.ffn) == SHAPE_OF_2B4T and config.activation == "silu" and config.sub_norms:
            log.warning("%s looks like BitNet b1.58 2B4T, which needs ReLU², but GGUF's bitnet means SiLU.", origin)
    check_vocabulary(origin, vocab_size, tokenizer, details.conventions)
    config = dataclasses.replace(config, weights=details.weights, document_mask=details.document_mask)  # type: ignore[arg-type]
    check_model(config := dataclasses.replace(config, **details.quantization))
    model = StoredModel(
        origin,
        config,
        vocab_size,
        tokenizer,
        lambda name, rows: decode_floats(tensors[gguf_name(config, None, name)], rows),
        partial(_read_floats, config, tensors),
        by_expert(config, partial(_read_projection, config, tensors)),
        details.conventions,
        details.reading,
    )
    # llama-quantize keeps an export's details, so ours may say float of what is now Q2_0.
    if DETAILS_KEY in metadata and (
        config.weights == "ternary" or _matrices(config, tensors)[0].type not in PRISM_TYPES
    ):
        return _with_settings(model, tensors)
    return _as_found(model, tensors)


def _with_settings(model: StoredModel, tensors: Mapping[str, Tensor], **settings: Any) -> StoredModel:
    check_model(config := dataclasses.replace(model.config, **settings))
    if layout.splits_groups(config):
        raise unsupported(model.origin, "scales whose groups span several value heads")
    return dataclasses.replace(
        model,
        config=config,
        projection=by_expert(config, partial(_read_projection, config, tensors)),
        stamp=stamp_of_model(config, tensors),
        table_group=find_table_group(config, _matrices(config, tensors, "table"), GRID_SOURCE),
    )


def _as_found(model: StoredModel, tensors: Mapping[str, Tensor]) -> StoredModel:
    """Another program's file doesn't say whether it is ternary, or which weights share a scale."""
    projections, floats = _matrices(model.config, tensors), _with_settings(model, tensors)
    types = {tensor.type for tensor in projections}
    if types & {*TQ_TYPES}:
        key = min(projections[:3], key=lambda tensor: tensor.size)
        group = 256 if key.type in TQ_TYPES and decode_codes(key) is None else None
        return _with_settings(model, tensors, weights="ternary", scale_group=group)
    if (sharing := find_sharing(model.origin, projections, GRID_SOURCE)) is None:
        if types <= {*PRISM_TYPES}:
            log.warning("%s isn't ternary, as it has Q2_0's code for +2. It loads as float.", model.origin)
        return floats
    if types & {*PRISM_TYPES}:  # Only BitNet's were trained with rounded activations.
        return _with_settings(model, tensors, **sharing.settings, activation_bits=8 if model.config.sub_norms else None)
    if sharing.is_one_scale:
        return _with_settings(model, tensors, **sharing.settings)
    return found_ternary(_with_settings(model, tensors, **sharing.settings, activation_bits=None), floats, sharing)


def _own_details(metadata: Mapping[str, Any], origin: str) -> ExportDetails:
    try:
        content = dict(json.loads(metadata[DETAILS_KEY]))
    except (ValueError, TypeError) as error:
        raise damaged(origin, f"{DETAILS_KEY} is unreadable") from error
    details = read_details(content, origin)
    # GGUF tools can replace these.
    template, defaults = gguf_tokenizer.read_template(metadata), sampling.from_gguf(metadata, origin)
    conventions = dataclasses.replace(details.conventions, chat_template=template, sampling=defaults)
    return details._replace(conventions=conventions)


def _matrices(config: ModelConfig, tensors: Mapping[str, Tensor], kind: str = "projection") -> list[Tensor]:
    own = (part for part in parts(config, 1) if part.kind == kind)
    return [tensors[layout.matrix_name(config, part, expert)] for part in own for expert in part.experts]


def _read_floats(config: ModelConfig, tensors: Mapping[str, Tensor], layer: int | None, name: str) -> np.ndarray:
    tensor = stored_as(tensors, gguf_name(config, layer, name))
    return layout.our_floats(config, name, decode_floats(tensor).reshape(tensor.shape))


def _read_projection(
    config: ModelConfig, tensors: Mapping[str, Tensor], layer: int, name: str, expert: int | None
) -> Projection:
    tensor = tensors[layout.matrix_name(config, Part("projection", layer, name, ()), expert)]
    factor = decode_floats(scale).item() if (scale := tensors.get(gguf_name(config, layer, name, "scale"))) else 1.0
    in_our_order = partial(layout.reordered, config, name, back=True)
    if config.is_float(layer, name):
        return Projection(in_our_order(decode_floats(tensor).T * np.float32(factor)), None)
    scale_shape = Quantizer.of(config).scale_shape(*tensor.shape[::-1])
    if (ternary := decode_codes(tensor, scale_shape, is_ternary=config.quantizer == "absmean")) is None:
        raise unsupported(tensor.path, f"weights of several magnitudes in {tensor.name} ({tensor.type})")
    return from_codes(in_our_order(ternary[0]), in_our_order(ternary[1]) * np.float64(factor))
