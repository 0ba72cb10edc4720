"""The one way from text or a conversation to ids and loss weights."""

import dataclasses
import functools
import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

from bitnet_jax.data.chat_templates import BUILT_IN
from bitnet_jax.data.rendering.conventions import Conventions
from bitnet_jax.data.rendering.messages import Conversation, read_conversation
from bitnet_jax.data.rendering.pieces import Kind, Piece, SpecialTokens, shared_length
from bitnet_jax.data.rendering.turns import ChatTemplate
from bitnet_jax.data.tokenizers.base import Place, Tokenizer, as_utf8
from bitnet_jax.errors import InputError

Content = str | Conversation | Sequence[Mapping[str, Any]]


class Rendered(NamedTuple):
    ids: list[int]
    weights: list[float]
    """How much predicting each token counts: 1 or 0. The first is only ever read, so it has 0."""
    text: str
    """What the ids stand for, with special tokens spelled out."""


@dataclass(frozen=True, eq=False)
class Renderer:
    """`render` is `frame` and then `encode`. The token cache calls those apart, as it may learn a tokenizer between."""

    tokenizer: Tokenizer
    conventions: Conventions = Conventions()
    today: datetime | None = None
    """For templates that write the date. By default it is the real one."""

    def render(
        self, content: Content, *, add_generation_prompt: bool = False, as_tokens: Collection[str] = ()
    ) -> Rendered:
        """A text is scored whole, and nothing closes it. Of a conversation, the assistant's turns are scored.

        `add_generation_prompt` ends a conversation with the opening of the assistant's next turn. Content that spells
        a special token stays text, unless it is a plain text and that spelling is in `as_tokens`.
        """
        return self.encode(self.frame(content, add_generation_prompt=add_generation_prompt, as_tokens=as_tokens))

    def frame(
        self, content: Content, *, add_generation_prompt: bool = False, as_tokens: Collection[str] = ()
    ) -> list[Piece]:
        if isinstance(content, str):
            as_utf8(content)
            return SpecialTokens(set(as_tokens) & self.special_tokens.keys()).split(content, [(0, len(content))])
        conversation = content if isinstance(content, Conversation) else read_conversation(content)
        return self.template.pieces(conversation, add_generation_prompt)

    def frame_fields(self, literals: Sequence[str], values: Sequence[str], is_scored: bool) -> list[Piece]:
        """A template such as `data.prompt_key`, with its fields' values between its literal parts."""
        text = self.special.filled(literals, values)
        return self.special.split(text, [(0, len(text))] * is_scored)

    def frame_response(self, prompt: list[Piece], response: list[Piece]) -> list[Piece]:
        """The two are encoded apart, as they are when the model is asked, and the end of text follows."""
        end = Piece(self.tokenizer.eos_token, True, Kind.SPECIAL)
        if not prompt and self.conventions.bos_id is None:  # As `generate` opens an empty prompt.
            prompt = [end._replace(is_scored=False)]
        elif prompt and response and response[0].kind == Kind.TEXT:
            response = [response[0]._replace(kind=Kind.APART), *response[1:]]
        has_end = any(piece.kind == Kind.SPECIAL and piece.text in self.stop_tokens for piece in response[-1:])
        return [*prompt, *response, *[end] * (not has_end)]

    def encode(self, pieces: Sequence[Piece]) -> Rendered:
        ids: list[int] = []
        scored: list[bool] = []
        for number, span in enumerate(_spans(pieces)):
            if span[0].kind == Kind.SPECIAL:
                ids.append(self.special_tokens[span[0].text])
                scored.append(span[0].is_scored)
            else:
                own_ids, own_scored = self._encode_span(span, is_first=number == 0)
                ids += own_ids
                scored += own_scored
        text, bos_id = "".join(piece.text for piece in pieces), self.conventions.bos_id
        if bos_id is not None and ids[:1] != [bos_id]:  # Some templates write it, and some leave that to the caller.
            ids, scored, text = [bos_id, *ids], [False, *scored], self.spell([bos_id]) + text
        return Rendered(ids, [float(each and place > 0) for place, each in enumerate(scored)], text)

    def spell(self, ids: Sequence[int]) -> str:
        """Like `Tokenizer.decode`, but it shows special tokens, and every space."""
        content = b"".join(self._spellings.get(token) or self.tokenizer.token_bytes[token] for token in ids)
        return content.decode(errors="replace")

    def for_conversations(self) -> Conventions:
        """With all that another program needs to frame conversations as this does, and to stop."""
        ends = {self.special_tokens[self.template.turn_end]} if self.template.turn_end else set()
        return dataclasses.replace(
            self.conventions,
            stop_ids=self.conventions.stop_ids | ends - {self.tokenizer.eos_id},
            special_tokens=self.special_tokens,
            chat_template=self._template_with_bos(),
            template_variables=self._variables,
        )

    def asks_within_a_token(self) -> bool:
        """Whether a prompt's last token isn't the one that stands before the answer in a whole conversation."""
        messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "the"}]
        try:
            prompt, whole = self.render(messages[:1], add_generation_prompt=True), self.render(messages)
        except InputError:  # A char tokenizer may lack these letters.
            return False
        return whole.text.startswith(prompt.text) and whole.ids[: len(prompt.ids)] != prompt.ids

    def opening_id(self) -> int | None:
        """The token at which `model.document_mask` starts afresh. None if a conversation has it between its turns."""
        token = self.tokenizer.eos_id if self.conventions.bos_id is None else self.conventions.bos_id
        is_between = self.conventions.chat_template and self.template.has_between_turns(self.spell([token]))
        return None if is_between else token

    @functools.cached_property
    def special_tokens(self) -> dict[str, int]:
        return {**self.tokenizer.special_tokens, **self.conventions.special_tokens}

    @functools.cached_property
    def special(self) -> SpecialTokens:
        return SpecialTokens(self.special_tokens)

    @functools.cached_property
    def stop_tokens(self) -> set[str]:
        stop_ids = {self.tokenizer.eos_id, *self.conventions.stop_ids}
        return {spelling for spelling, token in self.special_tokens.items() if token in stop_ids}

    @functools.cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self._source, self._variables, self.special, self.stop_tokens, self.today)

    @property
    def _source(self) -> str:
        return self.conventions.chat_template or BUILT_IN["plain"]

    @property
    def _variables(self) -> dict[str, str]:
        bos_id = self.conventions.bos_id
        opening = {} if bos_id is None else {"bos_token": self.spell([bos_id])}
        return {**opening, "eos_token": self.tokenizer.eos_token, **self.conventions.template_variables}

    def _template_with_bos(self) -> str:
        """transformers adds no BOS token to a conversation, so the template must."""
        if self.conventions.bos_id is None or self.template.opens_with(self._variables["bos_token"]):
            return self._source
        # Llama 2's tokenizer puts a space before a text, but not after a token. The template must then write it.
        loses_space = self.tokenizer.encode_part("a", "first") != self.tokenizer.encode_part("a", "after_token")
        needs_space = loses_space and not self.template.opens_with((" ", *self.special_tokens))
        return "{{- bos_token }}" + "{{- ' ' }}" * needs_space + self._source

    @functools.cached_property
    def _spellings(self) -> dict[int, bytes]:
        return {token: spelling.encode() for spelling, token in self.special_tokens.items()}

    def _encode_span(self, span: list[Piece], is_first: bool) -> tuple[list[int], list[bool]]:
        """It is encoded whole, as other programs do. A token that spans two pieces goes with the later one."""
        place: Place = "within" if span[0].kind == Kind.APART else "first" if is_first else "after_token"
        texts = list(itertools.accumulate(piece.text for piece in span))
        ids, scored = self.tokenizer.encode_part(texts[-1], place), list[bool]()
        for piece, text in zip(span[:-1], texts, strict=False):
            alone = self.tokenizer.encode_part(text, place)
            count, spellings = shared_length(ids, alone), self.tokenizer.token_bytes
            room = sum(len(spellings[token]) for token in alone[count:])  # What follows may split its last tokens.
            while room and count < len(ids) and len(spellings[ids[count]]) <= room:
                room, count = room - len(spellings[ids[count]]), count + 1
            scored += [piece.is_scored] * (count - len(scored))
        return ids, scored + [span[-1].is_scored] * (len(ids) - len(scored))


def _spans(pieces: Sequence[Piece]) -> list[list[Piece]]:
    """Each is a special token, or text that is encoded in one go."""
    spans: list[list[Piece]] = []
    for piece in pieces:
        if spans and piece.kind == Kind.TEXT and spans[-1][0].kind != Kind.SPECIAL:
            spans[-1].append(piece)
        else:
            spans.append([piece])
    return spans
