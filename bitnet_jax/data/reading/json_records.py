"""JSON records: one to a line, in an array, or one after another over several lines. A file is never loaded whole."""

import collections
import json
import re
from typing import Any, TextIO

from bitnet_jax.data.reading.conversations import ANSWER_KEYS, CONVERSATION_KEYS, QUESTION_KEYS
from bitnet_jax.data.reading.fields import Records, parse_template
from bitnet_jax.data.reading.options import REPEATED, FileReading

BLOCK_CHARACTERS = 1 << 18
_PADDING = " \t\r\n\ufeff\x1a"  # files that were joined have byte-order marks inside, and a DOS file ends in Ctrl-Z
_NOT_PADDING = re.compile(f"[^{_PADDING}]")
_LIST_OF_MESSAGES = re.compile(r'\[\s*\{\s*"(role|content|from|value)"')
_LONGEST_WORD = len("-Infinity") + len("\\uD83D")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        counts = collections.Counter(key for key, _ in pairs)
        fields |= {key: REPEATED for key, count in counts.items() if count > 1}
    return fields


_DECODER = json.JSONDecoder(object_pairs_hook=_object, strict=False)  # a raw tab in a string means a tab


def json_records(text: TextIO, start: str, kind: str, reading: FileReading) -> Records:
    """The layout is detected from `start`, the beginning of the text, since .json and .jsonl are often mixed up."""
    first = _first_line(start)
    if kind == "jsonl" and _is_conversation(first, reading):
        return _lines(text, reading)
    if first.startswith("["):
        return _array(_Scanner(text, reading))
    if first == "{" or (kind == "json" and first != start.strip(_PADDING) and first.endswith(("{", "[", ","))):
        return _sequence(_Scanner(text, reading))
    return _lines(text, reading)


def starts_with_record(start: str, reading: FileReading) -> bool:
    first, chat_keys = _first_line(start), CONVERSATION_KEYS if reading.renderer else ()
    try:
        record = _DECODER.decode(first) if first.startswith("{") else {}
    except (ValueError, RecursionError):
        return False
    is_chat = any(isinstance(record.get(key), list) for key in chat_keys) or "prompt" in record
    is_chat |= not (record.keys().isdisjoint(QUESTION_KEYS) or record.keys().isdisjoint(ANSWER_KEYS))
    return is_chat or set(parse_template(reading.options.text_key).keys) <= record.keys()


def _is_conversation(line: str, reading: FileReading) -> bool:
    """Whether a line is one record, a bare list of messages, and not an array of records."""
    if not (
        (reading.renderer or reading.options.form != "text")
        and reading.options.text_key == "text"
        and _LIST_OF_MESSAGES.match(line)
    ):
        return False
    try:
        first, _ = _DECODER.raw_decode(line, line.index("{"))
    except (ValueError, RecursionError):
        return False
    return "text" not in first and not reading.options.prompt_key


def _first_line(start: str) -> str:
    return re.split("[\r\n]", start.lstrip(_PADDING), maxsplit=1)[0].rstrip()


def _explain(error: Exception) -> str:
    reason = error.msg.removesuffix(" at") if isinstance(error, json.JSONDecodeError) else "too long or too deep"
    return f"not valid JSON ({reason}). Repair it, or download the file again if it is cut off."


def _lines(text: TextIO, reading: FileReading) -> Records:
    limit, number = reading.options.max_record_bytes, 0
    while line := text.readline(reading.options.line_limit):
        number += 1
        if len(line) > limit and not line.endswith(("\n", "\r")):
            reading.reject(number, reading.too_large)
            while line and not line.endswith(("\n", "\r")):
                line = text.readline(BLOCK_CHARACTERS)
        elif line := line.strip(_PADDING):
            try:
                record = _DECODER.decode(line)
            except (ValueError, RecursionError) as error:
                reading.reject(number, _explain(error))
            else:
                yield number, record


class _Scanner:
    """Takes JSON values from a window onto the text. It can't recover from a syntax error, so those are fatal."""

    def __init__(self, text: TextIO, reading: FileReading) -> None:
        self.reading = reading
        self.line = 1
        self._text = text
        self._window, self._position = "", 0

    def peek(self) -> str:
        """The next character that isn't padding, or nothing at the end."""
        while not (match := _NOT_PADDING.search(self._window, self._position)):
            self._advance(len(self._window))
            if not self._widen():
                return ""
        self._advance(match.start())
        return match[0]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self._position += found
        return found

    def value(self) -> tuple[int, Any]:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._window, self._position)
            except json.JSONDecodeError as error:
                may_go_on = error.msg.startswith("Unterminated") or error.pos + _LONGEST_WORD >= len(self._window)
                if not (may_go_on and self._widen()):
                    line = self.line + self._window.count("\n", self._position, error.pos)
                    raise self.reading.error(line, _explain(error)) from None
            except (ValueError, RecursionError) as error:
                raise self.reading.error(self.line, _explain(error)) from None
            else:
                is_open_number = isinstance(value, int | float) and end + _LONGEST_WORD >= len(self._window)
                if not (is_open_number and self._widen()):
                    line = self.line
                    self._advance(end)
                    return line, value

    def _advance(self, position: int) -> None:
        self.line += self._window.count("\n", self._position, position)
        self._position = position

    def _widen(self) -> bool:
        unread = len(self._window) - self._position
        if unread > self.reading.options.max_record_bytes:
            raise self.reading.error(self.line, self.reading.too_large)
        more = self._text.read(max(BLOCK_CHARACTERS, unread))  # doubling keeps the time for a long record linear
        if more:
            self._window, self._position = self._window[self._position :] + more, 0
        return bool(more)


def _array(scanner: _Scanner) -> Records:
    scanner.take("[")
    while not scanner.take("]"):
        yield scanner.value()
        if not scanner.take(",") and scanner.peek() != "]":
            problem = "a comma is missing. Add it." if scanner.peek() else "the array is cut off. Download it again."
            raise scanner.reading.error(scanner.line, problem)
    if scanner.peek():
        problem = "there is more after the JSON array. A file holds one array, or one object on each line."
        raise scanner.reading.error(scanner.line, problem)


def _sequence(scanner: _Scanner) -> Records:
    while scanner.peek():
        yield scanner.value()
