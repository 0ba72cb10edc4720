"""The spool: a temporary copy of a source's documents as plain UTF-8, kept while the cache is built.

Whatever the format, each file is then fetched and parsed once. Holding out, sampling, encoding and resuming all work
on byte offsets.
"""

import logging
import math
import os
import struct
import zlib
from collections.abc import Generator, Iterator
from pathlib import Path

import numpy as np

from bitnet_jax.data.files import InputFile
from bitnet_jax.data.reading.documents import read_documents
from bitnet_jax.data.reading.options import Tally
from bitnet_jax.data.rendering.framed import Form, is_framed
from bitnet_jax.data.rendering.renderer import Renderer
from bitnet_jax.data.sources import Source
from bitnet_jax.data.storage import read_record, write_record
from bitnet_jax.errors import InputError
from bitnet_jax.system.console import showing_progress

log = logging.getLogger(__name__)

ENTRY = np.dtype([("start", "<i8"), ("stop", "<i8"), ("checksum", "<u4"), ("is_record", "?")])
_PACK_ENTRY = struct.Struct("<qqI?").pack
_LONGEST_SEPARATED_RECORD = 1 << 16
"""What lies between two separators counts as a record, unless it is longer than this."""
_ENTRIES_AT_ONCE = 1 << 14
_SAVE_EVERY_BYTES = 32 << 20


