"""GGUF's tensor types, with the ternary ones that the `gguf` package doesn't know."""

import math
from collections.abc import Collection
from typing import NamedTuple

import gguf

from bitnet_jax.formats.tensor_files import Layout
from bitnet_jax.quant.grid import EIGHT_BITS, FOUR_BITS, TERNARY, Grid


class TensorType(NamedTuple):
    number: int
    values: int
    """In a block."""
    size: int
    """A block's bytes."""
    trailer: int = 0
    """The bytes that follow a tensor's last block."""


TYPES = {kind.name: TensorType(kind.value, *sizes) for kind, sizes in gguf.GGML_QUANT_SIZES.items()} | {
    "Q2_0": TensorType(42, 64, 18),
    "PQ2_0": TensorType(142, 128, 34),  # Prism's. Its first files have Q2_0's number.
    "I2_S": TensorType(36, 128, 32, trailer=32),  # bitnet.cpp's. The trailer starts with the one float32 scale.
}
UNREADABLE_TYPES = {38: "TL1", 41: "Q1_0", 143: "PTQ1_0"}
TQ_TYPES, Q2_TYPES = ("TQ1_0", "TQ2_0"), ("Q2_0", "PQ2_0")
TERNARY_TYPES = (*TQ_TYPES, "Q2_0", "I2_S", "Q4_0")
"""Those that a ternary model can be exported in."""
CODE_TYPES = {**dict.fromkeys((*TERNARY_TYPES, "F16"), TERNARY), "Q4_0": FOUR_BITS, "Q8_0": EIGHT_BITS}
"""The codes that each type is written with."""
_FILE_TYPES = {"Q2_0": 41, "I2_S": 40}


def file_type(kind: str) -> int:
    """general.file_type of a file that is mostly of this type."""
    return _FILE_TYPES.get(kind) or int(gguf.LlamaFileType[f"MOSTLY_{kind}"])


def byte_size(layout: Layout) -> int:
    kind = TYPES[layout.type]
    return math.prod(layout.shape) // kind.values * kind.size + kind.trailer


def type_for_codes(
    grid: Grid, inputs_per_scale: int, ternary_type: str = "TQ2_0", without: Collection[str] = ()
) -> str | None:
    """The smallest type that has room for the codes, and in which no block would need two scales."""
    kinds = (kind for kind in (ternary_type, "Q2_0", "Q4_0", "Q8_0", "F16") if kind not in without)
    return next((k for k in kinds if grid.within(CODE_TYPES[k]) and inputs_per_scale % TYPES[k].values == 0), None)
