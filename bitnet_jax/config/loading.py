"""From a file or preset, its `extends` chain and overrides to a checked Config, and back to YAML."""

import dataclasses
import os
import typing
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from bitnet_jax.config.branches import LEARNING_KEYS
from bitnet_jax.config.checks import check_config
from bitnet_jax.config.data import TokenizerConfig
from bitnet_jax.config.fields import brief, build, convert, is_null, nearest
from bitnet_jax.config.limits import check_limits
from bitnet_jax.config.revisions import FIRST_PRESETS
from bitnet_jax.config.schema import QUANTIZATION_SETTINGS, Config
from bitnet_jax.config.tuning import FITTED_KEYS, TUNING_KEYS
from bitnet_jax.config.yaml_text import parse_yaml, read_yaml_file, split_override
from bitnet_jax.errors import InputError, check_format_version

FORMAT_VERSION = 4

_SECTIONS: dict[str, Any] = {
    name: cls for name, cls in typing.get_type_hints(Config).items() if dataclasses.is_dataclass(cls)
}
_KEY_TYPES = {
    f"{section}.{name}": hint for section, cls in _SECTIONS.items() for name, hint in typing.get_type_hints(cls).items()
}
_EXCLUSIVE_KEYS = {"train.steps": "train.epochs", "train.epochs": "train.steps"}
_DATA_OF_VERSION = {
    "1": {"long_records": "drop", "packing": "legacy", "holdout": "legacy"},
    "2": {"long_records": "drop", "packing": "legacy"},
    "3": {"long_records": "drop"},
}
_ONLY_FOR_TERNARY = {"train.convert", *(f"model.{name}" for name in QUANTIZATION_SETTINGS)}

Assignment = tuple[str, Any]


class _Implied(typing.NamedTuple):
    """A value that the user didn't choose."""

    value: Any


class _Earlier(typing.NamedTuple):
    """Follows a preset's value, and gives the one that release 0.1.0 had."""

    text: str


class _Dumper(yaml.SafeDumper):
    def represent_scalar(self, tag: str, value: str, style: str | None = None) -> yaml.ScalarNode:
        # Unquoted, a backslash would be read back as the start of an escape.
        return super().represent_scalar(tag, value, '"' if "\\" in value else style)


def load_config(source: str | os.PathLike[str], overrides: Iterable[str] = ()) -> Config:
    """Read a YAML file or a preset by name, then apply `key=value` overrides in order."""
    path = _locate(os.fspath(source), Path())
    return _assemble([("run.dir", f"runs/{path.stem}"), *_read_chain(path, ()), *_parse_overrides(overrides)])


def override(config: Config, overrides: Iterable[str]) -> Config:
    """A copy of `config` with `key=value` overrides applied."""
    return _assemble([*_assignments_of(config), *_parse_overrides(overrides)])


def parse_config(text: str, origin: str) -> Config:
    """Read back what `dump_config` wrote."""
    return _assemble(_assignments(_without_version(parse_yaml(text, origin), origin), origin))


def dump_config(config: Config) -> str:
    content: dict[str, Any] = {"format_version": FORMAT_VERSION}
    inherits = config.model.init_from or config.run.branch_from
    for key, value in (given_settings(config) if inherits else flatten(config)).items():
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
    sections = {section: dataclasses.asdict(getattr(config, section)) for section in _SECTIONS}
    return {f"{section}.{name}": value for section, values in sections.items() for name, value in values.items()}


def given_settings(config: Config) -> dict[str, Any]:
    """`flatten`, without what only a default or a preset chose, and a source or a parent may replace."""
    implied = _implied_pairs(Config(), ()) if config.implied is None else config.implied
    return {key: value for key, value in flatten(config).items() if (key, value) not in list(implied)}


def _implied_pairs(config: Config, chosen: Iterable[str]) -> frozenset[tuple[str, object]]:
    if config.run.branch_from:
        keys = {key for key in _KEY_TYPES if key.startswith(LEARNING_KEYS)} - {*chosen}
    else:
        replaceable = ("model.", "tokenizer.", *TUNING_KEYS, *FITTED_KEYS)
        keys = {key for key in _KEY_TYPES if key.startswith(replaceable)} - {*chosen, "model.init_from"}
    return frozenset((key, value) for key, value in flatten(config).items() if key in keys)


