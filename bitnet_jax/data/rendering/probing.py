"""What a chat template takes, and what it writes around the assistant's turn, found by rendering probe conversations.

The assistant's text carries marks, so a rendering shows where it went. All other text in a probe is `OTHER`.
"""

import contextlib
import functools
import itertools
import json
import re
from collections.abc import Callable, Collection, Mapping
from datetime import datetime
from typing import Any, Literal, NamedTuple

from bitnet_jax.data.chat_templates import spelled_tokens, with_own_prompt
from bitnet_jax.data.rendering.messages import REASONING_KEYS, THINK, Message, split_reasoning
from bitnet_jax.data.rendering.pieces import SpecialTokens, shared_length
from bitnet_jax.data.tokenizers.base import Tokenizer
from bitnet_jax.errors import InputError
from bitnet_jax.system.jinja_sandbox import Render, TemplateLimitError, start_render

# Letters and digits pass through JSON, `trim` and the like unchanged.
NONCE = "Zq7xK4vJ"
MARK = re.compile(rf"{NONCE}(\d+)([a-z]\d*)Q")
"""A message's place, and then r before its reasoning, a and z around its content, or c0, c1... after a call's name."""
KEPT_TAG = f"</{NONCE}think>"
"""Stands for </think> where the template would cut an answer at that tag."""
FIX = (
    "Set tokenizer.chat_template to chatml, or to a copy that has {% generation %} and {% endgeneration %} around "
    "what the assistant writes."
)
OTHER = "Zq7bOther"  # Mistral's templates want nine characters in a call's id.
_TAG_START = re.compile(r"<[^<>\s]*\Z")
_TOOL = {"name": "f", "description": OTHER, "parameters": {"type": "object", "properties": {}, "required": []}}


class Shape(NamedTuple):
    """All that a template's text around an assistant's message is taken to depend on."""

    previous: str | None = "user"
    following: str | None = None
    reasoning: Literal["field", "inline"] | None = None
    content: str | None = "text"
    has_calls: bool = False


class Opening(NamedTuple):
    """A turn starts after the `repeats`th `anchor` before its first mark, and after as much of `rest` as follows."""

    anchor: str
    repeats: int
    rest: str
    header: str
    """From the previous message's text through the anchor."""


class Closing(NamedTuple):
    """A turn ends with the `repeats`th `end` after its last mark. A last turn that nothing ends gets `missing`."""

    end: str
    repeats: int
    missing: str = ""


def _call(name: str, call_id: str = "a1b2c3d4e", value: str = "v") -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": {"k": value}}}


def _said(role: str, content: str | None = OTHER, **fields: Any) -> Message:
    return {"role": role, "content": content, **fields}


QUESTION, ANSWER = _said("user"), _said("assistant")
_RESULT = _said("tool", name=OTHER, tool_call_id=OTHER)
_BEFORE = {
    None: [],
    "system": [_said("system")],
    "user": [QUESTION],
    "assistant": [QUESTION, ANSWER],
    "tool": [QUESTION, _said("assistant", "", tool_calls=[_call(OTHER, OTHER, OTHER)]), _RESULT],
}
_AFTER = {"user": [], "system": [_said("system")], "assistant": [ANSWER], "tool": [_RESULT, ANSWER]}


def marked(message: Message, place: int) -> Message:
    """A mark stands inside any white space, which a template may trim."""

    def around(text: str, first: str, last: str | None = None) -> str:
        start, stop = len(text) - len(text.lstrip()), len(text.rstrip()) or len(text)
        end = f"{NONCE}{place}{last}Q" if last else ""
        return f"{text[:start]}{NONCE}{place}{first}Q{text[start:stop]}{end}{text[stop:]}"

    content, result = message["content"], dict(message)
    if calls := message.get("tool_calls"):
        names = (f"{call['function']['name']}{NONCE}{place}c{number}Q" for number, call in enumerate(calls))
        pairs = zip(calls, names, strict=True)
        result["tool_calls"] = [call | {"function": call["function"] | {"name": name}} for call, name in pairs]
    if reasoning := message.get(REASONING_KEYS[0], "").strip():
        result |= dict.fromkeys(REASONING_KEYS, around(message[REASONING_KEYS[0]], "r"))
    if not calls or (content or "").strip():
        opening, reasoning, closing, answer = split_reasoning(content.replace(KEPT_TAG, THINK[1]))
        closing = KEPT_TAG if KEPT_TAG in content else closing
        reasoning = around(reasoning, "r") if reasoning.strip() else reasoning
        result["content"] = opening + reasoning + closing + around(answer, "a", "z")
    return result


