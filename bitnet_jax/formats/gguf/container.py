"""The GGUF container.

The `gguf` package writes the header. It isn't used to read one: it maps the whole file, and makes an array for each
token of the vocabulary.
"""

import contextlib
import itertools
import math
import re
import struct
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

import gguf
import numpy as np
from gguf import GGUFValueType as ValueType

from bitnet_jax.backends.grid import EIGHT_BITS, FOUR_BITS, TERNARY, Grid
from bitnet_jax.errors import InputError
from bitnet_jax.formats.tensor_files import (
    Chunks,
    Tensor,
    TypeAndShape,
    as_bytes,
    damaged,
    opened,
    stamp_of,
    unsupported,
)

_MAGIC = b"GGUF"
_STRING, _ARRAY = ValueType.STRING, ValueType.ARRAY
_CODES = {0: "u1", 1: "i1", 2: "u2", 3: "i2", 4: "u4", 5: "i4", 6: "f4", 7: "?", 10: "u8", 11: "i8", 12: "f8"}
_DTYPES = {number: np.dtype(f"<{code}") for number, code in _CODES.items()}
_VALUE_TYPES = {
    int: ValueType.UINT32,
    bytes: _ARRAY,
    np.int32: ValueType.INT32,
}  # Where the package would choose another.

Entry = tuple[str, tuple[int, ...], int, int]
"""A tensor's name, shape, type and offset."""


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
    "PTQ1_0": TensorType(143, 128, 28),  # Prism's TQ1_0.
    "I2_S": TensorType(36, 128, 32, trailer=32),  # bitnet.cpp's. The trailer starts with the one float32 scale.
}
_TYPE_NAMES = {kind.number: name for name, kind in TYPES.items()}
UNREADABLE_TYPES = {38: "TL1", 41: "Q1_0"}
TQ_TYPES, Q2_TYPES = ("TQ1_0", "TQ2_0"), ("Q2_0", "PQ2_0")
PRISM_TYPES = (*Q2_TYPES, "PTQ1_0")
"""Those that Prism publishes in."""
TERNARY_TYPES = (*TQ_TYPES, "Q2_0", "I2_S", "Q4_0")
"""Those that a ternary model can be exported in."""
CODE_TYPES = {**dict.fromkeys((*TERNARY_TYPES, "F16"), TERNARY), "Q4_0": FOUR_BITS, "Q8_0": EIGHT_BITS}
"""The codes that each type is written with."""
_FILE_TYPES = {"Q2_0": 41, "I2_S": 40}


def file_type(kind: str) -> int:
    """general.file_type of a file that is mostly of this type."""
    return _FILE_TYPES.get(kind) or int(gguf.LlamaFileType[f"MOSTLY_{kind}"])


def byte_size(layout: TypeAndShape) -> int:
    kind = TYPES[layout.type]
    return math.prod(layout.shape) // kind.values * kind.size + kind.trailer


def type_for_codes(
    grid: Grid, inputs_per_scale: int, ternary_type: str = "TQ2_0", without: Collection[str] = ()
) -> str | None:
    """The smallest type that has room for the codes, and in which no block would need two scales."""
    kinds = (kind for kind in (ternary_type, "Q2_0", "Q4_0", "Q8_0", "F16") if kind not in without)
    return next((k for k in kinds if grid.within(CODE_TYPES[k]) and inputs_per_scale % TYPES[k].values == 0), None)


