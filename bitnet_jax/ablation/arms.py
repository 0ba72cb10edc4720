"""From `arms`, `grid`, `sizes` and `tune` to named lists of `key=value` overrides."""

import hashlib
import itertools
import json
import math
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from bitnet_jax.config.fields import Unquoted, is_null, nearest
from bitnet_jax.config.schema import SECTIONS
from bitnet_jax.config.studies import Settings
from bitnet_jax.errors import InputError

MAX_GRID_ARMS = 1000

_OWN_KEYS = {"run.dir": "dir", "run.seed": "seeds"}


class Choice(NamedTuple):
    label: str
    settings: Settings


Grid = dict[str, tuple[Choice, ...]]
"""By axis: a dotted key, or the name of a group of settings that change together."""
Cell = dict[str, Choice]


class Arm(NamedTuple):
    settings: Settings
    grids: tuple[Grid, ...] = ()
    """It is tuned over one after the other."""


class Sized(NamedTuple):
    """An arm that crossing made: one of the file's arms, at one of its `sizes`."""

    series: str
    size: str

    def __str__(self) -> str:
        return f"{self.series} at {self.size}"


def read_settings(values: Any, where: str) -> Settings:
    return {key: _as_text(value) for key, value in _dotted(values, where).items()}


def read_arm(values: Any, where: str) -> Arm:
    own = dict(values) if isinstance(values, Mapping) else values
    grids = read_grids(own.pop("tune", None), f"{where}: tune") if isinstance(own, dict) else ()
    return Arm(read_settings(own, where), grids)


def read_grids(tune: Any, where: str) -> tuple[Grid, ...]:
    grids = () if is_null(tune) else tune if isinstance(tune, list | tuple) else [tune]
    return tuple(read_grid(grid, where) for grid in grids)


def named_arms(arms: Any) -> dict[str, Arm]:
    if not isinstance(arms, Mapping) or not arms:
        raise InputError("arms must give each arm's name and its settings, such as `float: {model.weights: float}`.")
    if any(not str(name).strip() for name in arms):
        raise InputError("One of the arms has an empty name. Name it.")
    return {str(name): read_arm(values, f"The arm {name}") for name, values in arms.items()}


def read_grid(grid: Any, where: str) -> Grid:
    axes: Grid = {}
    for name, values in grid.items() if isinstance(grid, Mapping) else _dotted(grid, where).items():
        if "." not in str(name) and name not in SECTIONS and isinstance(values, Mapping) and values:
            groups = (Choice(str(label), read_settings(each, f"{where}: {label}")) for label, each in values.items())
            axes[str(name)] = tuple(groups)
            continue
        for key, listed in _dotted({name: values}, where).items():
            if not isinstance(listed, list | tuple) or not listed:
                raise InputError(f"{where}: {key} must list its values, as in [a, b]. A single value goes in settings.")
            if len(set(texts := [*map(_as_text, listed)])) < len(texts) or key in axes:
                raise InputError(f"{where}: {key} lists a value twice. Keep one.")
            axes[key] = tuple(Choice(_unquoted(text), {key: text}) for text in texts)
    if not axes:
        raise InputError(f"{where} is empty. Give it keys and their values, such as `optimizer.lr: [0.003, 0.01]`.")
    if (count := math.prod(map(len, axes.values()))) > MAX_GRID_ARMS:
        raise InputError(f"{where} has {count:,} combinations, and the most is {MAX_GRID_ARMS:,}. Split it up.")
    keys = [key for choices in axes.values() for key in keys_of(choices)]
    if twice := [key for key in keys if keys.count(key) > 1]:
        raise InputError(f"{where}: two axes set {twice[0]}. Keep one.")
    return axes


def keys_of(choices: Iterable[Choice]) -> set[str]:
    return {key for choice in choices for key in choice.settings}


def cells_of(grid: Grid) -> list[Cell]:
    """Every combination, with the last axis changing fastest."""
    return [dict(zip(grid, choices, strict=True)) for choices in itertools.product(*grid.values())]