class Probe:
    def __init__(
        self,
        source: str,
        variables: Mapping[str, Any],
        special: SpecialTokens,
        stop_tokens: Collection[str],
        today: datetime | None,
    ) -> None:
        self.source, self.variables, self.special = source, variables, special
        self._stop_tokens, self._today = stop_tokens, today
        self.opening, self.closing = functools.cache(self._opening), functools.cache(self._closing)
        self.gaps, self._call_text = functools.cache(self._gaps), functools.cache(self._render_call)

    def start(self, messages: list[Message], tools: Any = None, source: str | None = None, **variables: Any) -> Render:
        """The messages are `adapted`."""
        no_tools, as_parts, filler = self._needs
        if as_parts or filler:
            messages = _with_needs(messages, as_parts, filler)
        given = {"messages": messages, "tools": tools or no_tools, "documents": None, "add_generation_prompt": False}
        return start_render(source or self.source, self._today, {**given, **self.variables, **variables})

    def tried(self, messages: list[Message], tools: Any = None, **variables: Any) -> str | None:
        """None if the template refuses them."""
        messages = [self.adapted(each, lambda _: None) for each in messages]
        return _unless_refused(self.start(messages, tools, with_own_prompt(self.source), **variables))

    def adapted(self, message: Message, warn: Callable[[str], None]) -> Message:
        """Tool calls in the form that the template takes. That is the given one, where the template shows it."""
        if not (calls := message.get("tool_calls")):
            return message
        content, arguments = message["content"], [call["function"]["arguments"] for call in calls]
        objects = [json.loads(each) if isinstance(each, str) else each for each in arguments]
        forms = [*itertools.product((None, "") if content is None else ("", None), (False, True))]
        usable = [form for form in forms if NONCE in (self._call_text(*form) or "")]
        if not usable and any(self._call_text(*form) is not None for form in forms):
            warn("The chat template has no place for tool calls, so each is written in <tool_call> tags, as JSON.")
            written = (call["function"] | {"arguments": each} for call, each in zip(calls, objects, strict=True))
            tags = (f"<tool_call>\n{json.dumps(each, ensure_ascii=False)}\n</tool_call>" for each in written)
            rest = {key: value for key, value in message.items() if key != "tool_calls"}
            return rest | {"content": "\n".join(filter(None, [content, *tags]))}
        empty, as_text = (usable or forms)[0]
        if as_text:
            arguments = [each if isinstance(each, str) else json.dumps(each, ensure_ascii=False) for each in arguments]
        elif self._call_text(empty, True) != self._call_text(empty, False):  # It would quote the JSON again, or fail.
            arguments = objects
        pairs = zip(calls, arguments, strict=True)
        calls = [call | {"function": call["function"] | {"arguments": each}} for call, each in pairs]
        return message | {"content": content or empty, "tool_calls": calls}

    def prompt(self, previous: str | None = "user") -> str:
        """What follows the last message's text when the template asks for an answer."""
        if previous in (None, "system"):  # Few templates ask without a question.
            return self.gaps(Shape(previous))[0]
        return (self.tried(_BEFORE[previous], add_generation_prompt=True) or "").rpartition(OTHER)[2]

    def aligned(self, first: str, second: str) -> int:
        """`shared_length`, but it ends inside no special token or <tag>."""
        if (length := shared_length(first, second)) == len(first):
            return length
        cut = [token.start() for token in self.special.pattern.finditer(first) if token.start() < length < token.end()]
        return cut[0] if cut else tag.start() if (tag := _TAG_START.search(first, 0, length)) else length

    def shows(self, *messages: Message, tools: Any = None) -> bool:
        """False only if the template takes these messages, and writes none of their marked text."""
        return (text := self.tried([*messages], tools)) is None or NONCE in text

    @functools.cached_property
    def left_out(self) -> set[str]:
        trials = {
            "system messages": self.shows(_said("system", NONCE), QUESTION, ANSWER),
            "tool messages": self.shows(*_BEFORE["tool"][:2], _RESULT | {"content": NONCE}, ANSWER),
            "a record's tools": self.shows(
                QUESTION, ANSWER, tools=[{"type": "function", "function": _TOOL | {"name": NONCE}}]
            ),
            "reasoning": self.shows(QUESTION, ANSWER | dict.fromkeys(REASONING_KEYS, NONCE)),
            "inline reasoning": self.shows(QUESTION, _said("assistant", f"{NONCE.join(THINK)}{OTHER}")),
        }
        return {part for part, is_shown in trials.items() if not is_shown}

    @functools.cached_property
    def after_reasoning(self) -> tuple[str, str] | None:
        """The text before an answer's reasoning, and that between the two."""
        for shape in (Shape(reasoning="field"), Shape(reasoning="field", content="", has_calls=True)):
            with contextlib.suppress(UnreadableError):
                if (
                    inner := self.gaps(shape)[2].get("r", "").removeprefix("text")
                ):  # Gemma 4 may write reasoning only before a call.
                    token = shape.has_calls and self.special.pattern.search(inner)
                    return self.gaps(shape)[0], inner[: token.end()] if token else inner
        return None

    @functools.cached_property
    def turn_ends(self) -> list[str]:
        """The special tokens that end an answer, first the last answer's, or a call."""
        calls = Shape(content="", has_calls=True)
        ends, inner = [], self.special.pattern.findall((self.after_reasoning or ("", ""))[1])
        for shape in (Shape(), Shape(following="user"), calls, calls._replace(following="tool")):
            with contextlib.suppress(UnreadableError):
                closing = self.closing(shape)
                ends += self.special.pattern.findall(closing.missing or closing.end)[-1:]
        two = marked(_said("assistant", "", tool_calls=[_call("f"), _call("g")]), 0)
        inner += self.special.pattern.findall("".join(MARK.split(self.tried([QUESTION, two]) or "")[3:-1:3]))
        return [*dict.fromkeys([*ends[:1], *(end for end in ends if end not in inner)])]

    @functools.cached_property
    def _needs(self) -> tuple[list[Any] | None, bool, bool]:
        """Some templates take only a list of tools, or content in parts, or answers that have a reasoning field."""
        choices = [*itertools.product((None, list[Any]()), (False, True), (False, True))]
        for no_tools, as_parts, filler in choices:
            messages = _with_needs([QUESTION, _said("assistant", NONCE)], as_parts, filler)
            given = {"messages": messages, "tools": no_tools, "documents": None, "add_generation_prompt": False}
            text = _unless_refused(start_render(self.source, self._today, {**given, **self.variables})) or ""
            if OTHER in text and NONCE in text:
                return no_tools, as_parts, filler
        return choices[0]

    def _render_call(self, content: str | None, as_text: bool) -> str | None:
        call = _call(NONCE)
        call["function"]["arguments"] = '{"k": "v"}' if as_text else {"k": "v"}
        text = _unless_refused(self.start([QUESTION, _said("assistant", content, tool_calls=[call])]))
        return None if text is None or "None" in text.rpartition(OTHER)[2] else text

    def _gaps(self, shape: Shape) -> tuple[str, str, dict[str, str]]:
        """The template's text before such a message's first mark, after its last, and after each of the others."""
        own = _said("assistant", shape.content, **{"tool_calls": [_call("f")]} if shape.has_calls else {})
        own |= dict.fromkeys(REASONING_KEYS * (shape.reasoning == "field"), "text")
        own |= {"content": f"{'text'.join(THINK)}{shape.content or ''}"} if shape.reasoning == "inline" else {}
        own = marked(self.adapted(own, lambda _: None), 0)
        after = [*_AFTER[shape.following], QUESTION, ANSWER] if shape.following else []
        after = [each | {"tool_call_id": "a1b2c3d4e"} if each is _RESULT else each for each in after]
        text = self.tried([*_BEFORE[shape.previous], own, *after]) or ""
        marks = sorted(
            {found[2]: found.span() for found in reversed([*MARK.finditer(text)])}.items(), key=lambda each: each[1]
        )
        if not marks or OTHER in text[marks[0][1][0] : marks[-1][1][1]]:
            raise UnreadableError(f"the assistant's turn can't be found in what the chat template writes. {FIX}")
        before, after_text = text[: marks[0][1][0]], MARK.sub("", text[marks[-1][1][1] :])
        if shape.previous == "user" and OTHER not in before:
            raise UnreadableError(f"the chat template doesn't write the question before its answer. {FIX}")
        inner = {kind: text[span[1] : following[0]] for (kind, span), (_, following) in itertools.pairwise(marks)}
        return before.rpartition(OTHER)[2], after_text.partition(OTHER)[0], inner

    def _variants(self, shape: Shape) -> list[tuple[str, str, dict[str, str]]]:
        """As the conversation's last message, and in an earlier round. Many templates write the two differently."""
        last = self.gaps(shape._replace(following=None))
        for following in (shape.following, *("tool",) * shape.has_calls, "user"):
            with contextlib.suppress(UnreadableError):
                if following:
                    return [last, self.gaps(shape._replace(following=following))]
        return [last, last]

    def _opening(self, shape: Shape) -> Opening:
        """A turn starts where it parts from the prompt that asks for it."""
        prompt, openings = self.prompt(shape.previous), []
        asked, answered = self.tried([QUESTION], add_generation_prompt=True), self.tried([QUESTION, ANSWER])
        if asked and answered and asked.partition(OTHER)[0] != answered.partition(OTHER)[0]:
            raise UnreadableError(f"the chat template writes a question differently once it has an answer. {FIX}")
        for before, _, _ in self._variants(shape):
            used = cut = self.aligned(prompt, before)
            tokens = [*self.special.pattern.finditer(prompt, used)]
            if tokens and (at := before.rfind(tokens[-1][0], cut)) >= 0:  # They part for a while before the header.
                length = self.aligned(prompt[tokens[-1].start() :], before[at:])
                used, cut = tokens[-1].start() + length, at + length
            at = max([0, *(token.start() for token in self.special.pattern.finditer(before, 0, cut))])
            openings.append(Opening(before[at:cut], before.count(before[at:cut], at), prompt[used:], before[:cut]))
        return max(openings, key=lambda opening: len(opening.rest))

    def _closing(self, shape: Shape) -> Closing:
        """A token that the last turn and an earlier one share ends a turn. Failing that, each one's next does."""
        last, earlier = (self._before_next_header(after) for _, after, _ in self._variants(shape))
        shared, eos = self.aligned(last, earlier), self.variables["eos_token"]
        answer = self.closing(Shape()) if shape.has_calls else Closing("", 0)
        # As in GLM, whose turns end only with the header of the next.
        is_open = bool(answer.missing) and not self.special.pattern.search(answer.end)

        def end_in(after: str) -> re.Match[str] | None:
            tokens = [*self.special.pattern.finditer(after)]
            common = [token for token in tokens if token.end() <= shared]
            stops, own = (
                [each for each in common if each[0] in (*self._stop_tokens, answer.end)],
                tokens[len(common) :][:1],
            )
            return next(iter(stops + own * is_open + common[-1:] + own), None)

        final, other = end_in(last), end_in(earlier)
        if end := other if shape.following else final:
            closing = Closing(end[0], end.string.count(end[0], 0, end.end()))
        else:
            text = re.findall(r'[^\s"}]*\s*\Z', last[:shared])[0] if shape.has_calls else last[:shared]
            closing = Closing(text, last.count(text, 0, shared))
        if shape.following:
            return closing
        if other and (final is None or (is_open and other.end() > len(last))):
            space = earlier[shared : other.start()]
            return closing._replace(missing=space[len(space.rstrip()) :] + other[0])
        is_ambiguous = final and final[0] in (self.after_reasoning or ("", ""))[1] and final[0] not in self._stop_tokens
        return closing._replace(missing=eos * bool(final is None or is_ambiguous))

    def _before_next_header(self, after: str) -> str:
        """Some templates always ask for another answer. Its header starts with the conversation's first token."""
        opening = (self.tried([QUESTION]) or "").removeprefix(self.variables.get("bos_token", ""))
        first, later = self.special.pattern.findall(opening)[:1], self.special.pattern.findall(self.gaps(Shape())[1])
        return after.partition(first[0])[0] if first and first[0] in later[1:] and first != later[:1] else after


