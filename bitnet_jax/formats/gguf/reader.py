"""A GGUF file of the architecture `bitnet`, `bitnet-b1.58`, `llama` or `qwen3`, as a StoredModel."""

import dataclasses
import json
import logging
import re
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
from bitnet_jax.formats.gguf import rope
from bitnet_jax.formats.gguf import tokenizer as gguf_tokenizer
from bitnet_jax.formats.gguf.blocks import GRID_SOURCE, decode_codes, decode_floats, interleaved_order
from bitnet_jax.formats.gguf.container import Q2_TYPES, TQ_TYPES, read_gguf
from bitnet_jax.formats.grids import find_sharing, find_table_group, found_ternary
from bitnet_jax.formats.names import (
    ARCHITECTURES,
    GGUF_RELU2,
    architecture_of,
    describe_unknown,
    gguf_name,
    matrices,
    parts,
    stored_as,
)
from bitnet_jax.formats.tensor_files import (
    Tensor,
    check_inventory,
    check_vocabulary,
    checked_size,
    damaged,
    model_config,
    stamp_of_model,
    unsupported,
)
from bitnet_jax.weights.latent import from_codes
from bitnet_jax.weights.stored import Projection, StoredModel

log = logging.getLogger(__name__)

DETAILS_KEY = "bitnet_jax.export"
TOKENIZER_FILE_PREFIX = "bitnet_jax.tokenizer."
SIZE_KEYS = {
    "context": "context_length",
    "width": "embedding_length",
    "layers": "block_count",
    "ffn": "feed_forward_length",
    "heads": "attention.head_count",
    "kv_heads": "attention.head_count_kv",
    "rope_base": "rope.freq_base",
    "norm_eps": "attention.layer_norm_rms_epsilon",
    "head_dim": "attention.key_length",
}
_SHAPE_OF_2B4T, _SHAPES_OF_1BITLLM = (2560, 6912), ((1536, 4096), (2048, 5460), (3200, 8640))
"""The width, and the feed-forward's."""
_VOCABULARY_OF_1BITLLM = 32_002
_DESCRIBING_PREFIXES = ("general.", "tokenizer.", "quantize.", "imatrix.", "split.", "training.", "bitnet_jax.")
_NOTE = re.compile(r"[._](by|at|on|url|author|date|note|comment|description|quantize_version|convert_type|vocab_type)$")
"""The keys with which quantizers sign their files."""


def open_gguf(path: Path) -> StoredModel:
    origin = str(path)
    metadata, tensors = read_gguf(path)
    if metadata.get("general.type") == "adapter":
        raise InputError(f"{origin} holds only adapters, for llama.cpp's --lora. Name their run, or a peft export.")
    config = _read_config(metadata, tensors, origin)
    if gguf_name(None, "embedding") not in tensors:
        raise damaged(path, "it has no embedding")
    vocab_size = checked_size(origin, "vocabulary", tensors[gguf_name(None, "embedding")].shape[0])
    expected = {name: values.shape for name, values in rope.scaling_tensors(config).items()}
    for part in parts(config, vocab_size):
        expected[gguf_name(part.layer, part.name)] = part.shape
        if part.kind == "projection" and (scale := gguf_name(part.layer, part.name, "scale")) in tensors:
            expected[scale] = (1,)
    check_inventory(origin, tensors, expected)
    check_seal(path, metadata, tensors)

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
        if (config.width, config.ffn) == _SHAPE_OF_2B4T and config.activation == "silu" and config.sub_norms:
            log.warning("%s looks like BitNet b1.58 2B4T, which needs ReLU², but GGUF's bitnet means SiLU.", origin)
    check_vocabulary(origin, vocab_size, tokenizer, details.conventions)
    config = dataclasses.replace(config, weights=details.weights, document_mask=details.document_mask)  # type: ignore[arg-type]
    check_model(config := dataclasses.replace(config, **details.quantization))
    model = StoredModel(
        origin,
        config,
        vocab_size,
        tokenizer,
        lambda name, rows: decode_floats(tensors[gguf_name(None, name)], rows),
        lambda layer, name: decode_floats(stored_as(tensors, gguf_name(layer, name)))[0],
        partial(_read_projection, config, tensors),
        details.conventions,
        details.reading,
    )
    # llama-quantize keeps an export's details, so ours may say float of what is now Q2_0.
    if DETAILS_KEY in metadata and (config.weights == "ternary" or tensors[gguf_name(0, "key")].type not in Q2_TYPES):
        return _with_settings(model, tensors)
    return _as_found(model, tensors)


def _with_settings(model: StoredModel, tensors: Mapping[str, Tensor], **settings: Any) -> StoredModel:
    check_model(config := dataclasses.replace(model.config, **settings))
    return dataclasses.replace(
        model,
        config=config,
        projection=partial(_read_projection, config, tensors),
        stamp=stamp_of_model(config, tensors),
        table_group=find_table_group(config, matrices(config, tensors, gguf_name, "table"), GRID_SOURCE),
    )


def _as_found(model: StoredModel, tensors: Mapping[str, Tensor]) -> StoredModel:
    """Another program's file doesn't say whether it is ternary, or which weights share a scale."""
    projections, floats = matrices(model.config, tensors, gguf_name, "projection"), _with_settings(model, tensors)
    types = {tensor.type for tensor in projections}
    if types & {*TQ_TYPES}:
        key = tensors[gguf_name(0, "key")]
        group = 256 if key.type in TQ_TYPES and decode_codes(key) is None else None
        return _with_settings(model, tensors, weights="ternary", scale_group=group)
    if (sharing := find_sharing(model.origin, projections, GRID_SOURCE)) is None:
        if types <= {*Q2_TYPES}:
            log.warning("%s isn't ternary, as it has Q2_0's code for +2. It loads as float.", model.origin)
        return floats
    if types & {*Q2_TYPES}:  # Only BitNet's were trained with rounded activations.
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


