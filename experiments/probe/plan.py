"""A probe's file, or a plain training config, and overrides: checked, and expanded to a config for each layout."""

import dataclasses
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from bitnet_jax.ablation.arms import folder_name, read_settings
from bitnet_jax.config import Config, load_config, override, presets
from bitnet_jax.config.fields import build, convert, nearest, setting
from bitnet_jax.config.loading import pop_format_version
from bitnet_jax.config.studies import Settings, apply_overrides
from bitnet_jax.config.yaml_text import read_yaml_file
from bitnet_jax.errors import InputError

FORMAT_VERSION = 1
ROUNDS = 2


@dataclass(frozen=True)
class Options:
    """The keys of the file that hold a plain value."""

    batches: tuple[int, ...] = (1, 2, 4, 8)
    micro_batch: int | None = setting(None, at_least=1)
    warmup_steps: int = setting(2, at_least=1)
    timed_steps: int = setting(5, at_least=1)
    time_cap_seconds: float = setting(1800.0, above=0)
    rest_seconds: float = setting(10.0, at_least=0)
    idle_wait_seconds: float = setting(120.0, at_least=0)
    max_busy: float = setting(0.25, above=0, at_most=1)
    max_foreign_read_bytes: int = setting(10**9, at_least=1)


_OPTION_KEYS = [field.name for field in dataclasses.fields(Options)]
_KEYS = ("base", "dir", "settings", "layouts", "bands", *_OPTION_KEYS)
_SET_BY_ARMS = {"train.batch_size": "batches", "train.accumulate": "micro_batch"}


class Position(NamedTuple):
    round: int
    layout: str
    batch: int

    @property
    def name(self) -> str:
        return f"round{self.round}-{folder_name(self.layout)}-batch{self.batch}"


@dataclass(frozen=True)
class Plan:
    folder: Path
    options: Options
    base: str
    overrides: dict[str, list[str]]
    """The overrides of each layout."""
    bands: dict[str, tuple[float, ...]]
    """For some layouts, the seconds between which batch 1's step must lie."""

    @cached_property
    def layouts(self) -> dict[str, Config]:
        return {layout: load_config(self.base, own) for layout, own in self.overrides.items()}

    @property
    def with_floors(self) -> list[str]:
        """The layouts whose arms are followed by the read-free floor: those on a single drive, or else the first."""
        return [name for name, config in self.layouts.items() if config.streaming.drives == 1] or [*self.layouts][:1]


def positions(layouts: Iterable[str], batches: Sequence[int]) -> Iterator[Position]:
    """The second round runs backwards, so that a steady drift favours no arm."""
    forwards = [(layout, batch) for layout in layouts for batch in batches]
    return (Position(round, *arm) for round in range(ROUNDS) for arm in (forwards[::-1] if round % 2 else forwards))


def arm_config(config: Config, batch: int, micro_batch: int | None) -> Config:
    accumulate = batch // min(micro_batch or batch, batch)
    return override(config, [f"train.batch_size={batch}", f"train.accumulate={accumulate}"])


def load_plan(source: str | os.PathLike[str], overrides: Iterable[str] = ()) -> Plan:
    """An override with a dotted key is a setting of every arm."""
    name, content = _read(os.fspath(source))
    pop_format_version(content, FORMAT_VERSION, f"The probe {name}")
    overridden = apply_overrides(content, overrides, alternatives={})
    for key in map(str, content):
        if key not in _KEYS:
            raise InputError(f"Unknown probe key {key}. {nearest(key, _KEYS)}")
    options = build(Options, {key: value for key, value in content.items() if key in _OPTION_KEYS})
    _check_batches(options)
    base, shared = convert(content.get("base"), str, "base"), read_settings(content.get("settings"), "settings")

    def overrides_of(own: Settings) -> list[str]:
        settings = shared | own | overridden
        for key in settings.keys() & _SET_BY_ARMS:
            raise InputError(f"{key} differs from arm to arm. Use the probe's key `{_SET_BY_ARMS[key]}`.")
        fixed = {"mesh.data": "1", "train.batch_size": "1", "train.accumulate": "1"}  # One row can't be split.
        return [f"{key}={value}" for key, value in (fixed | settings).items()]

    named = _mapping(content, "layouts", "each layout's name and its settings")
    layouts = {layout: overrides_of(read_settings(own, f"The layout {layout}")) for layout, own in named.items()}
    layouts = layouts or _layouts_of(base, overrides_of({}))
    bands = {}
    for layout, given in _mapping(content, "bands", "a layout's name and [lowest, highest] seconds").items():
        bands[layout] = band = convert(given, tuple[float, ...], f"bands: {layout}")
        if layout not in layouts:
            raise InputError(f"bands names {layout}, which is no layout. {nearest(layout, layouts)}")
        if len(band) != 2 or not 0 <= band[0] < band[1]:
            raise InputError(f"The band of {layout} must be [lowest, highest] seconds, not {list(band)}.")
    folder = convert(content.get("dir", f"runs/{name}"), str, "dir")
    if "://" in folder:
        raise InputError(f"A probe's dir must be a local folder, not {folder}.")
    return Plan(Path(folder).expanduser().resolve(), options, base, layouts, bands)


def _layouts_of(base: str, overrides: list[str]) -> dict[str, list[str]]:
    """With several folders, striping over all of them is compared with using the first alone."""
    config = load_config(base, overrides)
    streaming = config.streaming
    if streaming.tier != "disk":
        return {streaming.tier if config.lora.rank else "ordinary": overrides}
    if streaming.drives == 1:
        return {"single": overrides}
    first = json.dumps(streaming.folders[:1], ensure_ascii=False)
    return {"single": [*overrides, f"streaming.folders={first}"], "striped": overrides}


def _read(source: str) -> tuple[str, dict[str, Any]]:
    """The probe's name and keys. A training config stands for a probe with that base."""
    path, known = Path(source).expanduser(), presets("probes")
    if not path.is_file() and source not in known:
        if source not in presets():
            raise InputError(f"{path} is neither a file nor a preset. {nearest(path.stem, [*known, *presets()])}")
        return f"probe_{source}", {"base": source}
    path = path if path.is_file() else known[source]
    content = read_yaml_file(path)
    if not (isinstance(content, dict) and content.keys() & set(_KEYS)):
        return f"probe_{path.stem}", {"base": str(path)}
    if "base" not in content:
        raise InputError(f"{path} has a probe's keys, but no `base`. Name a training config or a preset there.")
    beside = path.parent / Path(convert(content["base"], str, "base")).expanduser()
    if beside != path and beside.is_file():  # Like `extends`, it is relative to its file.
        content["base"] = str(beside)
    return path.stem, content


def _mapping(content: Mapping[str, Any], key: str, what: str) -> dict[str, Any]:
    found = content.get(key) or {}
    if not isinstance(found, Mapping):
        raise InputError(f"{key} must give {what}, not {found!r}.")
    return {str(name): value for name, value in found.items()}


def _check_batches(options: Options) -> None:
    batches, micro_batch = list(options.batches), options.micro_batch
    if len(batches) < 2 or batches[0] != 1 or batches != sorted(set(batches)):
        raise InputError(f"batches must start at 1, the yardstick, and rise, as [1,2,4] does; got {batches}.")
    if micro_batch and any(batch > micro_batch and batch % micro_batch for batch in batches):
        raise InputError(f"micro_batch ({micro_batch}) must divide every larger one of the batches {batches}.")
