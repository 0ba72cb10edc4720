"""The few file operations that a run needs, on a local disk or in a Google Cloud Storage bucket."""

import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import IO, Any

from bitnet_jax.errors import BitnetError, InputError, StorageError, check_format_version, import_extra

TEMPORARY_SUFFIX = ".tmp"


@dataclass(frozen=True)
class Location:
    """An absolute local path, or a gs:// URL."""

    url: str

    @staticmethod
    def of(path: str | os.PathLike[str]) -> "Location":
        text = os.fspath(path)
        if text.startswith("gs://"):
            if set(text) & set("*?[#"):
                raise InputError(f"A run's name in a bucket can't hold *, ?, [ or #, as {text} does. Choose another.")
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

    def exists(self) -> bool:
        return self.local.exists() if self.local else _bucket().exists(self.url)

    def names(self) -> list[str]:
        """The entries of this folder; none if it doesn't exist."""
        with suppress(FileNotFoundError):
            if self.local:
                return sorted(path.name for path in self.local.iterdir())
            prefix = self.url.removeprefix("gs://") + "/"
            return sorted({path.removeprefix(prefix).rstrip("/") for path in _bucket().ls(self.url + "/")} - {""})
        return []

    def files(self) -> list[str]:
        """Every file below this folder, by its relative path."""
        if self.local:
            return sorted(path.relative_to(self.local).as_posix() for path in self.local.rglob("*") if path.is_file())
        prefix = self.url.removeprefix("gs://") + "/"
        return sorted(path.removeprefix(prefix) for path in _bucket().find(self.url) if not path.endswith("/"))

    def open(self) -> IO[bytes]:
        return self.local.open("rb") if self.local else _bucket().open(self.url, "rb")

    def read(self) -> bytes:
        return self.local.read_bytes() if self.local else _bucket().cat_file(self.url)

    def write(self, content: bytes) -> None:
        """Replace the file whole: a crash leaves the old content or the new."""
        with reporting_write_errors(self):
            if self.local is None:
                _bucket().pipe_file(self.url, content)
                return
            self.local.parent.mkdir(parents=True, exist_ok=True)
            temporary = self.local.with_name(f".{self.local.name}.{uuid.uuid4().hex[:8]}{TEMPORARY_SUFFIX}")
            try:
                with temporary.open("wb") as file:
                    file.write(content)
                    file.flush()
                    os.fsync(file.fileno())
                temporary.replace(self.local)
            finally:
                temporary.unlink(missing_ok=True)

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
        with suppress(FileNotFoundError):
            if self.local is None:
                if found := _bucket().find(self.url):
                    for path in found:
                        _bucket().rm_file(path)
            elif self.local.is_dir():
                shutil.rmtree(self.local)
            else:
                self.local.unlink()

    def move_folder(self, target: "Location") -> None:
        if self.local:
            self.local.rename(target.url)
            return
        for name in self.files():
            _bucket().cp_file((self / name).url, (target / name).url)
        self.remove()


@contextmanager
def reporting_write_errors(location: Location) -> Iterator[None]:
    """Orbax, TensorStore and gcsfs each raise their own types for a failed write."""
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
    gcsfs = import_extra("gcsfs", "gcs", "A run folder in a bucket")
    # Cached listings would hide what TensorStore and other hosts write.
    return gcsfs.GCSFileSystem(use_listings_cache=False, cache_timeout=0)
