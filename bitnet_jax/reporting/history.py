"""Reading a run back for a report, while it may still be training. It needs neither JAX nor the run's plug-ins."""

import json
import logging
import math
import os
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bitnet_jax.config.yaml_text import parse_yaml
from bitnet_jax.errors import InputError
from bitnet_jax.runs.folder import FORMAT_VERSION, RunFolder
from bitnet_jax.runs.metrics_log import Row
from bitnet_jax.system.storage import Location

log = logging.getLogger(__name__)
POINTS = 400
X_AXES = {"step": "step", "tokens": "training tokens", "flops": "training compute (FLOPs)"}
_SEARCH_DEPTH = 2  # An ablation keeps its runs in ARM/SEED.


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


@dataclass(frozen=True)
class RecordedRun:
    name: str
    group: str
    """The runs of a group differ only in their seeds, and are drawn as their mean."""
    summary: dict[str, Any]
    config_text: str
    settings: dict[str, Any]
    curves: dict[str, Curve]
    best: dict[str, tuple[float, float] | None]
    sample: dict[str, Any] | None
    first_step: int = 0
    """Where a branch left its parent."""
    colour: int = 0
    """The group's place in the palette."""
    x_label: str = "step"
    x_per_step: float = 1.0

    def against(self, x_axis: str) -> "RecordedRun":
        """With its charts' x axis in one of X_AXES."""
        if x_axis == "step":
            return self
        try:
            per_step = float(self.settings["train.batch_size"]) * float(self.settings["model.context"])
            if x_axis == "flops" and self.curves:
                flops, tokens = (self.curves[f"{name}_per_second"].values[-1] for name in ("model_flops", "tokens"))
                per_step *= float(f"{flops / tokens:.6g}")  # Rounded, so that seeds agree.
        except (KeyError, ValueError, TypeError):
            raise InputError(f"{self.name} has no record of its {X_AXES[x_axis]}. Add --x-axis step.") from None
        return replace(self, x_label=X_AXES[x_axis], x_per_step=per_step)


def read_run(root: Location, name: str) -> RecordedRun:
    folder = RunFolder(root)
    record = folder.read_record()  # Refuses a newer format.
    file = root / "config.yaml"
    text = file.read().decode("utf-8-sig", errors="replace") if file.exists() else ""
    content = parse_yaml(text, file.url)
    sections = content.items() if isinstance(content, dict) else ()
    settings = {
        f"{section}.{key}": value for section, keys in sections if isinstance(keys, dict) for key, value in keys.items()
    }
    curves = History(read_rows(folder.metrics)).curves()
    best = {key: curve.lowest() for key, curve in curves.items() if key in ("val_loss", "val_bits_per_byte")}
    thinned = {key: curve.thinned(POINTS) for key, curve in curves.items()}
    sample = (root / "sample.json").read_json(FORMAT_VERSION) if (root / "sample.json").exists() else None
    summary = folder.read_summary() or {}
    if "val_chosen_nll" in curves and summary.get("best_step") is not None:  # DPO's lowest loss may be a collapse.
        best["val_loss"] = summary["best_step"], summary["best_val_loss"]
    return RecordedRun(name, name, summary, text, settings, thinned, best, sample, record.first_step)


def grouped_by_seed(runs: list[RecordedRun]) -> list[RecordedRun]:
    """Runs form a group if they have different seeds, and no other difference in their settings."""
    alike: dict[str, list[RecordedRun]] = {}
    for run in runs:
        settings = {key: value for key, value in run.settings.items() if key not in ("run.dir", "run.seed")}
        alike.setdefault(repr(settings), []).append(run)
    names = {run.name: run.name for run in runs}
    for seeds in alike.values():
        if 1 < len(seeds) == len({repr(run.settings.get("run.seed")) for run in seeds}):
            names |= {run.name: f"{seeds[0].name} and {len(seeds) - 1} more seed(s)" for run in seeds}
    groups = [*dict.fromkeys(names.values())]
    return [replace(run, group=names[run.name], colour=groups.index(names[run.name])) for run in runs]


def store_sample(folder: RunFolder, step: int, text: str) -> None:
    (folder.root / "sample.json").write_json({"step": step, "text": text}, FORMAT_VERSION)


def find_runs(paths: Iterable[str | os.PathLike[str]]) -> dict[str, Location]:
    """Each path is a run, or a folder of runs. A run is named by as much of its path as tells it from the others."""
    found: list[Location] = []
    for path in paths:
        root = Location.of(path)
        if not (runs := _runs_below(root, _SEARCH_DEPTH)):
            problem = "holds no run (there is no run.json)" if root.exists() else "doesn't exist"
            raise InputError(f"{root} {problem}. Name a run's folder, or a folder of runs.")
        found += runs
    if not found:
        raise InputError("A report needs at least one run folder.")
    parts = {root: root.url.split("/") for root in found}
    depth = 1
    while len({tuple(names[-depth:]) for names in parts.values()}) < len(parts):
        depth += 1
    return {"/".join(names[-depth:]): root for root, names in parts.items()}


def _runs_below(root: Location, depth: int) -> list[Location]:
    if root.local and not root.local.is_dir():
        return []
    if RunFolder(root).is_run():
        return [root]
    return [run for name in (root.names() if depth else []) for run in _runs_below(root / name, depth - 1)]
