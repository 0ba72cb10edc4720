"""A conversation in a chat template, and where the assistant's turns lie in it.

It is rendered twice: as it is, and with marks in the assistant's text. A turn is what {% generation %} tags enclose,
or else the text around its marks, as far as the template's probes show.
"""

import contextlib
import functools
import itertools
import json
import logging
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from datetime import datetime
from json.encoder import encode_basestring
from typing import Any, NamedTuple

from bitnet_jax.data.chat_templates import unread_variables, with_own_prompt, with_prompt_replaced
from bitnet_jax.data.rendering.framed import tagged
from bitnet_jax.data.rendering.messages import REASONING_KEYS, THINK, Conversation, Message, split_reasoning
from bitnet_jax.data.rendering.pieces import Span, SpecialTokens, shared_length
from bitnet_jax.data.rendering.probing import (
    FIX,
    KEPT_TAG,
    MARK,
    NONCE,
    OTHER,
    Closing,
    Probe,
    Shape,
    UnreadableError,
    marked,
)
from bitnet_jax.data.tokenizers.base import as_utf8
from bitnet_jax.errors import InputError
from bitnet_jax.system.jinja_sandbox import GENERATION_TAG, Render, TemplateLimitError

log = logging.getLogger(__name__)

_GENERATION_MARKS = f"{NONCE}0gQ", f"{NONCE}0hQ"
_PLACEHOLDER = re.compile(rf"{OTHER}(\d+)_")
_MOST_MESSAGES_IN_A_LAYOUT = 64
_LONGEST_SWITCH = 16
_LONGEST_PROMPT_END = 64

Marks = dict[str, int]
"""Where each of a message's marks was, in the text without them."""


class Layout(NamedTuple):
    """A plain conversation with %s for each text: as the template's variables, as its output, and tagged."""

    request: str
    text: str
    tagged: bytes


