"""A ModelConfig as the keys under a GGUF file's architecture, and back."""

import dataclasses
import logging
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from bitnet_jax.config import ModelConfig
from bitnet_jax.config.architecture import FULL_ATTENTION, LINEAR_ATTENTION
from bitnet_jax.errors import InputError
from bitnet_jax.formats.architectures import (
    ARCHITECTURES,
    GGUF_RELU2,
    architecture_of,
    describe_unknown,
    gguf_architecture_of,
)
from bitnet_jax.formats.gguf import hadamard, rope
from bitnet_jax.formats.gguf import tokenizer as gguf_tokenizer
from bitnet_jax.formats.gguf.blocks import decode_floats
from bitnet_jax.formats.tensor_files import Tensor, damaged, layer_types_by_interval, model_config, unsupported

log = logging.getLogger(__name__)

DETAILS_KEY = "bitnet_jax.export"
SHAPE_OF_2B4T, _SHAPES_OF_1BITLLM = (2560, 6912), ((1536, 4096), (2048, 5460), (3200, 8640))
"""The width, and the feed-forward's."""
_VOCABULARY_OF_1BITLLM = 32_002
_KNOWN_PREFIXES = (
    *("general.", "tokenizer.", "quantize.", "imatrix.", "split.", "training.", "bitnet_jax.", hadamard.PREFIX),
)
_NOTE = re.compile(r"[._](by|at|on|url|author|date|note|comment|description|quantize_version|convert_type|vocab_type)$")
"""The keys with which quantizers sign their files."""
_RECURRENT, _INTERVAL, _SECTIONS = "attention.recurrent_layers", "full_attention_interval", "rope.dimension_sections"


