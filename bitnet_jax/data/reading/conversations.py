"""A record's question and answers as conversations. Tuning, DPO, GRPO, `generate` and `convert` all read through it."""

import itertools
import json
import re
import string
from typing import Any

from bitnet_jax.config.fields import brief
from bitnet_jax.data.reading.decoding import with_lf
from bitnet_jax.data.reading.options import REPEATED, BadRecord, FileReading
from bitnet_jax.data.rendering.messages import Conversation, Message, parsed, read_conversation, read_tools, text_of

CONVERSATION_KEYS = ("messages", "conversations", "conversation")
QUESTION_KEYS = ("prompt", "question", "problem", "instruction", "query")
ANSWER_KEYS = ("completion", "output", "response", "solution", "answer", "answerKey", "target", "targets")
_INPUT_KEYS, _CHOICE_KEYS, _SYSTEM_KEYS = ("input", "inputs"), ("choices", "options"), ("system", "system_prompt")
_CONTEXT_KEYS, _LETTERS = ("context", "passage", "article"), string.ascii_uppercase
_ADDITIONS = frozenset(
    {*_INPUT_KEYS, *_CHOICE_KEYS, *_SYSTEM_KEYS, *_CONTEXT_KEYS, "A", "history", "tools", "functions"}
)
_WRITTEN_TURNS = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']""")  # as in a table's cell
_WRITTEN_PARTS = re.compile(r"""\s*\[?\s*\{\s*["'](role["']: *["']system|type["']: *["']text)""")
_SHORTEST_REPEAT = 16
"""A shorter input may be a part of its question by chance."""


def is_turns(value: Any) -> bool:
    if isinstance(value, str):
        return bool(_WRITTEN_TURNS.match(value))
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and ("role" in first or "from" in first or isinstance(value, list))


def _has_roles(value: Any) -> bool:
    """Stricter than `is_turns`, for a field that may hold any data."""
    items = items if isinstance(items := parsed(value) if is_turns(value) else None, list) else [items]
    return all(isinstance(each, dict) and ("role" in each or "from" in each) for each in items)


def choices_of(record: dict[str, Any]) -> dict[str, Any]:
    """Each choice by its label. ARC gives the labels, a table may have a column for each, and most sets have none."""
    choices = next((parsed(record[key]) for key in _CHOICE_KEYS if record.get(key)), None)
    if choices is None and {"A", "B"} <= record.keys():
        choices = {label: record[label] for label in itertools.takewhile(record.__contains__, _LETTERS)}
    if isinstance(choices, dict) and {"label", "text"} <= choices.keys():
        choices = dict(zip(map(str, choices["label"] or ()), choices["text"] or (), strict=False))
    if isinstance(choices, list):
        labels = _LETTERS if len(choices) <= len(_LETTERS) else map(str, range(1, len(choices) + 1))
        choices = dict(zip(labels, choices, strict=False))
    # Other objects are settings, such as {"temperature": 0.7}.
    if not isinstance(choices, dict) or not all(len(label) == 1 or label.isdecimal() for label in choices):
        return {}
    if all(re.match(rf"\(?{re.escape(label)}\)", str(text)) for label, text in choices.items()):
        choices = {label: text.partition(")")[2].strip() for label, text in choices.items()}
    return {label: text for label, text in choices.items() if text not in (None, "")}


def chosen_label(answer: Any, choices: dict[str, Any]) -> str | None:
    """An answer is a choice's label, the choice itself, or its place counting from 0, in that order."""
    spelled = str(int(answer) if isinstance(answer, float) and answer.is_integer() else answer)
    is_equal = (label for label, choice in choices.items() if choice == answer)
    is_at = (label for place, label in enumerate(choices) if spelled == str(place))
    is_spelled = (label for label, choice in choices.items() if spelled == str(choice))
    return spelled if spelled in choices else next(itertools.chain(is_equal, is_at, is_spelled), None)