class UnreadableError(InputError):
    """The template refuses a probe, or hides its turns."""


def written_tokens(source: str, tokenizer: Tokenizer) -> list[str]:
    """What looks like a special token in a template or in its output, and any other one word that ends its turns."""

    def probe(tokens: list[str]) -> Probe:
        special, end = SpecialTokens([*tokenizer.special_tokens, *tokens]), tokenizer.eos_token
        return Probe(source, {"bos_token": end, "eos_token": end}, special, [end], None)

    trials = ([_said("system"), QUESTION, ANSWER], [QUESTION, ANSWER, QUESTION], [*_BEFORE["tool"], ANSWER])
    tokens = [
        *dict.fromkeys(spelled_tokens(source) + spelled_tokens("".join(filter(None, map(probe([]).tried, trials)))))
    ]
    with contextlib.suppress(UnreadableError):
        closing = (own := probe(tokens)).closing(Shape(following="user")).end.strip()
        tokens += [closing] * bool(
            re.fullmatch(r"[^\w\s]\S+[^\w\s]", closing) and not own.special.pattern.search(closing)
        )
    return tokens


def _with_needs(messages: list[Message], as_parts: bool, filler: bool) -> list[Message]:
    filled = [dict.fromkeys(REASONING_KEYS * (filler and each["role"] == "assistant"), "") | each for each in messages]
    return [
        each | {"content": [{"type": "text", "text": each["content"] or ""}]} if as_parts else each for each in filled
    ]


def _unless_refused(render: Render) -> str | None:
    try:
        return render.result()
    except TemplateLimitError:
        raise
    except InputError:
        return None
