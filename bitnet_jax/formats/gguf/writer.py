"""A StoredModel as a GGUF file for llama.cpp."""

import dataclasses
import json
import logging
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bitnet_jax.architectures.rotation import unrotated
from bitnet_jax.backends.grid import TERNARY, Grid, grid_of
from bitnet_jax.config import ModelConfig
from bitnet_jax.core.quant import Quantizer
from bitnet_jax.errors import BitnetError, InputError
from bitnet_jax.formats import sampling
from bitnet_jax.formats.architectures import gguf_architecture_of
from bitnet_jax.formats.checksums import BLANK_SEAL, SEAL_KEY, seal
from bitnet_jax.formats.details import describe
from bitnet_jax.formats.gguf import layout, rope
from bitnet_jax.formats.gguf.blocks import encode_codes, encode_floats
from bitnet_jax.formats.gguf.container import CODE_TYPES, TYPES, file_type, read_gguf, type_for_codes, write_gguf
from bitnet_jax.formats.gguf.reader import TOKENIZER_FILE_PREFIX
from bitnet_jax.formats.gguf.settings import DETAILS_KEY, settings_metadata
from bitnet_jax.formats.gguf.tokenizer import tokenizer_metadata
from bitnet_jax.formats.grids import split_four_bits, split_ternary
from bitnet_jax.formats.names import Part, gguf_name, parts
from bitnet_jax.formats.tensor_files import Chunks, TypeAndShape
from bitnet_jax.lora.adapters import adapters_at, as_pairs
from bitnet_jax.system.console import with_progress
from bitnet_jax.weights.latent import by_scale, effective_weights
from bitnet_jax.weights.stored import Projection, StoredModel, row_ranges

log = logging.getLogger(__name__)

_SCALE_RANGE = (1e-5, 65504.0)


def write_gguf_model(
    model: StoredModel,
    path: Path,
    title: str,
    ternary_type: str,
    embedding_type: str | None,
    without: Collection[str] = (),
) -> None:
    """With no `embedding_type`, ternary tables are packed as the projections are, and others are F16.

    Where `ternary_type` doesn't fit, the fallback is none of the types in `without`.
    """
    config = model.config
    grid = grid_of(config) if config.weights == "ternary" else None
    # I2_S has one scale for a whole tensor.
    table_group = None if embedding_type or ternary_type == "I2_S" else model.table_group

    def is_quantized(part: Part) -> bool:
        return part.kind == "projection" and not config.is_float(part.layer or 0, part.name)

    def type_of(part: Part) -> str:
        if part.kind == "table" and table_group:
            return type_for_codes(TERNARY, table_group, ternary_type, without) or "F16"
        if grid and part.kind == "projection" and not is_quantized(part) and _holds_four_bits(model, part):
            return "Q4_0"
        if grid is None or not is_quantized(part):
            return {"table": embedding_type or "F16", "projection": "F16"}.get(part.kind, "F32")
        kind = type_for_codes(grid, config.scale_group or part.shape[-1], ternary_type, without)
        assert kind, "check_exportable has refused the rest."
        return kind

    types = {part: type_of(part) for part in parts(config, model.vocab_size)}
    used = [kind for part, kind in types.items() if is_quantized(part)] or ["F16"]
    if grid and grid.within(TERNARY) and set(used) != {ternary_type}:
        _announce_fallback(config, ternary_type, used)
    architecture = gguf_architecture_of(config)
    commonest = max(used, key=used.count)
    metadata = _metadata(model, title, file_type(commonest))
    layouts = {
        gguf_name(config, part.layer, part.name): TypeAndShape(kind, layout.gguf_shape(part))
        for part, kind in types.items()
    }
    layouts |= {name: TypeAndShape("F32", values.shape) for name, values in rope.scaling_tensors(config).items()}
    write_gguf(path, architecture, metadata | {SEAL_KEY: BLANK_SEAL}, layouts, _chunks(model, types, table_group))
    seal(path, read_gguf(path)[1])


def _holds_four_bits(model: StoredModel, part: Part) -> bool:
    """As the wide projections of `convert` do. Ordinary floats fail on their first output."""
    matrices = layout.reordered(
        model.config, part.name, effective_weights(model.projection(part.layer or 0, part.name))
    )
    values_IO = np.hstack([*matrices]) if matrices.ndim > 2 else matrices
    return all(split_four_bits(each, TYPES["Q4_0"].values) for each in (values_IO[:, :1], values_IO))


def _announce_fallback(config: ModelConfig, wanted: str, used: list[str]) -> None:
    block, others = TYPES[wanted].values, sorted(set(used) - {wanted})
    sizes = f"model.width and model.ffn to be multiples of {block}, and they are {config.width} and {config.ffn}"
    if config.attention_width % block and not config.heads_fill_width:
        sizes = f"heads x head_dim to be a multiple of {block}, and it is {config.attention_width}"
    if config.scale_group:
        sizes = f"model.scale_group to be a multiple of {block}, and it is {config.scale_group}"
    log.warning(
        f"{wanted} needs {sizes}. So {len(used) - used.count(wanted)} of {len(used)} projections are "
        f"stored as {' or '.join(others)}, which holds the same codes in more space."
        + " For Ollama, or a llama.cpp that is too old for Q2_0, add --ternary-type Q4_0."
        * ("Q2_0" in others)
    )


