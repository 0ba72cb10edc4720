"""A run as its folder records it, cut down to what a report draws. It needs neither JAX nor the run's plug-ins."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from bitnet_jax.config.yaml_text import parse_yaml
from bitnet_jax.errors import InputError
from bitnet_jax.reporting.history import Curve, History, read_rows
from bitnet_jax.runs.folder import FORMAT_VERSION, RunFolder
from bitnet_jax.system.storage import Location

POINTS = 400
_SEARCH_DEPTH = 2  # An ablation keeps its runs in ARM/SEED.


@dataclass(frozen=True)
class RecordedRun:
    name: str
    group: str
    """Runs of one group, such as an arm's seeds, share a colour."""
    summary: dict[str, Any]
    config_text: str
    settings: dict[str, Any]
    curves: dict[str, Curve]
    best: dict[str, tuple[float, float] | None]
    sample: dict[str, Any] | None
    first_step: int = 0
    """Where a branch left its parent."""


def read_run(root: Location, name: str, group: str | None = None) -> RecordedRun:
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
    return RecordedRun(name, group or name, summary, text, settings, thinned, best, sample, record.first_step)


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
