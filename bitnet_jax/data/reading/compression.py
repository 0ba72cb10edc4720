"""Decompression. The format is detected from the content, because a server may decompress a file and keep its name."""

import bz2
import contextlib
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Iterator
from functools import partial
from typing import Any, BinaryIO

from bitnet_jax.data.reading.options import FileReading
from bitnet_jax.errors import InputError, import_extra

HEAD_BYTES = 1 << 16
_BLOCK_BYTES = 1 << 18
_SIGNATURES = {
    "gzip": re.compile(rb"\x1f\x8b"),
    "xz": re.compile(rb"\xfd7zXZ"),
    "bzip2": re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)"),
    "zstd": re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"),
}


@contextlib.contextmanager
def decompressed(handle: BinaryIO, reading: FileReading) -> Iterator[tuple[bytes, BinaryIO]]:
    """The first bytes of the content, and a stream of all of it."""

    def stored_blocks() -> Iterator[bytes]:
        while block := handle.read(_BLOCK_BYTES):
            reading.tally.file_bytes += len(block)
            yield block

    head, stream = _peek(stored_blocks())
    kind = next((name for name, signature in _SIGNATURES.items() if signature.match(head)), None)
    with stream:
        yield (head, stream) if kind is None else _peek(_inflate(kind, stream, reading.path))


class _BlockStream(io.RawIOBase):
    def __init__(self, first: bytes, rest: Iterator[bytes]) -> None:
        self._block, self._rest = memoryview(first), rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._block = self._block or memoryview(next(self._rest, b""))
        count = min(len(buffer), len(self._block))
        buffer[:count], self._block = self._block[:count], self._block[count:]
        return count


def _peek(blocks: Iterator[bytes]) -> tuple[bytes, BinaryIO]:
    first = b""
    while len(first) < HEAD_BYTES and (block := next(blocks, b"")):
        first += block
    return first[:HEAD_BYTES], io.BufferedReader(_BlockStream(first, blocks))


def _inflate(kind: str, stream: BinaryIO, path: str) -> Iterator[bytes]:
    opener: Any = {"gzip": gzip.open, "xz": lzma.open, "bzip2": bz2.open}.get(kind)
    damage: Any = EOFError, OSError, zlib.error, lzma.LZMAError
    if opener is None:
        zstd = import_extra("backports.zstd", "zstd", f"Reading {path}")
        long_window = {zstd.DecompressionParameter.window_log_max: 31}  # what `zstd --long=31` needs
        opener, damage = partial(zstd.open, options=long_window), (*damage, zstd.ZstdError)
    try:
        with opener(stream) as plain:
            yield from iter(partial(plain.read, _BLOCK_BYTES), b"")
    except damage as error:
        if getattr(error, "errno", None):  # the disk or the network failed, and not the archive
            raise
        problem = "is cut off" if isinstance(error, EOFError) else f"is damaged ({error})"
        raise InputError(f"{path}: the {kind} archive {problem}. Download or compress it again.") from error
