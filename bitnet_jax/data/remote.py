"""Listing and opening URLs, through fsspec."""

import contextlib
import glob
import io
import logging
import re
import shutil
import tempfile
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple, cast

from bitnet_jax.data.downloads import BLOCK_BYTES, StoredObject, WebRanges, WebStream, explain_errors
from bitnet_jax.errors import InputError, import_extra
from bitnet_jax.system.network import retrying

log = logging.getLogger(__name__)

_WEB = ("http", "https")
_EXTRAS = {
    **dict.fromkeys(_WEB, ("aiohttp", "http")),
    **dict.fromkeys(("gs", "gcs"), ("gcsfs", "gcs")),
    "hf": ("huggingface_hub", "hf"),
}
# Dates are left out: they have a resolution of one second, so they can miss an edit.
_CONTENT_TAGS = ("ETag", "etag", "Content-MD5", "md5Hash", "crc32c", "generation", "blob_id")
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
        return retrying(lambda: _list(url), url, has_answered=False)


def _list(url: str) -> list[RemoteFile]:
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
    with explain_errors(url), contextlib.ExitStack() as stack:
        system, path = _file_system(url)
        if _protocol(url) not in _WEB:
            stored = stack.enter_context(StoredObject(system, url, path, _version))
            yield cast(BinaryIO, stored)
            if stored.size > BLOCK_BYTES:  # It took several requests.
                retrying(stored.check_unchanged, url)
        elif not seekable:
            yield cast(BinaryIO, stack.enter_context(WebStream(system, url)))
        elif (ranges := WebRanges(system, url)).size:
            yield stack.enter_context(io.BufferedReader(ranges, BLOCK_BYTES))
        else:
            log.warning(f"The server of {url} can't send a part of a file, so all of it is downloaded first.")
            copy = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(stack.enter_context(WebStream(system, url)), copy)
            copy.seek(0)
            yield cast(BinaryIO, copy)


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


def _version(info: dict[str, Any]) -> list[object]:
    return [info.get(name) for name in ("size", "mtime", *_CONTENT_TAGS)]
