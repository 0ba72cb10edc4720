"""Token ids on disk, as an uncompressed Zarr array that TensorStore writes."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bitnet_jax.errors import StorageError

CHUNK_TOKENS = 1 << 19
_UNBOUNDED = 1 << 50


@dataclass(frozen=True)
class TokenStream:
    """For each document, the end-of-text token followed by the document's ids."""

    folder: Path
    dtype: str
    tokens: int
    documents: int
    text_bytes: int
    sha256: str
    """Of the ids as little-endian 32-bit integers."""
    keep_alive: object = None
    """The temporary folder that holds the ids, if it is one."""

    def __len__(self) -> int:
        return self.tokens

    def read(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        """The ids from `start` up to `stop` or the end, as int32."""
        stop = self.tokens if stop is None else min(stop, self.tokens)
        return _read_ids(self.folder, self.dtype, start, stop).astype(np.int32)

    def is_whole(self) -> bool:
        """Whether every chunk is there at its full size."""
        size = CHUNK_TOKENS * np.dtype(self.dtype).itemsize
        chunks = (self.folder / "c" / str(index) for index in range(-(-self.tokens // CHUNK_TOKENS)))
        return all(chunk.is_file() and chunk.stat().st_size == size for chunk in chunks)


def _read_ids(folder: Path, dtype: str, start: int, stop: int) -> np.ndarray:
    # TensorStore fetches whole chunks. A chunk is a bare array, so a window can be read alone, and much faster.
    width = np.dtype(dtype).itemsize
    parts = []
    while start < stop:
        chunk, offset = divmod(start, CHUNK_TOKENS)
        count = min(stop - start, CHUNK_TOKENS - offset)
        try:
            descriptor = os.open(f"{folder}/c/{chunk}", os.O_RDONLY)
            try:
                parts.append(os.pread(descriptor, count * width, offset * width))
            finally:
                os.close(descriptor)
            if len(parts[-1]) != count * width:
                raise OSError("a chunk is cut short")
        except OSError as error:
            raise StorageError(f"Can't read the token cache {folder}: {error}. Run again to rebuild it.") from error
        start += count
    return np.frombuffer(b"".join(parts), dtype)


class StreamWriter:
    """Appends ids to the array in `folder`, keeping the first `kept` ids that an earlier writer left there."""

    def __init__(self, folder: Path, vocab_size: int, kept: int = 0) -> None:
        self.folder = folder
        self.dtype = "<u2" if vocab_size < 1 << 16 else "<u4"
        self.tokens = self._stored = kept
        self._pending: list[np.ndarray] = []
        self._writing: Any = None
        self._digest = hashlib.sha256()
        for start in range(0, kept, CHUNK_TOKENS):
            self._digest.update(_read_ids(folder, self.dtype, start, min(start + CHUNK_TOKENS, kept)).astype("<u4"))
        self._array = _open_array(folder, np.dtype(self.dtype))

    def append(self, ids: np.ndarray) -> None:
        self._digest.update(ids.astype("<i4", copy=False).data)
        self._pending.append(ids.astype(self.dtype))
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
        return TokenStream(self.folder, self.dtype, self.tokens, documents, text_bytes, self._digest.hexdigest())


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
