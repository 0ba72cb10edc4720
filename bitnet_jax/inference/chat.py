"""A conversation, in the model's chat template where it has one."""

import json
import logging
import re
import time
from collections.abc import Iterator
from typing import Any, NoReturn

from bitnet_jax.errors import InputError, import_extra
from bitnet_jax.inference.language_model import LanguageModel
from bitnet_jax.inference.sampling import count_of
from bitnet_jax.inference.text_stream import stop_strings

log = logging.getLogger(__name__)

PLAIN_STOP = "\nUser:"
# A lone surrogate, which no valid text holds. It hides a special token that a message spells.
_GUARD = "\ud800"

Message = dict[str, str]


class Chat:
    """Keeps the messages and their KV cache. When the context fills up, the oldest turns are dropped."""

    def __init__(self, model: LanguageModel, system: str | None = None) -> None:
        self.model = model
        self.messages: list[Message] = [{"role": "system", "content": system}] if system else []
        self._reader = model.reader(1, 1)
        spellings = sorted(model.conventions.special_tokens, key=len, reverse=True)
        self._special = re.compile(f"({'|'.join(map(re.escape, spellings)) or '(?!)'})")
        if model.conventions.chat_template is None:
            log.warning('This model has no chat template, so it is given a plain "User:" and "Assistant:" transcript.')

    def reply(self, text: str, max_new_tokens: int = 256, temperature: float = 0.7, **options: Any) -> Iterator[str]:
        """Yield the answer to `text` as it is written. The options are those of `generate`."""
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
        for _, piece in self.model.pieces([ids], max_new_tokens, temperature, reader=self._reader, **options):
            if piece := piece if answer else piece.lstrip():
                answer += piece
                yield piece
        self.messages = [*messages, {"role": "assistant", "content": answer}]

    def encode(self, messages: list[Message]) -> list[int]:
        """The prompt for the next answer. Only the template can write a special token; messages stay text."""
        guarded = [
            message | {"content": self._special.sub(lambda found: _GUARD.join(found[0]), message["content"])}
            for message in messages
        ]
        conventions, ids = self.model.conventions, []
        if conventions.chat_template is None:
            text = "".join(f"{turn['role'].title()}: {turn['content']}\n" for turn in guarded) + "Assistant:"
            ids = [] if conventions.bos_id is None else [conventions.bos_id]
        else:
            text = _render(conventions.chat_template, messages=guarded, **conventions.template_variables)
        for index, part in enumerate(self._special.split(text)):
            is_special = index % 2
            ids += (
                [conventions.special_tokens[part]]
                if is_special
                else self.model.tokenizer.encode(part.replace(_GUARD, ""))
            )
        return ids


def _render(template: str, **variables: Any) -> str:
    """In Jinja's sandbox, with the helpers that transformers gives a template."""
    jinja = import_extra("jinja2", "hf", "A chat template")
    sandbox = import_extra("jinja2.sandbox", "hf", "A chat template")

    def refuse(message: str) -> NoReturn:
        raise jinja.TemplateError(message)

    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.globals.update(raise_exception=refuse, strftime_now=time.strftime)
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, ensure_ascii=False, **options)
    try:
        return environment.from_string(template).render(add_generation_prompt=True, **variables)
    except Exception as error:  # A template is a program, so it can fail in any way that Python can.
        raise InputError(
            f"The model's chat template fails: {error}. Use `generate` with a prompt of your own."
        ) from error