class Spool:
    """Reads `source` on demand, and goes on from the last file that an earlier spool in `folder` had finished.

    With `marks_records`, the index tells records, which are never cut, from plain text. A record that
    `renderer` has framed is never cut in any case.
    """

    def __init__(
        self, source: Source, folder: Path, marks_records: bool = True, renderer: Renderer | None = None
    ) -> None:
        self.source, self._marks_records, self._renderer = source, marks_records, renderer
        self._special_tokens = sorted(renderer.special_tokens) if renderer else []
        self._state_path = folder / "state.json"
        folder.mkdir(parents=True, exist_ok=True)
        self._text = (folder / "text").open("a+b", buffering=1 << 20)
        self._index = (folder / "index").open("a+b")
        state = read_record(self._state_path)
        is_for_others = state and state.get("first_framed") and state["special_tokens"] != self._special_tokens
        if not state or is_for_others or not self._is_intact(state["size"], state["documents"]):
            state = {"files": 0, "size": 0, "documents": 0, "skipped": 0}
        self._first_framed: dict[str, int] = state.get("first_framed", {})
        self.size: int = state["size"]
        self.tally = Tally(state["skipped"], 0, set(), state.get("marked_bad", 0), *map(set, state.get("fields", ())))
        self._files_done: int = state["files"]
        self._skipped_file_bytes = sum(file.size or 0 for file in source.files[: self._files_done])
        self._documents = state["documents"]
        self._text.truncate(self.size)
        self._index.truncate(self._documents * ENTRY.itemsize)
        self._reading = self._copy_documents()

    def fill(self, limit: int | None) -> None:
        """Read until the spool holds more than `limit` bytes, or all of the source."""
        if limit is None or self.size <= limit:
            sizes = [file.size for file in self.source.files]
            total = limit or (None if None in sizes else sum(size or 0 for size in sizes))
            with showing_progress("Reading", total) as report:
                due = 0
                for _ in self._reading:
                    if limit is not None and self.size > limit:
                        break
                    if self.size >= due:
                        due = self.size + (1 << 20)
                        report(self.size if limit else self._skipped_file_bytes + self.tally.file_bytes)
        self._text.flush()
        self._index.flush()
        if not self.size:
            skipped = f" All {self.tally.skipped:,} records were skipped as bad." if self.tally.skipped else ""
            skipped += "".join(f" {note}" for note in self.tally.notes()[-1:] if self.tally.marked_bad)
            raise InputError(f"There is no text in {self.source.label}.{skipped} Name files that hold some.")

    def extent(self, limit: int | None) -> int:
        """Read about `limit` bytes, and return how many to use. That doesn't depend on how far it has read ahead."""
        if limit is None:
            self.fill(None)
            return self.size
        # A little more is read, so that a record is seen to its end, and the result is `size` only at the very end.
        stop, beyond = limit, 3 + _LONGEST_SEPARATED_RECORD * bool(self.source.options.separator)
        self.fill(limit + beyond)
        for entries in self.entries(self.size):
            for record in entries[entries["is_record"] & (entries["start"] < limit) & (limit < entries["stop"])]:
                stop = int(record["stop"])
        self.fill(stop + 3)
        return self.boundary(min(stop, self.size))

    def forms(self, limit: int) -> set[Form]:
        """Those of the framed records in its first `limit` bytes."""
        return {Form[name] for name, start in self._first_framed.items() if start < limit}

    @property
    def expected_size(self) -> int:
        """Its size once the whole source is read, going by how much text the files have given so far."""
        sizes = [file.size or 0 for file in self.source.files]
        return max(self.size, self.size * sum(sizes) // max(self._skipped_file_bytes + self.tally.file_bytes, 1))

    def read(self, start: int, stop: int) -> bytes:
        return os.pread(self._text.fileno(), stop - start, start)

    def boundary(self, offset: int) -> int:
        """The first offset from `offset` on that is between two characters."""
        ahead = self.read(offset, offset + 3)
        return offset + next((skip for skip, byte in enumerate(ahead) if byte & 0xC0 != 0x80), len(ahead))

    def entries(self, limit: int) -> Iterator[np.ndarray]:
        """The documents in the first `limit` bytes, some thousands at a time. The last is cut off at the limit."""
        stop, step = 0, _ENTRIES_AT_ONCE * ENTRY.itemsize
        for offset in range(0, self._documents * ENTRY.itemsize, step):
            entries = np.frombuffer(os.pread(self._index.fileno(), step, offset), ENTRY)
            whole = entries[entries["stop"] <= limit]
            if len(whole):
                stop = int(whole["stop"][-1])
                yield whole
        if stop < limit:
            yield np.array([(stop, limit, 0, False)], ENTRY)

    def close(self) -> None:
        self._reading.close()
        with self._text, self._index:
            pass

    def _is_intact(self, size: int, documents: int) -> bool:
        """A power cut may have damaged the spool. It is never flushed to disk, because it is usually deleted soon."""
        if self._text.tell() < size or self._index.tell() < documents * ENTRY.itemsize:
            return False
        self._documents, position = documents, 0
        for entries in self.entries(size):
            for start, stop, stored, _ in entries.tolist():
                checksum = 0
                for offset in range(start, stop, 1 << 20):
                    checksum = zlib.crc32(self.read(offset, min(offset + (1 << 20), stop)), checksum)
                if start != position or checksum != stored:
                    return False
                position = stop
        return True

    def _copy_documents(self) -> Generator[None, None, None]:
        saved = self.size
        for file in self.source.files[self._files_done :]:
            start, checksum, longest_record = self.size, 0, self._longest_record(file)
            for content, ends_document in read_documents(file, self.source.options, self.tally, self._renderer):
                if framed := is_framed(content):
                    self._first_framed.setdefault(Form(content[0]).name, start)
                self._text.write(content)
                self.size += len(content)
                checksum = zlib.crc32(content, checksum)
                if ends_document and self.size > start:
                    is_record = framed or self.size - start <= longest_record
                    self._index.write(_PACK_ENTRY(start, self.size, checksum, is_record))
                    self._documents += 1
                    start, checksum = self.size, 0
                yield
            file.check_unchanged()
            self._files_done += 1
            if self.size - saved >= _SAVE_EVERY_BYTES:
                saved = self.size
                self._save()
        self._save()

    def _longest_record(self, file: InputFile) -> float:
        options = self.source.options
        if not self._marks_records:
            return 0
        if options.format_of(file) != "text":
            return math.inf
        return _LONGEST_SEPARATED_RECORD if options.separator else 0

    def _save(self) -> None:
        self._text.flush()
        self._index.flush()
        state: dict[str, object] = {"files": self._files_done, "size": self.size, "documents": self._documents}
        state |= {"first_framed": self._first_framed, "special_tokens": self._special_tokens}
        state["fields"] = [*self.tally.fields], [*self.tally.used_fields]
        write_record(self._state_path, state | {"skipped": self.tally.skipped, "marked_bad": self.tally.marked_bad})
