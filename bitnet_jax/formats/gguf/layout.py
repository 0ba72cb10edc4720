"""Where llama.cpp holds a tensor in another order or form than ours."""

from collections.abc import Mapping

import numpy as np

from bitnet_jax.config import ModelConfig
from bitnet_jax.formats.architectures import architecture_name
from bitnet_jax.formats.names import Part, gguf_name, parts
from bitnet_jax.formats.tensor_files import Tensor

_MERGED = {
    "attn_qkv": ("query", "key", "value"),
    "attn_qkv_gate": ("delta_qkv", "delta_gate"),
    "ssm_beta_alpha": ("delta_beta/kernel", "delta_decay/kernel"),
    "ffn_gate_up_exps": ("gate", "up"),
}
"""Tensors that its converter may join along their outputs."""
_BY_VALUE_HEAD = ("delta_gate", "delta_beta/kernel", "delta_decay/kernel", "a_log", "dt_bias")


def gguf_shape(part: Part) -> tuple[int, ...]:
    return part.shape[1:] if part.name == "shared_router/kernel" else part.shape


def by_matrix(config: ModelConfig, vocab_size: int, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A tensor for each part, and for each expert of one, under its `matrix_name`. A misshapen one stays as it is."""
    found, expected = dict(tensors), {(part.layer, part.name): part for part in parts(config, vocab_size)}
    groups = [(gguf_name(config, *key), [part]) for key, part in expected.items() if len(part.shape) > 2]
    for layer in range(config.layers):
        for merged, names in _MERGED.items():
            if (layer, names[0]) in expected:
                groups.append((f"blk.{layer}.{merged}.weight", [expected[layer, name] for name in names]))
    for name, own in groups:
        shape = (*own[0].shape[:-2], sum(part.shape[-2] for part in own), own[0].shape[-1])
        if name in found and found[name].shape == shape:
            pieces = {matrix_name(config, part, expert): part.shape[-2:] for expert in own[0].experts for part in own}
            found |= zip(pieces, found.pop(name).split([*pieces.values()]), strict=True)
    return found


def matrix_name(config: ModelConfig, part: Part, expert: int | None) -> str:
    return gguf_name(config, part.layer, part.name) + f"[{expert}]" * (expert is not None)


def reordered(config: ModelConfig, name: str, values: np.ndarray, back: bool = False, axes: str = "IO") -> np.ndarray:
    """In llama.cpp's order, or `back` in ours. `values` are [..., inputs, outputs], their scales, or a vector.

    Of an adapter's two matrices, only one of those `axes` is the projection's.
    """
    if name == "delta_output":  # With a rotation, llama.cpp reorders the activations instead.
        axis, is_moved = -2, "I" in axes and not config.rotation
    else:
        axis, is_moved = -1, "O" in axes
    if not is_moved or (order := _order(config, name, values.shape[axis])) is None:
        return values
    return values.take(np.argsort(order) if back else order, axis)


def _order(config: ModelConfig, name: str, size: int) -> np.ndarray | None:
    """Our index for each of theirs."""
    if size == 1:
        return None
    if name in ("query", "key") and architecture_name(config) == "llama":  # Its RoPE pairs neighbours.
        return np.arange(size).reshape(-1, 2, config.head_size // 2).swapaxes(1, 2).reshape(-1)
    sizes = config.linear_sizes
    if name not in (*_BY_VALUE_HEAD, "delta_output", "delta_qkv", "delta_conv") or sizes.heads == sizes.key_heads:
        return None
    # A key head's value heads are neighbours here, and there they are `key_heads` apart.
    first = 2 * sizes.key_width if name in ("delta_qkv", "delta_conv") else 0
    tiled = np.arange(first, size).reshape(sizes.key_heads, sizes.heads // sizes.key_heads, -1).swapaxes(0, 1)
    return np.concatenate([np.arange(first), tiled.reshape(-1)])


def splits_groups(config: ModelConfig) -> bool:
    """Whether the value heads' order would cut a group of inputs that share a scale."""
    sizes, is_moved = config.linear_sizes, config.is_hybrid and not config.rotation
    return is_moved and sizes.heads != sizes.key_heads and bool(sizes.value_size % (config.scale_group or 1))


def stored_floats(config: ModelConfig, name: str, values: np.ndarray) -> np.ndarray:
    values = reordered(config, name, values).T
    return -np.exp(values) if name == "a_log" else values


def our_floats(config: ModelConfig, name: str, stored: np.ndarray) -> np.ndarray:
    values = reordered(config, name, stored[:, None] if name == "shared_router/kernel" else stored.T, back=True)
    return np.log(np.maximum(-values, np.float32(1e-37))) if name == "a_log" else np.ascontiguousarray(values)