def cell_name(cell: Cell) -> str:
    endings = [axis.rpartition(".")[2] for axis in cell]
    names = endings if len(set(endings)) == len(endings) else list(cell)
    return " ".join(f"{name}={choice.label}" for name, choice in zip(names, cell.values(), strict=True))


def cell_settings(cell: Cell) -> Settings:
    return {key: text for choice in cell.values() for key, text in choice.settings.items()}


def cross(arms: dict[str, Arm], sizes: Any) -> dict[Sized, Arm]:
    """Size by size, so that those compared with each other are neighbours."""
    if not isinstance(sizes, Mapping) or not sizes or any(not str(name).strip() for name in sizes):
        raise InputError("sizes must give each size's name and its settings, such as `small: {model.width: 64}`.")
    crossed = {}
    for size, values in sizes.items():
        values = dict(values) if isinstance(values, Mapping) else values
        pairs = named_arms(values.pop("arms")) if isinstance(values, dict) and "arms" in values else {}
        for unknown in pairs.keys() - arms.keys():
            raise InputError(f"The size {size} names the arm {unknown}, which isn't one. {nearest(unknown, arms)}")
        shared = read_arm(values, f"The size {size}")
        for arm, own in arms.items():
            if both := sorted(own.settings.keys() & shared.settings.keys()):
                raise InputError(
                    f"The arm {arm} and the size {size} both set {both[0]}. Keep one, or set it for the pair, as in "
                    f"`{size}: {{arms: {{{arm}: {{{both[0]}: ...}}}}}}`."
                )
            pair = pairs.get(arm, Arm({}))
            settings = shared.settings | own.settings | pair.settings
            crossed[Sized(arm, str(size))] = Arm(settings, (*pair.grids, *own.grids, *shared.grids))
    if len(set(map(str, crossed))) < len(arms) * len(sizes):
        raise InputError("Two pairs of an arm and a size get the same name. Rename an arm or a size.")
    return crossed


def folder_name(arm: str) -> str:
    """Distinct for distinct names, even where the file system ignores case, and never that of one of our files."""
    slug = re.sub(r"[^a-z0-9_]+", "-", arm.lower()).strip("-")[:60]
    return slug if slug == arm else f"{slug or 'arm'}.{hashlib.sha256(ascii(arm).encode()).hexdigest()[:8]}"


def _dotted(values: Any, where: str) -> dict[str, Any]:
    """Takes `optimizer: {lr: 1}` as well as `optimizer.lr: 1`."""
    if is_null(values):
        return {}
    if not isinstance(values, Mapping):
        raise InputError(f"{where} must hold keys and values, such as `optimizer.lr: 0.01`, not {values!r}.")
    found: dict[str, Any] = {}
    for name, value in values.items():
        is_section = "." not in str(name) and isinstance(value, Mapping)
        pairs = [(f"{name}.{key}", item) for key, item in value.items()] if is_section else [(str(name), value)]
        for key, item in pairs:
            if key in _OWN_KEYS:
                raise InputError(f"{where} sets {key}, which differs for each run. Use the key `{_OWN_KEYS[key]}`.")
            if "=" in key:
                raise InputError(f"{where} has the key {key!r}. In a file, write `key: value`.")
            if key in found:
                raise InputError(f"{where} sets {key} twice. Keep one.")
            found[key] = item
    return found


def _as_text(value: Any, nested: bool = False) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{json.dumps(str(key))}: {_as_text(item, True)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(_as_text(item, True) for item in value) + "]"
    if is_null(value):
        return "null"
    if isinstance(value, Unquoted) and not (nested and re.search(r"[][{},:?#]", value)):
        return str(value)
    if isinstance(value, str | os.PathLike):
        return json.dumps(str(value), ensure_ascii=False)
    return str(value).lower() if isinstance(value, bool) else str(value)


def _unquoted(text: str) -> str:
    return json.loads(text) if text.startswith('"') else text
