"""CSV and TSV. The header is the first line that has the requested columns, and it decides the delimiter."""

import csv
import io
import itertools
import logging
import re
from collections.abc import Iterator
from typing import Any, NamedTuple, TextIO

from bitnet_jax.data.reading.fields import Records, explain_missing, template_of
from bitnet_jax.data.reading.options import FileReading

log = logging.getLogger(__name__)

_TITLE_LINES = 50
_DELIMITERS = {"csv": ",;\t|", "tsv": "\t,;|"}
_NO_DELIMITER = "\ud800"  # no decoded text has it
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE | re.DOTALL)
_PADDING = " \t\xa0\ufeff\x1a"


class _Header(NamedTuple):
    line: int
    names: list[str]
    columns: dict[str, int]
    dialect: dict[str, Any]


def table_records(text: TextIO, start: str, kind: str, reading: FileReading) -> Records:
    """`start` is the first lines of `text`."""
    lines = io.StringIO(start, newline="").readlines()
    if not start.strip():
        return
    csv.field_size_limit(max(csv.field_size_limit(), min(reading.options.max_record_bytes + 1, 2**31 - 1)))
    header = _find_header(lines[:_TITLE_LINES], kind, reading)
    quotes = reading.options.quotes
    if quotes is False or (quotes is None and _has_literal_quotes(lines[header.line :], header, reading)):
        header.dialect["quoting"] = csv.QUOTE_NONE
    width = max(index for index, name in enumerate(header.names) if name) + 1
    for line, cells in _rows(text, header, reading):
        names = _stripped(cells)
        if not any(names) or (names == header.names and width > 1):  # files that were joined repeat their header
            continue
        if len(cells) < width or any(names[len(header.names) :]):
            reading.reject(
                line,
                f"the row has {len(cells)} cells, and the header {len(header.names)}. Put text that has a line end or "
                f"a {header.dialect['delimiter']!r} in double quotes, or remove the row if it is a note.",
            )
        else:
            yield line, {key: cells[column] for key, column in header.columns.items()}


def _stripped(cells: list[str]) -> list[str]:
    return [cell.strip(_PADDING) for cell in cells]


def _find_header(lines: list[str], kind: str, reading: FileReading) -> _Header:
    hint = _EXCEL_HINT.fullmatch(lines[0])
    delimiters = reading.options.delimiter or (hint[1] if hint else _DELIMITERS[kind])
    keys = template_of(reading.options).keys
    candidates = [
        (number, delimiter, _stripped(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])))
        for number, line in enumerate(lines, 1)
        for delimiter in delimiters
    ]
    for fold, (number, delimiter, names) in itertools.product((str, str.casefold), candidates):
        folded = [fold(name) for name in names]
        if not all(fold(key) in folded for key in keys):
            continue
        if repeated := [key for key in keys if folded.count(fold(key)) > 1]:
            raise reading.error(number, f"two columns are called {repeated[0]!r}. Rename one.")
        if any(line.strip() for line in lines[bool(hint) : number - 1]):
            log.warning(f"{reading.path}: the header is on line {number}, and what is above it is left out.")
        dialect = {
            # One column needs no delimiter, and a spreadsheet that would use ; leaves its commas unquoted.
            "delimiter": delimiter if len(names) > 1 else _NO_DELIMITER,
            "skipinitialspace": all(line.partition(delimiter)[2][:1] == " " for line in lines[number - 1 : number + 1]),
        }
        return _Header(number, names, {key: folded.index(fold(key)) for key in keys}, dialect)
    first_rows = [candidate for candidate in candidates if candidate[0] > bool(hint) and any(candidate[2])]
    number, _, names = next((row for row in first_rows if len(row[2]) > 1), (first_rows or candidates)[0])
    missing = next((key for key in keys if key not in names), keys[0])
    raise reading.error(number, f"{explain_missing(missing, names)} The file needs a header row.")


def _has_literal_quotes(lines: list[str], header: _Header, reading: FileReading) -> bool:
    """Whether quotes are plain text in this TSV: they don't parse as quoting, yet each line is a whole row."""
    rows = [line for line in lines if line.strip()]
    if header.dialect["delimiter"] != "\t" or any(row.count("\t") != len(header.names) - 1 for row in rows):
        return False
    try:
        parsed = list(csv.reader(rows, strict=True, **header.dialect))
    except csv.Error as error:
        if "end of data" in str(error):  # the cell may be closed further on
            return False
        log.info(f"{reading.path} doesn't quote its cells, so its quotation marks are read as text.")
        return True
    if len(parsed) < len(rows) and not any('""' in row for row in rows):
        problem = "quotes may join several lines into one cell, or be text. Set data.quotes to true or to false."
        raise reading.error(header.line + 1 + next(at for at, row in enumerate(lines) if '"' in row), problem)
    return False


def _rows(text: TextIO, header: _Header, reading: FileReading) -> Iterator[tuple[int, list[str]]]:
    limit = reading.options.max_record_bytes
    first, size = header.line + 1, 0

    def bounded_lines() -> Iterator[str]:
        nonlocal size
        while line := text.readline(limit + 1):
            size += len(line)
            if size > limit:
                raise reading.error(first, reading.too_large)
            yield line

    for _ in range(header.line):
        text.readline()
    rows = csv.reader(bounded_lines(), strict=True, **header.dialect)
    while True:
        first, size = header.line + rows.line_num + 1, 0
        try:
            yield first, next(rows)
        except StopIteration:
            return
        except csv.Error:
            problem = (
                'a quoted cell is never closed, or has a lone " inside. Write such a quote as "", '
                "or set data.quotes=false if the file doesn't quote its cells."
            )
            if header.line + rows.line_num > first:  # the open quote may have consumed other rows
                raise reading.error(first, problem) from None
            reading.reject(first, problem)
