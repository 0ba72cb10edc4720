"""A record -> a pair of answers for DPO, or a prompt for GRPO."""

import json
import re
from typing import Any

from bitnet_jax.config import DataConfig
from bitnet_jax.config.fields import brief
from bitnet_jax.data.framed import Form, FramedRecord
from bitnet_jax.data.reading.decoding import with_lf
from bitnet_jax.data.reading.fields import REPEATED, field_values, look_up, parse_template
from bitnet_jax.data.reading.options import BadRecord, FileReading, ReadOptions
from bitnet_jax.data.rendering.messages import CONVERSATION_KEYS, Conversation, read_conversation
from bitnet_jax.data.rendering.pieces import Piece, shared_length

SIDES = ("chosen", "rejected")
PROMPT_KEYS = ("prompt", "question", "problem", *CONVERSATION_KEYS, "text")
_WRITTEN_TURNS = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']""")  # as in a table's cell
_NAME_THE_PROMPT = f"Put it in one of {', '.join(PROMPT_KEYS[:4])}, or name its field in data.text_key."


def keys_to_look_for(options: ReadOptions) -> tuple[str, ...]:
    """A table's header has one of these fields or templates."""
    if options.form == "pairs":
        return SIDES[:1]
    return (named,) if (named := _named_prompt(options)) else PROMPT_KEYS


class PreferenceDocuments:
    """Those of one file. For a model with a chat template a prompt is the user's message, unless prompt_key is set."""

    def __init__(self, reading: FileReading) -> None:
        assert reading.renderer
        self._reading, self._options, self._renderer = reading, reading.options, reading.renderer
        self._is_chat_model = self._renderer.conventions.chat_template is not None

    def of(self, record: Any) -> bytes:
        record = {"prompt": record} if isinstance(record, str) else record
        if not isinstance(record, dict):
            raise BadRecord("the record isn't an object with fields. Check data.format.")
        if repeated := [key for key, value in record.items() if value is REPEATED]:
            raise BadRecord(f"the field {repeated[0]!r} is there twice. Keep one.")
        return (self._pair(record) if self._options.form == "pairs" else self._prompt(record)).to_bytes()

    def _prompt(self, record: dict[str, Any]) -> FramedRecord:
        fields = json.loads(json.dumps(record, default=str))  # Parquet may hold dates.
        if not (prompt := self._find_prompt(record)):
            raise BadRecord(f"the record has no prompt. Its fields are: {', '.join(record)}. {_NAME_THE_PROMPT}")
        if self._options.needs_answer and not _is_answer(fields.get("answer")):
            raise BadRecord(
                "grpo.reward=exact_answer needs a text, a number or a list of them in the field 'answer', and "
                f"finds {brief(fields.get('answer'))}. Add that, or register your own reward."
            )
        if not isinstance(prompt, Conversation):
            return FramedRecord(Form.RESPONSE, [prompt], fields)
        messages = [*prompt.messages]
        while messages and messages[-1]["role"] == "assistant":  # The model is to write that itself.
            messages.pop()
        if not messages:
            raise BadRecord("the conversation has no message for the assistant to answer. Add one, or remove it.")
        pieces = self._renderer.frame(Conversation(messages, [], prompt.tools), add_generation_prompt=True)
        return FramedRecord(Form.CONVERSATION, [pieces], fields)

    def _pair(self, record: dict[str, Any]) -> FramedRecord:
        if missing := [side for side in SIDES if not isinstance(record.get(side), str | list | dict)]:
            raise BadRecord(
                f"DPO needs a text or messages in the field {missing[0]!r}. The fields are: {', '.join(record)}."
            )
        answers = [record[side] for side in SIDES]
        if not any(map(_is_turns, answers)):
            answers = [*map(self._with_line_ends, answers)]
            prompt = self._find_prompt(record)
            if not isinstance(prompt, Conversation):
                return self._text_pair(prompt, answers)
        sides = [self._conversation(answer, "assistant") for answer in answers]
        # Whole conversations bring their prompt, which the record may repeat in a field of its own.
        if all(side.messages[0]["role"] != "assistant" for side in sides):
            sides = [self._conversation(answer, "assistant", record) for answer in answers]
            self._check_prompt_is_within(sides, record)
        elif isinstance(prompt := self._find_prompt(record), Conversation):
            prompt = _without_an_answer(prompt, sides)
            sides = [_joined(prompt, side) for side in sides]
        else:
            raise BadRecord(f"its answers are messages, and no messages come before them. {_NAME_THE_PROMPT}")
        return FramedRecord(Form.CONVERSATION, [*map(self._renderer.frame, _scoring_differences(sides))])

    def _check_prompt_is_within(self, sides: list[Conversation], record: dict[str, Any]) -> None:
        if _named_prompt(self._options):
            self._warn("chosen and rejected are whole conversations, so data.text_key and prompt_key aren't used")
        if record.get("prompt") and _is_turns(record["prompt"]):
            prompt = self._conversation(record["prompt"], "user")
            if any(message not in side.messages for message in prompt.messages for side in sides):
                raise BadRecord(
                    "chosen and rejected are whole conversations, and lack some of the messages in 'prompt'. Put "
                    "those into both, or begin both with the assistant's message."
                )
        asked = [side.messages[: min(side.scored, default=0)] for side in sides]
        if asked[0] != asked[1]:
            self._warn("in some pairs chosen and rejected answer different questions, and are compared all the same")

    def _text_pair(self, prompt: list[Piece] | None, answers: list[str]) -> FramedRecord:
        if prompt is None:  # Each side is a whole text, and the words that they begin with are the prompt.
            shared = re.sub(r"\s*\S*\Z", "", answers[0][: shared_length(*answers)])
            if not shared:
                raise BadRecord(
                    f"the record has no prompt, and its two texts don't begin with the same word. {_NAME_THE_PROMPT}"
                )
            plainly = ", with no chat template" * self._is_chat_model
            self._warn(
                f"it has no field for the prompt, so the words that both texts begin with are the prompt{plainly}"
            )
            prompt, answers = self._text(shared, False), [answer[len(shared) :] for answer in answers]
        sides = [self._renderer.frame_response(prompt, self._text(answer, True)) for answer in answers]
        return FramedRecord(Form.RESPONSE, sides)

    def _find_prompt(self, record: dict[str, Any]) -> Conversation | list[Piece] | None:
        if key := _named_prompt(self._options):
            template = parse_template(key)
            if template.literals == ("", "") and _is_turns(turns := look_up(record, template.keys[0])):
                return self._conversation(turns, "user", record)
            literals = [*map(self._with_line_ends, template.literals)]
            numbers = {key: json.dumps(value) for key in template.keys if _is_numeric(value := look_up(record, key))}
            values = [*map(self._with_line_ends, field_values(record | numbers, template))]
            if self._options.prompt_key:
                return self._renderer.frame_fields(literals, values, False)
            text = literals[0] + "".join(map(str.__add__, values, literals[1:]))
            return self._conversation(text, "user", record) if self._is_chat_model else self._text(text, False)
        found = [record[key] for key in PROMPT_KEYS if record.get(key) and isinstance(record[key], str | list)]
        if not found:
            return None
        prompt = next(filter(_is_turns, found), found[0])
        if self._is_chat_model or _is_turns(prompt) or record.get("system"):
            return self._conversation(prompt, "user", record)
        return self._text(self._with_line_ends(prompt), False)

    def _conversation(self, content: Any, role: str, record: dict[str, Any] | None = None) -> Conversation:
        if not self._is_chat_model:
            raise BadRecord(
                "the record has messages, and the model has no chat template. Tune it on conversations first, set "
                "tokenizer.chat_template, or write the prompt out with data.prompt_key."
            )
        turns = content if _is_turns(content) else {"role": role, "content": content}
        conversation = read_conversation([turns] if isinstance(turns, dict) else turns, record)
        messages = [each | {"content": self._with_line_ends(each["content"])} for each in conversation.messages]
        return conversation._replace(messages=messages)

    def _text(self, text: str, is_scored: bool) -> list[Piece]:
        return self._renderer.frame_fields(["", ""], [text], is_scored)

    def _with_line_ends(self, text: str) -> str:
        return text if self._options.keep_line_ends else with_lf(text)

    def _warn(self, message: str) -> None:
        self._reading.warn(f"{message}.")


