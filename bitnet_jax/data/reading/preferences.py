"""A record -> a pair of answers for DPO, a prompt for GRPO, or a question for `generate --input`."""

import itertools
import json
import re
from typing import Any

from bitnet_jax.config.fields import brief
from bitnet_jax.data.reading.conversations import (
    ANSWER_KEYS,
    CONVERSATION_KEYS,
    QUESTION_KEYS,
    choices_of,
    is_turns,
)
from bitnet_jax.data.reading.fields import (
    Template,
    explain_missing,
    field_values,
    look_up,
    parse_template,
)
from bitnet_jax.data.reading.options import REPEATED, BadRecord, ReadOptions
from bitnet_jax.data.reading.records import NAME_THE_PROMPT, Document, Documents, is_bad, named_prompt
from bitnet_jax.data.rendering.framed import Form, framed_record, tagged
from bitnet_jax.data.rendering.messages import Conversation, parsed
from bitnet_jax.data.rendering.pieces import Piece, shared_length

_OPENAI_SIDES = ("preferred_output", "non_preferred_output")


def keys_to_look_for(options: ReadOptions, reads_conversations: bool) -> list[tuple[str, str | None]]:
    """Each is a text_key and a prompt_key. A table's header has the fields of one of them."""
    asked = (*QUESTION_KEYS, *CONVERSATION_KEYS, "input", "inputs")
    if options.form == "pairs":
        return [(options.chosen_key, None), (_OPENAI_SIDES[0], None)]
    if options.form != "text":
        return [(named, None)] if (named := named_prompt(options)) else [(key, None) for key in (*asked, "text")]
    answered = itertools.product(ANSWER_KEYS, asked) if not named_prompt(options) else ()
    others = [*((key, None) for key in CONVERSATION_KEYS), *answered] if reads_conversations else []
    return [(options.text_key, options.prompt_key), *others]


