"""A token stream's SHA-256, and a CRC-32 for each block of it, so that any window can be checked as it is read."""

import array
import hashlib
import zlib

import numpy as np

FORMAT_VERSION = 1
BLOCK_TOKENS = 4096


def block_checksums(ids: np.ndarray) -> list[int]:
    return [zlib.crc32(ids[start : start + BLOCK_TOKENS].data) for start in range(0, len(ids), BLOCK_TOKENS)]


class Digest:
    """Takes a stream's ids in order, in the type that they are stored in."""

    def __init__(self) -> None:
        self._whole, self._blocks, self._tokens = hashlib.sha256(), array.array("I"), 0

    def update(self, ids: np.ndarray) -> None:
        self._whole.update(ids.astype("<u4", copy=False).data)
        if rest := -self._tokens % BLOCK_TOKENS:
            self._blocks[-1] = zlib.crc32(ids[:rest].data, self._blocks[-1])
        self._blocks.extend(block_checksums(ids[rest:]))
        self._tokens += len(ids)

    @property
    def sha256(self) -> str:
        return self._whole.hexdigest()

    @property
    def checksums(self) -> np.ndarray:
        return np.array(self._blocks, "<u4")


def encode_checksums(checksums: np.ndarray, description: str) -> bytes:
    """A first one covers the others, the format's version and the `description` of their stream."""
    return _seal(checksums, description).to_bytes(4, "little") + checksums.tobytes()


def decode_checksums(content: bytes, description: str) -> np.ndarray:
    stored = np.frombuffer(content, "<u4")
    if not stored.size or stored[0] != _seal(stored[1:], description):
        raise ValueError("The checksums are damaged, or are another stream's.")
    return stored[1:]


def _seal(checksums: np.ndarray, description: str) -> int:
    return zlib.crc32(checksums.data, zlib.crc32(f"{FORMAT_VERSION} {description}".encode()))
