"""Typed settings: declaring one, and converting a YAML or Python value to its type."""

import dataclasses
import difflib
import functools
import json
import math
import operator
import os
import reprlib
import types
import typing
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NewType, TypeVar

from bitnet_jax.errors import InputError

T = TypeVar("T")
JsonObject = NewType("JsonObject", str)
"""Keys and values of the user's choice. They are held as JSON text, so that a config stays hashable."""

NULL_WORDS = ("", "~", "null", "Null", "NULL")
_BOOLEAN_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_BOUNDS = {"at_least": operator.ge, "above": operator.gt, "at_most": operator.le, "below": operator.lt}
_TYPE_NAMES = {bool: "true or false", int: "a whole number", float: "a finite number", str: "text"}
_type_hints: Any = functools.cache(typing.get_type_hints)
_BRIEF = reprlib.Repr()
_BRIEF.maxlevel, _BRIEF.maxstring, _BRIEF.maxother = 2, 200, 200


class Unquoted(str):
    """A YAML scalar as it was typed. The setting's type decides what it means, so `3e-4` and `off` aren't misread."""


@dataclasses.dataclass(frozen=True)
class Rules:
    """What a field says of itself. The defaults suit a new key that changes the model."""

    change: Literal["never", "branch", "start", "resume", "free", "launch"] | None = None
    """Who may change it. A resume keeps the first three, and a branch inherits the first two, but may change "branch".
    "resume" changes a run's result, "free" doesn't, and "launch" isn't even reported. None follows its section."""
    inherit: Literal["default", "fixed", "fixed_for_lora", "adds_weights", "no"] = "default"
    """Whether `model.init_from` gives its value, and whether the user may then set another."""
    export: Literal["refused", "stored", "ignored"] = "refused"
    """An export is refused unless it has its default, or stores it, or is right without it."""
    ternary: bool = False
    """Only a quantized model has a use for it."""
    escapes: bool = False
    """An unquoted \\n or \\t is read as such."""


def setting(default: T, **options: Any) -> T:
    """A field with bounds (`at_least`, `above`, `at_most`, `below`), and any of `Rules`."""
    bounds = {name: options.pop(name) for name in _BOUNDS if name in options}
    return dataclasses.field(default=default, metadata={"bounds": bounds, "rules": Rules(**options)})


def rules_of(cls: Any) -> dict[str, Rules]:
    return {field.name: field.metadata.get("rules", Rules()) for field in dataclasses.fields(cls)}


def nearest(word: str, choices: Iterable[str]) -> str:
    """A sentence that suggests the closest choice, or lists them all."""
    choices = list(choices)
    close = difflib.get_close_matches(word, choices, n=1)
    return f"Did you mean {close[0]}?" if close else f"The choices are: {', '.join(choices)}."


def brief(value: object) -> str:
    """`repr`, cut to what fits in a message however long or deep the value is."""
    return _BRIEF.repr(value)


def unescape(text: str) -> str:
    """A line end or a tab is hard to type in a shell, so \\n and \\t stand for them."""
    return text.replace("\\n", "\n").replace("\\t", "\t")


def is_null(value: object) -> bool:
    return value is None or (isinstance(value, Unquoted) and value in NULL_WORDS)


def build(cls: type[T], values: Mapping[str, Any], prefix: str = "") -> T:
    """Make the dataclass `cls` from `values`, checking every name, type and range."""
    hints = _type_hints(cls)
    fields = {field.name: field for field in dataclasses.fields(typing.cast(Any, cls))}
    converted = {}
    for name, value in values.items():
        key = f"{prefix}{name}"
        if name not in fields:
            raise InputError(f"Unknown config key {key}. {nearest(key, (prefix + known for known in fields))}")
        metadata = fields[name].metadata
        if metadata.get("rules", Rules()).escapes and isinstance(value, Unquoted):
            value = Unquoted(unescape(value))
        converted[name] = result = convert(value, hints[name], key)
        for bound, limit in metadata.get("bounds", {}).items():
            if result is not None and not _BOUNDS[bound](result, limit):
                raise InputError(f"{key} must be {bound.replace('_', ' ')} {limit:,}, not {result:.10g}.")
    for name, field in fields.items():
        if name not in converted and field.default is field.default_factory is dataclasses.MISSING:
            raise InputError(f"{prefix}{name} is missing. Add it.")
    return cls(**converted)


def convert(value: Any, hint: Any, key: str) -> Any:
    """`value` as the type `hint`. In a union of a scalar and a dataclass, a mapping selects the dataclass."""
    origin, options = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        if type(None) in options and is_null(value):
            return None
        options = tuple(option for option in options if option is not type(None))
        fitting = [option for option in options if dataclasses.is_dataclass(option) == isinstance(value, Mapping)]
        return convert(value, (fitting or options)[0], key)
    if hint is JsonObject:
        return json.dumps(json_object(value, key), sort_keys=True)
    if origin is tuple:
        items = value if isinstance(value, list | tuple) else [] if is_null(value) else [value]
        return tuple(convert(item, options[0], f"{key}[{index}]") for index, item in enumerate(items))
    if origin is Literal:
        if value not in options:
            raise InputError(f"{key} must be one of {', '.join(options)}, not {brief(value)}.")
        return str(value)
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        if not isinstance(value, Mapping):
            raise InputError(f"{key} must hold keys and values, not {brief(value)}.")
        return build(hint, value, f"{key}.")
    result = None if is_null(value) else _scalar(value, hint)
    if result is None:
        advice = " Put it in quotes." if hint is str and isinstance(value, list | Mapping) else ""
        raise InputError(
            f"{key} must be {_TYPE_NAMES[hint]}, not {'empty' if is_null(value) else brief(value)}.{advice}"
        )
    return result


def json_object(value: Any, key: str) -> dict[str, Any]:
    """From a mapping, or from JSON text."""

    def typed(item: Any) -> Any:
        if isinstance(item, Mapping):
            return {str(name): typed(each) for name, each in item.items()}
        if isinstance(item, Unquoted):
            number = int(item) if item.removeprefix("-").isdecimal() else _scalar(item, float)
            words = {"true": True, "false": False, **dict.fromkeys(NULL_WORDS)}
            return words.get(item.lower(), str(item) if number is None else number)
        return [*map(typed, item)] if isinstance(item, list | tuple) else item

    try:
        return dict(json.loads(value if isinstance(value, str) else json.dumps(typed(value))).items())
    except (ValueError, TypeError, AttributeError, RecursionError):
        example = '{"enable_thinking": false}'
        raise InputError(f"{key} must hold keys and values, as in '{example}', not {brief(value)}.") from None


def _scalar(value: Any, kind: type) -> Any:
    """`value` as `kind`, or None if it isn't one."""
    if kind is str:
        return str(value) if isinstance(value, str | os.PathLike) else None
    if isinstance(value, list | tuple | Mapping):
        return None
    if kind is bool:
        return value if isinstance(value, bool) else _BOOLEAN_WORDS.get(str(value).lower())
    if isinstance(value, bool):
        return None
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    if not math.isfinite(number):
        return None
    if kind is float:
        return number
    if not number.is_integer():
        return None
    return int(value) if str(value).isdigit() else int(number)
