"""The rows of CSV and TSV."""

import csv
import dataclasses
import io
import logging
from collections.abc import Iterator
from typing import TextIO

from bitnet_jax.data.reading.csv_layout import CsvLayout, find_layout, stripped
from bitnet_jax.data.reading.fields import Records
from bitnet_jax.data.reading.options import FileReading, MissingFieldError
from bitnet_jax.data.reading.preferences import keys_to_look_for

log = logging.getLogger(__name__)


def table_records(text: TextIO, start: str, kind: str, reading: FileReading) -> Records:
    """`start` is the first lines of `text`."""
    lines = io.StringIO(start, newline="").readlines()
    if not start.strip():
        return
    csv.field_size_limit(max(csv.field_size_limit(), min(reading.options.line_limit, 2**31 - 1)))
    layout = _layout(lines, kind, reading)
    quotes = reading.options.quotes
    if quotes is False or (quotes is None and _has_literal_quotes(lines[layout.lines_above :], layout, reading)):
        layout.dialect["quoting"] = csv.QUOTE_NONE
    width = max(index for index, name in enumerate(layout.names) if name) + 1
    for line, cells in _rows(text, layout, reading):
        names = stripped(cells)
        is_header = layout.has_header and names == layout.names and width > 1  # Joined files repeat theirs.
        if is_header or not any(names):
            continue
        if len(cells) < width or any(names[len(layout.names) :]):
            usual = f"{'the header' if layout.has_header else 'other rows'} {len(layout.names)}"
            reading.reject(
                line,
                f"the row has {len(cells)} cells, and {usual}. Put text that has a line end or "
                f"a {layout.dialect['delimiter']!r} in double quotes, or remove the row if it is a note.",
            )
        else:
            yield line, {key: cells[column] for key, column in layout.columns.items()}


def _layout(lines: list[str], kind: str, reading: FileReading) -> CsvLayout:
    """With every column, under its own name and in lower case."""
    problems = []
    for text_key, prompt_key in keys_to_look_for(reading.options, reading.renderer is not None):
        try:
            options = dataclasses.replace(reading.options, text_key=text_key, prompt_key=prompt_key)
            layout = find_layout(lines, kind, reading._replace(options=options))
        except MissingFieldError as problem:
            problems.append(problem)
            continue
        columns = {fold(name): column for fold in (str.lower, str) for column, name in enumerate(layout.names) if name}
        return layout._replace(columns=columns | layout.columns)
    if reading.options.form == "pairs":
        raise reading.error(1, "DPO needs the columns that data.chosen_key and rejected_key name. Set those.")
    raise problems[0]


def _has_literal_quotes(lines: list[str], layout: CsvLayout, reading: FileReading) -> bool:
    """Whether quotes are plain text in this TSV: they don't parse as quoting, yet each line is a whole row."""
    rows = [line for line in lines if line.strip()]
    if layout.dialect["delimiter"] != "\t" or any(row.count("\t") != len(layout.names) - 1 for row in rows):
        return False
    try:
        parsed = list(csv.reader(rows, strict=True, **layout.dialect))
    except csv.Error as error:
        if "end of data" in str(error):  # the cell may be closed further on
            return False
        log.info(f"{reading.path} doesn't quote its cells, so its quotation marks are read as text.")
        return True
    if len(parsed) < len(rows) and not any('""' in row for row in rows):
        problem = "quotes may join several lines into one cell, or be text. Set data.quotes to true or to false."
        raise reading.error(layout.lines_above + 1 + next(at for at, row in enumerate(lines) if '"' in row), problem)
    return False


def _rows(text: TextIO, layout: CsvLayout, reading: FileReading) -> Iterator[tuple[int, list[str]]]:
    limit = reading.options.max_record_bytes
    first, size = layout.lines_above + 1, 0

    def bounded_lines() -> Iterator[str]:
        nonlocal size
        while line := text.readline(reading.options.line_limit):
            size += len(line)
            if size > limit:
                raise reading.error(first, reading.too_large)
            yield line

    for _ in range(layout.lines_above):
        text.readline()
    rows = csv.reader(bounded_lines(), strict=True, **layout.dialect)
    while True:
        first, size = layout.lines_above + rows.line_num + 1, 0
        try:
            yield first, next(rows)
        except StopIteration:
            return
        except csv.Error:
            problem = (
                'a quoted cell is never closed, or has a lone " inside. Write such a quote as "", '
                "or set data.quotes=false if the file doesn't quote its cells."
            )
            if layout.lines_above + rows.line_num > first:  # the open quote may have consumed other rows
                raise reading.error(first, problem) from None
            reading.reject(first, problem)
