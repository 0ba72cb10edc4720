"""A record's fields, by `data.text_key`: the name of a field, or a template that joins several."""

import functools
import re
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from bitnet_jax.config import DataConfig, SourceConfig
from bitnet_jax.data.prompts import CLOSING, OPENING
from bitnet_jax.data.reading.conversations import ANSWER_KEYS, CONVERSATION_KEYS
from bitnet_jax.data.reading.options import REPEATED, BadRecord, ReadOptions
from bitnet_jax.data.rendering.renderer import Renderer

Records = Iterator[tuple[int, Any]]
"""Each record with its line or row."""

_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")
MISSING = object()
_KINDS = {type(None): "null", bool: "true or false", int: "a number", float: "a number", list: "a list"}
_KEYS_SHOWN = 20


class Template(NamedTuple):
    keys: tuple[str, ...]
    literals: tuple[str, ...]
    """The text before each key, and after the last."""


@functools.cache
def parse_template(text_key: str) -> Template:
    keys, literals, position = [], [""], 0
    for match in _PLACEHOLDER.finditer(text_key):
        literals[-1] += text_key[position : match.start()]
        position = match.end()
        if match[1] is None:
            literals[-1] += match[0][0]
        else:
            keys.append(match[1])
            literals.append("")
    literals[-1] += text_key[position:]
    return Template(tuple(keys), tuple(literals)) if keys else Template((text_key,), ("", ""))


def template_of(options: ReadOptions) -> Template:
    """The text's template, after the prompt's if there is one."""
    text = parse_template(options.text_key)
    if not options.prompt_key:
        return text
    keys, (first, *between, last) = parse_template(options.prompt_key)
    return Template(
        keys + text.keys, (OPENING + first, *between, last + CLOSING + text.literals[0], *text.literals[1:])
    )


def spelled_tokens(options: ReadOptions | DataConfig | SourceConfig, renderer: Renderer | None) -> list[str]:
    """The special tokens in the literal parts of `text_key` and `prompt_key`."""
    literals = [text for key in (options.text_key, options.prompt_key) if key for text in parse_template(key).literals]
    return [token for text in literals for token in renderer.special.pattern.findall(text)] if renderer else []


def explain_missing(key: str, found: Collection[str]) -> str:
    """`found` is the names of the columns, or a record."""
    names = list(found)
    shown = ", ".join(repr(name[:40]) for name in names[:_KEYS_SHOWN]) + (", ..." if len(names) > _KEYS_SHOWN else "")
    textual = [name for name in names if name and (not isinstance(found, dict) or isinstance(found[name], str))]
    if {"chosen", "rejected"} <= {*names}:
        shown += ". To learn from such pairs, set train.objective=dpo"
    advice = _suggest_keys(textual)
    if not {*CONVERSATION_KEYS, *ANSWER_KEYS}.isdisjoint(names):
        advice = (
            "Messages, or a question with its answer, are read with data.packing=whole and no other text_key. Name any "
            'other question as in data.prompt_key="{FIELD}\\n", and its answer in data.text_key.'
        )
    return f"there is no field {key!r}. The fields are: {shown or 'none'}. {advice}"


def _suggest_keys(names: list[str]) -> str:
    """An example is often copied as it stands, so it never leaves out a field that may hold the answer."""
    everything = "\\n".join(f"{{{name}}}" for name in names)
    is_usable = len(names) > 1 and len(everything) <= 80 and not any(" " in name for name in names)
    example = everything if is_usable else "{FIELD}\\n{FIELD}"
    return f'Set data.text_key (or data.prompt_key) to one of them, or to a template such as "{example}".'


def field_values(record: Any, template: Template) -> list[str]:
    if isinstance(record, str) and template == parse_template("text"):
        return [record]
    if not isinstance(record, dict):
        raise BadRecord(f"the record is {_kind(record)}, not an object with fields. Check data.format.")
    values = [look_up(record, key) for key in template.keys]
    for key, value in zip(template.keys, values, strict=True):
        if not isinstance(value, str):
            raise BadRecord(_explain_value(key, value, record))
    return values


def look_up(value: Any, key: str) -> Any:
    """A record's field, or what a dotted key such as `turns.0.content` leads to."""
    if key in value:
        return value[key]
    for step in key.split("."):
        if isinstance(value, dict) and step in value:
            value = value[step]
        elif isinstance(value, list) and step.isdecimal() and int(step) < len(value):
            value = value[int(step)]
        else:
            return MISSING
    return value


def _explain_value(key: str, value: object, record: dict[str, Any]) -> str:
    if value is MISSING:
        return explain_missing(key, record)
    if value is REPEATED:
        return f"the field {key!r} is there twice. Keep one."
    if isinstance(value, list) and value and isinstance(value[0], dict) and value[0].keys() & {"role", "from"}:
        return (
            f"the field {key!r} holds messages. Name it alone in data.text_key, or name a prompt's messages in "
            "data.prompt_key and the answer's in data.text_key, with no text around either."
        )
    inside = f", such as {key}.{next(iter(value))}" if isinstance(value, dict) and value else ""
    return f"the field {key!r} is {_kind(value)}, not text. Set data.text_key to a field that holds text{inside}."


def _kind(value: object) -> str:
    return (_KINDS | {dict: "an object", str: "a string"}).get(type(value), f"of type {type(value).__name__}")
