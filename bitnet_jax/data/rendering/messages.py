"""Conversations as they are published, in OpenAI's form or ShareGPT's -> the one form that templates take."""

import ast
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from bitnet_jax.config.fields import brief
from bitnet_jax.errors import InputError

Message = dict[str, Any]

CONVERSATION_KEYS = ("messages", "conversations", "conversation")
COMPANION_KEYS = ("system", "tools", "functions")
"""The other fields of a record that belong to its conversation."""

_SPEAKERS = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "ai", "chatgpt", "bing", "bard", "model", "function_call"),
    "tool": ("tool", "function", "ipython", "observation", "function_response"),
}
_ROLES = {speaker: role for role, speakers in _SPEAKERS.items() for speaker in speakers}
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_KEPT_KEYS = ("name", "tool_call_id", *REASONING_KEYS)
_STRING_OR_GAP = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")|\}\s+\{""")
_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}


class Conversation(NamedTuple):
    messages: list[Message]
    """Each has a `role`, a `content` that is a string, and perhaps `tool_calls` whose arguments are JSON text."""
    scored: list[int]
    """The places of the assistant's messages that count in the loss."""
    tools: list[Any] | None = None


def read_conversation(turns: Any, record: Mapping[str, Any] | None = None) -> Conversation:
    """`turns` is a list of messages, or that written out in a string. `record` may hold its tools and system prompt."""
    turns, record = _parsed(turns), record or {}
    if isinstance(turns, str) or not isinstance(turns, Sequence) or not turns:
        raise InputError(f"a conversation must be a list of one or more messages, not {brief(turns)}.")
    messages, scored = [], []
    for number, turn in enumerate(turns, 1):
        try:
            messages.append(_message(turn))
            if messages[-1]["role"] == "assistant" and _counts(turn.get("weight")):
                scored.append(number - 1)
        except InputError as error:
            raise InputError(f"message {number} {error}") from None
    if isinstance(system := record.get("system"), str) and system and messages[0]["role"] != "system":
        messages, scored = [{"role": "system", "content": system}, *messages], [place + 1 for place in scored]
    tools = _parsed(record.get("tools") or record.get("functions")) or None
    if tools is not None and not isinstance(tools, list):
        raise InputError(f"the tools must be a list, not {brief(tools)}.")
    return Conversation(messages, scored, tools)


def _parsed(value: Any) -> Any:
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
    return ast.literal_eval(_STRING_OR_GAP.sub(lambda found: found[1] or "}, {", text))


def _message(turn: Any) -> Message:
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
    calls = _parsed(fields.get("tool_calls") or fields.get("function_call"))
    if speaker == "function_call":
        content, calls = None, _parsed(content)
    if content is None and not calls:
        raise InputError("has no content. Give it a text, or remove it.")
    role = _ROLES[speaker]
    if role == "tool" and not isinstance(content, str) and not _has_parts(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    message: Message = {"role": role, "content": "" if content is None else _text(content)}
    if calls:
        message["tool_calls"] = [_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    return message | {key: fields[key] for key in _KEPT_KEYS if isinstance(fields.get(key), str)}


def _has_parts(content: Any) -> bool:
    """Or else a tool's result is data, such as a number or a list of places."""
    parts = content if isinstance(content, list) else []
    kinds = [str(part.get("type")) for part in parts if isinstance(part, Mapping)]
    return any(kind in _TEXT_PARTS or "image" in kind for kind in kinds)


def _text(content: Any) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise InputError(f"has the content {brief(content)}, which is neither text nor a list of parts.")
    texts = []
    for part in content:
        kind = str(part.get("type") or "text") if isinstance(part, Mapping) else None
        text = part.get(_TEXT_PARTS.get(kind)) if kind else part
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
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        json.loads(text)
    except (ValueError, TypeError, RecursionError):
        raise InputError(f"has a tool call whose arguments aren't JSON: {brief(arguments)}.") from None
    identity = {"id": call["id"]} if isinstance(call.get("id"), str) else {}
    return identity | {"type": "function", "function": {"name": function["name"], "arguments": text}}


def _counts(weight: Any) -> bool:
    if weight not in (None, 0, 1):
        raise InputError(f"has the weight {brief(weight)}. Use 1, or 0 to leave it out of the loss.")
    return weight != 0
