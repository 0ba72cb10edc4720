"""A record -> its text, by `data.text_key`: the name of a field, or a template that joins several."""

import functools
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from bitnet_jax.data.prompts import CLOSING, MAX_PROMPT_BYTES, OPENING
from bitnet_jax.data.reading.decoding import explain_surrogate, with_lf
from bitnet_jax.data.reading.options import BadRecord, FileReading, Part, ReadOptions

REPEATED = object()
"""The value of a key that a record has twice."""

Records = Iterator[tuple[int, Any]]
"""Each record with its line or row."""

_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")
_MISSING = object()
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


def record_documents(records: Records, reading: FileReading) -> Iterator[Part]:
    options = reading.options
    template = template_of(options)
    for place, record in records:
        try:
            text = _render(record, template)
            text = text if options.keep_line_ends else with_lf(text)
            content = text.encode()
            if options.prompt_key:
                _check_prompt(text)
            if len(content) > options.max_record_bytes:
                raise BadRecord(reading.too_large)
        except BadRecord as problem:
            reading.reject(place, problem)
        except UnicodeEncodeError as error:
            reading.reject(place, explain_surrogate(error, reading))
        else:
            yield content, True


def explain_missing(key: str, found: Iterable[object]) -> str:
    names = [str(name) for name in found]
    shown = ", ".join(repr(name[:40]) for name in names[:_KEYS_SHOWN]) + (", ..." if len(names) > _KEYS_SHOWN else "")
    example = "\\n".join(f"{{{name}}}" for name in (names[:2] if len(names) > 1 else ("title", "body")))
    return (
        f"there is no field {key!r}. The fields are: {shown or 'none'}. "
        f'Set data.text_key (or data.prompt_key) to one of them, or to a template such as "{example[:80]}".'
    )


def _render(record: Any, template: Template) -> str:
    if isinstance(record, str) and template == parse_template("text"):
        return record
    if not isinstance(record, dict):
        raise BadRecord(f"the record is {_kind(record)}, not an object with fields. Check data.format.")
    text = template.literals[0]
    for index, key in enumerate(template.keys, 1):
        value = record[key] if key in record else _nested(record, key)
        if not isinstance(value, str):
            raise BadRecord(_explain_value(key, value, record))
        text += value + template.literals[index]
    return text


def _check_prompt(text: str) -> None:
    if text.count(OPENING) + text.count(CLOSING) > 2:
        raise BadRecord("the record holds U+FDD0 or U+FDD1, which aren't characters. Remove them.")
    if len(text.partition(CLOSING)[0].encode()) > MAX_PROMPT_BYTES:
        raise BadRecord(f"the prompt is longer than {MAX_PROMPT_BYTES:,} bytes. Shorten it.")


def _nested(value: Any, key: str) -> Any:
    """What a dotted key such as `turns.0.content` leads to."""
    for step in key.split("."):
        if isinstance(value, dict) and step in value:
            value = value[step]
        elif isinstance(value, list) and step.isdecimal() and int(step) < len(value):
            value = value[int(step)]
        else:
            return _MISSING
    return value


def _explain_value(key: str, value: object, record: dict[str, Any]) -> str:
    if value is _MISSING:
        return explain_missing(key, record)
    if value is REPEATED:
        return f"the field {key!r} is there twice. Keep one."
    inside = f", such as {key}.{next(iter(value))}" if isinstance(value, dict) and value else ""
    return f"the field {key!r} is {_kind(value)}, not text. Set data.text_key to a field that holds text{inside}."


def _kind(value: object) -> str:
    return (_KINDS | {dict: "an object", str: "a string"}).get(type(value), f"of type {type(value).__name__}")
