"""The one way from text or a conversation to ids and loss weights."""

import dataclasses
import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

from bitnet_jax.data.chat_templates import BUILT_IN
from bitnet_jax.data.flags import split_flags
from bitnet_jax.data.rendering.conventions import Conventions
from bitnet_jax.data.rendering.framed import FramedEncoder, tagged, untagged
from bitnet_jax.data.rendering.messages import Conversation, read_conversation
from bitnet_jax.data.rendering.pieces import Kind, Piece, SpecialTokens
from bitnet_jax.data.rendering.probing import ANSWER, OTHER, QUESTION
from bitnet_jax.data.rendering.turns import ChatTemplate
from bitnet_jax.data.tokenizers.base import Tokenizer, as_utf8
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
        conversation = content if isinstance(content, Conversation) else read_conversation(content).checked()
        return untagged(self.template.start(conversation, add_generation_prompt)())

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
        ids, scored = split_flags(self.encoder.encode(tagged(pieces)))
        text, opening = "".join(piece.text for piece in pieces), self.spell(ids[:1])
        lacks_bos = ids[:1].tolist() == [self.conventions.bos_id] and not (
            pieces and pieces[0][::2] == (opening, Kind.SPECIAL)
        )
        return Rendered(ids.tolist(), scored.astype(float).tolist(), opening * lacks_bos + text)

    def spell(self, ids: Iterable[int]) -> str:
        """Like `Tokenizer.decode`, but it shows special tokens, and every space."""
        content = b"".join(self.spellings.get(token) or self.tokenizer.token_bytes[token] for token in ids)
        return content.decode(errors="replace")

    def for_conversations(self, last_turns: Iterable[tuple[str, str]] = ()) -> Conventions:
        """With all that another program needs to frame conversations as this does, and to stop.

        `last_turns` is a sample of training's prompts and answers, which the generation prompt is made to agree with.
        """
        ends = {self.special_tokens[end] for end in self.template.probe.turn_ends}
        return dataclasses.replace(
            self.conventions,
            stop_ids=self.conventions.stop_ids | ends - {self.tokenizer.eos_id},
            special_tokens=self.special_tokens,
            chat_template=self.template.as_trained(self._template_with_bos(), last_turns),
            template_variables=self._variables,
        )

    @property
    def turn_end(self) -> str | None:
        """The special token that closes the last answer."""
        return next(iter(self.template.probe.turn_ends), None)

    def asks_within_a_token(self) -> bool:
        """Whether a prompt's last token isn't the one that stands before the answer in a whole conversation."""
        messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "the"}]
        try:
            prompt, whole = (
                self.render(messages[:1], add_generation_prompt=True),
                self.render(Conversation(messages, [])),
            )
        except InputError:  # A char tokenizer may lack these letters.
            return False
        return whole.text.startswith(prompt.text) and whole.ids[: len(prompt.ids)] != prompt.ids

    def opening_id(self) -> int | None:
        """The token at which `model.document_mask` starts afresh. None if a conversation has it between its turns."""
        token = self.tokenizer.eos_id if self.conventions.bos_id is None else self.conventions.bos_id
        text = self.conventions.chat_template and self.template.probe.tried([QUESTION, ANSWER, QUESTION])
        return None if self.spell([token]) in (text or "").rpartition(OTHER)[0].rpartition(OTHER)[2] else token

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
        text = self.conventions.bos_id is not None and self.template.probe.tried([QUESTION])
        if not text or text.startswith(self._variables["bos_token"]):
            return self._source
        # Llama 2's tokenizer puts a space before a text, but not after a token. The template must then write it.
        first, later = (self.tokenizer.encode_parts([(b"a", place)])[0].tolist() for place in ("first", "after_token"))
        needs_space = first != later and not text.startswith((" ", *self.special_tokens))
        return "{{- bos_token }}" + "{{- ' ' }}" * needs_space + self._source

    @functools.cached_property
    def spellings(self) -> dict[int, bytes]:
        return {token: spelling.encode() for spelling, token in self.special_tokens.items()}

    @functools.cached_property
    def encoder(self) -> FramedEncoder:
        return FramedEncoder(self.tokenizer, self.special_tokens, self.conventions.bos_id)
