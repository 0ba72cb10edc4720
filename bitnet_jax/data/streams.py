"""Token ids on disk, as an uncompressed Zarr array that TensorStore writes. Every read is checked."""

import array
import contextlib
import functools
import hashlib
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bitnet_jax.errors import StorageError, TokenReadError
from bitnet_jax.system.console import showing_progress
from bitnet_jax.system.files import remove
from bitnet_jax.system.storage import Location

CHUNK_TOKENS = 1 << 19
CHECKED_AT_ONCE_TOKENS = 1 << 25
"""A stream up to this long is checked whole when it is opened, so that damage is mended before a run starts."""
_UNBOUNDED = 1 << 50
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


@dataclass(frozen=True)
class TokenStream:
    """For each document, the end-of-text token followed by the document's ids."""

    folder: Path | Location
    dtype: str
    tokens: int
    documents: int
    text_bytes: int
    sha256: str
    """Of the ids as little-endian 32-bit integers."""
    keep_alive: object = None
    """What keeps the ids from being deleted: a temporary folder, or a lock on the cache's entry."""
    bos_id: int | None = None
    """If set, this token follows each end of text, and is never scored."""

    def __len__(self) -> int:
        return self.tokens

    def read(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        """The ids from `start` up to `stop` or the end, as int32."""
        stop = self.tokens if stop is None else min(stop, self.tokens)
        if start >= stop:
            return np.zeros(0, np.int32)
        first, last = start // BLOCK_TOKENS, -(-stop // BLOCK_TOKENS)
        offset = first * BLOCK_TOKENS
        try:
            ids = _read_ids(self.folder, self.dtype, offset, min(last * BLOCK_TOKENS, self.tokens))
            if block_checksums(ids) != self._checksums[first:last].tolist():
                raise OSError(f"the ids near position {start:,} don't match their checksum")
        except OSError as error:
            with contextlib.suppress(OSError):  # Without its checksums, the stream is checked whole at the next start.
                self._checksums_file.remove()
            raise TokenReadError(
                f"The token cache {self.folder} is damaged or unreadable: {error}. Run again to rebuild it."
            ) from error
        return ids[start - offset : stop - offset].astype(np.int32)

    def is_whole(self) -> bool:
        """Whether the ids are there and unchanged, as far as a quick look can tell."""
        starts, size = range(0, self.tokens, CHUNK_TOKENS), CHUNK_TOKENS * np.dtype(self.dtype).itemsize
        try:
            for start in starts if self.tokens <= CHECKED_AT_ONCE_TOKENS else starts[-1:]:
                self.read(start, start + CHUNK_TOKENS)
            chunks = [self.folder / f"c/{index}" for index in range(len(starts))]
            return all(chunk.stat().st_size == size for chunk in chunks if isinstance(chunk, Path))
        except (OSError, TokenReadError):
            return False

    @functools.cached_property
    def _checksums(self) -> np.ndarray:
        """Where they are missing or damaged, they are worked out from the ids, if those still have their SHA-256."""
        with contextlib.suppress(OSError, ValueError):
            return decode_checksums(self._checksums_file.read(), self._description)
        digest = _digest_of(self.folder, self.dtype, self.tokens)
        if digest.sha256 != self.sha256:
            raise OSError("its ids have changed")
        with contextlib.suppress(StorageError):  # A cache that is read-only is checked whole at each start instead.
            self.store_checksums(digest)
        return digest.checksums

    def store_checksums(self, digest: Digest) -> None:
        self._checksums_file.write(encode_checksums(digest.checksums, self._description))

    @property
    def _checksums_file(self) -> Location:
        return Location(f"{self.folder}/checksums")

    @property
    def _description(self) -> str:
        return f"{self.dtype} {self.tokens} {self.sha256}"


def _read_ids(folder: Path | Location, dtype: str, start: int, stop: int) -> np.ndarray:
    # TensorStore fetches whole chunks. A chunk is a bare array, so a window can be read alone, and much faster.
    width = np.dtype(dtype).itemsize
    parts = []
    while start < stop:
        chunk, offset = divmod(start, CHUNK_TOKENS)
        count = min(stop - start, CHUNK_TOKENS - offset)
        parts.append(Location(f"{folder}/c/{chunk}").read_range(offset * width, count * width))
        if len(parts[-1]) != count * width:
            raise OSError("a chunk is cut short")
        start += count
    return np.frombuffer(b"".join(parts), dtype)


def _digest_of(folder: Path | Location, dtype: str, tokens: int) -> Digest:
    digest, width = Digest(), np.dtype(dtype).itemsize
    with showing_progress("Checking", tokens * width) as report:
        for start in range(0, tokens, CHUNK_TOKENS):
            digest.update(_read_ids(folder, dtype, start, min(start + CHUNK_TOKENS, tokens)))
            report(start * width)
    return digest


class StreamWriter:
    """Appends ids to the array in `folder`."""

    def __init__(self, folder: Path, vocab_size: int) -> None:
        self.folder = folder
        self.dtype = "<u2" if vocab_size < 1 << 16 else "<u4"
        self.tokens = self._stored = 0
        self.digest = Digest()
        self._pending: list[np.ndarray] = []
        self._writing: Any = None
        self._array = _open_array(folder, np.dtype(self.dtype))

    def keep(self, tokens: int, sha256: str | None) -> bool:
        """Go on after the first `tokens` ids that an earlier writer left. False if they aren't as it left them."""
        with contextlib.suppress(OSError):
            digest = _digest_of(self.folder, self.dtype, tokens)
            if digest.sha256 == sha256:
                self.digest, self.tokens, self._stored = digest, tokens, tokens
                return True
        remove(self.folder / "c")  # TensorStore would refuse to write into a damaged chunk.
        return False

    def append(self, ids: np.ndarray) -> None:
        self._pending.append(ids.astype(self.dtype))
        self.digest.update(self._pending[-1])
        self.tokens += len(ids)

    @property
    def unflushed(self) -> int:
        return self.tokens - self._stored

    def start_flush(self) -> None:
        """Start to write the ids so far. It first waits until the previous flush is on disk."""
        self.close()
        if self.unflushed:
            self._writing = self._array[self._stored : self.tokens].write(np.concatenate(self._pending))
        self._pending, self._stored = [], self.tokens

    def close(self) -> None:
        """Wait for the flush that is under way."""
        writing, self._writing = self._writing, None
        if writing is not None:
            _wait(writing)

    def finish(self, documents: int, text_bytes: int) -> TokenStream:
        self.start_flush()
        self.close()
        _wait(self._array.resize(exclusive_max=[self.tokens], resize_metadata_only=True))
        stream = TokenStream(self.folder, self.dtype, self.tokens, documents, text_bytes, self.digest.sha256)
        stream.store_checksums(self.digest)
        return stream


def _open_array(folder: Path, dtype: np.dtype) -> Any:
    import tensorstore

    metadata = {
        "shape": [_UNBOUNDED],
        "data_type": dtype.name,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [CHUNK_TOKENS]}},
        "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}],
        "fill_value": int(np.iinfo(dtype).max),  # never a real id: a chunk full of this value isn't stored
    }
    spec = {
        "driver": "zarr3",
        "kvstore": {"driver": "file", "path": f"{folder}/"},
        "metadata": metadata,
        "context": {"file_io_locking": {"mode": "none"}},  # there is one writer, and not every disk has locks
    }
    (folder / "zarr.json").unlink(missing_ok=True)  # an earlier writer may have cut the shape to size
    return _wait(tensorstore.open(spec, create=True))


def _wait(future: Any) -> Any:
    try:
        return future.result()
    except ValueError as error:  # TensorStore's type for a failed write.
        raise OSError(str(error).partition(" [source locations")[0]) from error