class PromptDocuments(Documents):
    """For a model with a chat template a prompt is the user's message, unless prompt_key is set."""

    def of(self, record: Any) -> Document:
        if isinstance(record, str | list):
            record = {"messages" if isinstance(record, list) else "prompt": record}
        if not isinstance(record, dict):
            raise BadRecord("the record isn't an object with fields. Check data.format.")
        self._reader.take(record, *(key for key, value in record.items() if value is REPEATED))
        if isinstance(inner := record.get("input"), dict) and "messages" in inner:  # OpenAI's form
            record = record | inner | {"input": None}
            self._reading.tally.used_fields.add("input")
        return {"pairs": self._pair, "prompts": self._prompt, "questions": self._question}[self._options.form](record)

    def _question(self, record: dict[str, Any]) -> bytes:
        """For `generate --input`, which frames it once the model is loaded."""
        asked, _ = self._asked(record)
        if asked is None:
            if empty := [key for key, _ in keys_to_look_for(self._options, True) if record.get(key, 0) in ("", None)]:
                raise BadRecord(f"the field {empty[0]!r} is empty. Write the prompt there, or remove the record.")
            raise BadRecord(explain_missing(QUESTION_KEYS[0], record))
        return json.dumps(self._reader.finished(_without_last_answers(asked)), ensure_ascii=False, default=str).encode()

    def _prompt(self, record: dict[str, Any]) -> Document:
        fields = json.loads(json.dumps(record, default=str))  # Parquet may hold dates.
        if not (prompt := self._find_prompt(record)):
            raise BadRecord(f"the record has no prompt. Its fields are: {', '.join(record)}. {NAME_THE_PROMPT}")
        if self._options.needs_answer:
            if not all(isinstance(each, str | int | float) for each in _items(self._reader.take(fields, "answer"))):
                raise BadRecord(
                    "grpo.reward=exact_answer needs a text, a number or a list of them in the field 'answer', and "
                    f"finds {brief(fields.get('answer'))}. Add that, or register your own reward."
                )
            self._reader.label_of(record["answer"], choices_of(record))
            if str(record.get("label")) != str(record["answer"]) and is_bad(record):
                return self._leave_out()
        if not isinstance(prompt, Conversation):
            return framed_record(Form.RESPONSE, [tagged(prompt)], fields)
        return self._rendered([_without_last_answers(prompt)], fields)

    def _pair(self, record: dict[str, Any]) -> Document:
        keys, reader = (self._options.chosen_key, self._options.rejected_key), self._reader
        keys = _OPENAI_SIDES if keys[0] not in record and _OPENAI_SIDES[0] in record else keys
        answers = [look_up(record, key) for key in keys]
        if missing := [key for key in keys if not isinstance(look_up(record, key), str | list | dict)]:
            raise BadRecord(
                f"DPO needs a text or messages in the field {missing[0]!r}. The fields are: {', '.join(record)}. Name "
                "the two in data.chosen_key and data.rejected_key."
            )
        self._reading.tally.used_fields.update(keys)
        record = {key: value for key, value in record.items() if key not in keys}
        sides = [
            reader.turns(each) if self._are_turns(each, record) else reader.said("assistant", each) for each in answers
        ]
        if not sides[1].scored and sides[1].messages[-1]["role"] == "assistant":  # It may be marked as the bad one.
            sides[1].scored.append(len(sides[1].messages) - 1)
        # Whole conversations bring their prompt, which the record may repeat in a field of its own.
        if all(side.messages[0]["role"] != "assistant" for side in sides):
            sides = [reader.completed(side, record) for side in sides]
            self._check_prompt_is_within(sides, record)
        elif isinstance(prompt := self._find_prompt(record), Conversation):
            sides = [_without_an_answer(prompt, sides)._replace(scored=[]).followed_by(side) for side in sides]
        elif any(self._are_turns(each, record) for each in answers):
            self._require_template()
            raise BadRecord(f"its answers are messages, and no messages come before them. {NAME_THE_PROMPT}")
        else:
            return self._text_pair(prompt, [side.messages[0]["content"] for side in sides])
        self._require_template()
        return self._rendered(_scoring_differences(sides))

    def _are_turns(self, answer: Any, record: dict[str, Any]) -> bool:
        """An answer may be a text that spells messages, as it is if it doesn't hold the record's own question."""
        question = next((record[key] for key in QUESTION_KEYS if record.get(key)), None)
        if not (isinstance(answer, str) and isinstance(question, str) and not is_turns(question) and is_turns(answer)):
            return is_turns(answer)
        messages = [each for each in _items(parsed(answer)) if isinstance(each, dict)]
        asked = [str(each.get("content", each.get("value"))) for each in messages[:-1]]
        return any(question in each for each in asked) if asked else self._reading.is_table

    def _check_prompt_is_within(self, sides: list[Conversation], record: dict[str, Any]) -> None:
        if self._named:
            self._reading.warn(
                "chosen and rejected are whole conversations, so data.text_key and prompt_key aren't used."
            )
        if is_turns(record.get("prompt")):
            prompt = self._reader.turns(record["prompt"])
            if any(message not in side.messages for message in prompt.messages for side in sides):
                raise BadRecord(
                    "chosen and rejected are whole conversations, and lack some of the messages in 'prompt'. Put "
                    "those into both, or begin both with the assistant's message."
                )
        if len({repr(side.messages[: min(side.scored, default=0)]) for side in sides}) > 1:
            self._reading.warn(
                "in some pairs chosen and rejected answer different questions, and are compared all the same."
            )

    def _text_pair(self, prompt: list[Piece] | None, answers: list[str]) -> bytes:
        answers = [*map(self._reader.with_line_ends, answers)]
        if prompt is None:  # Each side is a whole text, and the words that they begin with are the prompt.
            shared = re.sub(r"\s*\S*\Z", "", answers[0][: shared_length(*answers)])
            if not shared:
                raise BadRecord(
                    f"the record has no prompt, and its two texts don't begin with the same word. {NAME_THE_PROMPT}"
                )
            plainly = ", with no chat template" * self._is_chat_model
            self._reading.warn(
                f"it has no field for the prompt, so the words that both texts begin with are the prompt{plainly}."
            )
            prompt, answers = self._plain(shared, False), [answer[len(shared) :] for answer in answers]
        sides = (self._renderer.frame_response(prompt, self._plain(each, True)) for each in answers)
        return framed_record(Form.RESPONSE, [*map(tagged, sides)])

    def _asked(self, record: dict[str, Any]) -> tuple[Conversation | None, bool]:
        """As `ConversationReader.question`, or else what data.text_key names."""
        if not self._named:
            return self._reader.question(record)
        template, reader = parse_template(self._named), self._reader
        self._reading.tally.used_fields.update(template.keys)
        if template.literals == ("", "") and is_turns(turns := look_up(record, template.keys[0])):
            return reader.completed(reader.turns(turns), record), False
        values = field_values(_with_numbers_as_text(record, template), template)
        text = template.literals[0] + "".join(map(str.__add__, values, template.literals[1:]))
        return reader.completed(reader.said("user", text), record, with_inputs=False), True

    def _find_prompt(self, record: dict[str, Any]) -> Conversation | list[Piece] | None:
        if self._options.prompt_key and not is_turns(look_up(record, self._options.prompt_key)):
            self._reading.tally.used_fields.update((template := parse_template(self._options.prompt_key)).keys)
            return self._filled(_with_numbers_as_text(record, template), template, False)
        asked, is_text = self._asked(record)
        if asked is None or (is_text and not asked.messages[-1]["content"]):
            return None
        if is_text and len(asked.messages) == 1 and not self._is_chat_model:
            return self._plain(self._reader.with_line_ends(asked.messages[0]["content"]), False)
        self._require_template()
        return asked

    def _require_template(self) -> None:
        if not self._is_chat_model:
            raise BadRecord(
                "the record has messages, and the model has no chat template. Tune it on conversations first, set "
                "tokenizer.chat_template, or write the prompt out with data.prompt_key."
            )

    def _plain(self, text: str, is_scored: bool) -> list[Piece]:
        return self._renderer.frame_fields(["", ""], [text], is_scored)


