"""From a file or preset, its `extends` chain and overrides to a checked Config, and back to YAML."""

import dataclasses
import json
import logging
import os
import typing
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from bitnet_jax.config import scaling
from bitnet_jax.config.checks import check_config
from bitnet_jax.config.data import TokenizerConfig
from bitnet_jax.config.fields import brief, build, convert, is_null, nearest
from bitnet_jax.config.schema import FITTED_KEYS, INHERITED_KEYS, LENGTH_KEYS, RULES, SECTIONS, TUNING_KEYS, Config
from bitnet_jax.config.yaml_text import parse_yaml, read_yaml_file, split_override
from bitnet_jax.errors import InputError, check_format_version
from bitnet_jax.migrations import configs as migrations

log = logging.getLogger(__name__)

FORMAT_VERSION = 4

KEY_TYPES = {
    f"{section}.{name}": hint for section, cls in SECTIONS.items() for name, hint in typing.get_type_hints(cls).items()
}


class Assignment(typing.NamedTuple):
    key: str
    value: Any
    is_chosen: bool = True
    """By the user."""
    preset: str | None = None
    is_derived: bool = False


class _Dumper(yaml.SafeDumper):
    def represent_scalar(self, tag: str, value: str, style: str | None = None) -> yaml.ScalarNode:
        # Unquoted, a backslash would be read back as the start of an escape.
        return super().represent_scalar(tag, value, '"' if "\\" in value else style)


def load_config(source: str | os.PathLike[str], overrides: Iterable[str] = ()) -> Config:
    """Read a YAML file or a preset by name, then apply `key=value` overrides in order."""
    path = _locate(os.fspath(source), Path())
    return _assemble([Assignment("run.dir", f"runs/{path.stem}"), *_read_chain(path, ()), *_parse_overrides(overrides)])


def override(config: Config, overrides: Iterable[str]) -> Config:
    """A copy of `config` with `key=value` overrides applied."""
    return _assemble([*_assignments_of(config), *_parse_overrides(overrides)])


def parse_config(text: str, origin: str) -> Config:
    """Read back what `dump_config` wrote."""
    return _assemble(_assignments(_without_version(parse_yaml(text, origin), origin), origin))


def dump_config(config: Config) -> str:
    inherits = config.model.init_from or config.run.branch_from
    return _dump(given_settings(config) if inherits else flatten(config))


def dump_changes(config: Config, preset: str) -> str:
    """Only the keys that `preset` sets and what differs from the defaults, for a person to read."""
    defaults, chosen = flatten(Config()), {each.key for each in _read_chain(presets()[preset], ())}
    return _dump({key: value for key, value in flatten(config).items() if key in chosen or value != defaults[key]})


def _dump(settings: Mapping[str, Any]) -> str:
    content: dict[str, Any] = {"format_version": FORMAT_VERSION}
    for key, value in settings.items():
        section, name = key.split(".")
        content.setdefault(section, {})[name] = value
    return yaml.dump(content, Dumper=_Dumper, sort_keys=False, allow_unicode=False, width=1 << 20)


def checked(config: Config) -> Config:
    """Put a Config that was built in Python through the checks that a file gets."""
    if not isinstance(config, Config):
        raise InputError(f"Expected a Config, not {type(config).__name__}. Make one with bitnet_jax.load_config.")
    return _assemble(_assignments_of(config))


def flatten(config: Config) -> dict[str, Any]:
    """Every setting by its dotted key."""
    sections = {section: dataclasses.asdict(getattr(config, section)) for section in SECTIONS}
    return {f"{section}.{name}": value for section, values in sections.items() for name, value in values.items()}


def given_settings(config: Config) -> dict[str, Any]:
    """`flatten`, without what only a default or a preset chose, and a source or a parent may replace."""
    implied = _implied_pairs(Config(), ()) if config.implied is None else config.implied
    return {key: value for key, value in flatten(config).items() if (key, value) not in list(implied)}