def _read_config(metadata: Mapping[str, Any], tensors: Mapping[str, Tensor], origin: str) -> ModelConfig:
    architecture = metadata.get("general.architecture")
    if not isinstance(architecture, str) or architecture not in (*ARCHITECTURES, *GGUF_RELU2):
        raise unsupported(origin, f"the architecture {describe_unknown(architecture)}")
    if metadata.get("split.count", 1) > 1:
        raise unsupported(origin, "several files (llama-gguf-split --merge joins them)")
    prefix = f"{architecture}."
    for key, value in metadata.items():
        if not key.startswith((prefix, *_DESCRIBING_PREFIXES)) and not (isinstance(value, str) and _NOTE.search(key)):
            raise InputError(
                f"{origin} has the key {key}, which bitnet_jax doesn't know, and which may change what the model "
                "computes. If it is only a note, remove it with gguf-new-metadata --remove-metadata."
            )
    keys = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
    keys = {"attention.head_count_kv": None, "attention.key_length": None, "rope.freq_base": 10_000.0} | keys
    # The shortest decimal that gives the same float32, so that 1e-5 comes back as 1e-5.
    keys = {key: float(str(np.float32(value))) if isinstance(value, float) else value for key, value in keys.items()}
    is_tied = architecture == "bitnet" or gguf_name(None, "head") not in tensors
    activation, block = (
        _activation(architecture, keys, metadata, origin),
        "bitnet" if architecture in GGUF_RELU2 else architecture,
    )
    known = {"tie_head": is_tied, "activation": activation, **ARCHITECTURES[block].settings}
    config = model_config(origin, keys, SIZE_KEYS, len(tensors), **known)
    neutral = {
        **dict.fromkeys(("rope.dimension_count", "attention.value_length"), (config.head_size,)),
        **dict.fromkeys(("expert_count", "expert_used_count"), (0,)),
        "rope.scaling.finetuned": (False, True),
        **dict.fromkeys(("rope.scaling.attn_factor", "rope.scaling.yarn_beta_slow"), (1,)),
        "rope.scaling.yarn_beta_fast": (32,),
        "attention.causal": (True,),
        "hidden_activation": (activation,),
    }
    for key, value in keys.items():
        is_neutral = np.isscalar(value) and value in neutral.get(key, ())
        if key not in (*SIZE_KEYS.values(), *rope.SCALING_KEYS.values(), "vocab_size") and not is_neutral:
            raise unsupported(origin, f"{prefix}{key}={value}")
    scaling = rope.scaling_from_keys(keys, config, origin)
    if architecture == "llama" and rope.SLOWDOWNS_TENSOR in tensors and not scaling:
        scaling = rope.scaling_from_tensor(decode_floats(tensors[rope.SLOWDOWNS_TENSOR])[0], metadata, config, origin)
    return dataclasses.replace(config, rope_scaling=scaling)


def _activation(architecture: str, keys: Mapping[str, Any], metadata: Mapping[str, Any], origin: str) -> str:
    """bitnet.cpp's converter gives one architecture to 2B4T, which has ReLU², and to 1bitLLM's models, with SiLU."""
    stated, shape = keys.get("hidden_activation"), (keys.get("embedding_length"), keys.get("feed_forward_length"))
    if architecture not in ("bitnet", *GGUF_RELU2):
        return "silu"
    if isinstance(stated, str) and stated in ("silu", "relu2"):
        return stated
    tokens = metadata.get(f"{gguf_tokenizer.PREFIX}tokens")
    if architecture not in GGUF_RELU2 or DETAILS_KEY in metadata or shape == _SHAPE_OF_2B4T:
        return "relu2" if architecture in GGUF_RELU2 else "silu"
    is_1bitllm = shape in _SHAPES_OF_1BITLLM or (isinstance(tokens, list) and len(tokens) == _VOCABULARY_OF_1BITLLM)
    guess = "SiLU, as 1bitLLM's models have" if is_1bitllm else "ReLU², as BitNet b1.58 2B4T has"
    log.warning(f"{origin} doesn't state {architecture}.hidden_activation. It is taken to be {guess}.")
    return "silu" if is_1bitllm else "relu2"


def _read_projection(config: ModelConfig, tensors: Mapping[str, Tensor], layer: int, name: str) -> Projection:
    tensor, scale = tensors[gguf_name(layer, name)], tensors.get(gguf_name(layer, name, "scale"))
    factor = 1.0 if scale is None else decode_floats(scale).item()

    def in_our_order(matrix_IO: np.ndarray) -> np.ndarray:
        if architecture_of(config) != "llama" or name not in ("query", "key") or matrix_IO.shape[1] == 1:
            return matrix_IO
        return matrix_IO.take(np.argsort(interleaved_order(tensor.shape[0], config.head_size)), axis=1)

    if config.is_float(layer, name):
        return Projection(in_our_order(decode_floats(tensor).T * np.float32(factor)), None)
    scale_shape = Quantizer.of(config).scale_shape(*tensor.shape[::-1])
    if (ternary := decode_codes(tensor, scale_shape, is_ternary=config.quantizer == "absmean")) is None:
        raise unsupported(tensor.path, f"weights of several magnitudes in {tensor.name} ({tensor.type})")
    return from_codes(in_our_order(ternary[0]), in_our_order(ternary[1]) * np.float64(factor))