def _items(value: Any) -> list[Any]:
    return value if isinstance(value, list) and value else [value]


def _with_numbers_as_text(record: dict[str, Any], template: Template) -> dict[str, Any]:
    values = {key: look_up(record, key) for key in template.keys}
    numeric = (key for key, value in values.items() if all(type(each) in (int, float) for each in _items(value)))
    return record | {key: json.dumps(values[key]) for key in numeric}


def _without_last_answers(asked: Conversation) -> Conversation:
    """The model is to write those itself."""
    messages = [*asked.messages]
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if not messages:
        raise BadRecord("the conversation has no message for the assistant to answer. Add one, or remove it.")
    return asked._replace(messages=messages, scored=[])


def _without_an_answer(prompt: Conversation, sides: list[Conversation]) -> Conversation:
    """Some sets also hold the chosen conversation whole, for supervised tuning."""
    if prompt.messages[-1]["role"] != "assistant":
        return prompt
    for side in sides:
        if prompt.messages[1:][-len(side.messages) :] == side.messages:
            return prompt._replace(messages=prompt.messages[: -len(side.messages)])
    raise BadRecord("the prompt ends with an assistant's message. Remove it, or begin both answers with its text.")


def _scoring_differences(sides: list[Conversation]) -> list[Conversation]:
    """The turns that both share are prompt. Published sets have some pairs of equals, which keep their last turn."""
    if not all(side.scored for side in sides):
        raise BadRecord("chosen or rejected has no assistant's message to learn from. Add one, or remove the record.")
    pairs = zip(sides[0].messages, sides[1].messages, strict=False)
    differing = [place for place, (chosen, rejected) in enumerate(pairs) if chosen != rejected]
    first = min(differing[:1] + [side.scored[-1] for side in sides])
    return [side._replace(scored=[place for place in side.scored if place >= first]) for side in sides]
