"""Escaping, numbers and tables. Users' text can't act as HTML, LaTeX, a formula or terminal control codes."""

import csv
import html
import io
import unicodedata
from collections.abc import Iterable, Sequence

from rich.cells import cell_len

# Control characters, halves of surrogate pairs, the marks that reverse the text around them, and what XML forbids.
_UNSHOWABLE_CATEGORIES = ("Cc", "Cs")
_DIRECTION_MARKS = frozenset(map(chr, [*range(0x202A, 0x202F), *range(0x2066, 0x206A), 0xFFFE, 0xFFFF]))
_SUFFIXES = ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k"))
_FORMULA_STARTS = ("=", "+", "-", "@")
_LATEX = str.maketrans(
    {char: f"\\{char}" for char in "#$%&_{}"}
    | {char: f"{{{char}}}" for char in "[]*-"}  # These would join a row's end, or form ligatures.
    | {"\\": r"\textbackslash{}", "^": r"\textasciicircum{}", "~": r"\textasciitilde{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "`": r"\textasciigrave{}", "'": r"\textquotesingle{}"}
    | {'"': r'\texttt{"}', "±": r"$\pm$", "×": r"$\times$", "\ufffd": "?"}
)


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


def latex_table(rows: Sequence[Sequence[str]], notes: Iterable[str] = ()) -> str:
    header, *body = (" & ".join(one_line(cell).translate(_LATEX) for cell in row) + r" \\" for row in rows)
    comments = [f"% {one_line(note).translate(_LATEX)}" for note in notes]
    start = [r"% Needs \usepackage{booktabs}.", *comments, rf"\begin{{tabular}}{{{'l' * len(rows[0])}}}", r"\toprule"]
    return "\n".join([*start, header, r"\midrule", *body, r"\bottomrule", r"\end{tabular}", ""])


def csv_table(rows: Iterable[Iterable[object]]) -> bytes:
    def as_text(value: object) -> object:
        """A leading apostrophe tells a spreadsheet that what follows is no formula."""
        is_risky = isinstance(value, str) and (value.lstrip().startswith(_FORMULA_STARTS) or value[:1] in ("\t", "\r"))
        return f"'{value}" if is_risky else value

    # Quoting all text keeps a `;` in a name from starting a cell, where that is the spreadsheet's separator.
    csv.writer(text := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC).writerows(map(as_text, row) for row in rows)
    return text.getvalue().encode(errors="replace")


def rounded(value: float) -> str:
    """To three digits: 1.23M."""
    return short(float(f"{value:.3g}"))


def short(value: float, magnitude: float | None = None) -> str:
    """25k or 3e-4. The labels of one axis share a `magnitude`, so that they are written alike."""
    size = abs(value if magnitude is None else magnitude)
    if abs(value) <= 1e-12 * size:
        return "0"
    if not 1e-3 <= size < 1e15:
        mantissa, exponent = f"{value:.4e}".split("e")
        return f"{float(mantissa):g}e{int(exponent)}"
    for unit, suffix in _SUFFIXES:
        if size >= (10 * unit if magnitude and unit == 1e3 else unit):
            return f"{value / unit:g}{suffix}"
    return f"{value:,g}"
