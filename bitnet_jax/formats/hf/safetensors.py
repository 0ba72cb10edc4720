"""The safetensors container. The library maps files to read them, and wants every tensor in memory to write one."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bitnet_jax.formats.tensor_files import (
    PLAIN_TYPES,
    Chunks,
    Tensor,
    TypeAndShape,
    as_bytes,
    damaged,
    opened,
    stamp_of,
    unsupported,
)

_LARGEST_HEADER = 100_000_000


def read_safetensors(path: Path) -> dict[str, Tensor]:
    with opened(path) as file:
        stamp, first = stamp_of(path), file.read(8)
        if first == b"version ":
            raise damaged(path, "it is a Git LFS pointer, which `git lfs pull` replaces with the weights")
        start = 8 + int.from_bytes(first, "little")
        if start > min(stamp[0], _LARGEST_HEADER):
            raise damaged(path, "it has no complete safetensors header")
        header = file.read(start - 8)
    tensors, end = {}, 0
    try:
        entries = {name: entry for name, entry in json.loads(header).items() if name != "__metadata__"}
        for name, entry in sorted(entries.items(), key=lambda item: item[1]["data_offsets"]):
            layout = TypeAndShape(entry["dtype"], tuple(map(int, entry["shape"])))
            size = _size(layout) if layout.type in PLAIN_TYPES else entry["data_offsets"][1] - end
            if entry["data_offsets"] != [end, end + size]:
                raise ValueError(f"the place of {name} doesn't fit its shape")
            tensors[name] = Tensor(path, name, *layout, start + end, size, stamp)
            end += size
    except (ValueError, KeyError, IndexError, TypeError, AttributeError, RecursionError) as error:
        raise damaged(path, f"its header is unreadable ({error})") from error
    if start + end != stamp[0]:
        raise damaged(path, f"it has {stamp[0]:,} bytes, and its header calls for {start + end:,}")
    for tensor in tensors.values():
        if tensor.type not in PLAIN_TYPES:
            raise unsupported(path, f"the type {tensor.type} for {tensor.name}")
    return tensors


def write_safetensors(path: Path, layouts: Mapping[str, TypeAndShape], chunks: Chunks) -> None:
    entries: dict[str, Any] = {}
    end = 0
    # The widest types first, so that every tensor is aligned.
    for name, layout in sorted(layouts.items(), key=lambda item: -PLAIN_TYPES[item[1].type].itemsize):
        entries[name] = {"dtype": layout.type, "shape": layout.shape, "data_offsets": [end, end + _size(layout)]}
        end += _size(layout)
    header = json.dumps({"__metadata__": {"format": "pt"}, **entries}).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        start = file.write(len(header).to_bytes(8, "little") + header)
        cursors = {name: start + entry["data_offsets"][0] for name, entry in entries.items()}
        for name, array in chunks:
            file.seek(cursors[name])
            cursors[name] += file.write(as_bytes(array))


def _size(layout: TypeAndShape) -> int:
    return math.prod(layout.shape) * PLAIN_TYPES[layout.type].itemsize