def _implied_pairs(config: Config, chosen: Iterable[str]) -> frozenset[tuple[str, object]]:
    if config.run.branch_from:
        keys = {key for key in KEY_TYPES if key in INHERITED_KEYS or key.startswith("model.")} - {*chosen}
    else:
        replaceable = ("model.", "tokenizer.", *TUNING_KEYS, *FITTED_KEYS)
        keys = {key for key in KEY_TYPES if key.startswith(replaceable)} - {*chosen, "model.init_from"}
    return frozenset((key, value) for key, value in flatten(config).items() if key in keys)


def _assignments_of(config: Config) -> list[Assignment]:
    given, settings = given_settings(config), flatten(config)
    preset_of = {key: preset for key, value, preset in config.from_presets if settings[key] == value}
    derived = {key for key, value in config.derived if settings[key] == value}
    return [Assignment(key, value, key in given, preset_of.get(key), key in derived) for key, value in settings.items()]


def as_begun(config: Config, saved: Config) -> Config:
    """A run keeps the values that were chosen for it, whatever today's defaults and presets say."""
    now, then = flatten(config), flatten(saved)
    chosen = [*TUNING_KEYS * bool(config.model.init_from), *FITTED_KEYS] * (not config.run.branch_from)
    kept = given_settings(saved).keys() - given_settings(config).keys()
    # A longer run would get other rates and phases. A shape that differs is still refused.
    derived = [key for key, _ in config.derived if key.startswith(("optimizer.", "train.")) and key in INHERITED_KEYS]
    if "train.batch_size" in derived and now["train.batch_size"] != then["train.batch_size"] and then["train.steps"]:
        derived += [key for key, _ in config.derived if key == "train.steps"]  # It followed from today's batch.
    replaced = derived if config.run.branch_from else TUNING_KEYS * bool(config.model.init_from)
    overrides = [f"{key}={json.dumps(then[key])}" for key in derived if key not in replaced and now[key] != then[key]]
    overrides += [text for text in migrations.begun_with(config, saved) if _differs(text, now, then)]
    overrides += [f"{key}={json.dumps(then[key])}" for key in chosen if key in kept]
    if changes := dict.fromkeys(text for text in overrides if _differs(text, now, then)):
        log.info(f"Keeping what this began with: {' '.join(changes)}.")
    return override(config, overrides) if overrides else config


def _differs(override: str, now: dict[str, Any], then: dict[str, Any]) -> bool:
    return now[key := override.partition("=")[0]] != then[key]


def comparable_text(config: Config) -> str:
    """A text that stays the same when configs gain keys."""
    return migrations.without_later_defaults(dump_config(config), dump_config(Config()))


def presets(subfolder: str = "") -> dict[str, Path]:
    """The shipped configs by name, or the files in a `subfolder` of theirs, such as "ablations"."""
    package = Path(__file__).resolve().parents[1]
    folder = package / "presets" if (package / "presets").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted((folder / subfolder).glob("*.yaml"))}


def pop_format_version(content: dict[str, Any], newest: int, what: str) -> None:
    """Check and remove the key `format_version`, which a file written by hand may leave out."""
    check_format_version(convert(content.pop("format_version", newest), int, "format_version"), newest, what)


def _locate(source: str, base: Path) -> Path:
    path = base / Path(source).expanduser()
    if path.is_file():
        return path
    known = presets()
    if source in known:
        return known[source]
    if (path / "config.yaml").is_file():
        raise InputError(f"{path} is a folder. Pass its config: {path / 'config.yaml'}")
    raise InputError(f"{path} is neither a config file nor a preset. {nearest(Path(source).stem, known)}")


def _read_chain(path: Path, children: tuple[Path, ...]) -> Iterator[Assignment]:
    if path.resolve() in children:
        raise InputError(f"{path} extends itself, directly or through another file. Break the loop.")
    content = _without_version(read_yaml_file(path), str(path))
    parent = convert(content.pop("extends", None), str | None, f"{path}: extends")
    if parent is not None:
        yield from _read_chain(_locate(parent, path.parent), (*children, path.resolve()))
    own = _assignments(content, str(path))
    # `model.init_from` may replace a preset's values, unless the preset itself sets it.
    preset = path.stem if path.resolve() in presets().values() else None
    is_chosen = not preset or any(each.key == "model.init_from" for each in own)
    yield from (each._replace(is_chosen=is_chosen, preset=preset) for each in own)


