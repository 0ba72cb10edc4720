"""A conversation, in the model's chat template where it has one."""

import dataclasses
import logging
from collections.abc import Iterator
from typing import Any

from bitnet_jax.data.rendering.messages import Conversation
from bitnet_jax.data.rendering.renderer import Renderer
from bitnet_jax.inference.language_model import LanguageModel
from bitnet_jax.inference.sampling import count_of
from bitnet_jax.inference.text_stream import stop_strings

log = logging.getLogger(__name__)

TEMPERATURE = 0.7
"""For a model that has no default of its own."""
PLAIN_STOP = "\nUser:"
# For a base model, which would take the end of text in the template `plain` for the start of another document.
_TRANSCRIPT = "{% for turn in messages %}{{ turn.role | title }}: {{ turn.content }}\n{% endfor %}Assistant:"

Message = dict[str, str]


class Chat:
    """Keeps the messages and their KV cache. When the context fills up, the oldest turns are dropped."""

    def __init__(self, model: LanguageModel, system: str | None = None) -> None:
        self.model = model
        self.messages: list[Message] = [{"role": "system", "content": system}] if system else []
        self.finish_reason: str | None = None
        """Of the last reply, as in `Completion`: "length" if `max_new_tokens` cut it off."""
        self.reasoning = ""
        """What the model wrote before its last answer."""
        self._reader = model.reader(1, 1)
        self._renderer = model.renderer
        if model.conventions.chat_template is None:
            log.warning('This model has no chat template, so it is given a plain "User:" and "Assistant:" transcript.')
            self._renderer = Renderer(
                model.tokenizer, dataclasses.replace(model.conventions, chat_template=_TRANSCRIPT)
            )
        self._to_heal = [0] * self._renderer.asks_within_a_token()

    def reply(
        self, text: str, max_new_tokens: int = 256, temperature: float | None = None, **options: Any
    ) -> Iterator[str]:
        """Yield the answer to `text` as it is written, after any reasoning. The options are those of `generate`."""
        if temperature is None:
            temperature = self.model.conventions.sampling.get("temperature", TEMPERATURE)
        messages, context = [*self.messages, {"role": "user", "content": text}], self.model.config.context
        max_new_tokens = count_of("max_new_tokens", max_new_tokens, 0)
        first_turn = int(messages[0]["role"] == "system")
        while len(ids := self.encode(messages)) > context - min(max_new_tokens, context // 2):
            if len(messages) <= first_turn + 1:
                break
            log.info("The context is full, so the oldest turn is dropped.")
            del messages[first_turn : first_turn + 2]
        if self.model.conventions.chat_template is None:
            options["stop"] = [*stop_strings(options.get("stop")), PLAIN_STOP]
        if not self._reader.has_room(longest := len(ids) + max_new_tokens + 1):
            # It grows with the conversation: a cache for a whole context of 131,072 tokens takes gigabytes.
            self._reader = self.model.reader(1, longest)
        answer = ""
        options |= {"reader": self._reader, "as_replies": True}
        for _, completion, piece in self.model.write([ids], self._to_heal, max_new_tokens, temperature, **options):
            self.finish_reason = completion.finish_reason
            self.reasoning = completion.reply.reasoning if completion.reply is not None else ""
            if piece := piece if answer else piece.lstrip():
                answer += piece
                yield piece
        thought = {"reasoning_content": self.reasoning} if self.reasoning else {}
        self.messages = [*messages, {"role": "assistant", "content": answer, **thought}]

    def encode(self, messages: list[Message]) -> list[int]:
        """The prompt for the next answer. Only the template can write a special token; messages stay text."""
        return self._renderer.render(Conversation(messages, []).checked(), add_generation_prompt=True).ids