def _named_prompt(options: ReadOptions) -> str | None:
    return options.prompt_key or (None if options.text_key == DataConfig.text_key else options.text_key)


def _is_turns(value: Any) -> bool:
    return bool(_WRITTEN_TURNS.match(value)) if isinstance(value, str) else isinstance(value, list | dict)


def _is_numeric(value: Any) -> bool:
    return all(type(each) in (int, float) for each in _items(value))


def _is_answer(value: Any) -> bool:
    return all(isinstance(each, str | int | float) for each in _items(value))


def _items(value: Any) -> list[Any]:
    return value if isinstance(value, list) and value else [value]


def _without_an_answer(prompt: Conversation, sides: list[Conversation]) -> Conversation:
    """Some sets also hold the chosen conversation whole, for supervised tuning."""
    if prompt.messages[-1]["role"] != "assistant":
        return prompt
    for side in sides:
        if prompt.messages[1:][-len(side.messages) :] == side.messages:
            return prompt._replace(messages=prompt.messages[: -len(side.messages)])
    raise BadRecord("the prompt ends with an assistant's message. Remove it, or begin both answers with its text.")


def _joined(prompt: Conversation, answer: Conversation) -> Conversation:
    scored = [len(prompt.messages) + place for place in answer.scored]
    return Conversation([*prompt.messages, *answer.messages], scored, prompt.tools)


def _scoring_differences(sides: list[Conversation]) -> list[Conversation]:
    """The turns that both share are prompt. Published sets have some pairs of equals, which keep their last turn."""
    if not all(side.scored for side in sides):
        raise BadRecord("chosen or rejected has no assistant's message to learn from. Add one, or remove the record.")
    pairs = zip(sides[0].messages, sides[1].messages, strict=False)
    differing = [place for place, (chosen, rejected) in enumerate(pairs) if chosen != rejected]
    first = min(differing[:1] + [side.scored[-1] for side in sides])
    return [side._replace(scored=[place for place in side.scored if place >= first]) for side in sides]
