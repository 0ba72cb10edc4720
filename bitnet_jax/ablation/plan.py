"""An ablation's file and overrides, checked and expanded to its trials: one for each arm and seed."""

import dataclasses
import json
import logging
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from bitnet_jax.ablation.arms import (
    Arm,
    Cell,
    Grid,
    Sized,
    cell_name,
    cell_settings,
    cells_of,
    cross,
    folder_name,
    keys_of,
    named_arms,
    read_grid,
    read_grids,
    read_settings,
)
from bitnet_jax.ablation.scaling import infer_series
from bitnet_jax.config import Config, load_config, presets
from bitnet_jax.config.fields import build, is_null, nearest, setting
from bitnet_jax.config.loading import pop_format_version
from bitnet_jax.config.studies import Settings, apply_overrides
from bitnet_jax.config.yaml_text import read_yaml_file
from bitnet_jax.errors import InputError
from bitnet_jax.migrations.configs import ablation_overrides
from bitnet_jax.system.storage import Location

log = logging.getLogger(__name__)

FORMAT_VERSION = 1

Source = str | os.PathLike[str] | Mapping[str, Any]


@dataclass(frozen=True)
class Options:
    """The keys of the file that hold a plain value."""

    base: str
    dir: str
    baseline: str | None = None
    seeds: tuple[int, ...] = (0, 1, 2)
    compare: Literal["final", "best"] = "final"
    in_process: bool = False
    parallel: int = setting(1, at_least=1)
    size_keys: tuple[str, ...] = ()
    tune_seeds: tuple[int, ...] = (1000,)
    widen: int = setting(3, at_least=0)


_KEYS = (*(field.name for field in dataclasses.fields(Options)), "settings", "arms", "grid", "sizes", "tune")


@dataclass(frozen=True)
class Trial:
    """One training run."""

    arm: str
    seed: int
    base: str
    overrides: tuple[str, ...]
    run_dir: str

    def __str__(self) -> str:
        return f"{self.arm}, seed {self.seed}"

    @property
    def folder(self) -> Location:
        return Location(self.run_dir)

    @cached_property
    def config(self) -> Config:
        return load_config(self.base, self.overrides)


@dataclass(frozen=True)
class Ablation:
    name: str
    options: Options
    arms: dict[str, Settings]
    shared: Settings
    overridden: Settings
    sized: dict[str, Sized]
    """With `sizes`: what each arm was made of."""
    cells: dict[str, Cell]
    """With `grid`: each arm's place in it."""
    grids: dict[str, tuple[Grid, ...]]
    """Of the arms that are tuned."""
    winners: dict[str, Cell] = dataclasses.field(default_factory=dict)
    refused: dict[str, str] = dataclasses.field(default_factory=dict)
    """Why, for each cell that failed its check."""
    marks: dict[str, bool] = dataclasses.field(default_factory=dict)
    """Which of today's defaults it began without."""
    known: dict[Trial, Trial] = dataclasses.field(default_factory=dict, compare=False, repr=False)
    """Replaying a search makes the same trials again, and loading a config is slow."""

    @cached_property
    def trials(self) -> tuple[Trial, ...]:
        """Seed by seed, so that an ablation that is cut short already compares every arm."""
        return tuple(self.trial(arm, seed) for seed in self.options.seeds for arm in self.arms)

    def trial(self, arm: str, seed: int, cell: Cell | None = None, name: str = "") -> Trial:
        """A tuned arm's runs are in the folder of their cell, as a wider grid may give it another winner."""
        cell = self.winners.get(arm, self.first_cell(arm)) if cell is None else cell
        folder = self.root / folder_name(f"{arm} {cell_name(cell)}" if cell else arm) / f"seed-{seed}"
        place = {"run.seed": str(seed), "run.dir": json.dumps(folder.url, ensure_ascii=False)}
        layers = (self.shared, self.arms[arm], cell_settings(cell), self.overridden, place)
        overrides = tuple(f"{key}={text}" for layer in layers for key, text in layer.items())
        if any(self.marks.values()):
            overrides = (*ablation_overrides(self.marks, load_config(self.options.base, overrides)), *overrides)
        trial = Trial(name or arm, seed, self.options.base, overrides, folder.url)
        return self.known.setdefault(trial, trial)

    def tuning_trials(self, arm: str, cell: Cell) -> tuple[Trial, ...]:
        return tuple(self.trial(arm, seed, cell, f"{arm} with {cell_name(cell)}") for seed in self.options.tune_seeds)

    def first_cell(self, arm: str) -> Cell:
        return {axis: choices[0] for grid in self.grids.get(arm, ()) for axis, choices in grid.items()}

    @property
    def baseline(self) -> str:
        """An arm, or with `sizes` a series."""
        first = next(iter(self.arms))
        return self.options.baseline or (self.sized[first].series if self.sized else first)

    def baseline_of(self, arm: str) -> str:
        return str(Sized(self.baseline, self.sized[arm].size)) if self.sized else self.baseline

    def series(self) -> dict[str, str]:
        """Each arm's."""
        if self.sized:
            return {arm: sized.series for arm, sized in self.sized.items()}
        configs = {trial.arm: trial.config for trial in self.trials[: len(self.arms)]}
        return infer_series(self.arms, configs, self.options.size_keys)

    @property
    def root(self) -> Location:
        return Location.of(self.options.dir)