def settings_metadata(config: ModelConfig, vocab_size: int) -> dict[str, Any]:
    ours: Any = config.resolved | {"rope_base": float(config.rope_base), "norm_eps": float(config.norm_eps)}
    ours |= config.linear_settings | {"layer_types": [each == LINEAR_ATTENTION for each in ours["layer_types"]]}
    keys: Any = {key: ours[name] for name, key in architecture_of(config).keys("gguf").items()}
    keys |= {"vocab_size": vocab_size, "rope.dimension_count": config.rope_size}
    keys |= {"attention.value_length": config.head_size, "feed_forward_length": config.ffn}
    keys |= {"hidden_activation": "relu2"} if config.activation == "relu2" else {}
    if _RECURRENT in keys:  # Text has the same position in each of an image's three axes, so any sections will do.
        sections = [len(each) for each in np.array_split(np.arange(config.rope_size // 2), 3)]
        keys |= {"ssm.inner_size": config.linear_sizes.value_width, _SECTIONS: [*sections, 0]}
        # Earlier builds of llama.cpp read only the interval.
        keys[_INTERVAL] = [*keys[_RECURRENT], False].index(False) + 1
    named = {f"{gguf_architecture_of(config)}.{key}": value for key, value in keys.items()}
    return named | rope.scaling_metadata(config) | hadamard.rotation_metadata(config)


def read_settings(metadata: Mapping[str, Any], tensors: dict[str, Tensor], origin: str) -> ModelConfig:
    """Takes any multi-token prediction layers out of `tensors`."""
    name = metadata.get("general.architecture")
    known = {each.gguf: each for each in ARCHITECTURES.values()} | dict.fromkeys(GGUF_RELU2, ARCHITECTURES["bitnet"])
    if not isinstance(name, str) or name not in known:
        raise unsupported(origin, f"the architecture {describe_unknown(name)}")
    architecture, keys = known[name], _own_keys(metadata, f"{name}.", origin)
    keys = {"attention.head_count_kv": None, "attention.key_length": None, "rope.freq_base": 10_000.0} | keys
    _drop_prediction_layers(keys, tensors, origin)
    fixed = dict(architecture.fixed, activation=_activation(name, keys, metadata, origin))
    fixed["tie_head"] = name == "bitnet" or "output.weight" not in tensors
    if _RECURRENT in (names := architecture.keys("gguf")).values():
        fixed |= _hybrid_settings(keys, origin)
    config = model_config(origin, keys, names, len(tensors), **fixed)
    neutral: dict[str, Any] = {
        "rope.dimension_count": (config.rope_size,),
        "attention.value_length": (config.head_size,),
        **dict.fromkeys(("expert_count", "expert_used_count"), (0,)),
        "rope.scaling.finetuned": (False, True),
        **dict.fromkeys(("rope.scaling.attn_factor", "rope.scaling.yarn_beta_slow"), (1,)),
        "rope.scaling.yarn_beta_fast": (32,),
        "attention.causal": (True,),
        "hidden_activation": (config.activation,),
    }
    read = *names.values(), *rope.SCALING_KEYS.values(), "vocab_size", "feed_forward_length"
    for key, value in keys.items():
        if key not in read and not (np.isscalar(value) and value in neutral.get(key, ())):
            raise unsupported(origin, f"{name}.{key}={value}")
    scaling = rope.scaling_from_keys(keys, config, origin)
    if name == "llama" and rope.SLOWDOWNS_TENSOR in tensors and not scaling:
        scaling = rope.scaling_from_tensor(decode_floats(tensors[rope.SLOWDOWNS_TENSOR])[0], metadata, config, origin)
    return hadamard.with_rotation(dataclasses.replace(config, rope_scaling=scaling), metadata, origin)


def _own_keys(metadata: Mapping[str, Any], prefix: str, origin: str) -> dict[str, Any]:
    for key, value in metadata.items():
        if not key.startswith((prefix, *_KNOWN_PREFIXES)) and not (isinstance(value, str) and _NOTE.search(key)):
            raise InputError(
                f"{origin} has the key {key}, which bitnet_jax doesn't know, and which may change what the model "
                "computes. If it is only a note, remove it with gguf-new-metadata --remove-metadata."
            )
    keys = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
    # The shortest decimal that gives the same float32, so that 1e-5 comes back as 1e-5.
    return {key: float(str(np.float32(value))) if isinstance(value, float) else value for key, value in keys.items()}


def _drop_prediction_layers(keys: dict[str, Any], tensors: dict[str, Tensor], origin: str) -> None:
    extra, count = keys.get("nextn_predict_layers"), keys.get("block_count")
    if isinstance(extra, int) and isinstance(count, int) and extra < count:
        keys["block_count"] -= keys.pop("nextn_predict_layers")
        for name in [name for name in tensors if (at := re.match(r"blk\.(\d+)", name)) and int(at[1]) >= count - extra]:
            del tensors[name]
        if extra:
            log.info(f"The multi-token prediction head of {origin} is left out.")


def _hybrid_settings(keys: dict[str, Any], origin: str) -> dict[str, Any]:
    """Those that GGUF states indirectly. It takes the keys that it has read out of `keys`."""
    try:
        layers, interval, turned = keys["block_count"], keys.pop(_INTERVAL, 4), keys["rope.dimension_count"]
        if _RECURRENT in keys:
            keys[_RECURRENT] = [LINEAR_ATTENTION if each else FULL_ATTENTION for each in keys[_RECURRENT][:layers]]
        keys.setdefault(_RECURRENT, layer_types_by_interval(layers, interval))
        keys.pop(_SECTIONS)
        size = keys["attention.key_length"] or keys["embedding_length"] // keys["attention.head_count"]
        fraction = turned / size if int(turned / size * size) == turned else (turned + 0.5) / size
        return {"rope_fraction": fraction, "linear_value_dim": keys.pop("ssm.inner_size") // keys["ssm.time_step_rank"]}
    except (KeyError, TypeError, ValueError, IndexError, ZeroDivisionError) as error:
        raise damaged(origin, f"a key of its linear attention or RoPE is missing or invalid ({error})") from error


def _activation(architecture: str, keys: Mapping[str, Any], metadata: Mapping[str, Any], origin: str) -> str:
    """bitnet.cpp's converter gives one architecture to 2B4T, which has ReLU², and to 1bitLLM's models, with SiLU."""
    stated, shape = keys.get("hidden_activation"), (keys.get("embedding_length"), keys.get("feed_forward_length"))
    if architecture not in ("bitnet", *GGUF_RELU2):
        return "silu"
    if isinstance(stated, str) and stated in ("silu", "relu2"):
        return stated
    tokens = metadata.get(f"{gguf_tokenizer.PREFIX}tokens")
    if architecture not in GGUF_RELU2 or DETAILS_KEY in metadata or shape == SHAPE_OF_2B4T:
        return "relu2" if architecture in GGUF_RELU2 else "silu"
    is_1bitllm = shape in _SHAPES_OF_1BITLLM or (isinstance(tokens, list) and len(tokens) == _VOCABULARY_OF_1BITLLM)
    guess = "SiLU, as 1bitLLM's models have" if is_1bitllm else "ReLU², as BitNet b1.58 2B4T has"
    log.warning(f"{origin} doesn't state {architecture}.hidden_activation. It is taken to be {guess}.")
    return "silu" if is_1bitllm else "relu2"
