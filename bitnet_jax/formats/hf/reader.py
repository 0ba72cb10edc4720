"""A transformers folder as a StoredModel, with float, latent or packed weights."""

import dataclasses
import logging
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bitnet_jax.backends.tensors import projection_shapes
from bitnet_jax.config import DataConfig, ModelConfig
from bitnet_jax.config.checks import check_model
from bitnet_jax.core.quant import Quantizer
from bitnet_jax.data.rendering.conventions import Conventions
from bitnet_jax.data.tokenizer_loading import tokenizer_from_files
from bitnet_jax.data.tokenizers.base import DESCRIPTION_FILE, Tokenizer
from bitnet_jax.errors import InputError
from bitnet_jax.formats.checksums import EXPORT_FILE, check_export, exported_files, sha256_of
from bitnet_jax.formats.details import ExportDetails, read_details
from bitnet_jax.formats.grids import Source, find_sharing, find_table_group, found_ternary, split_ternary
from bitnet_jax.formats.hf import tokenizer as hf_tokenizer
from bitnet_jax.formats.hf.config import Described, check_architecture, fits_bitlinear, read_config, text_config
from bitnet_jax.formats.hf.layout import gain_offset, hf_shape, standard_tensors
from bitnet_jax.formats.hf.safetensors import read_safetensors
from bitnet_jax.formats.names import Part, hf_name, parts, stored_as
from bitnet_jax.formats.tensor_files import (
    Tensor,
    check_inventory,
    check_vocabulary,
    damaged,
    read_json,
    stamp_of_model,
)
from bitnet_jax.weights.latent import from_codes, from_latent
from bitnet_jax.weights.stored import Projection, StoredModel, by_expert, row_ranges

log = logging.getLogger(__name__)

CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
OWN_TOKENIZER = "tokenizer/"


def open_transformers(folder: Path, origin: str) -> StoredModel:
    content = read_json(folder / CONFIG_FILE)
    check_architecture(content, f"{origin}/{CONFIG_FILE}")
    tensors = _find_tensors(folder, origin)
    described = read_config(content, f"{origin}/{CONFIG_FILE}", len(tensors))
    _check_tensors(described, tensors, origin)
    tokenizer, details = _read_tokenizer(folder, text_config(content), origin)
    check_export(folder, WEIGHTS_FILE)
    check_vocabulary(origin, described.vocab_size, tokenizer, details.conventions)
    config = dataclasses.replace(described.config, document_mask=details.document_mask)
    quantized = dataclasses.replace(config, weights="ternary", **details.quantization)
    is_unpacked = (config.weights, details.weights) == ("float", "ternary")
    if is_unpacked := is_unpacked and bool(details.quantization or not fits_bitlinear(quantized)):
        check_model(config := quantized)
    model = StoredModel(
        origin,
        config,
        described.vocab_size,
        tokenizer,
        lambda name, rows: tensors[hf_name(None, name)].floats(rows),
        partial(_read_floats, config, tensors),
        by_expert(
            config,
            partial(_read_unpacked, config, tensors) if is_unpacked else partial(_read_projection, described, tensors),
        ),
        details.conventions,
        details.reading,
        stamp=stamp_of_model(described, tensors),
    )
    is_unknown = config.weights == "float" and not details.weights  # Our own export has said what it is.
    if is_unknown and (sharing := find_sharing(origin, _matrices(config, tensors, "projection"), Source())):
        config = dataclasses.replace(config, **sharing.settings, activation_bits=None)
        ternary = dataclasses.replace(
            model, config=config, projection=by_expert(config, partial(_read_unpacked, config, tensors))
        )
        model = found_ternary(ternary, model, sharing)
    table_group = find_table_group(config, _matrices(config, tensors, "table"), Source())
    return dataclasses.replace(model, table_group=table_group)


def _matrices(config: ModelConfig, tensors: Mapping[str, Tensor], kind: str) -> list[Tensor]:
    return [tensors[name] for part in parts(config, 1) if part.kind == kind for name in _names(part)]


def _names(part: Part) -> list[str]:
    return [hf_name(part.layer, part.name, expert=expert) for expert in part.experts]


def shard_names(index: Path) -> list[str]:
    names = read_json(index).get("weight_map")
    if not isinstance(names, dict) or not all(
        isinstance(name, str) and Path(name).name == name for name in names.values()
    ):
        raise damaged(index, "its weight_map must name files in the same folder")
    return sorted(set(names.values()))


def _find_tensors(folder: Path, origin: str) -> dict[str, Tensor]:
    if (folder / WEIGHTS_FILE).exists():
        names = [WEIGHTS_FILE]
    elif (folder / INDEX_FILE).exists():
        names = shard_names(folder / INDEX_FILE)
    else:
        raise InputError(
            f"{origin} has no {WEIGHTS_FILE} or {INDEX_FILE}. Pickled weights (.bin, .pt) can run code, so they are "
            "never loaded: save the model again with transformers, which writes safetensors."
        )
    tensors: dict[str, Tensor] = {}
    for name in names:
        shard = read_safetensors(folder / name)
        if repeated := shard.keys() & tensors.keys():
            raise damaged(origin, f"two of its files hold {min(repeated)}")
        tensors |= shard
    return standard_tensors(tensors, origin)


