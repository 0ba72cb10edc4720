"""metrics.jsonl: appended to while training, and cut back to the checkpoint's rows on a resume."""

import json
import logging
import math
import os
import time
import zlib
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from bitnet_jax.system.storage import Location, reporting_write_errors

log = logging.getLogger(__name__)

UPLOAD_SECONDS = 30.0

Row = dict[str, Any]


def open_metrics(file: Location, *, step: int, rows: int, crc32: int | None = None) -> "LocalMetrics | BucketMetrics":
    """Keep the `rows` rows that the checkpoint at `step` had seen. What came after it will be written again."""
    kept = checked_lines(file, step, rows, crc32)
    file.write(b"".join(kept))
    return LocalMetrics(file, kept) if file.local else BucketMetrics(file, kept)


def checked_lines(file: Location, step: int, rows: int, crc32: int | None) -> list[bytes]:
    """Those that a checkpoint had seen, with a warning if they aren't as it saw them."""
    lines = file.read().splitlines()[:rows] if file.exists() else []
    kept = [line + b"\n" for line in lines if _step_of(line) <= step]
    if len(kept) < rows:
        log.warning("%s lacks %d of the rows that were written before this checkpoint.", file, rows - len(kept))
    elif crc32 not in (None, zlib.crc32(b"".join(kept))):
        log.warning("%s has changed since the run wrote it, so its earlier rows may be wrong.", file)
    return kept


def _step_of(line: bytes) -> float:
    with suppress(ValueError, KeyError, TypeError):
        return float(json.loads(line)["step"])
    return math.inf


def _encode(row: Row) -> bytes:
    """JSON has no NaN or infinity, so they become null."""
    valid = {
        key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in row.items()
    }
    return json.dumps(valid).encode() + b"\n"


class LocalMetrics:
    def __init__(self, file: Location, lines: list[bytes]) -> None:
        self._location, self.rows, self.crc32 = file, len(lines), zlib.crc32(b"".join(lines))
        self._descriptor = os.open(file.url, os.O_WRONLY | os.O_APPEND)

    def append(self, row: Row) -> None:
        line, size = _encode(row), os.fstat(self._descriptor).st_size
        with reporting_write_errors(self._location):
            try:
                rest = line
                while rest:
                    rest = rest[os.write(self._descriptor, rest) :]
            except OSError:
                os.ftruncate(self._descriptor, size)  # A full disk must not leave half a row.
                raise
        self.rows, self.crc32 = self.rows + 1, zlib.crc32(line, self.crc32)

    def sync(self) -> None:
        """Make the rows so far durable. Safe to call from another thread."""
        with reporting_write_errors(self._location):
            os.fsync(self._descriptor)

    def close(self) -> None:
        os.close(self._descriptor)


class BucketMetrics:
    """An object can't be appended to, so the whole file is uploaded now and then, off the training thread."""

    def __init__(self, file: Location, lines: list[bytes]) -> None:
        self._file, self._lines, self.crc32 = file, lines, zlib.crc32(b"".join(lines))
        self._uploader = ThreadPoolExecutor(1, "metrics")
        self._uploaded_at = time.monotonic()

    @property
    def rows(self) -> int:
        return len(self._lines)

    def append(self, row: Row) -> None:
        self._lines.append(_encode(row))
        self.crc32 = zlib.crc32(self._lines[-1], self.crc32)
        if time.monotonic() - self._uploaded_at > UPLOAD_SECONDS:
            self._upload().add_done_callback(_warn_of_failure)

    def sync(self) -> None:
        self._upload().result()

    def close(self) -> None:
        self._uploader.shutdown()

    def _upload(self) -> Future[None]:
        self._uploaded_at = time.monotonic()
        return self._uploader.submit(lambda: self._file.write(b"".join(self._lines)))


def _warn_of_failure(upload: Future[None]) -> None:
    if upload.exception():
        log.warning("Couldn't upload the metrics; trying again shortly. %s", upload.exception())