def _without_version(content: Any, origin: str) -> dict[str, Any]:
    if is_null(content):
        return {}
    if not isinstance(content, dict):
        raise InputError(f"{origin} must hold sections such as `model:`, each with its keys indented below it.")
    version = str(content.get("format_version"))
    pop_format_version(content, FORMAT_VERSION, origin)
    return migrations.upgrade_config(content, version)


def _assignments(content: Mapping[str, Any], origin: str) -> list[Assignment]:
    found: dict[str, Any] = {}
    for name, value in content.items():
        if name not in SECTIONS:
            pairs = [(name, value)]
        elif isinstance(value, Mapping) or is_null(value):
            pairs = [(f"{name}.{key}", item) for key, item in ({} if is_null(value) else value).items()]
        else:
            raise InputError(f"{origin}: {name} is a section, so it must hold keys and values, not {brief(value)}.")
        for key, item in pairs:
            if key not in KEY_TYPES:
                raise InputError(f"Unknown config key {key} in {origin}. {_nearest_key(key)}")
            if key in found:
                raise InputError(f"{origin}: duplicate key {key}. Keep one.")
            found[key] = item
    return [Assignment(*item) for item in found.items()]


def _nearest_key(key: str) -> str:
    section, _, name = key.rpartition(".")
    elsewhere = [known for known in KEY_TYPES if known.endswith(f".{name}")]
    if elsewhere:
        return f"Did you mean {' or '.join(elsewhere)}?"
    if section in SECTIONS:
        return nearest(key, (known for known in KEY_TYPES if known.startswith(f"{section}.")))
    return nearest(key, KEY_TYPES) if section else nearest(key, [*SECTIONS, "extends"])


def _parse_overrides(overrides: Iterable[str]) -> list[Assignment]:
    overrides = [overrides] if isinstance(overrides, str) else overrides
    return [assignment for text in overrides for assignment in _parse_override(text)]


def _parse_override(override: str) -> list[Assignment]:
    key, value = split_override(override, lambda key: KEY_TYPES.get(key) in (str, str | None))
    return _assignments({key: value}, f"the override {brief(override)}")


def _assemble(assignments: Iterable[Assignment]) -> Config:
    last: dict[str, Assignment] = {}
    for each in assignments:
        last[each.key] = each
        if each.key in LENGTH_KEYS and not is_null(each.value):
            last |= {other: Assignment(other, None) for other in LENGTH_KEYS if other != each.key}
    if "model.weights" in last and last["model.weights"].value == "float":  # One override gives a preset's float twin.
        last = {key: each for key, each in last.items() if not (each.preset and RULES[key].ternary)}
    config = _build({key: each.value for key, each in last.items() if not _is_auto(each)})
    for key, rule in scaling.RULES.items():
        if key in last and _is_auto(last[key]):
            if config.model.init_from and last[key].is_chosen:
                raise InputError(f"{key}=auto is a rule for pretraining. With model.init_from, leave it out or set it.")
            last[key] = last[key]._replace(value=rule(config), is_derived=True)
            config = config.with_settings({key: last[key].value})
    settings = flatten(config := _build({key: each.value for key, each in last.items()}))
    implied = _implied_pairs(config, [key for key, each in last.items() if each.is_chosen])
    from_presets = tuple((key, settings[key], each.preset) for key, each in last.items() if each.preset)
    derived = tuple((key, settings[key]) for key, each in last.items() if each.is_derived)
    config = dataclasses.replace(config, implied=implied, from_presets=from_presets, derived=derived)
    # The tokenizer's settings are checked once the source of `model.init_from` has filled in the rest of them.
    awaits_source = config.model.init_from and config.implied
    check_config(dataclasses.replace(config, tokenizer=TokenizerConfig()) if awaits_source else config)
    return config


def _is_auto(each: Assignment) -> bool:
    return each.key in scaling.RULES and each.value == "auto"


def _build(settings: Mapping[str, Any]) -> Config:
    sections: dict[str, dict[str, Any]] = {}
    for key, value in settings.items():
        section, name = key.split(".")
        sections.setdefault(section, {})[name] = value
    return build(Config, sections)
