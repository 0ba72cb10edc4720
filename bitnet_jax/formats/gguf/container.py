"""The GGUF container. The `gguf` package maps files to read them, and takes seconds over a large vocabulary."""

import math
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from bitnet_jax.errors import InputError, import_extra
from bitnet_jax.formats.gguf.blocks import BLOCKS, byte_size
from bitnet_jax.formats.tensor_files import Chunks, Layout, Tensor, damaged, opened, stamp_of, unsupported, write_chunks

MAGIC = b"GGUF"
_ALIGNMENT = 32
_STRING, _ARRAY = 8, 9
_CODES = {0: "u1", 1: "i1", 2: "u2", 3: "i2", 4: "u4", 5: "i4", 6: "f4", 7: "?", 10: "u8", 11: "i8", 12: "f8"}
_DTYPES = {number: np.dtype(f"<{code}") for number, code in _CODES.items()}
_NUMBERS = {dtype: number for number, dtype in _DTYPES.items()}
_I2_S = 36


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

    def tensor(self) -> tuple[str, tuple[int, ...], int, int]:
        """Its name, shape, type and offset."""
        name, shape = self.text(), self.numbers(_NUMBERS[np.dtype("<u8")], self.integer(4))
        return name, tuple(shape[::-1].tolist()) or (1,), self.integer(4), self.integer(8)


def read_gguf(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    with opened(path) as file:
        stamp = stamp_of(path)
        if file.read(4) != MAGIC:
            raise InputError(f"{path} is a file, but not a GGUF file. Name a GGUF file, or the folder of a model.")
        header = _Header(file, stamp[0] - 4)
        try:
            version = header.integer(4)
            if version not in (2, 3):
                raise ValueError(f"its version is {version}, and only 2 and 3, little-endian, are known")
            tensor_count, key_count = header.integer(8), header.integer(8)
            metadata = {header.text(): header.value(header.integer(4)) for _ in range(key_count)}
            entries = [header.tensor() for _ in range(tensor_count)]
            alignment = metadata.get("general.alignment", _ALIGNMENT)
            start = file.tell() + -file.tell() % alignment
        except (ValueError, TypeError, ZeroDivisionError) as error:
            raise damaged(path, f"its header is unreadable ({error})") from error
    tensors, end = {}, 0
    for name, shape, number, offset in sorted(entries, key=lambda entry: entry[3]):
        kind, values, block_bytes = _block_type(path, number)
        size = math.prod(shape) // values * block_bytes
        if shape[-1] % values or offset != end or name in tensors:
            raise damaged(path, f"the place of {name} doesn't fit the shapes")
        if start + offset + size > stamp[0]:
            raise damaged(path, f"it ends after {stamp[0]:,} bytes, before the end of {name}")
        tensors[name] = Tensor(path, name, kind, shape, start + offset, size, stamp)
        end += size + -size % alignment
    return metadata, tensors


def _block_type(path: Path, number: int) -> tuple[str, int, int]:
    for kind, (known, values, size) in BLOCKS.items():
        if known == number:
            return kind, values, size
    if number == _I2_S:
        raise unsupported(path, "bitnet.cpp's type I2_S (the model's transformers folder loads)")
    gguf = import_extra("gguf", "gguf", f"The tensor type {number} in {path}")
    if number not in gguf.GGML_QUANT_SIZES:
        raise unsupported(path, f"the tensor type {number}")
    return gguf.GGMLQuantizationType(number).name, *gguf.GGML_QUANT_SIZES[number]


def write_gguf(path: Path, metadata: Mapping[str, Any], layouts: Mapping[str, Layout], chunks: Chunks) -> None:
    """An int is written as uint32 and a float as float32. A list holds strings."""
    header = [MAGIC, struct.pack("<IQQ", 3, len(layouts), len(metadata))]
    header += [_text(key) + _value(value) for key, value in metadata.items()]
    offsets, end = {}, 0
    for name, layout in layouts.items():
        rank, offsets[name] = len(layout.shape), end
        header += [_text(name), struct.pack(f"<I{rank}QIQ", rank, *layout.shape[::-1], BLOCKS[layout.type][0], end)]
        end += byte_size(layout) + -byte_size(layout) % _ALIGNMENT
    with path.open("wb") as file:
        start = file.write(b"".join(header))
        start += -start % _ALIGNMENT
        file.truncate(start + end)
        write_chunks(file, {name: start + offset for name, offset in offsets.items()}, chunks)


def _text(text: str) -> bytes:
    content = text.encode(errors="replace")
    return struct.pack("<Q", len(content)) + content


def _value(value: Any) -> bytes:
    if isinstance(value, str):
        return struct.pack("<I", _STRING) + _text(value)
    if isinstance(value, list):
        return struct.pack("<IIQ", _ARRAY, _STRING, len(value)) + b"".join(map(_text, value))
    if isinstance(value, np.ndarray):
        return struct.pack("<IIQ", _ARRAY, _NUMBERS[value.dtype], len(value)) + value.tobytes()
    scalar = np.array(value, "?" if isinstance(value, bool) else "<f4" if isinstance(value, float) else "<u4")
    return struct.pack("<I", _NUMBERS[scalar.dtype]) + scalar.tobytes()