class ChatTemplate:
    def __init__(
        self,
        source: str,
        variables: Mapping[str, str],
        special: SpecialTokens,
        stop_tokens: Collection[str],
        today: datetime | None,
    ) -> None:
        def probe(switches: str) -> Probe:
            return Probe(source, {**variables, **json.loads(switches)}, special, stop_tokens, today)

        self._probe_with, self.probe = functools.lru_cache(maxsize=64)(probe), probe("{}")
        self._special, self._has_tags = special, bool(GENERATION_TAG.search(source))
        self._layout, self._today = functools.lru_cache(maxsize=256)(self._find_layout), today
        self._warned: set[str] = set()

    def start(self, conversation: Conversation, add_generation_prompt: bool) -> Callable[[], bytes]:
        """The template runs in the background until the `tagged` sequence is asked for.

        A plain conversation is rendered once. If that gives its texts in the layout of its roles, the layout is used.
        """
        messages, scored, tools, variables = conversation
        texts = tuple([each["content"] for each in messages if len(each) == 2 and each["content"]])
        if tools or variables or not len(texts) == len(messages) <= _MOST_MESSAGES_IN_A_LAYOUT:
            return self._start_marked(conversation, add_generation_prompt)
        layout = self._layout(tuple([each["role"] for each in messages]), tuple(scored), add_generation_prompt)
        if layout is None or THINK[0][1:] in (joined := "\n".join(texts)) or self._special.pattern.search(joined):
            return self._start_marked(conversation, add_generation_prompt)
        as_utf8(joined)
        request = layout.request % tuple([encode_basestring(text)[1:-1] for text in texts])
        render = Render(self.probe.source, self._today, request).started()

        def sequence() -> bytes:
            for own in (texts, tuple(map(str.strip, texts))):
                if render.result() == layout.text % own:
                    return layout.tagged % tuple(map(str.encode, own))
            return self._start_marked(conversation, add_generation_prompt)()

        return sequence

    def _find_layout(
        self, roles: tuple[str, ...], scored: tuple[int, ...], add_generation_prompt: bool
    ) -> Layout | None:
        """None unless each message's text appears once, in order."""
        messages = [{"role": role, "content": f"{OTHER}{place}_"} for place, role in enumerate(roles)]
        try:
            sequence = self._start_marked(Conversation(messages, [*scored]), add_generation_prompt)()
        except TemplateLimitError:
            raise
        except InputError:
            return None
        render = self.probe.start(messages, add_generation_prompt=add_generation_prompt)
        texts = render.variables, render.result(), sequence.decode("latin-1")
        if any(_PLACEHOLDER.findall(each) != [*map(str, range(len(roles)))] for each in texts):
            return None
        request, text, pieces = (_PLACEHOLDER.sub("%s", each.replace("%", "%%")) for each in texts)
        return Layout(request, text, pieces.encode("latin-1"))

    def _start_marked(self, conversation: Conversation, add_generation_prompt: bool) -> Callable[[], bytes]:
        probe, tools, variables = self.probe, self._special.hidden(conversation.tools), dict[str, Any]()
        if conversation.variables:
            for name in (unread := unread_variables(probe.source, conversation.variables)):
                self._warn(f"The chat template doesn't take {name}, which a record's chat_template_kwargs sets.")
            variables = {key: each for key, each in conversation.variables.items() if key not in unread}
            # Longer values are content, and new probes for each would take far longer than the record.
            switches = {key: each for key, each in variables.items() if len(str(each)) <= _LONGEST_SWITCH}
            probe, variables = self._probe_with(json.dumps(switches, default=str)), self._special.hidden(variables)
        messages = self._as_it_takes(probe, conversation)
        plain = probe.start(messages, tools, add_generation_prompt=add_generation_prompt, **variables)
        if not conversation.scored:
            return lambda: tagged(self._special.split(plain.result().replace(KEPT_TAG, THINK[1]), []))
        with_marks = probe.start(
            [marked(each, place) if each["role"] == "assistant" else each for place, each in enumerate(messages)],
            tools,
            add_generation_prompt=add_generation_prompt,
            generation_marks=_GENERATION_MARKS,
            **variables,
        )

        def sequence() -> bytes:
            expected = plain.result().replace(KEPT_TAG, THINK[1])
            text, marks, enclosed = _without_marks(with_marks.result().replace(KEPT_TAG, THINK[1]))
            # The marks make an empty answer look like text, around which a template may put white space.
            if text != expected and not (_has_empty_answer(messages) and _unspaced(text) == _unspaced(expected)):
                raise InputError(f"the chat template rewrites the assistant's text, so its turns can't be found. {FIX}")
            roles = [None, *(each["role"] for each in messages), "user" if add_generation_prompt else None]
            spans = self._spans(probe, messages, roles, conversation.scored, text, marks, enclosed)
            return tagged(self._special.split(*spans))

        return sequence

    def as_trained(self, source: str, last_turns: Iterable[tuple[str, str]]) -> str:
        """`source`, asking with a prompt that training has. `last_turns` has each record's last prompt and answer.

        DeepSeek-R1's prompt opens a <think> that no answer without reasoning has, and Gemma 4's has an empty thought.
        """
        try:
            opening, prompt = self.probe.opening(Shape()), self.probe.prompt()
        except UnreadableError:
            return source
        ends = set()
        for before, answer in last_turns:
            if (at := (before + answer[: len(opening.anchor)]).rfind(opening.anchor)) >= 0 and opening.anchor:
                turn, unscored = (before + answer)[at + len(opening.anchor) :], len(before) - at - len(opening.anchor)
                ends.add(turn[: max(unscored, self.probe.aligned(opening.rest, turn))])
        ends = {end for end in ends if len(end) <= _LONGEST_PROMPT_END + len(opening.rest)}
        if not ends:
            return source
        trained = opening.header + (opening.rest if opening.rest in ends else max(sorted(ends), key=len))
        if trained == prompt:
            return with_own_prompt(source)
        # The question may end in the prompt's first characters, so only the header onwards is compared.
        start = min(shared_length(prompt, trained), len(opening.header) - len(opening.anchor))
        return with_prompt_replaced(with_own_prompt(source), prompt[start:], trained[start:])

    def _as_it_takes(self, probe: Probe, conversation: Conversation) -> list[Message]:
        messages, hidden = [], self._special.hidden
        last_question = max((at for at, each in enumerate(conversation.messages) if each["role"] == "user"), default=0)
        for place, message in enumerate(conversation.messages):
            role, content = message["role"], message["content"]
            own = {"role": role, "content": hidden(content)} if len(message) == 2 else hidden(message)
            if role == "assistant" and (parts := split_reasoning(content or ""))[2]:
                # These tags are the template's to read, even where they are special tokens.
                opening, reasoning, closing, answer = parts[0], hidden(parts[1]), parts[2], hidden(parts[3])
                if place > last_question and reasoning.strip() and "inline reasoning" in probe.left_out:
                    own |= self._keeping(probe, opening, reasoning, answer)
                else:
                    own["content"] = opening + reasoning + closing + answer
            if REASONING_KEYS[0] in own:
                own |= dict.fromkeys(REASONING_KEYS, own[REASONING_KEYS[0]])
            if role != "user" and (role != "assistant" or len(own) > 2):
                self._warn_if_left_out(probe, "reasoning" if REASONING_KEYS[0] in own else f"{role} messages")
            messages.append(probe.adapted(own, self._warn))
        if conversation.tools:
            self._warn_if_left_out(probe, "a record's tools")
        return messages

    def _keeping(self, probe: Probe, opening: str, reasoning: str, answer: str) -> Message:
        """For a template that would drop the <think> text of the very answer that is being trained."""
        if "reasoning" not in probe.left_out:
            return {"content": answer.lstrip("\n"), REASONING_KEYS[0]: reasoning.strip("\n")}
        if THINK[1] in probe.gaps(Shape())[0]:
            raise InputError(
                "the chat template replaces the answer's <think> text with an empty thought. Turn its thinking on in "
                "tokenizer.chat_template_kwargs, set tokenizer.chat_template=chatml, or remove the reasoning."
            )
        return {"content": (opening or THINK[0]) + reasoning + KEPT_TAG + answer}

    def _spans(
        self,
        probe: Probe,
        messages: list[Message],
        roles: list[Any],
        scored: list[int],
        text: str,
        marks: dict[int, Marks],
        enclosed: list[Span],
    ) -> tuple[str, list[Span]]:
        """Also the text, which gets an end token if the template leaves the last turn open."""
        spans, floor, done, is_scored = list[Span](), 0, 0, set(scored)
        for place, following in itertools.pairwise([*sorted(marks.keys() | is_scored), -1]):
            message, own = messages[place], marks.get(place, {})
            calls, content = message.get("tool_calls", ()), message["content"]
            if own and calls and f"c{len(calls) - 1}" not in own:
                raise InputError(
                    f"the chat template leaves out tool calls of message {place + 1}. Give each call a message of its "
                    "own, or set tokenizer.chat_template=chatml."
                )
            if not own or min(own.values()) < floor:
                if place in is_scored:
                    raise InputError(f"the chat template leaves out or moves message {place + 1}. {FIX}")
                continue
            if calls and "a" not in own and (content or "").strip():
                self._warn("The chat template leaves out the text beside some tool calls.")
            kind = "text" if "a" in own or not calls else content and ""
            reasoning: Any = ("field" if message.get(REASONING_KEYS[0]) else "inline") if "r" in own else None
            shape = Shape(roles[place], roles[place + 2], reasoning, kind, bool(calls))
            first, last, (before, floor) = min(own.values()), max(own.values()), (floor, max(own.values()))
            if self._has_tags:
                found = _take_enclosed(enclosed, last, min(marks.get(following, {}).values(), default=None))
                closing = Closing("", 0)
                with contextlib.suppress(UnreadableError):
                    closing = probe.closing(shape)
            else:
                found, closing = [(self._start(probe, shape, text, before, first), last)], probe.closing(shape)
            if not (found and place in is_scored):
                continue
            stop = _after(text, closing.end, closing.repeats, last) if closing.end else last
            if stop < 0 and shape.following and not self._has_tags:
                raise InputError(f"the end of message {place + 1} can't be found in the chat template's text. {FIX}")
            if closing.missing:
                self._warn(f"The chat template doesn't end the last answer, so {closing.missing.strip()} is added.")
                asks_again = stop >= 0 and self._special.pattern.search(text, stop)
                stop = len(text := text[: stop if asks_again else None] + closing.missing)
            found[-1] = found[-1][0], max(found[-1][1], len(text) if stop < 0 and not self._has_tags else stop)
            spans += [(max(start, done), stop) for start, stop in found]
            done = spans[-1][1]
        if not spans:
            raise InputError("the chat template's {% generation %} tags enclose no answer. Move or remove them.")
        return text, spans

    def _start(self, probe: Probe, shape: Shape, text: str, floor: int, first_mark: int) -> int:
        (anchor, count, rest, _), at = probe.opening(shape), first_mark
        for _ in range(count if anchor else 0):
            if (at := text.rfind(anchor, floor, at)) < 0:
                raise InputError(f"the start of an assistant's turn can't be found in the chat template's text. {FIX}")
        at += len(anchor)
        return at + probe.aligned(rest, text[at:first_mark]) if rest else at

    def _warn_if_left_out(self, probe: Probe, part: str) -> None:
        if part in probe.left_out:
            self._warn(f"The chat template leaves out {part}, which the model therefore never sees.")

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning(message)


