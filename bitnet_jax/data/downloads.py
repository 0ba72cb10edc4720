"""A remote file's bytes. They go on after a failure that passes, and never come from two versions of the file."""

import contextlib
import hashlib
import io
import re
from collections.abc import Callable, Iterator
from typing import Any

from bitnet_jax.errors import BitnetError, InputError
from bitnet_jax.system.network import explain_failure, retrying

BLOCK_BYTES = 4 << 20


@contextlib.contextmanager
def explain_errors(url: str) -> Iterator[None]:
    try:
        yield
    except (BitnetError, MemoryError):
        raise
    except Exception as error:  # Each remote file system has its own exceptions.
        raise InputError(f"Can't read {url}: {explain_failure(error)}") from error


def changed(url: str) -> InputError:
    return InputError(f"{url} changed while it was being read. Run again once it is complete.")


class _Download(io.RawIOBase):
    def __init__(self, system: Any, url: str) -> None:
        self._system, self._url, self._position = system, url, 0
        self._handle: Any = None

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: Any) -> int:
        def attempt() -> bytes:
            try:
                return self._fetch(len(buffer))
            except Exception:
                self._disconnect()
                raise

        # Explained here, or the reader of an archive or of Parquet would take the failure for damage.
        with explain_errors(self._url):
            block = retrying(attempt, self._url)
        buffer[: len(block)] = block
        self._position += len(block)
        return len(block)

    def close(self) -> None:
        self._disconnect()
        super().close()

    def _fetch(self, count: int) -> bytes:
        """At most `count` bytes from the position on, connecting first if need be."""
        raise NotImplementedError

    def _disconnect(self) -> None:
        if self._handle is not None:
            self._handle.close()
        self._handle = None


class _SeekableDownload(_Download):
    size: int

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, self.size)[whence], 0)
        return self._position


class StoredObject(_SeekableDownload):
    """From a bucket or the Hub, whose clients show a file's version only when asked."""

    def __init__(self, system: Any, url: str, path: str, version_of: Callable[[dict[str, Any]], object]) -> None:
        super().__init__(system, url)
        self._path, self._version_of, self._has_connected = path, version_of, False
        info = retrying(lambda: system.info(path), url)
        self.size, self._version = info["size"], version_of(info)

    def check_unchanged(self) -> None:
        self._system.invalidate_cache(self._path)
        if self._version_of(self._system.info(self._path)) != self._version:
            raise changed(self._url)

    def _fetch(self, count: int) -> bytes:
        is_resumed = self._handle is None and self._has_connected
        if self._handle is None:
            self._has_connected = True
            self._handle = self._system.open(self._path, "rb", block_size=BLOCK_BYTES)
        if self._handle.tell() != self._position:
            self._handle.seek(self._position)
        block: bytes = self._handle.read(count)
        if is_resumed:
            self.check_unchanged()
        return block


class WebStream(_Download):
    """One request for the whole file, and after a failure another for the rest."""

    def __init__(self, system: Any, url: str) -> None:
        super().__init__(system, url)
        self._etag: str | None = None
        self._digest = hashlib.sha256()

    def _fetch(self, count: int) -> bytes:
        if self._handle is None:
            self._connect()
        block: bytes = self._handle.read(count)
        self._digest.update(block)
        return block

    def _connect(self) -> None:
        if self._position and self._etag:
            last = self._position - 1  # The rest may be empty, and an empty range is an error.
            self._handle = _get(self._system, self._url, f"{last}-")
            if _range_of(self._handle)[0] == last and _exact_etag(self._handle) == self._etag:
                self._handle.read(1)
                return
            self._disconnect()
        # Nothing vouches for the rest, so the start is read again and must be what it was.
        self._handle = _get(self._system, self._url)
        digest, left = hashlib.sha256(), self._position
        while left and (block := self._handle.read(min(left, BLOCK_BYTES))):
            digest.update(block)
            left -= len(block)
        if digest.digest() != self._digest.digest():
            raise changed(self._url)
        self._etag = _exact_etag(self._handle)


class WebRanges(_SeekableDownload):
    """A request for each part that is read. `size` is 0 if the server sends no parts, or names no version."""

    def __init__(self, system: Any, url: str) -> None:
        super().__init__(system, url)
        with retrying(lambda: _get(system, url, "0-0"), url) as probe:
            self._version = _version_sent(probe)
            self.size = _range_of(probe)[1] if any(self._version[1:]) else 0

    def _fetch(self, count: int) -> bytes:
        count = min(count, self.size - self._position)
        if count <= 0:
            return b""
        with _get(self._system, self._url, f"{self._position}-{self._position + count - 1}") as part:
            if _range_of(part)[0] != self._position or _version_sent(part) != self._version:
                raise changed(self._url)
            block: bytes = part.read()
        return block[:count]


def _get(system: Any, url: str, span: str | None = None) -> Any:
    """A stream, whose `r` is the response. Any `size` keeps fsspec from asking for the real one first."""
    headers = {"Range": f"bytes={span}", "Accept-Encoding": "identity"} if span else {}
    return system.open(url, "rb", block_size=0, size=1, headers=headers)


def _range_of(stream: Any) -> tuple[int | None, int]:
    """Where the part that was sent starts, and the size of the whole."""
    found = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", stream.r.headers.get("Content-Range", ""))
    return (int(found[1]), int(found[2])) if found else (None, 0)


def _version_sent(stream: Any) -> tuple[int, str | None, str | None]:
    etag = stream.r.headers.get("ETag")
    return _range_of(stream)[1], etag, None if etag else stream.r.headers.get("Last-Modified")


def _exact_etag(stream: Any) -> str | None:
    """A weak tag, or one of a body that was compressed on the way, says nothing about the bytes at an offset."""
    etag = stream.r.headers.get("ETag", "")
    return None if etag.startswith("W/") or "Content-Encoding" in stream.r.headers else etag or None