def _check_tensors(described: Described, tensors: dict[str, Tensor], origin: str) -> None:
    config, vocab_size, scale = described
    expected: dict[str, tuple[int, ...]] = {}
    embedding, head = hf_name(None, "embedding"), hf_name(None, "head")
    if config.tie_head and head in tensors:
        expected[head] = (vocab_size, config.width)
        tensors.setdefault(embedding, tensors[head])
    for part, name in ((each, own) for each in parts(config, vocab_size) for own in _names(each)):
        expected[name], kind = hf_shape(part), tensors[name].type if name in tensors else None
        if scale and part.kind == "projection":
            scale_name = hf_name(part.layer, part.name, "weight_scale")
            expected[scale_name] = () if scale_name in tensors and not tensors[scale_name].shape else (1,)
            # AutoBitLinear holds its codes unpacked, and may have been saved so.
            if kind == "U8" or (kind and tensors[name].shape != part.shape):
                expected[name] = (part.shape[0] // 4, part.shape[1]) if part.shape[0] % 4 == 0 else part.shape
        elif kind in ("U8", "I8"):
            raise InputError(
                f"{origin} is inconsistent: {name} holds integers, and its {CONFIG_FILE} calls for floats. "
                "Restore the quantization_config that came with these weights."
            )
    check_inventory(origin, tensors, expected)
    if config.tie_head and head in tensors:
        pairs = ((tensors[head].floats(rows), tensors[embedding].floats(rows)) for rows in row_ranges(vocab_size))
        if not all(np.array_equal(*pair) for pair in pairs):
            raise InputError(
                f"{origin} is inconsistent: its head isn't its embedding. Set tie_word_embeddings to false."
            )


def _read_floats(config: ModelConfig, tensors: Mapping[str, Tensor], layer: int | None, name: str) -> np.ndarray:
    tensor = stored_as(tensors, hf_name(layer, name))
    values = tensor.floats()[0] if len(tensor.shape) == 1 else np.ascontiguousarray(tensor.floats().T)
    return values + offset if (offset := gain_offset(config, name)) else values


def _read_unpacked(
    config: ModelConfig, tensors: Mapping[str, Tensor], layer: int, name: str, expert: int | None
) -> Projection:
    tensor = tensors[hf_name(layer, name, expert=expert)]
    if config.is_float(layer, name):
        return Projection(np.ascontiguousarray(tensor.floats().T), None)
    if (ternary := split_ternary(tensor.values(), Quantizer.of(config).scale_shape(*tensor.shape[::-1]))) is None:
        raise damaged(tensor.path, f"{tensor.name} isn't ternary, as {EXPORT_FILE} says that it is")
    return from_codes(ternary[0], tensor.finite(ternary[1]))


def _read_projection(
    described: Described, tensors: Mapping[str, Tensor], layer: int, name: str, expert: int | None
) -> Projection:
    tensor = tensors[hf_name(layer, name, expert=expert)]
    if described.scale is None:
        return from_latent(tensor.floats().T, Quantizer() if described.config.weights == "ternary" else None)
    stored = tensors[hf_name(layer, name, "weight_scale")].floats().item()
    if described.scale == "divides" and not stored:
        raise damaged(tensor.path, f"the scale of {tensor.name} is 0")
    outputs = projection_shapes(described.config)[name][1]
    if tensor.shape[0] == outputs:
        values = tensor.floats().T
        is_ternary, codes = np.isin(values, (-1, 0, 1)).all(), np.sign(values).astype(np.int8)
    else:
        packed = np.ascontiguousarray((tensor.raw() if tensor.type == "U8" else tensor.floats().astype(np.uint8)).T)
        codes = np.concatenate([packed >> shift & 3 for shift in (0, 2, 4, 6)], axis=1).view(np.int8) - 1
        is_ternary = codes.max() <= 1
    if not is_ternary:
        raise damaged(tensor.path, f"{tensor.name} isn't ternary, as quantization_config says that it is")
    return from_codes(codes, stored if described.scale == "multiplies" else 1 / stored)


def _read_tokenizer(folder: Path, config: Mapping[str, Any], origin: str) -> tuple[Tokenizer, ExportDetails]:
    """An export also holds our own tokenizer, which is used unless transformers' tokenizer files were edited."""
    details = ExportDetails("", False, DataConfig(), Conventions())
    if (folder / EXPORT_FILE).exists():
        details, files = read_details(read_json(folder / EXPORT_FILE), origin), exported_files(folder)
        own = [name for name in files if name.startswith(OWN_TOKENIZER)]
        changed = [name for name in (*hf_tokenizer.TEXT_FILES, *own) if sha256_of(folder / name) != files.get(name)]
        if not changed:
            contents = {name.removeprefix(OWN_TOKENIZER): (folder / name).read_bytes() for name in own}
            return tokenizer_from_files(contents, origin), details
        log.info("%s has changed since the export, so the tokenizer is read as transformers reads it.", changed[0])
    elif (folder / OWN_TOKENIZER / DESCRIPTION_FILE).exists():
        log.warning("%s has lost its %s, so it is unchecked, and read as transformers reads it.", origin, EXPORT_FILE)
    tokenizer, conventions = hf_tokenizer.read_tokenizer(folder, config, origin)
    return tokenizer, details._replace(conventions=conventions)
