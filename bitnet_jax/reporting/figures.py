"""`report --figures`: each chart as SVG and PDF, and each table as CSV and LaTeX."""

import itertools
import re

from bitnet_jax.errors import InputError
from bitnet_jax.reporting.charts import Chart, Sections, Table
from bitnet_jax.reporting.drawing import paper_figure
from bitnet_jax.reporting.markup import csv_table, latex_table
from bitnet_jax.system.storage import Location

FORMAT_VERSION = 1
INDEX_FILE = "figures.json"


def write_figures(sections: Sections, folder: Location) -> None:
    """It replaces only the files that its index lists, so the folder may be a paper's."""
    if folder.local and folder.local.is_file():
        raise InputError(f"{folder} is a file. Give --figures a folder.")
    items = _by_name([item for section in sections.values() for item in section if item])
    index = folder / INDEX_FILE
    captions = dict(index.read_json(FORMAT_VERSION).get("captions", {})) if index.exists() else {}
    for name, item in items.items():
        for kind in ("svg", "pdf") if isinstance(item, Chart) else ("csv", "tex"):
            if (file := f"{name}.{kind}") not in captions and (folder / file).exists():
                raise InputError(f"{folder / file} is no earlier figure. Nothing was changed. Use another folder.")
            captions[file] = "; ".join(filter(None, [item.title, item.note if isinstance(item, Chart) else ""]))
    index.write_json({"captions": captions}, FORMAT_VERSION)
    for name, item in items.items():
        for kind, content in (paper_figure(item) if isinstance(item, Chart) else _table_files(item)).items():
            (folder / f"{name}.{kind}").write(content)


def _by_name(items: list[Chart | Table]) -> dict[str, Chart | Table]:
    found: dict[str, Chart | Table] = {}
    for item in items:
        stem = re.sub(r"[^a-z0-9]+", "-", item.title.lower()).strip("-")[:80] or "figure"
        names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
        found[next(name for name in names if name not in found)] = item
    return found


def _table_files(table: Table) -> dict[str, bytes]:
    cells = [["" if cell == "-" else cell for cell in row] for row in table.cells]
    return {"csv": csv_table(cells), "tex": latex_table(table.cells, table.notes).encode()}
