"""Listing and opening URLs, through fsspec."""

import contextlib
import glob
import logging
import re
import shutil
import tempfile
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple, cast

from bitnet_jax.errors import BitnetError, InputError, import_extra

log = logging.getLogger(__name__)

_WEB = ("http", "https")
_EXTRAS = {
    **dict.fromkeys(_WEB, ("aiohttp", "http")),
    **dict.fromkeys(("gs", "gcs"), ("gcsfs", "gcs")),
    "hf": ("huggingface_hub", "hf"),
}
# Dates are left out: they have a resolution of one second, so they can miss an edit.
_CONTENT_TAGS = ("ETag", "etag", "Content-MD5", "md5Hash", "crc32c", "generation", "blob_id")
_BLOCK_BYTES = 4 << 20
_SILENCE_SECONDS = 60


class RemoteFile(NamedTuple):
    url: str
    size: int | None
    stamp: str | None
    below: tuple[str, ...]
    """The parts of the path that a folder or a glob supplied."""


def is_url(path: str) -> bool:
    return re.match(r"[a-zA-Z][\w+.-]*://", path) is not None


def without_query(url: str) -> str:
    return re.split("[?#]", url)[0] if _protocol(url) in _WEB else url


def list_url(url: str) -> list[RemoteFile]:
    with explain_errors(url):
        system, path = _file_system(url)
        system.invalidate_cache()
        if _protocol(url) in _WEB:  # a web server has no folders, and its ? is no wildcard
            return [_remote_file(url, _web_info(system, url), ())]
        if not glob.has_magic(path) and (info := system.info(path))["type"] != "directory":
            return [_remote_file(url, info, ())]
        listing = system.glob(path, detail=True) if glob.has_magic(path) else {path: {"type": "directory"}}
        files: dict[str, Any] = {}
        for name, info in listing.items():
            files |= system.find(name, detail=True) if info["type"] == "directory" else {name: info}
    fixed = re.split(r"[*?[]", f"{path.rstrip('/')}/")[0].count("/")
    return [
        _remote_file(f"{_protocol(url)}://{name}", info, tuple(name.split("/")[fixed:]))
        for name, info in files.items()
        if not name.endswith("/")  # a bucket's marker for a folder
    ]


@contextlib.contextmanager
def open_url(url: str, seekable: bool) -> Iterator[BinaryIO]:
    system, path = _file_system(url)
    is_web = _protocol(url) in _WEB
    if seekable or not is_web:
        with system.open(path, "rb", block_size=_BLOCK_BYTES) as handle:
            if not is_web or _serves_ranges(handle):
                yield handle
                return
    with system.open(path, "rb", block_size=0) as stream:
        if not seekable:
            yield stream
            return
        log.warning(f"The server of {url} can't send a part of a file, so all of it is downloaded first.")
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(stream, copy)
            copy.seek(0)
            yield cast(BinaryIO, copy)


@contextlib.contextmanager
def explain_errors(url: str) -> Iterator[None]:
    try:
        yield
    except (BitnetError, MemoryError):
        raise
    except Exception as error:  # Each remote file system has its own exceptions.
        cause = error.__cause__ or error  # fsspec reports a refused connection as a missing file
        reason = "it doesn't exist" if isinstance(cause, FileNotFoundError) else str(cause) or type(cause).__name__
        advice = "Check the address, the network and your access, and run again."
        raise InputError(f"Can't read {url}: {reason}. {advice}") from error


def _protocol(url: str) -> str:
    return url.partition("://")[0].lower()


def _file_system(url: str) -> tuple[Any, str]:
    import fsspec

    protocol, options = _protocol(url), {}
    if protocol in _EXTRAS:
        client = import_extra(*_EXTRAS[protocol], f"Reading {url}")
        if protocol in _WEB:  # by default aiohttp gives a whole download five minutes, and ignores proxies
            timeout = client.ClientTimeout(total=None, sock_connect=_SILENCE_SECONDS, sock_read=_SILENCE_SECONDS)
            options = {"client_kwargs": {"timeout": timeout, "trust_env": True}}
    try:
        return fsspec.core.url_to_fs(url, **options)
    except (ImportError, ValueError) as error:
        raise InputError(f"Can't open {url}: {error}. Use a URL that fsspec knows, such as https, hf or gs.") from error


def _web_info(system: Any, url: str) -> dict[str, Any]:
    info: dict[str, Any] = system.info(url)
    if info.get("mimetype") == "text/html" and not without_query(url).lower().endswith((".html", ".htm")):
        raise InputError(
            f"{url} is a web page, not a data file. Use the file's own link (on GitHub /raw/, on Hugging Face "
            "/resolve/ or hf://)."
        )
    return info


def _remote_file(url: str, info: dict[str, Any], below: tuple[str, ...]) -> RemoteFile:
    tags = [str(info[name]) for name in _CONTENT_TAGS if info.get(name)]
    return RemoteFile(url, info.get("size"), "/".join([str(info.get("size")), *tags]) if tags else None, below)


def _serves_ranges(handle: Any) -> bool:
    try:
        handle.seek(-1, 2)
        handle.read(1)
        handle.seek(0)
    except ValueError:
        return False
    return True
