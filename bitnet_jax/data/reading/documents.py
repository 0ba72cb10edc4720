"""A file -> its documents, through the reader for its format."""

import collections
import io
import itertools
import logging
from collections.abc import Callable, Iterator
from typing import Any

from bitnet_jax.config import DataConfig
from bitnet_jax.data.files import InputFile
from bitnet_jax.data.reading import decoding
from bitnet_jax.data.reading.compression import HEAD_BYTES, decompressed
from bitnet_jax.data.reading.csv_records import table_records
from bitnet_jax.data.reading.fields import Records, explain_missing
from bitnet_jax.data.reading.json_records import json_records, starts_with_record
from bitnet_jax.data.reading.options import BadRecord, FileReading, MissingFieldError, Part, ReadOptions, Tally
from bitnet_jax.data.reading.parquet import parquet_records
from bitnet_jax.data.reading.plain import text_documents
from bitnet_jax.data.reading.preferences import PromptDocuments
from bitnet_jax.data.reading.records import CHARACTERS_AHEAD, Documents
from bitnet_jax.data.rendering.framed import plain_texts
from bitnet_jax.data.rendering.renderer import Renderer
from bitnet_jax.errors import InputError
from bitnet_jax.system.jinja_sandbox import TemplateLimitError

log = logging.getLogger(__name__)

_RECORDS_SEARCHED = 100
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
            yield from _record_documents(parquet_records(handle, file.size or 0, reading), reading)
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
                yield from _record_documents(
                    table_records(text, whole_lines, kind, reading), reading._replace(is_table=True)
                )
            else:
                records = json_records(text, start, kind, reading)
                may_be_stray = not (file.is_named or options.skip_bad_records) and options.form == "text"
                yield from _record_documents(_requiring_fields(records, reading) if may_be_stray else records, reading)


def _record_documents(records: Records, reading: FileReading) -> Iterator[Part]:
    documents = (Documents if reading.options.form == "text" else PromptDocuments)(reading)
    pending = collections.deque[tuple[int, int, Callable[[], bytes]]]()

    def attempt(place: int, step: Callable[..., Any], *arguments: Any) -> Any:
        try:
            document = step(*arguments)
            if isinstance(document, bytes) and len(document) > reading.options.max_record_bytes:
                raise BadRecord(reading.too_large)
            return document
        except TemplateLimitError:
            raise
        except (BadRecord, InputError, RecursionError) as problem:
            reading.reject(place, "the record is nested too deeply." if type(problem) is RecursionError else problem)
        except UnicodeEncodeError as error:
            reading.reject(place, decoding.explain_surrogate(error, reading))

    def finished(until: int) -> Iterator[bytes | None]:
        while pending and pending[0][0] <= until:
            yield attempt(*pending.popleft()[1:])

    def contents() -> Iterator[bytes | None]:
        for place, record in records:
            reading.tally.fields.update(record if isinstance(record, dict) else ())
            if callable(document := attempt(place, documents.of, record)):
                pending.append((documents.characters, place, document))
                yield from finished(documents.characters - CHARACTERS_AHEAD)
            else:
                yield from finished(documents.characters) if pending else ()
                yield document
        yield from finished(documents.characters)

    for number, content in enumerate(each for each in contents() if each is not None):
        if number < _RECORDS_SEARCHED:
            _warn_of_a_written_template(content, reading)
        yield content, True


def _warn_of_a_written_template(content: bytes, reading: FileReading) -> None:
    renderer = reading.renderer
    end = renderer and renderer.conventions.chat_template and renderer.turn_end
    if end and any(end in text for text in plain_texts(content)):
        reading.warn(
            f"a record spells the chat template's {end}, which stays text there and doesn't become that token. If the "
            "template has been applied to the records already, give them as messages instead."
        )


def _requiring_fields(records: Records, reading: FileReading) -> Records:
    """Tell a file that is about something else from one that has a bad record."""
    documents, first = Documents(reading), list(itertools.islice(records, _RECORDS_SEARCHED))
    missing = [documents.missing_key(record) for _, record in first]
    if first and all(missing):
        place, record = first[0]
        raise reading.error(
            place, explain_missing(str(missing[0]), record if isinstance(record, dict) else ()), MissingFieldError
        )
    return itertools.chain(first, records)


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