def load_ablation(source: Source, overrides: Iterable[str] = ()) -> Ablation:
    """Read a file, a shipped ablation or a mapping. An override with a dotted key is a setting of every arm."""
    name, content = ("ablation", dict(source)) if isinstance(source, Mapping) else _read(os.fspath(source))
    pop_format_version(content, FORMAT_VERSION, f"The ablation {name}")
    overridden = apply_overrides(content, overrides, alternatives={"arms": "grid", "grid": "arms"})
    if "run.seed" in overridden:
        raise InputError(f"run.seed differs for each run of an ablation. Write seeds=[{overridden['run.seed']}].")
    for key in map(str, content):
        if key not in _KEYS:
            is_setting = hasattr(Config, key.partition(".")[0])
            advice = "Training settings go under `settings:`, or in the config that `base:` names."
            raise InputError(f"Unknown ablation key {key}. {advice if is_setting else nearest(key, _KEYS)}")
    if ("arms" in content and "grid" in content) or not content.keys() & {"arms", "grid", "tune"}:
        raise InputError("An ablation needs either `arms` or `grid`, and not both. `tune` may also stand alone.")
    cells = (
        {cell_name(cell): cell for cell in cells_of(read_grid(content.pop("grid"), "grid"))}
        if "grid" in content
        else {}
    )
    arms = {name: Arm(cell_settings(cell)) for name, cell in cells.items()} or named_arms(
        content.pop("arms", {"tuned": None})
    )
    shared, for_all = (
        read_settings(content.pop("settings", None), "settings"),
        read_grids(content.pop("tune", None), "tune"),
    )
    crossed = cross(arms, content.pop("sizes")) if "sizes" in content else {}
    options = build(Options, {"dir": f"runs/{name}", **content})
    _check(options, {arm: own.settings for arm, own in arms.items()}, has_sizes=bool(crossed))
    arms = {str(sized): own for sized, own in crossed.items()} or arms
    cells = {str(sized): cells[sized.series] for sized in crossed if cells} or cells
    arms = {arm: Arm(own.settings, _grids_of(arm, own, for_all)) for arm, own in arms.items()}
    for key in overridden:
        if owners := [arm for arm, own in arms.items() if key in {*own.settings, *_tuned_keys(own.grids)}]:
            log.warning("The override of %s replaces the value that these arms set: %s.", key, ", ".join(owners))
    settings = {
        arm: {key: text for key, text in own.settings.items() if key not in overridden} for arm, own in arms.items()
    }
    grids = {arm: kept for arm, own in arms.items() if (kept := _without(own.grids, overridden))}
    _check_tuning(options, content, any(own.grids for own in arms.values()))
    ablation = Ablation(
        name, options, settings, shared, overridden, {str(each): each for each in crossed}, cells, grids
    )
    for arm in arms:
        first = ablation.first_cell(arm)
        for cell in [cell for grid in grids.get(arm, ()) for cell in cells_of(grid)] or [{}]:
            with naming_arm(arm):
                if ablation.trial(arm, 0, first | cell).config.distributed.coordinator:
                    raise InputError("An ablation runs on one host. Remove the distributed keys.")
    return ablation


