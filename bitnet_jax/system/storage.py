"""The few file operations that runs and caches need, on a local disk or in a Google Cloud Storage bucket, by fsspec."""

import json
import os
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import IO, Any

import fsspec

from bitnet_jax.errors import BitnetError, InputError, StorageError, check_format_version, import_extra
from bitnet_jax.system.files import remove, replacing


@dataclass(frozen=True)
class Location:
    """An absolute local path, or a gs:// URL."""

    url: str

    @staticmethod
    def of(path: str | os.PathLike[str]) -> "Location":
        text = os.fspath(path)
        if text.startswith("gs://"):
            if set(text) & set("*?[#"):
                raise InputError(
                    f"A folder's name in a bucket can't hold *, ?, [ or #, as {text} does. Choose another."
                )
            return Location(text.rstrip("/"))
        if "://" in text:
            raise InputError(f"A run can't live at {text}. Use a local folder, a mounted drive or a gs:// URL.")
        return Location(str(Path(text).expanduser().resolve()))

    def __truediv__(self, name: str) -> "Location":
        return Location(f"{self.url}/{name}")

    def __str__(self) -> str:
        return self.url

    @property
    def local(self) -> Path | None:
        return None if self.url.startswith("gs://") else Path(self.url)

    @property
    def _fs(self) -> Any:
        return fsspec.filesystem("file") if self.local else _bucket()

    def exists(self) -> bool:
        """In a bucket, a folder exists only while it holds a file. A hierarchical namespace keeps empty ones too."""
        if self.local:
            return self._fs.exists(self.url)
        return self._fs.isfile(self.url) or self._holds_a_file()

    def names(self) -> list[str]:
        """The entries of this folder; none if it doesn't exist."""
        files, folders = self._list()
        return sorted(files | {name for name in folders if self.local or (self / name)._holds_a_file()})

    def files(self) -> list[str]:
        """Every file below this folder, by its relative path."""
        return sorted(name for name in self._below(self._fs.find(self.url)) if not name.endswith("/") and name)

    def _below(self, paths: Iterable[str]) -> list[str]:
        """Those in this folder, relative to it. Older gcsfs also finds `a.zip` and `a-b/c` when asked for `a`."""
        prefix = self.url.removeprefix("gs://").rstrip("/") + "/"
        return [path.removeprefix(prefix) for path in paths if path.startswith(prefix)]

    def _list(self) -> tuple[set[str], set[str]]:
        """The names of this folder's files, and of its folders."""
        try:
            entries = self._fs.ls(self.url + "/", detail=True)
        except FileNotFoundError:
            entries = []
        files = self._below(entry["name"] for entry in entries if entry["type"] != "directory")
        folders = self._below(entry["name"] for entry in entries if entry["type"] == "directory")
        return set(files) - {""}, {name.rstrip("/") for name in folders} - {""}

    def _holds_a_file(self) -> bool:
        files, folders = self._list()
        return bool(files) or any((self / name)._holds_a_file() for name in folders)

    def open(self) -> IO[bytes]:
        return self._fs.open(self.url, "rb")

    def read(self) -> bytes:
        return self._fs.cat_file(self.url)

    def read_range(self, start: int, size: int) -> bytes:
        """Fewer bytes if the file ends first. A bucket that can't be reached gives a StorageError, not an OSError."""
        if not self.url.startswith("gs://"):
            descriptor = os.open(self.url, os.O_RDONLY)
            try:
                return os.pread(descriptor, size, start)
            finally:
                os.close(descriptor)
        try:
            return self._fs.cat_file(self.url, start, start + size)
        except FileNotFoundError:
            raise
        except Exception as error:
            raise StorageError(f"Can't read {self}: {_cause(error)}. Restore access, and run again.") from error

    def write(self, content: bytes) -> None:
        """Replace the file atomically: a crash leaves the old content or the new."""
        with reporting_write_errors(self):
            if self.local:
                with replacing(self.local) as temporary:
                    temporary.write_bytes(content)
            else:
                self._fs.pipe_file(self.url, content)

    def copy_from(self, source: "Location") -> None:
        """Like `write`, without holding the whole file."""
        with source.open() as reader, reporting_write_errors(self):
            if self.local:
                with replacing(self.local) as temporary, temporary.open("wb") as writer:
                    shutil.copyfileobj(reader, writer)
            else:
                with self._fs.open(self.url, "wb") as writer:
                    shutil.copyfileobj(reader, writer)

    def read_json(self, newest_version: int) -> dict[str, Any]:
        try:
            content = json.loads(self.read())
            version = content.pop("format_version")
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{self} is damaged. Restore it from a copy.") from error
        check_format_version(version, newest_version, self.url)
        return content

    def write_json(self, content: dict[str, Any], version: int) -> None:
        self.write(json.dumps({"format_version": version, **content}, indent=1, allow_nan=False).encode() + b"\n")

    def remove(self) -> None:
        """Delete this file or folder, if it is there."""
        if self.local:
            remove(self.local)
            return
        found = self._fs.find(self.url)
        itself = [self.url] if self.url.removeprefix("gs://") in found else []
        for url in [*itself, *((self / name).url for name in self._below(found))]:
            with suppress(FileNotFoundError):
                self._fs.rm_file(url)
        if not itself:
            self._remove_empty_folders()

    def _remove_empty_folders(self) -> None:
        """Only a hierarchical namespace has any, and Orbax refuses to save where one is."""
        for name in self._list()[1]:
            (self / name)._remove_empty_folders()
        if self._fs.isdir(self.url) and not any(self._list()):
            with suppress(FileNotFoundError):
                self._fs.rmdir(self.url)

    def move_folder(self, target: "Location") -> None:
        if self.local:
            self.local.rename(target.url)
            return
        for name in self.files():
            self._fs.cp_file((self / name).url, (target / name).url)
        self.remove()


def json_checksum(content: Any) -> int:
    """The same however the JSON is laid out."""
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())


def refuse_foreign_folder(root: Location, marker: str, key: str, problem: str, ignore: Callable[[str], bool]) -> None:
    """`root` must be new, empty, or ours, as the file `marker` shows. `key` is the setting that names it."""
    if root.local and root.exists() and not root.local.is_dir():
        raise InputError(f"{key} is {root}, which is a file. Name a new or empty folder.")
    if not (root / marker).exists() and (foreign := [name for name in root.names() if not ignore(name)]):
        raise InputError(
            f"{root} {problem} (it has no {marker}), and it holds {', '.join(foreign[:3])}. "
            f"Nothing was changed. Set {key} to a new or empty folder."
        )


@contextmanager
def reporting_write_errors(location: Location) -> Iterator[None]:
    """Turn any failure into a StorageError, since Orbax, TensorStore and gcsfs each raise their own types."""
    try:
        yield
    except (BitnetError, MemoryError):
        raise
    except Exception as error:
        raise StorageError(
            f"Can't write {location}: {_cause(error)}. Earlier checkpoints are intact. "
            "Free some space or restore access, then run the same command to resume."
        ) from error


def _cause(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    text = str(error)
    if "No space left on device" in text or "ENOSPC" in text:
        return "the disk is full (No space left on device)"
    return (text.partition(" [source locations")[0].splitlines() or [type(error).__name__])[0][:300]


@cache
def _bucket() -> Any:
    gcsfs = import_extra("gcsfs", "gcs", "A folder in a bucket")
    # Cached listings would hide what TensorStore and other hosts write.
    return gcsfs.GCSFileSystem(use_listings_cache=False, cache_timeout=0)
