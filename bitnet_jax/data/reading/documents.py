"""Choosing the reader for a file."""

import io
import logging
from collections.abc import Iterator

from bitnet_jax.config import DataConfig
from bitnet_jax.data.files import InputFile
from bitnet_jax.data.reading import decoding
from bitnet_jax.data.reading.compression import HEAD_BYTES, decompressed
from bitnet_jax.data.reading.csv_records import table_records
from bitnet_jax.data.reading.json_records import json_records, starts_with_record
from bitnet_jax.data.reading.options import FileReading, MissingFieldError, Part, ReadOptions, Tally
from bitnet_jax.data.reading.parquet import parquet_records
from bitnet_jax.data.reading.plain import text_documents
from bitnet_jax.data.reading.records import record_documents, requiring_fields
from bitnet_jax.data.rendering.renderer import Renderer
from bitnet_jax.errors import InputError

log = logging.getLogger(__name__)

_LFS_POINTER = b"version https://git-lfs.github.com/spec/"


def read_documents(
    file: InputFile, options: ReadOptions, tally: Tally, renderer: Renderer | None = None
) -> Iterator[Part]:
    """The text of `file` in parts of bounded size."""
    try:
        yield from _documents(file, FileReading(file.path, options, tally, renderer=renderer))
    except MissingFieldError as error:
        if file.is_named:
            raise
        wants_records = (options.format, options.text_key, options.prompt_key) != ("auto", DataConfig.text_key, None)
        if wants_records or not file.is_among_text:
            raise InputError(
                f"{error} If this file isn't part of the data, move it, or name the others with a glob such as *.txt."
            ) from error
        log.warning(
            f"Leaving out {file.path}, which lies among plain text and has no field {options.text_key!r}. "
            "To train on it, set data.text_key."
        )


def _documents(file: InputFile, reading: FileReading) -> Iterator[Part]:
    options, kind = reading.options, reading.options.format_of(file)
    if kind == "parquet":
        reading = reading._replace(unit="row")
        with file.open(seekable=True) as handle:
            _refuse_pointer(file, handle.read(len(_LFS_POINTER)))
            yield from record_documents(parquet_records(handle, file.size or 0, reading), reading)
        return
    with file.open() as handle, decompressed(handle, reading) as (head, stream):
        _refuse_pointer(file, head)
        if decoding.is_binary(head, options.encoding):
            _leave_out(file, kind, head)
            return
        if kind == "text" and options.form != "text":
            problem = f"{file.path} is read as plain text, and train.objective needs records of {options.form}"
            if file.is_named or options.format == "text":
                raise InputError(f"{problem}. Name a JSONL, JSON, CSV or Parquet file, or set data.format.")
            log.warning(f"{problem}, so it is left out.")
            return
        encoding = decoding.choose_encoding(head, reading)
        start = head.decode(encoding, decoding.MARK_ERRORS)
        if kind == "text" and options.format == "auto" and starts_with_record(start, reading):
            raise reading.error(1, "this looks like JSONL, but isn't named so. Set data.format to jsonl or text.")
        newline = "" if options.keep_line_ends else None
        with io.TextIOWrapper(stream, encoding, decoding.MARK_ERRORS, newline) as text:
            if kind == "text":
                yield from text_documents(text, reading)
            elif kind in ("csv", "tsv"):
                whole_lines = start if len(head) < HEAD_BYTES else start[: max(map(start.rfind, "\r\n")) + 1] or start
                yield from record_documents(table_records(text, whole_lines, kind, reading), reading)
            else:
                records = json_records(text, start, kind, reading)
                may_be_stray = not (file.is_named or options.skip_bad_records) and options.form == "text"
                yield from record_documents(requiring_fields(records, reading) if may_be_stray else records, reading)


def _refuse_pointer(file: InputFile, head: bytes) -> None:
    if head.startswith(_LFS_POINTER):
        raise InputError(f"{file.path} is a Git LFS pointer, and not the data. Run: git lfs pull")


def _leave_out(file: InputFile, kind: str, head: bytes) -> None:
    if head.startswith(b"PAR1"):
        raise InputError(f"{file.path} holds Parquet. Set data.format=parquet, and decompress it if it is compressed.")
    if file.is_named or file.format != "text":
        raise InputError(
            f"{file.path} is a binary file, not {kind}. Unpack an archive, save a PDF, Word or Excel file as text or "
            "CSV, or set data.encoding if it is UTF-16 with no byte-order mark."
        )
    log.warning(f"Leaving out {file.path}, which is a binary file.")