def _metadata(model: StoredModel, title: str, file_type: int) -> dict[str, Any]:
    return {
        "general.name": title,
        "general.file_type": file_type,
        "general.quantization_version": 2,
        **settings_metadata(model.config, model.vocab_size),
        **tokenizer_metadata(model.tokenizer, model.vocab_size, model.conventions),
        **sampling.to_gguf(model.conventions.sampling),
        DETAILS_KEY: json.dumps(describe(model)),
        **{TOKENIZER_FILE_PREFIX + name: content for name, content in model.tokenizer.to_files().items()},
    }


def _chunks(model: StoredModel, types: dict[Part, str], table_group: int | None) -> Chunks:
    for part, kind in with_progress("Writing", types.items(), "tensors"):
        name = gguf_name(model.config, part.layer, part.name)
        if part.kind == "table":
            for rows in row_ranges(part.shape[0]):
                yield name, _encode_rows(name, model.table(part.name, rows), kind, table_group)
        elif part.kind == "gain":
            yield (
                name,
                encode_floats(layout.stored_floats(model.config, part.name, model.gain(part.layer, part.name)), kind),
            )
        else:
            for matrix in model.projection(part.layer or 0, part.name).matrices:
                yield name, _encode_projection(model.config, part, matrix, kind)
    yield from rope.scaling_tensors(model.config).items()


def _encode_rows(name: str, values_RC: np.ndarray, kind: str, group: int | None) -> np.ndarray:
    if not group or kind == "F16":
        return encode_floats(values_RC, kind)
    rows, width = values_RC.shape
    if width % group or (ternary := split_ternary(values_RC, (width // group, rows))) is None:
        raise InputError(f"{name} isn't ternary with a scale for each {group} values. Correct the model's table_group.")
    return encode_codes(*ternary, kind)


def _encode_projection(config: ModelConfig, part: Part, projection: Projection, kind: str) -> np.ndarray:
    assert part.layer is not None
    in_their_order = partial(layout.reordered, config, part.name)
    if config.is_float(part.layer, part.name):
        values_IO = in_their_order(effective_weights(projection))
        codes = kind == "Q4_0" and split_four_bits(values_IO, TYPES[kind].values)
        return encode_codes(*codes, kind) if codes else encode_floats(values_IO.T, kind)
    assert projection.ternary is not None
    name = gguf_name(config, part.layer, part.name)
    codes_IO, scale_GO = np.asarray(projection.ternary.codes, np.int8), np.atleast_2d(projection.ternary.scale)
    expected = Quantizer.of(config).scale_shape(*codes_IO.shape)
    if scale_GO.shape != expected or not Grid.of(codes_IO).within(CODE_TYPES[kind]):
        raise InputError(
            f"{name} has {Grid.of(codes_IO)} and scales {scale_GO.shape}, and its model's settings call for {kind} "
            f"with scales {expected}. Clip the quantizer's codes, or correct those settings."
        )
    if kind != "I2_S" and (is_outside := ~_fits_float16(scale_GO)).any():
        if (needed := scale_GO[is_outside & by_scale(codes_IO, expected).any(axis=1)]).size:
            raise InputError(f"GGUF holds scales as float16, and {name} has {needed[0]:.3g}. Export as hf.")
        scale_GO = np.where(is_outside, 0, scale_GO)
    return encode_codes(in_their_order(codes_IO), in_their_order(scale_GO), kind)


def _fits_float16(scale: np.ndarray) -> np.ndarray:
    """The smallest float16 values have few digits, so among those it must be exact."""
    is_exact = np.clip(scale, 0, 1).astype(np.float16) == scale
    return ((scale >= _SCALE_RANGE[0]) | is_exact) & (scale <= _SCALE_RANGE[1])


def write_gguf_adapter(model: StoredModel, path: Path, title: str) -> None:
    """It is read back and compared."""
    adapters, config, tensors = model.adapters, model.config, {}
    assert adapters and adapters.lora.rank
    unturned = dataclasses.replace(config, rotation=None)
    for layer in range(config.layers):
        for name, (a_IR, b_RO) in as_pairs(adapters_at(config, adapters.params, layer)).items():
            # In llama.cpp an adapter reads the input before any rotation.
            a_IR = unrotated(config, np.asarray(a_IR).mT).mT if config.rotation else np.asarray(a_IR)
            for side, axes, values in (("a", "I", a_IR), ("b", "O", np.asarray(b_RO))):
                ordered = layout.reordered(unturned, name, values, axes=axes)
                tensors[gguf_name(config, layer, name, f"weight.lora_{side}")] = np.asarray(ordered.mT, "<f4")
    metadata = {
        "general.type": "adapter",
        "general.name": title,
        "adapter.type": "lora",
        "adapter.lora.alpha": float(adapters.lora.scale * adapters.lora.rank),
        DETAILS_KEY: json.dumps(describe(model)),
    }
    layouts = {name: TypeAndShape("F32", values.shape) for name, values in tensors.items()}
    write_gguf(path, gguf_architecture_of(model.config), metadata, layouts, tensors.items())
    written = read_gguf(path)[1]
    if not all(
        np.array_equal(written[name].values().reshape(values.shape), values) for name, values in tensors.items()
    ):
        raise BitnetError("Read back, the adapters differ from their source, so the export was discarded.")
