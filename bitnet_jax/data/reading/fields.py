"""A record -> its text, by `data.text_key`: the name of a field, or a template that joins several."""

import functools
import itertools
import re
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from bitnet_jax.data.prompts import CLOSING, MAX_PROMPT_BYTES, OPENING
from bitnet_jax.data.reading.decoding import explain_surrogate, with_lf
from bitnet_jax.data.reading.options import BadRecord, FileReading, MissingFieldError, Part, ReadOptions

REPEATED = object()
"""The value of a key that a record has twice."""

Records = Iterator[tuple[int, Any]]
"""Each record with its line or row."""

_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")
_MISSING = object()
_KINDS = {type(None): "null", bool: "true or false", int: "a number", float: "a number", list: "a list"}
_KEYS_SHOWN = 20
_RECORDS_SEARCHED = 100
# What instruction sets call their fields. The parts of a prompt are in the order in which they are read.
_PROMPT_NAMES = ("system", "system_prompt", "instruction", "context", "input", "inputs", "prompt", "question", "query")
_ANSWER_NAMES = ("output", "response", "answer", "completion", "target", "targets", "solution", "chosen")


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


def requiring_fields(records: Records, reading: FileReading) -> Records:
    """Tell a file that is about something else from one that has a bad record."""
    template, first = template_of(reading.options), list(itertools.islice(records, _RECORDS_SEARCHED))
    missing = [_missing_key(record, template) for _, record in first]
    if first and all(missing):
        place, record = first[0]
        raise reading.error(
            place, explain_missing(str(missing[0]), record if isinstance(record, dict) else ()), MissingFieldError
        )
    return itertools.chain(first, records)


def _missing_key(record: Any, template: Template) -> str | None:
    if isinstance(record, str):
        return None
    fields = record if isinstance(record, dict) else {}
    return next((key for key in template.keys if key not in fields and _nested(fields, key) is _MISSING), None)


def explain_missing(key: str, found: Collection[str]) -> str:
    """`found` is the names of the columns, or a record."""
    names = list(found)
    shown = ", ".join(repr(name[:40]) for name in names[:_KEYS_SHOWN]) + (", ..." if len(names) > _KEYS_SHOWN else "")
    textual = [name for name in names if name and (not isinstance(found, dict) or isinstance(found[name], str))]
    return f"there is no field {key!r}. The fields are: {shown or 'none'}. {_suggest_keys(textual)}"


def _suggest_keys(names: list[str]) -> str:
    """An example is often copied as it stands, so it never leaves out a field that may hold the answer."""
    spelled = {name.casefold(): name for name in names}
    prompt = "".join(f"{{{spelled[name]}}}\\n" for name in _PROMPT_NAMES if name in spelled)
    answers = [spelled[name] for name in _ANSWER_NAMES if name in spelled]
    if prompt and answers:
        return f'Set data.text_key={answers[0]} data.prompt_key="{prompt}" to train on the answers.'
    everything = "\\n".join(f"{{{name}}}" for name in names)
    is_usable = len(names) > 1 and len(everything) <= 80 and not any(" " in name for name in names)
    example = everything if is_usable else "{FIELD}\\n{FIELD}"
    return f'Set data.text_key (or data.prompt_key) to one of them, or to a template such as "{example}".'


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
