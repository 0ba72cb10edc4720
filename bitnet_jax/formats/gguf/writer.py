"""A StoredModel as a GGUF file for llama.cpp: the architecture `bitnet`, or `llama` without sub-norms."""

import json
import logging
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from bitnet_jax.errors import InputError
from bitnet_jax.formats.details import describe
from bitnet_jax.formats.gguf.blocks import encode_codes, encode_floats, interleaved_order
from bitnet_jax.formats.gguf.container import read_gguf, write_gguf
from bitnet_jax.formats.gguf.reader import DETAILS_KEY, SIZE_KEYS, TOKENIZER_FILE_PREFIX
from bitnet_jax.formats.gguf.seal import BLANK_SEAL, SEAL_KEY, seal
from bitnet_jax.formats.gguf.tokenizer import tokenizer_metadata
from bitnet_jax.formats.names import Part, gguf_name, parts
from bitnet_jax.formats.tensor_files import Chunks, Layout
from bitnet_jax.weights.latent import codes_and_scale, effective_weights
from bitnet_jax.weights.stored import StoredModel, row_ranges

log = logging.getLogger(__name__)

_SCALE_RANGE = (1e-5, 65504.0)


def write_gguf_model(model: StoredModel, path: Path, title: str, ternary_type: str, embedding_type: str) -> None:
    config = model.config

    def type_of(part: Part) -> str:
        if part.kind != "projection":
            return embedding_type if part.kind == "table" else "F32"
        if config.weights == "float" or part.shape[1] % 32:
            return "F16"
        return "Q4_0" if part.shape[1] % 256 else ternary_type

    types = {part: type_of(part) for part in parts(config, model.vocab_size)}
    used = [kind for part, kind in types.items() if part.kind == "projection"]
    if config.weights == "ternary" and (others := sorted(set(used) - {ternary_type})):
        log.warning(
            f"{ternary_type} needs model.width and model.ffn to be multiples of 256, and they are {config.width} and "
            f"{config.ffn}. So {len(used) - used.count(ternary_type)} of {len(used)} projections are stored as "
            f"{' or '.join(others)}, which holds the same codes in more space."
        )
    architecture = "bitnet" if config.sub_norms else "llama"
    commonest = max(used, key=used.count)
    metadata = _metadata(model, architecture, title, gguf.LlamaFileType[f"MOSTLY_{commonest}"].value)
    layouts = {gguf_name(part.layer, part.name): Layout(kind, part.shape) for part, kind in types.items()}
    write_gguf(path, architecture, metadata | {SEAL_KEY: BLANK_SEAL}, layouts, _chunks(model, types))
    seal(path, read_gguf(path)[1])


def _metadata(model: StoredModel, architecture: str, title: str, file_type: int) -> dict[str, Any]:
    config = model.config
    ours = vars(config) | {"kv_heads": config.kv_head_count}
    ours |= {"rope_base": float(config.rope_base), "norm_eps": float(config.norm_eps)}
    sizes = {key: ours[name] for name, key in SIZE_KEYS.items()}
    sizes |= {"vocab_size": model.vocab_size, "rope.dimension_count": config.head_dim}
    return {
        "general.name": title,
        "general.file_type": file_type,
        "general.quantization_version": 2,
        **{f"{architecture}.{key}": value for key, value in sizes.items()},
        **tokenizer_metadata(model.tokenizer, model.vocab_size, model.conventions),
        DETAILS_KEY: json.dumps(describe(model)),
        **{TOKENIZER_FILE_PREFIX + name: content for name, content in model.tokenizer.to_files().items()},
    }


def _chunks(model: StoredModel, types: dict[Part, str]) -> Chunks:
    for part, kind in types.items():
        name = gguf_name(part.layer, part.name)
        if part.kind == "table":
            yield from ((name, encode_floats(model.table(part.name, rows), kind)) for rows in row_ranges(part.shape[0]))
        elif part.kind == "gain":
            yield name, encode_floats(model.gain(part.layer, part.name), kind)
        else:
            yield name, _encode_projection(model, part, kind)


def _encode_projection(model: StoredModel, part: Part, kind: str) -> np.ndarray:
    assert part.layer is not None
    config, projection = model.config, model.projection(part.layer, part.name)
    matrix_IO, scale = (
        codes_and_scale(projection) if config.weights == "ternary" else (effective_weights(projection), 1)
    )
    if not config.sub_norms and part.name in ("query", "key"):
        matrix_IO = matrix_IO.take(interleaved_order(part.shape[0], config.head_dim), axis=1)
    if config.weights == "float":
        return encode_floats(matrix_IO.T, kind)
    if not _SCALE_RANGE[0] <= scale <= _SCALE_RANGE[1] and matrix_IO.any():
        raise InputError(
            f"GGUF holds scales as float16, and {gguf_name(part.layer, part.name)} has {scale:.3g}. Export as hf."
        )
    return encode_codes(matrix_IO, scale, kind)