def _grids_of(name: str, arm: Arm, for_all: tuple[Grid, ...]) -> tuple[Grid, ...]:
    """Of two grids that have the same axis, the more specific keeps it."""
    grids: tuple[Grid, ...] = ()
    for grid in (*arm.grids, *for_all):
        grids += _without([grid], [axis for earlier in grids for axis in earlier])
    for key in sorted(arm.settings.keys() & _tuned_keys(grids)):
        raise InputError(f"The arm {name} both sets and tunes {key}. Keep one. `tune` may stand inside an arm.")
    return grids


def _tuned_keys(grids: Iterable[Grid]) -> set[str]:
    return {key for grid in grids for choices in grid.values() for key in keys_of(choices)}


def _without(grids: Iterable[Grid], axes: Collection[str]) -> tuple[Grid, ...]:
    return tuple(filter(None, ({axis: own for axis, own in grid.items() if axis not in axes} for grid in grids)))


@contextmanager
def naming_arm(arm: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"In the arm {arm}: {error}") from error


def _read(source: str) -> tuple[str, dict[str, Any]]:
    path, known = Path(source).expanduser(), presets("ablations")
    if not path.is_file():
        if source not in known:
            raise InputError(f"{path} is neither an ablation's file nor a shipped one. {nearest(path.stem, known)}")
        path = known[source]
    content = read_yaml_file(path)
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold the keys `base` and `arms` or `grid`.")
    base = content.get("base")
    if isinstance(base, str) and not is_null(base):  # Like `extends`, it is relative to its file.
        beside = path.parent / Path(base).expanduser()
        content["base"] = base if base in presets() and (beside == path or not beside.is_file()) else str(beside)
    return path.stem, content


def _check(options: Options, arms: dict[str, Settings], has_sizes: bool) -> None:
    if options.size_keys and has_sizes:
        raise InputError(
            "size_keys has no effect with `sizes`, where each arm is a series already. Remove one of them."
        )
    set_by_arms = {key for settings in arms.values() for key in settings}
    for key in options.size_keys:
        if key not in set_by_arms:
            raise InputError(f"size_keys names {key}, which no arm sets. {nearest(key, set_by_arms)}")
    if options.baseline is not None and options.baseline not in arms:
        raise InputError(f"baseline is {options.baseline}, which is no arm. {nearest(options.baseline, arms)}")
    for key, seeds in (("seeds", options.seeds), ("tune_seeds", options.tune_seeds)):
        if not seeds or len(set(seeds)) < len(seeds) or not all(0 <= seed < 2**31 for seed in seeds):
            raise InputError(f"{key} must list different numbers from 0 to 2^31 - 1, such as [0, 1], not {[*seeds]}.")
    if options.in_process and options.parallel > 1:
        raise InputError("in_process trains one run at a time. Set parallel=1, or in_process=false.")
    if not options.dir:
        raise InputError("dir is empty. Name a folder for the ablation.")


def _check_tuning(options: Options, given: Mapping[str, Any], is_tuned: bool) -> None:
    for key in ("tune_seeds", "widen"):
        if key in given and not is_tuned:
            raise InputError(f"{key} has no effect without `tune`. Add a grid to tune over, or remove it.")
    if is_tuned and (both := set(options.seeds) & set(options.tune_seeds)):
        raise InputError(
            f"The seed {min(both)} is in both seeds and tune_seeds, so a winner's luck would count twice. Change one."
        )
