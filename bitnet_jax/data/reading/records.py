"""A record -> its document: plain text, a prompt with its response, or a conversation."""

from collections.abc import Callable
from typing import Any

from bitnet_jax.config import DataConfig
from bitnet_jax.data.prompts import CLOSING, MAX_PROMPT_BYTES, OPENING
from bitnet_jax.data.reading.conversations import (
    ANSWER_KEYS,
    CONVERSATION_KEYS,
    QUESTION_KEYS,
    ConversationReader,
    is_turns,
)
from bitnet_jax.data.reading.fields import (
    MISSING,
    Template,
    field_values,
    look_up,
    parse_template,
    spelled_tokens,
    template_of,
)
from bitnet_jax.data.reading.options import BadRecord, FileReading, ReadOptions
from bitnet_jax.data.rendering.framed import Form, framed_record, tagged
from bitnet_jax.data.rendering.messages import Conversation, is_marked_bad, parsed, read_conversation
from bitnet_jax.data.rendering.pieces import Kind, Piece

CHARACTERS_AHEAD = 1 << 17
"""Conversations are read this far ahead, so that the template renders while they are."""
NAME_THE_PROMPT = f"Put it in one of {', '.join(QUESTION_KEYS[:4])} or messages, or name its field in data.text_key."
_USUAL_KEYS = frozenset((*CONVERSATION_KEYS, *ANSWER_KEYS))

Document = bytes | Callable[[], bytes] | None
"""A conversation's is still being rendered. None is a record that is left out."""


def named_prompt(options: ReadOptions) -> str | None:
    return options.prompt_key or (None if options.text_key == DataConfig.text_key else options.text_key)


def is_bad(record: dict[str, Any]) -> bool:
    """A record's own `weight` is often a sampling weight, so any but 0 is accepted."""
    return is_marked_bad({key: each for key, each in record.items() if "weight" not in key or each in (0, "0", "0.0")})


