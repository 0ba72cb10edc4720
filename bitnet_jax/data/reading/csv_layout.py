"""A table's delimiter and columns: from its header, or from its rows where the columns are asked for by number."""

import collections
import csv
import itertools
import logging
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from bitnet_jax.data.reading.fields import explain_missing, template_of
from bitnet_jax.data.reading.options import FileReading, MissingFieldError

log = logging.getLogger(__name__)

_TITLE_LINES = 50
_DELIMITERS = {"csv": ",;\t|", "tsv": "\t,;|"}
_NO_DELIMITER = "\ud800"  # no decoded text has it
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE | re.DOTALL)
_COLUMN_NUMBER = re.compile(r"[0-9]{1,9}")
_PADDING = " \t\xa0\ufeff\x1a"


class CsvLayout(NamedTuple):
    lines_above: int
    """How many lines come before the first row."""
    names: list[str]
    columns: dict[str, int]
    dialect: dict[str, Any]
    has_header: bool = True


class _Line(NamedTuple):
    """One way to split a line that may be the header."""

    number: int
    delimiter: str
    cells: list[str]


def stripped(cells: list[str]) -> list[str]:
    return [cell.strip(_PADDING) for cell in cells]


def find_layout(lines: list[str], kind: str, reading: FileReading) -> CsvLayout:
    """`lines` is the start of the file."""
    hint = _EXCEL_HINT.fullmatch(lines[0])
    start, keys = int(bool(hint)), template_of(reading.options).keys
    delimiters = reading.options.delimiter or (hint[1] if hint else _DELIMITERS[kind])
    candidates = [
        _Line(number, delimiter, stripped(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])))
        for number, line in enumerate(lines[:_TITLE_LINES], 1)
        for delimiter in delimiters
    ]
    filled = [line for line in candidates if line.number > start and any(line.cells)]
    first = next((line for line in filled if len(line.cells) > 1), (filled or candidates)[0])
    are_numbers = all(map(_COLUMN_NUMBER.fullmatch, keys))
    if are_numbers:
        candidates = [line for line in filled if _has_numbers_as_names(line, first, lines, keys)]
    if layout := _named_layout(candidates, lines, reading):
        if any(line.strip() for line in lines[start : layout.lines_above - 1]):
            log.warning(
                f"{reading.path}: the header is on line {layout.lines_above}, and what is above it is left out."
            )
        elif are_numbers:
            _refuse_two_readings(layout, reading)
            log.warning(f"{reading.path}: line {layout.lines_above} has a cell {keys[0]}, so it is read as the header.")
        return layout
    if are_numbers:
        return _numbered_layout(lines, start, delimiters, reading)
    missing = next((key for key in keys if key not in first.cells), keys[0])
    longest = max(range(len(first.cells)), key=lambda column: len(first.cells[column]), default=0) + 1
    advice = f"If that line is no header, give the column's number, counting from 1, as in data.text_key={longest}."
    raise reading.error(first.number, f"{explain_missing(missing, first.cells)} {advice}", MissingFieldError)


def _named_layout(candidates: list[_Line], lines: list[str], reading: FileReading) -> CsvLayout | None:
    """The header is the first line that has the requested columns, and it decides the delimiter."""
    keys = template_of(reading.options).keys
    folds: list[Callable[[str], str]] = [str, str.casefold]
    for fold, (number, delimiter, names) in itertools.product(folds, candidates):
        folded = [fold(name) for name in names]
        if not all(fold(key) in folded for key in keys):
            continue
        if repeated := [key for key in keys if folded.count(fold(key)) > 1]:
            raise reading.error(number, f"two columns are called {repeated[0]!r}. Rename one.")
        columns = {key: folded.index(fold(key)) for key in keys}
        return CsvLayout(number, names, columns, _dialect(delimiter, len(names), lines[number - 1 : number + 1]))
    return None


