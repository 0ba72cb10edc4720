"""A record -> its document: plain text, a prompt with its response, or a conversation."""

import itertools
import re
from collections.abc import Iterator
from typing import Any

from bitnet_jax.config import DataConfig
from bitnet_jax.data.framed import Form, FramedRecord, plain_texts
from bitnet_jax.data.prompts import CLOSING, MAX_PROMPT_BYTES, OPENING
from bitnet_jax.data.reading.decoding import explain_surrogate, with_lf
from bitnet_jax.data.reading.fields import (
    MISSING,
    REPEATED,
    Records,
    Template,
    explain_missing,
    field_values,
    look_up,
    parse_template,
    spelled_tokens,
    template_of,
)
from bitnet_jax.data.reading.options import BadRecord, FileReading, MissingFieldError, Part
from bitnet_jax.data.reading.preferences import PreferenceDocuments
from bitnet_jax.data.rendering.messages import CONVERSATION_KEYS, read_conversation
from bitnet_jax.data.rendering.pieces import Kind, Piece
from bitnet_jax.data.rendering.renderer import Renderer
from bitnet_jax.errors import InputError

_RECORDS_SEARCHED = 100
_QUESTION_KEYS = ("prompt", "question", "instruction")
_WRITTEN_LIST = re.compile(r"\s*\[\s*\{")


def record_documents(records: Records, reading: FileReading) -> Iterator[Part]:
    documents = _Documents(reading) if reading.options.form == "text" else PreferenceDocuments(reading)
    for number, (place, record) in enumerate(records):
        try:
            content = documents.of(record)
            if len(content) > reading.options.max_record_bytes:
                raise BadRecord(reading.too_large)
        except (BadRecord, InputError) as problem:
            reading.reject(place, problem)
        except UnicodeEncodeError as error:
            reading.reject(place, explain_surrogate(error, reading))
        else:
            if number < _RECORDS_SEARCHED:
                _warn_of_a_written_template(content, reading)
            yield content, True


def _warn_of_a_written_template(content: bytes, reading: FileReading) -> None:
    renderer = reading.renderer
    end = renderer and renderer.conventions.chat_template and renderer.template.turn_end
    if end and any(end in text for text in plain_texts(content)):
        reading.warn(
            f"a record spells the chat template's {end}, which stays text there and doesn't become that token. If the "
            "template has been applied to the records already, give them as messages instead."
        )


def requiring_fields(records: Records, reading: FileReading) -> Records:
    """Tell a file that is about something else from one that has a bad record."""
    documents, first = _Documents(reading), list(itertools.islice(records, _RECORDS_SEARCHED))
    missing = [documents.missing_key(record) for _, record in first]
    if first and all(missing):
        place, record = first[0]
        raise reading.error(
            place, explain_missing(str(missing[0]), record if isinstance(record, dict) else ()), MissingFieldError
        )
    return itertools.chain(first, records)


