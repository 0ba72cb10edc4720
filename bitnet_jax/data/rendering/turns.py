"""A conversation in a chat template, and where the assistant's turns lie in it.

Templates mark no turns. So a turn starts where the prompt that asks for it ends, and runs through the next end token.
"""

import functools
import json
import logging
import re
from collections.abc import Collection, Mapping
from datetime import datetime
from typing import Any

from bitnet_jax.data.chat_templates import run_template
from bitnet_jax.data.rendering.messages import REASONING_KEYS, Conversation, Message
from bitnet_jax.data.rendering.pieces import Piece, SpecialTokens, shared_length
from bitnet_jax.errors import InputError

log = logging.getLogger(__name__)

# Texts with which to try a template out.
_MARK = "Zq7mark"
_QUESTION, _ANSWER = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": _MARK}
_ARGUMENTS = '{"a":"b"}'
_CALL = {"id": "a1b2c3d4e", "type": "function", "function": {"name": _MARK, "arguments": _ARGUMENTS}}


class ChatTemplate:
    def __init__(
        self,
        source: str,
        variables: Mapping[str, str],
        special: SpecialTokens,
        stop_tokens: Collection[str],
        today: datetime | None,
    ) -> None:
        self._run = functools.partial(run_template, source, today, **variables)
        self._special, self._stop_tokens = special, stop_tokens
        self._warned: set[str] = set()

    def text(self, messages: list[Message], tools: Any = None, add_generation_prompt: bool = False) -> str:
        return self._run(messages=messages, tools=tools, documents=None, add_generation_prompt=add_generation_prompt)

    def pieces(self, conversation: Conversation, add_generation_prompt: bool) -> list[Piece]:
        messages = self._special.hidden([self._as_it_takes(message) for message in conversation.messages])
        tools = self._special.hidden(conversation.tools)
        text = self.text(messages, tools, add_generation_prompt)
        fields = {key for message in messages for key in REASONING_KEYS if message.get(key)}
        parts = {f"{message['role']} messages" for message in messages} | {f"the field {key}" for key in fields}
        for part in sorted(self._left_out & (parts | ({"a record's tools"} if tools else set()))):
            self._warn(f"The chat template leaves out {part}, which the model therefore never sees.")
        return self._special.split(text, [self._span(text, messages, tools, place) for place in conversation.scored])

    @functools.cached_property
    def turn_end(self) -> str | None:
        """The special token that closes the assistant's turn."""
        found = self._special.pattern.search((self._tried([_QUESTION, _ANSWER]) or "").partition(_MARK)[2])
        return found[0] if found else None

    def opens_with(self, start: str | tuple[str, ...]) -> bool:
        text = self._tried([_QUESTION])
        return not text or text.startswith(start)

    def has_between_turns(self, token: str) -> bool:
        return token in (self._tried([_QUESTION, _ANSWER, _QUESTION]) or "").partition(_MARK)[2]

    def _span(self, text: str, messages: list[Message], tools: Any, place: int) -> tuple[int, int]:
        if place:
            prompt = self.text(messages[:place], tools, add_generation_prompt=True)
        else:  # Few templates take an empty conversation.
            prompt = self.text([_ANSWER], tools).partition(_MARK)[0]
        start = len(prompt) if text.startswith(prompt) else self._realigned(text, prompt, messages[:place], tools)
        if self.turn_end and (end := self._ends.search(text, start)):
            return start, end.end()
        self._warn("The chat template ends an answer with no special token, so the model can't learn to stop.")
        return start, shared_length(text, self.text(messages[: place + 1], tools))

    def _realigned(self, text: str, prompt: str, before: list[Message], tools: Any) -> int:
        """Qwen3 drops earlier reasoning once a later question exists. The end tokens stay, so they are counted."""
        in_prompt, in_text = ([0, *(end.end() for end in self._ends.finditer(each))] for each in (prompt, text))
        if len(in_prompt) <= len(in_text):
            tail, start = prompt[in_prompt[-1] :], in_text[len(in_prompt) - 1]
            shared = shared_length(tail, text[start:])
            # A generation prompt may open a <think> that a finished turn lacks. All before that must agree.
            if shared == len(tail) or (before and in_prompt[-1] + shared >= len(self.text(before, tools))):
                return start + shared
        raise InputError(
            f"the chat template moves text around message {len(before) + 1}, so the assistant's turn can't be "
            "found. Remove the system message and the tools, or set tokenizer.chat_template."
        )

    @functools.cached_property
    def _ends(self) -> re.Pattern[str]:
        return SpecialTokens([*self._stop_tokens, self.turn_end or ""]).pattern

    def _as_it_takes(self, message: Message) -> Message:
        if not (calls := message.get("tool_calls")):
            return message
        if self._form_of_arguments == "text":
            return message
        functions = [call["function"] | {"arguments": json.loads(call["function"]["arguments"])} for call in calls]
        if self._form_of_arguments == "object":
            pairs = zip(calls, functions, strict=True)
            return message | {"tool_calls": [call | {"function": function} for call, function in pairs]}
        self._warn("The chat template has no place for tool calls, so each is written in <tool_call> tags, as JSON.")
        written = [f"<tool_call>\n{json.dumps(function, ensure_ascii=False)}\n</tool_call>" for function in functions]
        return message | {"content": "\n".join(filter(None, [message["content"], *written]))}

    @functools.cached_property
    def _form_of_arguments(self) -> str | None:
        """Templates take a call's arguments as JSON "text" or as an "object". Many ignore calls."""
        text = self._tried([_QUESTION, {"role": "assistant", "content": "", "tool_calls": [_CALL]}])
        if text is not None and _MARK not in text:
            return None
        return "text" if text and _ARGUMENTS in text else "object"

    @functools.cached_property
    def _left_out(self) -> set[str]:
        tool = {"type": "function", "function": {"name": _MARK, "description": "", "parameters": {}}}
        answered = [_QUESTION, _ANSWER | {"content": "Yes"}]
        trials = {
            "system messages": self._tried([{"role": "system", "content": _MARK}, *answered]),
            "tool messages": self._tried([*answered, {"role": "tool", "content": _MARK}]),
            "a record's tools": self._tried(answered, [tool]),
            **{f"the field {key}": self._tried([_QUESTION, answered[1] | {key: _MARK}]) for key in REASONING_KEYS},
        }
        return {part for part, text in trials.items() if text is not None and _MARK not in text}

    def _tried(self, messages: list[Any], tools: Any = None) -> str | None:
        try:
            return self.text(messages, tools)
        except InputError:
            return None

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning(message)
