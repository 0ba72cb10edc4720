"""From `arms` or `grid` to named lists of `key=value` overrides."""

import hashlib
import itertools
import json
import os
import re
from collections.abc import Mapping
from typing import Any

from bitnet_jax.config.fields import Unquoted, is_null
from bitnet_jax.config.studies import Settings
from bitnet_jax.errors import InputError

MAX_GRID_ARMS = 1000

_OWN_KEYS = {"run.dir": "dir", "run.seed": "seeds"}


def read_settings(values: Any, where: str) -> Settings:
    return {key: _as_text(value) for key, value in _dotted(values, where).items()}


def named_arms(arms: Any) -> dict[str, Settings]:
    if not isinstance(arms, Mapping) or not arms:
        raise InputError("arms must give each arm's name and its settings, such as `float: {model.weights: float}`.")
    if any(not str(name).strip() for name in arms):
        raise InputError("One of the arms has an empty name. Name it.")
    return {str(name): read_settings(settings, f"The arm {name}") for name, settings in arms.items()}


def grid_arms(grid: Any) -> dict[str, Settings]:
    """Every combination, with the last key changing fastest."""
    axes: dict[str, list[str]] = {}
    count = 1
    for key, values in _dotted(grid, "grid").items():
        if not isinstance(values, list | tuple) or not values:
            raise InputError(f"grid: {key} must list its values, as in [a, b]. A single value goes in settings.")
        axes[key] = [_as_text(value) for value in values]
        if len(set(axes[key])) < len(values):
            raise InputError(f"grid: {key} lists a value twice. Keep one.")
        count *= len(values)
    if not axes:
        raise InputError("grid is empty. Give it keys and their values, such as `optimizer.lr: [0.003, 0.01]`.")
    if count > MAX_GRID_ARMS:
        raise InputError(f"The grid has {count:,} combinations, and the most is {MAX_GRID_ARMS:,}. Split it up.")
    endings = [key.partition(".")[2] for key in axes]
    labels = endings if len(set(endings)) == len(endings) else list(axes)
    arms = {}
    for combination in itertools.product(*axes.values()):
        name = " ".join(f"{label}={_unquoted(value)}" for label, value in zip(labels, combination, strict=True))
        arms[name] = dict(zip(axes, combination, strict=True))
    return arms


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