def _assignments_of(config: Config) -> list[Assignment]:
    given, settings = given_settings(config), flatten(config)
    earlier = [(key, _Earlier(text)) for key, value, text in config.revised if settings[key] == value]
    return [*((key, value if key in given else _Implied(value)) for key, value in settings.items()), *earlier]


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
    is_preset = path.resolve() in presets().values()
    is_implied = is_preset and "model.init_from" not in dict(own)
    yield from ((key, _Implied(value) if is_implied else value) for key, value in own)
    if is_preset:
        yield from ((key, _Earlier(text)) for key, text in FIRST_PRESETS.get(path.stem, {}).items())


def _without_version(content: Any, origin: str) -> dict[str, Any]:
    if is_null(content):
        return {}
    if not isinstance(content, dict):
        raise InputError(f"{origin} must hold sections such as `model:`, each with its keys indented below it.")
    version = str(content.get("format_version"))
    pop_format_version(content, FORMAT_VERSION, origin)
    # A run writes every key, so one that it lacks came later. A file written by hand gets today's default.
    if isinstance(data := content.get("data"), dict) and "max_record_bytes" in data:
        content["data"] = _DATA_OF_VERSION.get(version, {}) | data
    return content


def _assignments(content: Mapping[str, Any], origin: str) -> list[Assignment]:
    found: dict[str, Any] = {}
    for name, value in content.items():
        if name not in _SECTIONS:
            pairs = [(name, value)]
        elif isinstance(value, Mapping) or is_null(value):
            pairs = [(f"{name}.{key}", item) for key, item in ({} if is_null(value) else value).items()]
        else:
            raise InputError(f"{origin}: {name} is a section, so it must hold keys and values, not {brief(value)}.")
        for key, item in pairs:
            if key not in _KEY_TYPES:
                raise InputError(f"Unknown config key {key} in {origin}. {_nearest_key(key)}")
            if key in found:
                raise InputError(f"{origin}: duplicate key {key}. Keep one.")
            found[key] = item
    return list(found.items())


def _nearest_key(key: str) -> str:
    section, _, name = key.rpartition(".")
    elsewhere = [known for known in _KEY_TYPES if known.endswith(f".{name}")]
    if elsewhere:
        return f"Did you mean {' or '.join(elsewhere)}?"
    if section in _SECTIONS:
        return nearest(key, (known for known in _KEY_TYPES if known.startswith(f"{section}.")))
    return nearest(key, _KEY_TYPES) if section else nearest(key, [*_SECTIONS, "extends"])


def _parse_overrides(overrides: Iterable[str]) -> list[Assignment]:
    overrides = [overrides] if isinstance(overrides, str) else overrides
    return [assignment for text in overrides for assignment in _parse_override(text)]


def _parse_override(override: str) -> list[Assignment]:
    key, value = split_override(override, lambda key: _KEY_TYPES.get(key) in (str, str | None))
    return _assignments({key: value}, f"the override {brief(override)}")


def _assemble(assignments: Iterable[Assignment]) -> Config:
    values: dict[str, Any] = {}
    is_chosen: dict[str, bool] = {}
    earlier: dict[str, str] = {}
    for key, value in assignments:
        if isinstance(value, _Earlier):
            earlier[key] = value.text
            continue
        earlier.pop(key, None)
        is_chosen[key] = not isinstance(value, _Implied)
        values[key] = value = value if is_chosen[key] else value.value
        if key in _EXCLUSIVE_KEYS and not is_null(value):
            values[_EXCLUSIVE_KEYS[key]] = None
    if values.get("model.weights") == "float":  # One override still gives a preset's float twin.
        for key in _ONLY_FOR_TERNARY & earlier.keys():
            del values[key], is_chosen[key], earlier[key]
    sections: dict[str, dict[str, Any]] = {}
    for key, value in values.items():
        section, name = key.split(".")
        sections.setdefault(section, {})[name] = value
    config = build(Config, sections)
    implied = _implied_pairs(config, filter(is_chosen.get, is_chosen))
    revised = tuple((key, flatten(config)[key], text) for key, text in earlier.items())
    config = dataclasses.replace(config, implied=implied, revised=revised)
    check_limits(flatten(config))
    # The tokenizer's settings are checked once the source of `model.init_from` has filled in the rest of them.
    awaits_source = config.model.init_from and config.implied
    check_config(dataclasses.replace(config, tokenizer=TokenizerConfig()) if awaits_source else config)
    return config
