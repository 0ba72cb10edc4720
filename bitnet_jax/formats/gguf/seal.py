"""The checksums in a GGUF export, so that damage shows when it is loaded here. llama.cpp ignores them."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bitnet_jax.formats.checksums import sha256_of, warn_of_change
from bitnet_jax.formats.tensor_files import Tensor, damaged, opened

SEAL_KEY = "bitnet_jax.sha256"
BLANK_SEAL = "0" * 3 * 64
"""Room for three hashes: of the header, of the tensors' names and types, and of their content."""


def seal(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """Fill in the blank seal of a file that has just been written."""
    header, key = _header(path, tensors), SEAL_KEY.encode()
    with path.open("rb+") as file:
        file.seek(header.index(BLANK_SEAL.encode(), header.rindex(key)))
        file.write("".join(_hashes(path, header, tensors)).encode())


def check_seal(path: Path, metadata: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    """llama.cpp's tools copy the seal when they edit the header or requantize, and such a file is no damaged one."""
    if not (tensors and isinstance(stored := metadata.get(SEAL_KEY), str)):
        return
    found = _hashes(path, _header(path, tensors).replace(stored.encode(), BLANK_SEAL.encode()), tensors)
    same_header, same_types, same_content = (each in stored for each in found)
    if same_types and not same_content:
        raise damaged(path, "its tensors don't match their checksum")
    if not (same_header and same_types):
        warn_of_change(f"The {'metadata' if same_types else 'tensors'} of {path}")


def _header(path: Path, tensors: Mapping[str, Tensor]) -> bytes:
    with opened(path) as file:
        header: bytes = file.read(min(tensor.offset for tensor in tensors.values()))
    return header


def _hashes(path: Path, header: bytes, tensors: Mapping[str, Tensor]) -> list[str]:
    types = " ".join(f"{name} {tensor.type}" for name, tensor in tensors.items()).encode()
    return [*(hashlib.sha256(each).hexdigest() for each in (header, types)), sha256_of(path, len(header)) or ""]
