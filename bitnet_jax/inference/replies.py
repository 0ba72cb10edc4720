"""A reply, taken apart as it is written: its reasoning, its answer, and the chat template's text around them."""

import codecs
import contextlib
import re
from collections.abc import Sequence

from bitnet_jax.data.rendering.messages import THINK
from bitnet_jax.data.rendering.probing import Shape, UnreadableError
from bitnet_jax.data.rendering.renderer import Renderer
from bitnet_jax.inference.text_stream import TextStream

_PROMPT_TOKENS = 128
"""How far back a prompt is searched for the opening of a thought."""


class Reply(str):
    """What the model wrote after its reasoning, with special tokens spelled out, and without its end token."""

    raw: str = ""
    """All that it wrote, in the same way."""
    reasoning: str = ""
    content: str = ""
    """The message's text alone, as a chat shows it: without special tokens or what the template puts around it."""


class ReplyForm:
    """How one model frames its replies. Any model may also reason between <think> and </think>."""

    def __init__(self, renderer: Renderer) -> None:
        self.renderer, self.thoughts, self.lead = renderer, [THINK], ""
        self.closers, self.ends, self.has_reasoning = set[str](), set[str](), False
        if renderer.conventions.chat_template is None:
            return
        probe, tokens = renderer.template.probe, renderer.special.pattern.findall
        with contextlib.suppress(UnreadableError):  # Such a template can still be chatted in.
            self.lead = probe.gaps(Shape())[0]
            for shape in (Shape(), Shape(following="user")):
                self.closers |= {*tokens(probe.gaps(shape)[1])[:1]}
                self.ends |= {*tokens(probe.closing(shape).end)}
            if (thought := probe.after_reasoning) and thought[1].strip():
                self.has_reasoning = True
                self.thoughts = [thought, THINK] if thought[0].strip() != self.lead.strip() else [THINK]


class ReplyStream(TextStream):
    """Gives only the reply's content, so stop strings don't apply to its reasoning."""

    def __init__(self, form: ReplyForm, prompt: Sequence[int], stop: Sequence[str]) -> None:
        super().__init__(stop)
        self._form, self._spell = form, codecs.getincrementaldecoder("utf-8")("replace").decode
        self._text = self._prompt = form.renderer.spell(prompt[-_PROMPT_TOKENS:])
        self._reasoning, self._content = "", ""
        self._answer_start = self._read = -1
        self._is_closed = False

    def add_token(self, token: int | None, content: bytes, final: bool) -> str:
        spelling = self._form.renderer.spellings.get(token, b"").decode() if token is not None else ""
        if self._read >= 0 and spelling in self._form.ends:  # gpt-oss's <|end|> also ends a thought.
            self.ended = final = True
        else:
            self._text += self._spell(spelling.encode() or content, final)
        if self._read < 0 and not self._find_answer(final):
            return ""
        new = ""
        for place, part in enumerate(self._form.renderer.special.pattern.split(self._text[self._read :])):
            self._is_closed |= place % 2 == 1 and part in self._form.closers
            new += "" if place % 2 or self._is_closed else part
        self._read = len(self._text)
        piece = self.add((new if self._content or not self._reasoning else new.lstrip()).encode(), final)
        self._content += piece
        return piece

    @property
    def reply(self) -> Reply:
        answer = self._text[self._answer_start :] if self._answer_start >= 0 else ""
        reply = Reply(answer.lstrip() if self._reasoning else answer)
        reply.raw, reply.reasoning, reply.content = (
            self._text[len(self._prompt) :],
            self._reasoning.strip(),
            self._content,
        )
        return reply

    def _find_answer(self, final: bool) -> bool:
        """False while the model is reasoning, or what it has written may be the start of an opening."""
        form, start = self._form, len(self._prompt)
        for opening, closing in form.thoughts:
            if (thought := self._after(opening)) is not None:
                end = _spaced(closing).search(self._text, thought)
                self._reasoning = self._text[thought : end.start() if end else None] or " "
                self._answer_start = self._read = max(end.end(), start) if end else -1
                return bool(end)
        written = "".join(self._text[start:].split())
        openings = (form.lead, *(opening for opening, _ in form.thoughts))
        if not final and any(written in "".join(each.split())[:-1] for each in openings):
            return False
        self._read = max(self._after(form.lead) or start, start)
        self._answer_start = self._read if form.has_reasoning else start
        return True

    def _after(self, opening: str) -> int | None:
        """Where `opening` ends, if the reply starts with it or with the part that the prompt leaves."""
        start, written = len(self._prompt), self._text[len(self._prompt) :]
        first = start + len(written) - len(written.lstrip())
        found = _spaced(opening).finditer(self._text, 0, first + 2 * len(opening)) if opening.strip() else ()
        return next(
            (each.end() for each in found if each.start() <= first and each.end() >= len(self._prompt.rstrip())), None
        )


def _spaced(text: str) -> re.Pattern[str]:
    """With any white space in place of its own. That after it is taken only as the template writes it."""
    return re.compile(r"\s*".join(map(re.escape, text.split())) + f"(?:{re.escape(text[len(text.rstrip()) :])})?")
