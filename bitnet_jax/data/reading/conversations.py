"""A record's question and answers as conversations. Tuning, DPO, GRPO, `generate` and `convert` all read through it."""

import json
import re
import string
from typing import Any

from bitnet_jax.config.fields import brief
from bitnet_jax.data.reading.decoding import with_lf
from bitnet_jax.data.reading.options import REPEATED, BadRecord, FileReading
from bitnet_jax.data.rendering.messages import Conversation, parsed, read_conversation, read_tools, text_of

CONVERSATION_KEYS = ("messages", "conversations", "conversation")
QUESTION_KEYS = ("prompt", "question", "problem", "instruction", "query")
ANSWER_KEYS = ("completion", "output", "response", "solution", "answer", "target", "targets")
_INPUT_KEYS, _CHOICE_KEYS, _SYSTEM_KEYS = ("input", "inputs"), ("choices", "options"), ("system", "system_prompt")
_ADDITIONS = frozenset({*_INPUT_KEYS, *_CHOICE_KEYS, *_SYSTEM_KEYS, "context", "history", "tools", "functions"})
_WRITTEN_TURNS = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']""")  # as in a table's cell
_WRITTEN_PARTS = re.compile(r"""\s*\[?\s*\{\s*["'](role["']: *["']system|type["']: *["']text)""")
_SHORTEST_REPEAT = 16
"""A shorter input may be a part of its question by chance."""


def is_turns(value: Any) -> bool:
    if isinstance(value, str):
        return bool(_WRITTEN_TURNS.match(value))
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and ("role" in first or "from" in first or isinstance(value, list))


def choices_of(record: dict[str, Any]) -> dict[str, str]:
    """Each text by its label. ARC gives the labels, and most sets don't."""
    choices = next((parsed(record[key]) for key in _CHOICE_KEYS if record.get(key)), None)
    if isinstance(choices, dict) and {"label", "text"} <= choices.keys():
        return dict(zip(map(str, choices["label"]), map(_as_text, choices["text"]), strict=False))
    if isinstance(choices, list):
        labels = string.ascii_uppercase if len(choices) <= 26 else map(str, range(1, len(choices) + 1))
        choices = dict(zip(labels, choices, strict=False))
    return {label: _as_text(text) for label, text in choices.items()} if isinstance(choices, dict) else {}


def chosen_label(answer: Any, choices: dict[str, str]) -> str | None:
    """An answer is a choice's text, its label, or its place counting from 0."""
    spellings = [*choices.values(), *choices, *map(str, range(len(choices)))]
    return [*choices][spellings.index(str(answer)) % len(choices)] if str(answer) in spellings else None