def _dialect(delimiter: str, width: int, lines: list[str]) -> dict[str, Any]:
    return {
        # One column needs no delimiter, and a spreadsheet that would use ; leaves its commas unquoted.
        "delimiter": delimiter if width > 1 else _NO_DELIMITER,
        "skipinitialspace": all(line.partition(delimiter)[2][:1] == " " for line in lines),
    }


def _has_numbers_as_names(line: _Line, first: _Line, lines: list[str], keys: tuple[str, ...]) -> bool:
    """A header may be 0,1 or name,2024. But a number with mostly numbers below it is a row's label or id."""
    if line.number > first.number or not set(keys) <= set(line.cells):
        return False
    if not all(1 <= int(key) <= max(len(line.cells), len(first.cells)) for key in keys):
        return True
    columns = [line.cells.index(key) for key in keys]
    rows = _filled_rows(lines[line.number :], line.delimiter)
    below = [row[column] for row in rows if len(row) == len(line.cells) for column in columns]
    return 2 * sum(any(map(str.isalpha, cell)) for cell in below) > len(below)


def _refuse_two_readings(layout: CsvLayout, reading: FileReading) -> None:
    """A number may name one column and count another. Only pandas' 0,1,2 is surely a header."""
    names = [name for name in layout.names if name]
    for key, column in layout.columns.items():
        is_also_another = 1 <= int(key) <= len(layout.names) and int(key) != column + 1
        if is_also_another and names != [str(number) for number in range(len(names))]:
            raise reading.error(
                layout.lines_above,
                f"{key} may mean column {key}, or column {column + 1}, which has that cell on this line. Give the "
                "table a header of words, and name the column by its word.",
            )


def _numbered_layout(lines: list[str], start: int, delimiters: str, reading: FileReading) -> CsvLayout:
    """With no header, the delimiter is the one that splits the most rows into equally many cells."""
    body = [line for line in lines[start:] if line.strip()]
    fits = {delimiter: _usual_width(body, delimiter, reading) for delimiter in delimiters}
    # A tab is seldom part of the text, and a comma often is.
    ranks = {mark: (share, mark == "\t") for mark, (width, share) in fits.items() if width > 1 and share >= 0.5}
    best = [mark for mark, rank in ranks.items() if rank == max(ranks.values())]
    columns = {key: int(key) - 1 for key in template_of(reading.options).keys}
    may_be_one_column = delimiters[0] == "\t" and max(columns.values()) == 0
    if may_be_one_column and len(best) == 1 and best != ["\t"]:
        best.append("\t")
    if len(best) > 1:
        raise reading.error(start + 1, f"{best[0]!r} or {best[1]!r} may separate the columns. Set data.delimiter.")
    delimiter = best[0] if best else delimiters[0]
    width = fits[delimiter][0] if best or len(delimiters) == 1 else 1
    for key, column in columns.items():
        if body and not 0 <= column < width:
            problem = f"there is no column {key}. Columns count from 1, and the rows have {width}."
            raise reading.error(start + 1, f"{problem} Check data.text_key and data.delimiter.", MissingFieldError)
    log.info(f"{reading.path} is read as {width} column(s) with no header, so its first row is data.")
    names = [str(number) for number in range(1, width + 1)]
    return CsvLayout(start, names, columns, _dialect(delimiter, width, body), has_header=False)


def _usual_width(lines: list[str], delimiter: str, reading: FileReading) -> tuple[int, float]:
    """The commonest number of cells, and the share of the rows that have it."""
    widths = [line.count(delimiter) + 1 for line in lines]
    # Even tabs show the cells better than quotes do, which a TSV may hold as plain text.
    has_even_tabs = delimiter == "\t" and len(set(widths)) == 1 and reading.options.quotes is None
    if reading.options.quotes is not False and not has_even_tabs:
        widths = [len(row) for row in _filled_rows(lines, delimiter)]
    width, count = max(collections.Counter(widths).items(), key=lambda item: item[::-1], default=(1, 0))
    return width, count / max(len(widths), 1)


def _filled_rows(lines: list[str], delimiter: str) -> list[list[str]]:
    return [row for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True) if any(stripped(row))]