class Documents:
    """Those of one file, for next-token training."""

    def __init__(self, reading: FileReading) -> None:
        self._reading, self._options, self._reader = reading, reading.options, ConversationReader(reading)
        self._renderer: Any = reading.renderer
        self._is_chat_model = bool(self._renderer and self._renderer.conventions.chat_template)
        self._template, self._named = template_of(self._options), named_prompt(self._options)
        both = [*map(parse_template, filter(None, (self._options.prompt_key, self._options.text_key)))]
        # Only a field that is named alone, with no text around it, can hold messages.
        self._text_field = both[-1].keys[0] if all(each.literals == ("", "") for each in both) else None
        is_whole = self._renderer is not None and self._options.packing == "whole"
        self._is_framed = is_whole and bool(self._options.prompt_key or spelled_tokens(self._options, self._renderer))
        self.characters = 0
        """In the conversations so far."""

    def of(self, record: Any) -> Document:
        if self._renderer and (key := self._conversation_key(record)):
            fields = record if isinstance(record, dict) else {key: record}
            conversation = self._conversation(fields, key)
            roles = {each["role"] for each in conversation.messages}
            if "assistant" not in roles:
                raise BadRecord("the conversation has no assistant's message to learn from. Add one, or remove it.")
            if len(roles) == 1 and not (key in CONVERSATION_KEYS and fields is record):  # These may teach a first turn.
                raise BadRecord(f"the conversation has an answer, and no question. {NAME_THE_PROMPT}")
            if "completion" in fields and fields.get("label") in (0, "0") and fields["label"] is not False:
                self._reading.warn(
                    "records with the label 0 are trained. If that marks bad answers, write it as false."
                )
            is_good = conversation.scored and (len(fields) == 1 or not is_bad(fields))
            return self._rendered([conversation]) if is_good else self._leave_out()
        if self._options.prompt_key and self._is_framed and isinstance(record, dict):
            self._reading.tally.used_fields.update(self._template.keys)
            if is_bad({key: each for key, each in record.items() if key not in self._template.keys}):
                return self._leave_out()
        if self._is_framed:
            return self._framed(record)
        literals, values = self._template.literals, field_values(record, self._template)
        text = self._reader.with_line_ends(literals[0] + "".join(map(str.__add__, values, literals[1:])))
        content = text.encode()
        if self._options.prompt_key:
            _check_prompt(text)
        return content

    def missing_key(self, record: Any) -> str | None:
        if isinstance(record, str) or (self._renderer and self._conversation_key(record)):
            return None
        fields = record if isinstance(record, dict) else {}
        return next((key for key in self._template.keys if look_up(fields, key) is MISSING), None)

    def _conversation_key(self, record: Any) -> str | None:
        """The field with the record's messages or its answer. None if the record is read as text."""
        if not isinstance(record, dict):
            return CONVERSATION_KEYS[0] if isinstance(record, list) and is_turns(record) else None
        named = look_up(record, field) if (field := self._text_field) else None
        if (not isinstance(named, str) or field in CONVERSATION_KEYS) and is_turns(named):
            return field
        if _USUAL_KEYS.isdisjoint(record):
            return None
        keys = [key for key in CONVERSATION_KEYS if key in record and key != field]
        key, answer = next((key for key in keys if record[key] is not None), None), None
        if not (key or self._named) and any(each in record for each in (*QUESTION_KEYS, "input", "inputs")):
            answer = next((each for each in ANSWER_KEYS if each in record), None)
        if any(look_up(record, each) not in (None, MISSING) for each in self._template.keys):
            if key and is_turns(record[key]) and (not self._named or f"{key}." in self._options.text_key):
                self._reading.warn(
                    f"its {key} aren't read as conversations. For that, set data.text_key={key} and no prompt_key."
                )
            # Alpaca's `text` is its other fields in a prompt of its own.
            parts = [record.get("instruction"), record[answer]] if answer and self._is_chat_model else [None]
            return answer if all(each and str(each) in str(record["text"]) for each in parts) else None
        if key and self._named:
            self._reading.warn(f"it lacks the fields that data.text_key and prompt_key name, so its {key} are read.")
        return key or answer or next(iter(keys), None)

    def _conversation(self, record: dict[str, Any], key: str) -> Conversation:
        """The field `key` has the whole conversation, or only its question or its answer."""
        reader, is_named = self._reader, key == self._text_field
        self._reading.tally.used_fields.add(key)
        own: Conversation | None
        if is_named or key in CONVERSATION_KEYS:
            own = read_conversation(look_up(record, key) if is_named else reader.take(record, key))
        elif (own := reader.answer(record)) is None:
            raise BadRecord(f"the field {key!r} is empty, so there is no answer to learn from. Fill it in.")
        roles = {each["role"] for each in own.messages}
        if own.messages[-1]["role"] != "assistant" and (answer := reader.answer(record)):
            return reader.completed(own, record).followed_by(answer)
        if "assistant" not in roles:
            return own
        has_question = own.messages[0]["role"] != "assistant" or key in CONVERSATION_KEYS
        if "user" in roles and has_question and not (is_named and self._options.prompt_key):
            return reader.completed(own, record)
        if is_named and self._options.prompt_key:
            self._reading.tally.used_fields.add(self._template.keys[0])
            prompt = look_up(record, self._template.keys[0])
            prompt = prompt if is_turns(prompt) else field_values(record, parse_template(self._options.prompt_key))[0]
            asked: Conversation | None = reader.completed(reader.turns(prompt), record)
        else:
            asked, _ = reader.question({name: each for name, each in record.items() if name not in (key, "text")})
        if asked is None:
            return reader.completed(own, record)
        return asked._replace(scored=asked.scored * bool(parsed(record.get("history")))).followed_by(own)

    def _framed(self, record: Any) -> bytes:
        if self._options.prompt_key:
            prompt = self._filled(record, parse_template(self._options.prompt_key), False)
            response = self._filled(record, parse_template(self._options.text_key), True)
            return framed_record(Form.RESPONSE, [tagged(self._renderer.frame_response(prompt, response))])
        text = self._filled(record, self._template, True)
        end = Piece(self._renderer.tokenizer.eos_token, True, Kind.SPECIAL)
        opening = [end] * (self._renderer.conventions.bos_id is None and text[0] != end)
        return framed_record(Form.TEXT, [tagged(opening + (text[:-1] if text[1:][-1:] == [end] else text))])

    def _rendered(self, conversations: list[Conversation], fields: dict[str, Any] | None = None) -> Document:
        """Only GRPO's prompts have `fields`."""
        started = []
        for conversation in map(self._reader.finished, conversations):
            self.characters += sum(len(each["content"] or "") + 32 for each in conversation.messages)
            self.characters += CHARACTERS_AHEAD // 16 * bool(conversation.tools)
            started.append(self._renderer.template.start(conversation, fields is not None))
        return lambda: framed_record(Form.CONVERSATION, [finish() for finish in started], fields)

    def _leave_out(self) -> Document:
        self._reading.tally.marked_bad += 1
        return None

    def _filled(self, record: Any, template: Template, is_scored: bool) -> list[Piece]:
        both = template.literals, field_values(record, template)
        literals, values = ([*map(self._reader.with_line_ends, each)] for each in both)
        return self._renderer.frame_fields(literals, values, is_scored)


def _check_prompt(text: str) -> None:
    if text.count(OPENING) + text.count(CLOSING) > 2:
        raise BadRecord("the record holds U+FDD0 or U+FDD1, which aren't characters. Remove them.")
    if len(text.partition(CLOSING)[0].encode()) > MAX_PROMPT_BYTES:
        raise BadRecord(f"the prompt is longer than {MAX_PROMPT_BYTES:,} bytes. Shorten it.")
