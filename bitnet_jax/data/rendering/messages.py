"""Conversations as they are published, in OpenAI's form or ShareGPT's -> the one form that templates take."""

import ast
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from bitnet_jax.config.fields import brief
from bitnet_jax.errors import InputError

Message = dict[str, Any]

MOST_MESSAGES, LARGEST_CONVERSATION = 10_000, 8 << 20
"""The latter is in characters, with the tools: about two million tokens."""
THINK = "<think>", "</think>"

_SPEAKERS = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "ai", "chatgpt", "bing", "bard", "model", "function_call"),
    "tool": ("tool", "function", "ipython", "observation", "function_response"),
}
_ROLE_NAMES = tuple(_SPEAKERS)
_ROLES = {speaker: role for role, speakers in _SPEAKERS.items() for speaker in speakers}
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
"""Templates differ in which they read. A message here has only the first."""
MARKS_OF_BAD = ("weight", "loss_weight", "train", "training", "label", "kto_tag")
_STRING_OR_GAP = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")(\s+(?=['"]))?|\}\s+\{""")
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")


class Conversation(NamedTuple):
    messages: list[Message]
    """Each has a `role` and a `content`: a string, or beside `tool_calls` perhaps None."""
    scored: list[int]
    """The places of the assistant's messages that count in the loss."""
    tools: list[Any] | None = None
    variables: dict[str, Any] | None = None
    """For the template, such as enable_thinking."""

    def followed_by(self, other: "Conversation") -> "Conversation":
        """The other's system message comes first, if this has none."""
        moved = [each["role"] for each in self.messages[:1] + other.messages[:1]] == ["user", "system"]
        messages = other.messages[:moved] + self.messages + other.messages[moved:]
        scored = [*(place + moved for place in self.scored), *(len(self.messages) + place for place in other.scored)]
        return Conversation(messages, scored, self.tools or other.tools, self.variables)

    def checked(self) -> "Conversation":
        """Refuses one that is past the limits."""
        extras = [each for each in self.messages if len(each) > 2]
        size = sum(len(each["content"]) for each in self.messages if len(each) == 2)
        if extras or self.tools or self.variables:
            size += len(json.dumps([extras, self.tools, self.variables], ensure_ascii=False, default=str))
        if size > LARGEST_CONVERSATION or len(self.messages) > MOST_MESSAGES:
            raise InputError(
                f"the conversation has {len(self.messages):,} messages and {size:,} characters with its tools, and the "
                f"limits are {MOST_MESSAGES:,} and {LARGEST_CONVERSATION:,}. Shorten or split it."
            )
        return self


def read_conversation(turns: Any) -> Conversation:
    """`turns` is a message, a list of them, or that written out in a string."""
    turns = [turns] if isinstance(turns := parsed(turns), Mapping) else turns
    if isinstance(turns, str) or not isinstance(turns, Sequence) or not turns:
        raise InputError(f"a conversation must be a list of one or more messages, not {brief(turns)}.")
    if len(turns) > MOST_MESSAGES:
        raise InputError(f"the conversation has {len(turns):,} messages, and the limit is {MOST_MESSAGES:,}. Split it.")
    messages, scored = [], []
    for place, turn in enumerate(turns):
        try:
            messages.append(_message(turn))
            if messages[-1]["role"] == "assistant" and (len(turn) == 2 or not is_marked_bad(turn)):
                scored.append(place)
        except InputError as error:
            raise InputError(f"message {place + 1} {error}") from None
    return Conversation(messages, scored)


def read_tools(tools: Any) -> list[Any] | None:
    """A bare schema is wrapped as templates expect it."""

    def wrapped(tool: Any) -> Any:
        if isinstance(tool := parsed(tool), dict) and "name" in tool and "function" not in tool:
            schema = {key: value for key, value in tool.items() if (key, value) != ("type", "function")}
            return {"type": "function", "function": schema}
        return tool

    if not isinstance(tools := parsed(tools) or [], list | dict):
        raise InputError(f"the tools must be a list, not {brief(tools)}.")
    return [*map(wrapped, tools if isinstance(tools, list) else [tools])] or None


def is_marked_bad(fields: Mapping[str, Any]) -> bool:
    """Of a message or a record. A `label` may be a class, so only false counts there."""
    marks = {key: str(fields[key]).strip().lower() for key in MARKS_OF_BAD if fields.get(key) not in (None, "")}
    for key, mark in marks.items():
        if key.endswith("weight") and mark not in ("0", "1", "0.0", "1.0", "true", "false"):
            raise InputError(f"has the {key} {brief(fields[key])}. Use 1, or 0 to leave it out of the loss.")
    return any(mark == "false" or (key != "label" and mark in ("0", "0.0")) for key, mark in marks.items())


def split_reasoning(content: str) -> tuple[str, str, str, str]:
    """The opening tag, the reasoning, the closing tag and the answer. Some sets leave the opening tag to the prompt."""
    reasoning, closing, answer = content.partition(THINK[1])
    lead, opening, rest = reasoning.partition(THINK[0])
    if not closing or (opening and lead.strip()):
        return "", "", "", content
    return (lead + opening, rest, closing, answer) if opening else ("", reasoning, closing, answer)


def parsed(value: Any) -> Any:
    """A table's cell holds a list as JSON, or as pandas writes it: a Python literal, which is parsed and never run."""
    if isinstance(value, str):
        for parse in (json.loads, _python_literal):
            try:
                return parse(value.strip())
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    return value


def _python_literal(text: str) -> Any:
    """Hugging Face's `to_csv` prints a NumPy array, which has no commas between its items."""
    return ast.literal_eval(
        _STRING_OR_GAP.sub(lambda found: found[1] + "," * bool(found[2]) if found[1] else "}, {", text)
    )


def _message(turn: Any) -> Message:
    if type(turn) is dict and len(turn) == 2 and turn.get("role") in _ROLE_NAMES and type(turn.get("content")) is str:
        return turn
    if not isinstance(turn, Mapping):
        raise InputError(f"is {brief(turn)}, not an object with a role and a content.")
    # Parquet gives every message every field, and fills them with null.
    fields = {key: value for key, value in turn.items() if value is not None}
    speaker = fields.get("role", fields.get("from"))
    if not isinstance(speaker, str) or speaker.strip().lower() not in _ROLES:
        found = "no role" if speaker is None else f"the role {brief(speaker)}"
        raise InputError(f"has {found}. Use one of: {', '.join(_SPEAKERS)}.")
    speaker = speaker.strip().lower()
    content = fields.get("content", fields.get("value", fields.get("refusal")))
    calls = parsed(fields.get("tool_calls") or fields.get("function_call"))
    if speaker == "function_call":
        content, calls = None, parsed(content)
    if content is None and not calls:
        raise InputError("has no content. Give it a text, or remove it.")
    role = _ROLES[speaker]
    if role == "tool" and not isinstance(content, str) and not _has_parts(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    message: Message = {"role": role, "content": None if content is None else text_of(content)}
    if calls:
        message["tool_calls"] = [_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    if reasoning := next((fields[key] for key in REASONING_KEYS if fields.get(key)), None):
        message[REASONING_KEYS[0]] = text_of(reasoning)
    return message | {key: fields[key] for key in ("name", "tool_call_id") if isinstance(fields.get(key), str)}


def _has_parts(content: Any) -> bool:
    """Or else a tool's result is data, such as a number or a list of places."""
    parts = content if isinstance(content, list) else []
    kinds = [str(part.get("type")) for part in parts if isinstance(part, Mapping)]
    return any(kind in _TEXT_PARTS or "image" in kind for kind in kinds)


def text_of(content: Any) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise InputError(f"has the content {brief(content)}, which is neither text nor a list of parts.")
    texts = []
    for part in content:
        kind = str(part.get("type") or "text") if isinstance(part, Mapping) else None
        texts_in = (part.get(key) for key in ("text", "value", "content", "refusal") if kind in _TEXT_PARTS)
        text = next((each for each in texts_in if each is not None), None) if kind else part
        if not isinstance(text, str) and kind in _TEXT_PARTS:
            raise InputError(f"has a part with no text in it: {brief(part)}. Give it one, or remove it.")
        if not isinstance(text, str):
            raise InputError(
                f"has a part that isn't text ({brief(kind or part)}). Remove it: the model reads only text."
            )
        texts.append(text)
    return "".join(texts)


def _call(call: Any) -> dict[str, Any]:
    function = call.get("function") or call if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise InputError(f"has a tool call that names no function: {brief(call)}.")
    arguments = function.get("arguments") or function.get("parameters") or {}
    try:
        json.loads(arguments) if isinstance(arguments, str) else json.dumps(arguments)
    except (ValueError, TypeError, RecursionError):
        raise InputError(f"has a tool call whose arguments aren't JSON: {brief(arguments)}.") from None
    identity = {"id": call["id"]} if isinstance(call.get("id"), str) else {}
    return identity | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