def _as_text(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(each, str) for each in value):
        return "\n\n".join(value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


class ConversationReader:
    """For one file. It notes in the tally each field that it uses."""

    def __init__(self, reading: FileReading) -> None:
        self._used, self._keeps_line_ends = reading.tally.used_fields, reading.options.keep_line_ends

    def take(self, record: dict[str, Any], *keys: str) -> Any:
        """The first of these fields that isn't empty."""
        for key in keys:
            if (value := record.get(key)) is REPEATED:
                raise BadRecord(f"the field {key!r} is there twice. Keep one.")
            if value is not None and value != "" and value != []:
                self._used.add(key)
                return value
        return None

    def turns(self, value: Any, role: str = "user") -> Conversation:
        return read_conversation(value) if is_turns(value) else self.said(role, value)

    def said(self, role: str, text: Any) -> Conversation:
        return Conversation([{"role": role, "content": _as_text(text)}], [0] * (role == "assistant"))

    def question(self, record: dict[str, Any]) -> tuple[Conversation | None, bool]:
        """All that the record asks, and whether that is plain text, which a model without a template can be given."""
        if key := next(
            (key for key in (*QUESTION_KEYS, *CONVERSATION_KEYS, "input") if is_turns(record.get(key))), None
        ):
            return self.completed(read_conversation(self.take(record, key)), record), False
        texts = list[str]()
        for text in filter(None, (self.take(record, key) for key in QUESTION_KEYS)):
            texts += [_as_text(text)] * all(_as_text(text) not in each for each in texts)
        if not texts and not any(map(record.get, _INPUT_KEYS)):
            texts = [each for each in (self.take(record, "text"), record.get("prompt")) if isinstance(each, str)][:1]
            if not texts:
                return None, False
        asked = self.completed(self.said("user", "\n\n".join(texts)), record)
        return asked, len(asked.messages) == 1 and not asked.tools

    def answer(self, record: dict[str, Any]) -> Conversation | None:
        if (answer := self.take(record, *ANSWER_KEYS)) is None:
            return None
        if label := chosen_label(answer, choices := choices_of(record)):
            answer = f"{label}. {choices[label]}"
        elif isinstance(answer, list) and not is_turns(answer):
            raise BadRecord(f"the answer is a list, {brief(answer)}. Keep the one that is to be trained.")
        said = self.said("assistant", answer) if isinstance(answer, str) else self.turns(answer, "assistant")
        if isinstance(reasoning := self.take(record, "reasoning_content", "reasoning", "thinking"), str):
            said.messages[0] = {"reasoning_content": reasoning} | said.messages[0]
        return said

    def completed(self, asked: Conversation, record: dict[str, Any], with_inputs: bool = True) -> Conversation:
        """With the record's system message, history, tools and variables, and its other parts in the first question."""
        if not _ADDITIONS.isdisjoint(record):
            first = next((at for at, each in enumerate(asked.messages) if each["role"] == "user"), None)
            if with_inputs and first is not None:
                asked.messages[first] = asked.messages[first] | {"content": self._with_inputs(asked, first, record)}
            asked = self._with_system(self._with_history(asked, record), record)
            asked = asked._replace(tools=read_tools(self.take(record, "tools", "functions")))
        if variables := self.take(record, "chat_template_kwargs"):
            if not isinstance(variables := parsed(variables), dict):
                raise BadRecord(f"chat_template_kwargs must be an object, not {brief(variables)}. Correct it.")
            asked = asked._replace(variables=variables)
        return asked

    def finished(self, conversation: Conversation) -> Conversation:
        for place, message in enumerate(conversation.messages):
            if "\r" in (message["content"] or ""):
                conversation.messages[place] = message | {"content": self.with_line_ends(message["content"])}
        return conversation.checked()

    def with_line_ends(self, text: str) -> str:
        return text if self._keeps_line_ends else with_lf(text)

    def _with_inputs(self, asked: Conversation, first: int, record: dict[str, Any]) -> str:
        def unless_asked(value: Any) -> str:
            text = "" if value is None or is_turns(value) else _as_text(value)
            is_repeat = len(text) >= _SHORTEST_REPEAT or not any(map(record.get, QUESTION_KEYS))
            return "" if is_repeat and any(text in (each["content"] or "") for each in asked.messages) else text

        given, choices = self.take(record, *_CHOICE_KEYS), choices_of(record)
        listed = "\n".join(f"{label}. {text}" for label, text in choices.items()) or given
        context, inputs = (unless_asked(self.take(record, *keys)) for keys in (("context",), _INPUT_KEYS))
        return "\n\n".join(filter(None, [context, asked.messages[first]["content"], inputs, unless_asked(listed)]))

    def _with_history(self, asked: Conversation, record: dict[str, Any]) -> Conversation:
        """Earlier turns, as messages or as pairs of a question and its answer."""
        if not (history := parsed(self.take(record, "history"))):
            return asked
        if not is_turns(history):
            if not (isinstance(history, list) and all(isinstance(each, list) and len(each) == 2 for each in history)):
                raise BadRecord(f"history must hold messages or [question, answer] pairs, not {brief(history)}.")
            roles = ("user", "assistant")
            history = [
                {"role": role, "content": text} for pair in history for role, text in zip(roles, pair, strict=True)
            ]
        return read_conversation(history).followed_by(asked)

    def _with_system(self, asked: Conversation, record: dict[str, Any]) -> Conversation:
        for given in filter(None, (self.take(record, key) for key in _SYSTEM_KEYS)):
            given = parsed(given) if isinstance(given, str) and _WRITTEN_PARTS.match(given) else given
            parts = given if isinstance(given, list) else [given]
            texts = (text_of(each.get("content", [each]) if isinstance(each, dict) else each) for each in parts)
            text, own = "\n".join(texts), asked.messages[0]
            if own["role"] != "system":
                asked = self.said("system", text).followed_by(asked)
            elif text not in own["content"]:
                asked.messages[0] = own | {"content": f"{text}\n\n{own['content']}"}
        return asked
