"""The settings of hybrids, experts and rotations: what follows from them, and which fit together."""

import hashlib
import re
from typing import Any, NamedTuple

from bitnet_jax.errors import InputError

FULL_ATTENTION, LINEAR_ATTENTION = "full_attention", "linear_attention"
LINEAR_SETTINGS = ("linear_heads", "linear_key_heads", "linear_head_dim", "linear_value_dim", "linear_conv")
_EXPERT_SETTINGS = ("experts_per_token", "shared_ffn", "normalize_routing", "balance_loss")


class LinearSizes(NamedTuple):
    """Of Gated DeltaNet, in the order of LINEAR_SETTINGS."""

    heads: int
    key_heads: int
    key_size: int
    value_size: int
    taps: int

    @property
    def key_width(self) -> int:
        return self.key_heads * self.key_size

    @property
    def value_width(self) -> int:
        return self.heads * self.value_size

    @property
    def channels(self) -> int:
        return 2 * self.key_width + self.value_width


def shortest_pattern(layer_types: list[str]) -> tuple[str, ...]:
    """The `model.layer_types` that gives each layer its type."""
    patterns = (layer_types[:length] for length in range(1, len(layer_types) + 1))
    found = next(each for each in patterns if (each * len(layer_types))[: len(layer_types)] == layer_types)
    return () if found == [FULL_ATTENTION] else tuple(found)


def sign_bytes(model: Any, width: int) -> bytes:
    """A bit for each input of this width, from the highest: 1 flips its sign. Stored models rely on the default."""
    given = dict(entry.split(":") for entry in model.rotation_signs)
    if str(width) in given:
        return bytes.fromhex(given[str(width)])
    return hashlib.shake_128(f"rotation {width}".encode()).digest(-(-width // 8))


def check_architecture(model: Any) -> None:
    """Of a ModelConfig."""
    for names, is_used, needed in (
        (LINEAR_SETTINGS, model.is_hybrid, f"{LINEAR_ATTENTION} in model.layer_types"),
        (_EXPERT_SETTINGS, model.experts, "model.experts"),
        (("window",), set(model.layer_types) != {LINEAR_ATTENTION}, f"{FULL_ATTENTION} in model.layer_types"),
        (("rotation_signs",), model.rotation, "model.rotation"),
    ):
        if not is_used and (unused := [name for name in names if name in model.changed_settings]):
            raise InputError(f"model.{unused[0]} has no effect without {needed}. Set that, or restore the default.")
    if len(model.layer_types) > model.layers:
        raise InputError(
            f"model.layer_types has {len(model.layer_types)} entries for {model.layers} layers. Drop some."
        )
    if not model.rope_size or model.rope_size % 2:
        raise InputError(
            f"model.rope_fraction gives {model.rope_size} of a head's {model.head_size} values, and RoPE turns pairs. "
            "Choose one that gives an even number above 0."
        )
    if (sizes := model.linear_sizes).heads % sizes.key_heads:
        raise InputError(f"model.linear_key_heads ({sizes.key_heads}) must divide model.linear_heads ({sizes.heads}).")
    if model.experts and model.experts_per_token > model.experts:
        raise InputError(f"model.experts_per_token ({model.experts_per_token}) exceeds model.experts. Lower it.")
    if model.rotation:
        _check_rotation(model)


def _check_rotation(model: Any) -> None:
    widths = sorted(model.input_widths)
    largest = min(width & -width for width in widths)
    if largest % model.rotation:
        raise InputError(
            f"model.rotation is a block's size: a power of two that divides the projections' inputs, {widths}. "
            + (f"Use {largest} or less, not {model.rotation}." if largest > 1 else "Make those even.")
        )
    given = [re.fullmatch(r"([1-9]\d{0,8}):([0-9a-f]+)", entry) for entry in model.rotation_signs]
    found = sorted(int(each[1]) for each in given if each and len(each[2]) == 2 * -(-int(each[1]) // 8))
    if given and (found != widths or len(given) != len(widths)):
        raise InputError(
            f"model.rotation_signs needs WIDTH:HEX for each of the widths {widths}, with a bit for each input, in "
            "whole bytes. Correct it, or leave it out."
        )