class _Header:
    def __init__(self, file: IO[bytes], size: int) -> None:
        self.file, self.left = file, size

    def take(self, size: int) -> bytes:
        self.left -= size
        if self.left < 0:
            raise ValueError("it ends early")
        return self.file.read(size)

    def integer(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def text(self) -> str:
        return self.take(self.integer(8)).decode()

    def value(self, kind: int) -> Any:
        if kind == _STRING:
            return self.text()
        if kind != _ARRAY:
            return self.numbers(kind, 1).item()
        kind, count = self.integer(4), self.integer(8)
        return [self.text() for _ in range(count)] if kind == _STRING else self.numbers(kind, count)

    def numbers(self, kind: int, count: int) -> np.ndarray:
        if kind not in _DTYPES:
            raise ValueError(f"it has a value of the unknown type {kind}")
        return np.frombuffer(self.take(count * _DTYPES[kind].itemsize), _DTYPES[kind])

    def tensor(self) -> Entry:
        name, shape = self.text(), self.numbers(ValueType.UINT64, self.integer(4))
        return name, tuple(shape[::-1].tolist()) or (1,), self.integer(4), self.integer(8)


def read_gguf(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    with opened(path) as file:
        stamp = stamp_of(path)
        if file.read(4) != _MAGIC:
            raise InputError(f"{path} is a file, but not a GGUF file. Name a GGUF file, or the folder of a model.")
        header = _Header(file, stamp[0] - 4)
        try:
            version = header.integer(4)
            if version not in (2, 3):
                raise ValueError(f"its version is {version}, and only 2 and 3, little-endian, are known")
            tensor_count, key_count = header.integer(8), header.integer(8)
            metadata = {header.text(): header.value(header.integer(4)) for _ in range(key_count)}
            entries = sorted((header.tensor() for _ in range(tensor_count)), key=lambda entry: entry[3])
            alignment = metadata.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
            start = file.tell() + -file.tell() % alignment
        except (ValueError, TypeError, ZeroDivisionError) as error:
            raise damaged(path, f"its header is unreadable ({error})") from error
    tensors, end = {}, 0
    renamed = {"Q2_0": "PQ2_0"} if _has_wide_blocks(entries, stamp[0] - start, alignment) else {}
    # bitnet.cpp gave TL2 the number that llama.cpp later gave MXFP4.
    is_tl2 = "bitnet" in str(metadata.get("general.architecture")) or not _fills_its_place(entries, 39, alignment)
    unreadable = UNREADABLE_TYPES | ({39: "TL2"} if is_tl2 else {})
    for name, shape, number, offset in entries:
        if number in unreadable or number not in _TYPE_NAMES:
            raise unsupported(path, f"the tensor type {unreadable.get(number, number)}")
        kind = renamed.get(_TYPE_NAMES[number], _TYPE_NAMES[number])
        size = byte_size(TypeAndShape(kind, shape))
        if shape[-1] % TYPES[kind].values or offset != end or name in tensors:
            raise damaged(path, f"the place of {name} doesn't fit the shapes")
        if start + offset + size > stamp[0]:
            raise damaged(path, f"it ends after {stamp[0]:,} bytes, before the end of {name}")
        tensors[name] = Tensor(path, name, kind, shape, start + offset, size - TYPES[kind].trailer, stamp)
        end += size + -size % alignment
    return metadata, tensors


def split_names(name: str) -> list[str]:
    """All the files of a split model, from the name of any."""
    if not (found := re.fullmatch(r"(.*)-\d{5}-of-(\d{5})\.gguf", name)):
        return [name]
    return [f"{found[1]}-{number + 1:05d}-of-{found[2]}.gguf" for number in range(int(found[2]))] or [name]


def read_whole_gguf(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """With the tensors of a split model's other files."""
    metadata, tensors = read_gguf(path)
    if not isinstance(count := metadata.get("split.count", 1), int) or count <= 1:
        return metadata, tensors
    if len(names := split_names(path.name)) != count:
        raise InputError(f"{path} is one of {count} files. Give them back their names, NAME-00001-of-{count:05d}.gguf.")
    headers, all_tensors = zip(*(read_gguf(path.with_name(name)) for name in names), strict=True)
    tensors = {name: tensor for own in all_tensors for name, tensor in own.items()}
    if [each.get("split.no") for each in headers] != [*range(count)] or len(tensors) != sum(map(len, all_tensors)):
        raise damaged(path, "its files don't belong together")
    return headers[0], tensors


def _fills_its_place(entries: list[Entry], number: int, alignment: int) -> bool:
    """Whether each tensor of this type has the size that llama.cpp would give it."""
    pairs = ((entry, later[3]) for entry, later in itertools.pairwise(entries) if entry[2] == number)
    kind = _TYPE_NAMES.get(number)
    return all(kind and 0 <= end - each[3] - byte_size(TypeAndShape(kind, each[1])) < alignment for each, end in pairs)


def _has_wide_blocks(entries: list[Entry], total: int, alignment: int) -> bool:
    """Prism's fork wrote blocks of 128 under the number of Q2_0. Only the room that a tensor takes shows it."""
    ends = [*(entry[3] for entry in entries), total][1:]
    for (_, shape, number, offset), end in zip(entries, ends, strict=True):
        if number == TYPES["Q2_0"].number:
            usual, wide = (0 <= end - offset - byte_size(TypeAndShape(kind, shape)) < alignment for kind in Q2_TYPES)
            if usual != wide:
                return wide
    return False


class _Writer(gguf.GGUFWriter):
    def _pack_val(self, val: Any, vtype: ValueType, *args: Any, **kwargs: Any) -> bytes:
        if isinstance(val, bytes):  # The package packs a byte at a time, which takes over a second for each megabyte.
            return struct.pack("<IIQ", _ARRAY, ValueType.UINT8, len(val)) + val
        return super()._pack_val(val.encode(errors="replace") if vtype == _STRING else val, vtype, *args, **kwargs)


def write_gguf(
    path: Path, architecture: str, metadata: Mapping[str, Any], layouts: Mapping[str, TypeAndShape], chunks: Chunks
) -> None:
    """A lone int is written as uint32, one in a list as int32, and a float as float32."""
    with contextlib.closing(_Writer(path, architecture)) as writer:
        for key, value in metadata.items():
            if not isinstance(value, list) or value:  # The package refuses an empty list, whose type it can't tell.
                writer.add_key_value(key, value, _VALUE_TYPES.get(type(value)) or ValueType.get_type(value))
        for name, layout in layouts.items():
            kind: Any = TYPES[layout.type].number
            writer.add_tensor_info(name, layout.shape, np.dtype("f4"), byte_size(layout), kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    # The package takes only whole tensors, and an embedding is too large for that.
    with path.open("ab") as file:
        for _, pieces in itertools.groupby(chunks, key=lambda chunk: chunk[0]):
            writer.write_padding(file, file.tell())
            file.writelines(as_bytes(array) for _, array in pieces)
        writer.write_padding(file, file.tell())
