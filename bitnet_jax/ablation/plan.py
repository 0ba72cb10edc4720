"""An ablation's file and overrides, checked and expanded to its trials: one for each arm and seed."""

import dataclasses
import json
import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from bitnet_jax.ablation.arms import folder_name, grid_arms, named_arms, read_settings
from bitnet_jax.ablation.scaling import Sized, cross, infer_series
from bitnet_jax.config import Config, load_config, presets
from bitnet_jax.config.fields import build, is_null, nearest, setting
from bitnet_jax.config.loading import pop_format_version
from bitnet_jax.config.studies import Settings, apply_overrides
from bitnet_jax.config.yaml_text import read_yaml_file
from bitnet_jax.errors import InputError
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


_KEYS = (*(field.name for field in dataclasses.fields(Options)), "settings", "arms", "grid", "sizes")


@dataclass(frozen=True)
class Trial:
    """One training run."""

    arm: str
    seed: int
    base: str
    overrides: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.arm}, seed {self.seed}"

    def config(self) -> Config:
        return load_config(self.base, self.overrides)


@dataclass(frozen=True)
class Ablation:
    name: str
    options: Options
    arms: dict[str, Settings]
    trials: tuple[Trial, ...]
    """Seed by seed, so that an ablation that is cut short already compares every arm."""
    sized: dict[str, Sized] = dataclasses.field(default_factory=dict)
    """With `sizes`: what each arm was made of."""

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
        configs = {trial.arm: trial.config() for trial in self.trials[: len(self.arms)]}
        return infer_series(self.arms, configs, self.options.size_keys)

    @property
    def root(self) -> Location:
        return Location.of(self.options.dir)

    def folder(self, trial: Trial) -> Location:
        return _trial_folder(self.root, trial.arm, trial.seed)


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
    if ("arms" in content) == ("grid" in content):
        raise InputError("An ablation needs either `arms` or `grid`, and not both.")
    arms = named_arms(content.pop("arms")) if "arms" in content else grid_arms(content.pop("grid"))
    shared = read_settings(content.pop("settings", None), "settings")
    crossed = cross(arms, content.pop("sizes")) if "sizes" in content else {}
    options = build(Options, {"dir": f"runs/{name}", **content})
    _check(options, arms, has_sizes=bool(crossed))
    arms = {str(sized): settings for sized, settings in crossed.items()} or arms
    for key in overridden:
        if owners := [arm for arm, settings in arms.items() if key in settings]:
            log.warning("The override of %s replaces the value that these arms set: %s.", key, ", ".join(owners))
    arms = {arm: {key: value for key, value in own.items() if key not in overridden} for arm, own in arms.items()}

    def trial(arm: str, seed: int) -> Trial:
        place = json.dumps(_trial_folder(Location.of(options.dir), arm, seed).url, ensure_ascii=False)
        layers = (shared, arms[arm], overridden, {"run.seed": str(seed), "run.dir": place})
        return Trial(arm, seed, options.base, tuple(f"{key}={text}" for part in layers for key, text in part.items()))

    trials = tuple(trial(arm, seed) for seed in options.seeds for arm in arms)
    for each in trials[: len(arms)]:
        with naming_arm(each.arm):
            if each.config().distributed.coordinator:
                raise InputError("An ablation runs on one host. Remove the distributed keys.")
    return Ablation(name, options, arms, trials, {str(sized): sized for sized in crossed})


@contextmanager
def naming_arm(arm: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"In the arm {arm}: {error}") from error


def _trial_folder(root: Location, arm: str, seed: int) -> Location:
    return root / folder_name(arm) / f"seed-{seed}"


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
    seeds = options.seeds
    if not seeds or len(set(seeds)) < len(seeds) or not all(0 <= seed < 2**31 for seed in seeds):
        raise InputError(f"seeds must list different numbers from 0 to 2^31 - 1, such as [0, 1, 2], not {list(seeds)}.")
    if options.in_process and options.parallel > 1:
        raise InputError("in_process trains one run at a time. Set parallel=1, or in_process=false.")
    if not options.dir:
        raise InputError("dir is empty. Name a folder for the ablation.")
