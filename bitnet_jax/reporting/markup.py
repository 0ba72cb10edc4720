"""Escaping and tables, so that users' text can't act as HTML or as terminal control codes."""

import html
import unicodedata
from collections.abc import Iterable, Sequence

from rich.cells import cell_len

# Control characters, halves of surrogate pairs, and the marks that reverse the text around them.
_UNSHOWABLE_CATEGORIES = ("Cc", "Cs")
_DIRECTION_MARKS = frozenset(map(chr, [*range(0x202A, 0x202F), *range(0x2066, 0x206A)]))


def showable(text: str) -> str:
    def is_fine(char: str) -> bool:
        return char in "\n\t" or not (char in _DIRECTION_MARKS or unicodedata.category(char) in _UNSHOWABLE_CATEGORIES)

    return "".join(char if is_fine(char) else "\ufffd" for char in text.replace("\r\n", "\n"))


def one_line(text: str) -> str:
    return showable(text).replace("\n", " ").replace("\t", " ")


def escape(value: object) -> str:
    """Safe in an element and in a quoted attribute."""
    return html.escape(showable(str(value)))


def text_table(cells: Sequence[Sequence[str]], notes: Iterable[str] = ()) -> str:
    rows = [[one_line(cell) for cell in row] for row in cells]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join(cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)).rstrip()
        for row in rows
    ]
    return "\n".join([*lines, "", *map(one_line, notes)])


def html_table(rows: Sequence[Sequence[object]], notes: Iterable[str] = ()) -> str:
    """The first row is the header."""
    header = "".join(f"<th>{escape(cell)}</th>" for cell in rows[0])
    body = "".join("<tr>" + "".join(f"<td>{escape(cell)}</td>" for cell in row) + "</tr>" for row in rows[1:])
    table = f'<div class="scroll"><table><thead><tr>{header}</tr></thead><tbody>{body}</tbody></table></div>'
    return table + "".join(f'<p class="note">{escape(note)}</p>' for note in notes)