def _as_text(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(each, str) for each in value):
        return "\n\n".join(value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


class ConversationReader:
    """For one file. It notes in the tally each field that it uses."""

    def __init__(self, reading: FileReading) -> None:
        self._used, self._keeps_line_ends = reading.tally.used_fields, reading.options.keep_line_ends
        self._is_table = reading.is_table

    def take(self, record: dict[str, Any], *keys: str) -> Any:
        """The first of these fields that isn't empty."""
        for key in keys:
            if (value := record.get(key)) is REPEATED:
                raise BadRecord(f"the field {key!r} is there twice. Keep one.")
            if value is not None and value != "" and value != [] and value == value:  # pandas writes NaN for none.
                self._used.add(key)
                return value
        return None

    def turns(self, value: Any, role: str = "user") -> Conversation:
        return read_conversation(value) if is_turns(value) else self.said(role, value)

    def said(self, role: str, text: Any) -> Conversation:
        return Conversation([{"role": role, "content": _as_text(text)}], [0] * (role == "assistant"))

    def question(self, record: dict[str, Any]) -> tuple[Conversation | None, bool]:
        """All that the record asks, and whether that is plain text, which a model without a template can be given."""
        keys = [key for key in (*QUESTION_KEYS, *CONVERSATION_KEYS) if is_turns(record.get(key))]
        if keys := keys + ["input"] * (_has_roles(record.get("input")) and not any(map(record.get, QUESTION_KEYS))):
            return self.completed(read_conversation(self.take(record, keys[0])), record), False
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
        if label := self.label_of(answer, choices := choices_of(record)):
            answer = f"{label}. {_as_text(choices[label])}"
        elif isinstance(answer, list) and not is_turns(answer):
            raise BadRecord(f"the answer is a list, {brief(answer)}. Keep the one that is to be trained.")
        said = self.said("assistant", answer) if isinstance(answer, str) else self.turns(answer, "assistant")
        if isinstance(reasoning := self.take(record, "reasoning_content", "reasoning", "thinking"), str):
            said.messages[0] = {"reasoning_content": reasoning} | said.messages[0]
        return said

    def label_of(self, answer: Any, choices: dict[str, Any]) -> str | None:
        label = chosen_label(answer, choices)
        if self._is_table and str(answer).isdecimal() and label != chosen_label(int(answer), choices):
            raise BadRecord(
                f"the answer {answer} may be a choice's text or its place, and a table doesn't say which. Write the "
                "answers as letters."
            )
        return label

    def completed(self, asked: Conversation, record: dict[str, Any], with_inputs: bool = True) -> Conversation:
        """With the record's system message, history, tools and variables, and its other parts in its questions."""
        if not _ADDITIONS.isdisjoint(record):
            if with_inputs:
                self._add_inputs(asked.messages, record)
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

    def _add_inputs(self, messages: list[Message], record: dict[str, Any]) -> None:
        """The context goes before the first question, and the input and the choices after the last."""
        questions = [at for at, each in enumerate(messages) if each["role"] == "user"]
        said = "\n".join(each["content"] for each in messages if each["role"] != "assistant")
        is_whole = messages[-1]["role"] == "assistant"

        def unless_asked(*keys: str) -> str:
            # Beside a whole conversation, an object is a note about it.
            value = self.take(record, *(key for key in keys if not (is_whole and isinstance(record.get(key), dict))))
            if value is None or (_has_roles(value) and all(each in messages for each in self.turns(value).messages)):
                return ""
            is_repeat = len(text := _as_text(value)) >= _SHORTEST_REPEAT or not any(map(record.get, QUESTION_KEYS))
            return "" if is_repeat and text in said else text

        if not questions:
            return
        if choices := {label: _as_text(text) for label, text in choices_of(record).items()}:
            self._used.update(key for key in (*_CHOICE_KEYS, *choices) if key in record)
            listed = "\n".join(f"{label}. {text}" for label, text in choices.items())
            listed *= not all(re.search(rf"\b{re.escape(a)}\W+{re.escape(b)}", said) for a, b in choices.items())
        else:
            listed = unless_asked(*(key for key in _CHOICE_KEYS if not isinstance(record.get(key), dict)))
        additions = [unless_asked(*_CONTEXT_KEYS)], [unless_asked(*_INPUT_KEYS), listed]
        for at, before, after in ((questions[0], additions[0], []), (questions[-1], [], additions[1])):
            text = "\n\n".join(filter(None, [*before, messages[at]["content"], *after]))
            messages[at] = messages[at] | {"content": text}

    def _with_history(self, asked: Conversation, record: dict[str, Any]) -> Conversation:
        """Earlier turns, as messages or as pairs of a question and its answer."""
        history = parsed(record.get("history"))
        if not history or (asked.scored and not isinstance(history, list)) or not self.take(record, "history"):
            return asked
        if not is_turns(history):
            if not (isinstance(history, list) and all(isinstance(each, list) and len(each) == 2 for each in history)):
                raise BadRecord(f"history must hold messages or [question, answer] pairs, not {brief(history)}.")
            roles = ("user", "assistant")
            history = [
                {"role": role, "content": text} for pair in history for role, text in zip(roles, pair, strict=True)
            ]
        earlier = read_conversation(history)
        is_repeat = any(asked.messages[at:][: len(earlier.messages)] == earlier.messages for at in (0, 1))
        return asked if is_repeat else earlier.followed_by(asked)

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
