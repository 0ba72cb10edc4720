"""A verdict as a table and as report.html."""

import numpy as np

from bitnet_jax.reporting.charts import Chart, Line, Style, line_chart
from bitnet_jax.reporting.history import Curve
from bitnet_jax.reporting.markup import escape, html_table, one_line, text_table
from bitnet_jax.reporting.page import document, items_html
from bitnet_jax.reporting.terminal import format_speed
from bitnet_jax.system.console import format_bytes
from experiments.probe.records import Record


def as_text(verdict: Record) -> str:
    notes, conclusion = _notes(verdict), map(one_line, _conclusion(verdict))
    body = text_table(_cells(verdict), notes) if verdict["valid"] else "\n".join(map(one_line, notes))
    return "\n".join([body, "", *conclusion])


def as_html(title: str, verdict: Record) -> str:
    body = "".join(f"<p>{escape(line)}</p>" for line in _conclusion(verdict))
    if verdict["valid"]:
        charts = [_chart(name, layout) for name, layout in verdict["layouts"].items() if layout["batches"]]
        return document(
            title, body + items_html(charts) + "<h2>Arms</h2>" + html_table(_cells(verdict), _notes(verdict))
        )
    return document(title, body + "".join(f'<p class="note">{escape(note)}</p>' for note in _notes(verdict)))


def _conclusion(verdict: Record) -> list[str]:
    return verdict["recommendation"] if verdict["valid"] else ["No verdict.", *verdict["problems"]]


def _label(name: str, layout: Record) -> str:
    return f"{name} (simulated)" if layout["path"].get("simulated_mb_per_second") else name


def _cells(verdict: Record) -> list[list[str]]:
    header = ["layout", "batch", "step, s", "spread", "tokens/s", "e", "class", "model, s", "vs. model", "peak memory"]
    has_gains = any("compared_with" in layout for layout in verdict["layouts"].values())
    rows = [header + ["gain predicted", "gain measured"] * has_gains]
    for name, layout in verdict["layouts"].items():
        rows += [[_label(name, layout), *_batch_cells(row)] for row in layout["batches"]]
        if unfit := layout["does_not_fit"]:
            rows.append([_label(name, layout), str(unfit["batch"]), *[""] * 4, f"doesn't fit: {unfit['reason']}"])
        rows += [[_label(name, layout), str(batch), *[""] * 4, "skipped"] for batch in layout["skipped"]]
    return [(row + [""] * len(rows[0]))[: len(rows[0])] for row in rows]


def _batch_cells(row: Record) -> list[str]:
    def shown(key: str, form: str = "") -> str:
        return "" if row.get(key) is None else format(row[key], form)

    return [
        shown("batch"),
        shown("seconds", "#.4g"),
        shown("spread", ".0%"),
        format_speed(row["tokens_per_second"]),
        shown("efficiency", ".3f"),
        shown("label") + "?" * row["rounds_disagree"],
        shown("model_seconds", "#.4g"),
        shown("agreement"),
        format_bytes(row["peak_bytes"]),
        shown("predicted_gain", ".2f"),
        shown("measured_gain", ".2f"),
    ]


def _notes(verdict: Record) -> list[str]:
    notes = [_layout_note(name, layout) for name, layout in verdict["layouts"].items()]
    if verdict["valid"]:
        notes.append("e is batch 1's step over this one. A ? marks a class on which the two rounds disagree.")
    notes += [f"{name} was void, as {' and then '.join(reasons)}." for name, reasons in verdict["voids"].items()]
    for state, words in (
        ("unavailable", "Unavailable, so not checked"),
        ("partial", "Checked in part, as some processes hide their counters"),
    ):
        if sensors := [name for name, found in verdict["sensors"].items() if found == state]:
            notes.append(f"{words}: {', '.join(sensors)}.")
    return notes


def _layout_note(name: str, layout: Record) -> str:
    path, floor = layout["path"], layout["floor"]
    words = f"{name}: {path['devices']}, {path['precision']}, matmul {path['matmul']}"
    if path["tier"] == "disk":
        words += f", {path['io']} I/O from {path['drives']} folder(s)"
        words += f" at a simulated {rate:g} MB/s each" if (rate := path["simulated_mb_per_second"]) else ""
    if not layout["batches"]:
        return f"{words}."
    low, high = layout["measured_crossover_tokens"]
    words += f". Crossover, in tokens: measured {f'in ({low:,}, {high:,}]' if high else f'above {low:,}'}"
    if floor is None or layout["model_crossover_tokens"] is None:
        return f"{words}; the floors give no rising line, so the model has none."
    line = f"B(S) = {floor['intercept']:.3g} + {floor['slope']:.3g} S"
    return (
        f"{words}, model {layout['model_crossover_tokens']:,.0f}, from R = {layout['read_seconds']:.4g} s and {line}."
    )


def _chart(name: str, layout: Record) -> Chart | None:
    rows, floor = layout["batches"], layout["floor"]
    tokens, rounds = np.array([row["tokens"] for row in rows]), np.array([row["round_seconds"] for row in rows])
    lines = [Line("measured", Curve(tokens, rounds.mean(1), rounds.min(1), rounds.max(1)), Style.at(0))]
    if floor:
        bend = np.clip(layout["model_crossover_tokens"] or 0, tokens[0], tokens[-1])
        sizes = np.unique([tokens[0], bend, tokens[-1]])
        predicted = np.maximum(layout["read_seconds"], floor["intercept"] + floor["slope"] * sizes)
        lines.append(Line("predicted: max(R, B(S))", Curve(sizes, predicted), Style.at(1)._replace(dashes="dashed")))
    title, labels = f"{_label(name, layout)}: seconds a step", ("tokens in a step", "step time (s)")
    return line_chart(title, labels, lines, note="the band spans the two rounds", from_zero=True)
