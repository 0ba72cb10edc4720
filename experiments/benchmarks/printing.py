"""Benchmark results as plain text."""

from collections.abc import Mapping
from typing import Any


def print_table(title: str, rows: Mapping[str, Mapping[str, Any]]) -> None:
    columns = list(dict.fromkeys(key for row in rows.values() for key in row))
    lines = [[title, *(column.replace("_", " ") for column in columns)]]
    lines += [[name, *(str(row.get(column, "")) for column in columns)] for name, row in rows.items()]
    widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
    print()
    for line in lines:
        print("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())