class _Documents:
    """Those of one file."""

    def __init__(self, reading: FileReading) -> None:
        self._reading, self._options, self._renderer = reading, reading.options, reading.renderer
        self._template, text = template_of(self._options), parse_template(self._options.text_key)
        self._lone_key = text.keys[0] if self._template.literals == ("", "") else None
        both = map(parse_template, filter(None, (self._options.prompt_key, self._options.text_key)))
        self._pair_keys = [each.keys[0] for each in both if each.literals == ("", "")]
        is_whole = self._renderer is not None and self._options.packing == "whole"
        self._is_framed = is_whole and bool(self._options.prompt_key or spelled_tokens(self._options, self._renderer))

    def of(self, record: Any) -> bytes:
        if self._renderer and (turns := self._turns(record)) is not None:
            return self._conversation(self._renderer, turns, record).to_bytes()
        if self._renderer and self._is_framed:
            return self._framed(self._renderer, record).to_bytes()
        literals, values = self._template.literals, field_values(record, self._template)
        text = self._with_line_ends(literals[0] + "".join(map(str.__add__, values, literals[1:])))
        content = text.encode()
        if self._options.prompt_key:
            _check_prompt(text)
        return content

    def missing_key(self, record: Any) -> str | None:
        if isinstance(record, str) or (self._renderer and self._turns(record) is not None):
            return None
        fields = record if isinstance(record, dict) else {}
        return next((key for key in self._template.keys if look_up(fields, key) is MISSING), None)

    def _turns(self, record: Any) -> Any:
        """The record's conversation: in the field that `text_key` names, or in a usual one if it has no text."""
        if not isinstance(record, dict):
            return record if _is_list_of_objects(record) else None
        if self._lone_key and _is_list_of_objects(named := look_up(record, self._lone_key)):
            return named
        if len(self._pair_keys) == 2:  # A prompt's messages and a completion's, as TRL has them.
            prompt, completion = (look_up(record, key) for key in self._pair_keys)
            if isinstance(prompt, str) and _is_list_of_objects(completion) and completion[0].get("role") == "assistant":
                prompt = [{"role": "user", "content": prompt}]
            if _is_list_of_objects(prompt) and _is_list_of_objects(completion):
                return [*(each | {"weight": 0} if isinstance(each, dict) else each for each in prompt), *completion]
        key = next((key for key in CONVERSATION_KEYS if record.get(key) is not None), None)
        if key is None:
            if self._lone_key == "text" and "text" not in record and record.keys() & CONVERSATION_KEYS:
                return []
            return None
        if record[key] is REPEATED:
            raise BadRecord(f"the field {key!r} is there twice. Keep one.")
        is_listed = isinstance(record[key], list) or _is_written_list(record[key])
        if key == self._lone_key:
            return record[key] if is_listed else None
        if any(look_up(record, each) not in (None, MISSING) for each in self._template.keys):
            if is_listed and (
                self._lone_key == "text" or any(each.startswith(f"{key}.") for each in self._template.keys)
            ):
                self._reading.warn(
                    f"its {key} aren't read as conversations. For that, set data.text_key={key} and no prompt_key."
                )
            return None
        if self._lone_key != DataConfig.text_key:
            self._reading.warn(f"it lacks the fields that data.text_key and prompt_key name, so its {key} are read.")
        return record[key]

    def _conversation(self, renderer: Renderer, turns: Any, record: Any) -> FramedRecord:
        conversation = read_conversation(turns, record if isinstance(record, dict) else None)
        if not conversation.scored:
            raise BadRecord("the conversation has no assistant's message to learn from. Add one, or remove it.")
        is_only_answers = all(each["role"] in ("system", "assistant") for each in conversation.messages)
        if is_only_answers and (key := next((key for key in _QUESTION_KEYS if record.get(key)), None)):
            raise BadRecord(
                f"the conversation has only the answer. To read its question, set data.prompt_key={key}, and name the "
                "answer's field in data.text_key."
            )
        messages = [each | {"content": self._with_line_ends(each["content"])} for each in conversation.messages]
        return FramedRecord(Form.CONVERSATION, [renderer.frame(conversation._replace(messages=messages))])

    def _framed(self, renderer: Renderer, record: Any) -> FramedRecord:
        def pieces(template: Template, is_scored: bool) -> list[Piece]:
            literals, values = (
                map(self._with_line_ends, each) for each in (template.literals, field_values(record, template))
            )
            return renderer.frame_fields([*literals], [*values], is_scored)

        if self._options.prompt_key:
            prompt = pieces(parse_template(self._options.prompt_key), False)
            response = pieces(parse_template(self._options.text_key), True)
            return FramedRecord(Form.RESPONSE, [renderer.frame_response(prompt, response)])
        text, end = pieces(self._template, True), Piece(renderer.tokenizer.eos_token, True, Kind.SPECIAL)
        opening = [end] * (renderer.conventions.bos_id is None and text[0] != end)
        return FramedRecord(Form.TEXT, [opening + (text[:-1] if text[1:][-1:] == [end] else text)])

    def _with_line_ends(self, text: str) -> str:
        return text if self._options.keep_line_ends else with_lf(text)


def _is_list_of_objects(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _is_written_list(value: Any) -> bool:
    return isinstance(value, str) and bool(_WRITTEN_LIST.match(value))


def _check_prompt(text: str) -> None:
    if text.count(OPENING) + text.count(CLOSING) > 2:
        raise BadRecord("the record holds U+FDD0 or U+FDD1, which aren't characters. Remove them.")
    if len(text.partition(CLOSING)[0].encode()) > MAX_PROMPT_BYTES:
        raise BadRecord(f"the prompt is longer than {MAX_PROMPT_BYTES:,} bytes. Shorten it.")
