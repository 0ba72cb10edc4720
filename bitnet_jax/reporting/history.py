"""Reading metrics.jsonl back, from a run that may still be writing it."""

import json
import logging
import math
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from bitnet_jax.runs.metrics_log import Row
from bitnet_jax.system.storage import Location

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Curve:
    """NaN stands for any value that wasn't finite. A thinned curve has the range that each point stands for."""

    steps: np.ndarray
    values: np.ndarray
    low: np.ndarray | None = None
    high: np.ndarray | None = None

    def thinned(self, points: int) -> "Curve":
        """At most `points` points: the first, the last, and the means of equal stretches between them."""
        count = len(self.steps)
        if count <= points:
            return self
        starts = np.concatenate([[0], np.linspace(1, count - 1, points - 1).astype(int)])
        finite = np.isfinite(self.values)
        with np.errstate(all="ignore"):
            values = np.add.reduceat(np.where(finite, self.values, 0), starts) / np.add.reduceat(finite * 1, starts)
        low = np.fmin.reduceat(self.values if self.low is None else self.low, starts)
        high = np.fmax.reduceat(self.values if self.high is None else self.high, starts)
        return Curve(np.add.reduceat(self.steps, starts) / np.diff([*starts, count]), values, low, high)

    def since(self, step: float) -> "Curve":
        kept = self.steps >= step
        return Curve(*(None if part is None else part[kept] for part in vars(self).values()))  # type: ignore[arg-type]

    def lowest(self) -> tuple[float, float] | None:
        """The first step with the least value, and that value."""
        if not np.isfinite(self.values).any():
            return None
        index = np.nanargmin(self.values)
        return float(self.steps[index]), float(self.values[index])


class History:
    """Rows, gathered key by key. A million of them take 16 MB a key."""

    def __init__(self, rows: Iterable[Row] = ()) -> None:
        self._columns: dict[str, tuple[array[float], array[float]]] = {}
        for row in rows:
            self.add(row)

    def add(self, row: Row) -> None:
        step = row["step"]
        for key, value in row.items():
            column = self._columns.get(key) or self._columns.setdefault(key, (array("d"), array("d")))
            column[0].append(step)
            column[1].append(value if isinstance(value, int | float) else math.nan)

    def curves(self) -> dict[str, Curve]:
        return {
            key: Curve(np.array(steps), np.where(np.isfinite(values), values, np.nan))
            for key, (steps, values) in self._columns.items()
        }


def read_rows(file: Location) -> Iterator[Row]:
    if not file.exists():
        return
    damaged = 0
    with file.open() as lines:
        for line in lines:
            try:
                row = json.loads(line.decode().removeprefix("\ufeff"))
            except ValueError:
                row = None
            if isinstance(row, dict) and math.isfinite(number(row.get("step"))):
                yield row
            elif line.strip() and line.endswith(b"\n"):  # Without its end, it is still being written.
                damaged += 1
    if damaged:
        log.warning("Left out %d damaged line(s) of %s.", damaged, file)


def number(value: Any) -> float:
    """NaN for all but a finite number."""
    return value if isinstance(value, int | float) and math.isfinite(value) else math.nan