def _without_marks(with_marks: str) -> tuple[str, dict[int, Marks], list[Span]]:
    """Also each message's marks, and what {% generation %} tags enclose, last first."""
    parts, at = MARK.split(with_marks), 0
    marks, enclosed = dict[int, Marks](), list[Span]()
    for text, place, kind in zip(parts[::3], parts[1::3], parts[2::3], strict=False):
        at += len(text)
        if kind == "h":
            enclosed[-1] = enclosed[-1][0], at
        elif kind == "g":
            enclosed.append((at, at))
        else:  # A call's name may come again, before its result.
            marks.setdefault(int(place), {}).setdefault(kind, at)
    return "".join(parts[::3]), marks, enclosed[::-1]


def _has_empty_answer(messages: list[Message]) -> bool:
    return any(
        each["role"] == "assistant" and not split_reasoning(each["content"] or "")[3].strip() for each in messages
    )


def _unspaced(text: str) -> str:
    return "".join(text.split())


def _take_enclosed(enclosed: list[Span], last_mark: int, next_mark: int | None) -> list[Span]:
    """Those that start before the turn's last mark, and any that go on from them and aren't the next turn's."""
    found = list[Span]()
    while enclosed and (
        enclosed[-1][0] <= last_mark
        or next_mark is None
        or (found and found[-1][1] == enclosed[-1][0] and enclosed[-1][1] < next_mark)
    ):
        found.append(enclosed.pop())
    return found


def _after(text: str, end: str, count: int, at: int) -> int:
    """The place after the `count`th `end`, or -1."""
    for _ in range(count):
        if (at := text.find(end, at)) < 0:
            return at
        at += len(end)
    return at
