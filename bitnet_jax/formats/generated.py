"""The MODEL `random:width=8192,layers=80,...`: a ternary model of any size, drawn a tensor at a time."""

import zlib
from typing import Any

import numpy as np

from bitnet_jax.backends.packed import PANEL_OUTPUTS, WORD_INPUTS, Packed, pack, words_shape
from bitnet_jax.backends.tensors import block_tensors, outer_tensors, projection_shapes
from bitnet_jax.config import ModelConfig
from bitnet_jax.config.architecture import LINEAR_SETTINGS
from bitnet_jax.config.checks import check_model
from bitnet_jax.config.fields import Unquoted, build, convert, nearest
from bitnet_jax.data.tokenizers.simple import ByteTokenizer
from bitnet_jax.errors import InputError
from bitnet_jax.weights.latent import from_codes
from bitnet_jax.weights.stored import Projection, StoredModel, by_expert

PREFIX = "random:"
_KEYS = (
    *("width", "layers", "heads", "kv_heads", "head_dim", "ffn", "context", "vocab", "seed"),
    *("activation", "tie_head", "sub_norms", "qk_norm", "scale_group", "table_group", "activation_bits"),
    *("layer_types", "attention_gate", "rope_fraction", *LINEAR_SETTINGS),
    *("experts", "experts_per_token", "shared_ffn", "rotation"),
)
_LOW_BITS = np.uint32(0x55555555)


def open_generated(origin: str) -> StoredModel:
    """It reads bytes. Its weights come from PCG64's raw stream, which NumPy never changes."""
    tokenizer = ByteTokenizer()
    config, vocab_size, seed, table_group = _parse(origin, tokenizer.vocab_size)
    shapes = projection_shapes(config)
    sizes = {
        each.name: each.shape for each in block_tensors(config, "float") + outer_tensors(config, vocab_size, "float")
    }

    def table(name: str, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(vocab_size)
        per_row = -(-config.width // 8)
        stream = np.random.PCG64([seed, 0, name == "head"]).advance(start * per_row)
        values = stream.random_raw((stop - start, per_row)).view(np.int8)[:, : config.width]
        if not table_group:
            return values * np.float32(2**-12)  # Exact in bfloat16, as a published model's table is.
        groups = config.width // table_group
        stream = np.random.PCG64([seed, 0, name == "head", 1]).advance(start * groups)
        scale = _scales(stream, (stop - start, groups, 1), 2**-5)
        codes = (values & 1) - (values >> 1 & 1)
        return (codes.reshape(-1, groups, table_group) * scale).reshape(values.shape)

    def packed_matrix(layer: int, name: str, expert: int | None) -> Packed:
        inputs, outputs = shapes[name][-2:]
        panels, steps, _ = words_shape(inputs, outputs)
        stream = np.random.PCG64([seed, layer + 1, list(shapes).index(name), *[expert or 0] * (expert is not None)])
        words: Any = stream.random_raw((panels, steps, PANEL_OUTPUTS // 2)).view(np.uint32)
        for panel in words:  # A field of 3 becomes 1, which leaves half of the codes zero.
            panel ^= (panel & panel >> 1 & _LOW_BITS) << 1
        scale: Any = np.full(outputs, inputs**-0.5, np.float32)
        if config.scale_group:
            scale = _scales(stream, (inputs // config.scale_group, outputs), inputs**-0.5)
            scale = scale[0] if len(scale) == 1 else scale
        is_padded = inputs % WORD_INPUTS or outputs % PANEL_OUTPUTS
        return pack(Packed(words, scale).unpack(inputs)) if is_padded else Packed(words, scale)

    def projection(layer: int, name: str, expert: int | None) -> Projection:
        weights = packed_matrix(layer, name, expert).unpack(shapes[name][-2])
        return from_codes(
            np.asarray(weights.codes), np.asarray(weights.scale if config.scale_group else weights.scale[0, 0])
        )

    def gain(layer: int | None, name: str) -> np.ndarray:
        if name.endswith("norm"):
            return np.ones(sizes[name], np.float32)
        drawn = np.random.PCG64([seed, (layer or 0) + 1, zlib.crc32(name.encode())]).random_raw(sizes[name]) / 2.0**63
        return ((drawn - 1) * (3 / sizes[name][0]) ** 0.5).astype(np.float32)

    readers, packed = (table, gain, by_expert(config, projection)), by_expert(config, packed_matrix)
    return StoredModel(
        origin, config, vocab_size, tokenizer, *readers, stamp=origin, packed=packed, table_group=table_group
    )


def _scales(stream: np.random.PCG64, shape: tuple[int, ...], typical: float) -> np.ndarray:
    """Exact in float16, as a GGUF file's are."""
    return (typical * (0.5 + stream.random_raw(shape) / 2.0**64)).astype(np.float16).astype(np.float32)


def _parse(origin: str, least_vocabulary: int) -> tuple[ModelConfig, int, int, int | None]:
    values: dict[str, Any] = {"context": "8192", "vocab": str(least_vocabulary), "seed": "0"}
    try:
        for item in filter(None, origin.removeprefix(PREFIX).split(",")):
            key, _, value = map(str.strip, item.partition("="))
            if key not in _KEYS:
                raise InputError(f"it has no key {key}. {nearest(key, _KEYS)}")
            values[key] = value.split("+") if key == "layer_types" else Unquoted(value)
        vocab_size, seed = (convert(values.pop(key), int, key) for key in ("vocab", "seed"))
        if vocab_size < least_vocabulary or seed < 0:
            raise InputError(f"vocab must be at least {least_vocabulary}, and seed at least 0.")
        table_group = convert(values.pop("table_group"), int, "table_group") if "table_group" in values else None
        config = build(ModelConfig, values)
        check_model(config)
        if table_group is not None and (table_group < 1 or table_group % WORD_INPUTS or config.width % table_group):
            raise InputError(f"table_group must be a multiple of {WORD_INPUTS} that divides width ({config.width}).")
    except InputError as error:
        raise InputError(f"In {origin}, {error}") from error
    return config, vocab_size, seed, table_group
