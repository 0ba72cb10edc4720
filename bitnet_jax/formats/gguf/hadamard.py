"""`model.rotation` as Prism's keys, and back."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from bitnet_jax.architectures.rotation import signs
from bitnet_jax.config import ModelConfig
from bitnet_jax.config.checks import check_model
from bitnet_jax.errors import InputError
from bitnet_jax.formats.names import gguf_name, parts
from bitnet_jax.formats.tensor_files import damaged, unsupported

PREFIX = "prism.hadamard."


def rotation_metadata(config: ModelConfig) -> dict[str, Any]:
    if not config.rotation:
        return {}
    widths = sorted(config.input_widths)
    keys = _described(config) | {
        "block_size": config.rotation,
        "sign_mode": "explicit",
        "sign_widths": widths,
        "sign_values": [int(sign) for width in widths for sign in signs(config, width)],
    }
    return {PREFIX + key: value for key, value in keys.items()}


def _described(config: ModelConfig) -> dict[str, Any]:
    """Every projection and both tables are rotated."""
    rotated = [part for part in parts(config, 1) if part.kind == "projection" or part.name == "head"]
    return {
        "version": 1 + config.tie_head,
        "tied_output": config.tie_head,
        "transform": "normalized-sylvester-walsh-hadamard",
        "axis": "input-last-dimension",
        "weight_names": sorted(gguf_name(config, part.layer, part.name) for part in rotated),
        "inverse_weight_names": [gguf_name(config, None, "embedding")],
        "gdn_v_grouped": config.is_hybrid,
    }


def with_rotation(config: ModelConfig, metadata: Mapping[str, Any], origin: str) -> ModelConfig:
    keys: Any = {key.removeprefix(PREFIX): value for key, value in metadata.items() if key.startswith(PREFIX)}
    if not keys:
        return config
    keys = {"tied_output": False, "gdn_v_grouped": False, "inverse_weight_names": []} | keys
    block, mode, widths, values = (
        keys.pop(key, ()) for key in ("block_size", "sign_mode", "sign_widths", "sign_values")
    )
    expected = _described(config)
    if not config.is_hybrid or config.linear_sizes.heads == config.linear_sizes.key_heads:
        expected["gdn_v_grouped"] = keys["gdn_v_grouped"]
    for key in sorted(keys.keys() | expected.keys()):
        found, wanted = keys.get(key), expected.get(key)
        if isinstance(found, list) and isinstance(wanted, list):
            if odd := sorted({*found} ^ {*wanted}):
                raise unsupported(origin, f"a rotation of only some tensors ({PREFIX}{key} differs in {odd[0]})")
        elif not (np.isscalar(found) and found == wanted):
            raise unsupported(origin, f"{PREFIX}{key}={found}")
    if str(mode) not in ("identity", "explicit"):
        raise unsupported(origin, f"{PREFIX}sign_mode={mode}")
    try:
        by_width = {width: np.ones(width) for width in config.input_widths}
        if mode == "explicit":
            if sum(widths) != len(values) or not np.isin(values, (-1, 1)).all():
                raise ValueError("sign_values doesn't hold -1 or 1 for each of sign_widths")
            given = dict(zip(map(int, widths), np.split(values, np.cumsum(widths[:-1], dtype=int)), strict=True))
            by_width = {width: given[width] for width in by_width}
        config = dataclasses.replace(config, rotation=int(block))
        if not block:
            raise ValueError("block_size is 0")
        if any((signs(config, width) != own).any() for width, own in by_width.items()):
            entries = (f"{width}:{np.packbits(own < 0).tobytes().hex()}" for width, own in sorted(by_width.items()))
            config = dataclasses.replace(config, rotation_signs=(*entries,))
        check_model(config)
    except (KeyError, TypeError, ValueError, InputError) as error:
        raise damaged(origin, f"its {PREFIX}* keys don't fit its tensors ({error})") from error
    return config
