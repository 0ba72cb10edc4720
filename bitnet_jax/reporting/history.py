"""Reading metrics.jsonl back, from a run that may still be writing it."""

import json
import logging
import math
from collections.abc import Iterable, Iterator
from typing import Any

from bitnet_jax.runs.metrics_log import Row
from bitnet_jax.runs.storage import Location

log = logging.getLogger(__name__)


def read_rows(file: Location) -> Iterator[Row]:
    if not file.exists():
        return
    damaged = 0
    with file.open() as lines:
        for line in lines:
            try:
                row = json.loads(line.decode())
            except ValueError:
                row = None
            if isinstance(row, dict) and number(row.get("step")) is not None:
                yield row
            elif line.strip() and line.endswith(b"\n"):  # Without its end, it is still being written.
                damaged += 1
    if damaged:
        log.warning("Left out %d damaged line(s) of %s.", damaged, file)


def series(rows: Iterable[Row], key: str) -> tuple[list[int], list[float | None]]:
    """The steps that have `key`, and its values there."""
    points = [(row["step"], number(row[key])) for row in rows if key in row]
    return [step for step, _ in points], [value for _, value in points]


def number(value: Any) -> float | None:
    """None for all but a finite number."""
    return value if isinstance(value, int | float) and math.isfinite(value) else None
