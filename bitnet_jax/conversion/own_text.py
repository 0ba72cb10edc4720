"""Text that the float model writes for its own conversion: answers in its chat template, and plain prose.

Prompts name random words of the vocabulary, so the text ranges as widely as the model does, and favours no genre.
"""

import logging
import re
from collections.abc import Container, Generator, Iterator
from typing import NamedTuple

import numpy as np

from bitnet_jax.core.objectives import Batch
from bitnet_jax.errors import InputError, warn_once
from bitnet_jax.inference.language_model import LanguageModel

log = logging.getLogger(__name__)

_CHAT_SHARE = 0.18
"""Of the documents. A chat is about twice as long as a piece of prose."""
_LONGEST_ANSWER, _USUAL_PROSE = 160, 96
_LONGEST_DRAFT, _LONGEST_CORRECTION = 48, 64
_ANSWER_TEMPERATURE, _PROSE_TEMPERATURE = 0.7, 1.05
"""Answers are like those that users get. Prose is hot, as a model's own samples vary far less than real text."""
_ENDING_WEIGHT = 16
"""An end of turn is one target in hundreds, and a model that misses it loops."""
_WORD = re.compile(rb" [^\W\d_]{4,}")
_QUESTIONS = (
    *("What is {}?", "What does {} mean?", "Define {} in one sentence.", "Tell me about {}.", "Why does {} matter?"),
    *("Give me three facts about {}.", "What is the difference between {} and {}?", "Use {} in a sentence."),
    *("Where would I find {}?", "What is the opposite of {}?", "Name an example of {}.", "Who is known for {}?"),
    *("How does {} work? Be brief.", "Is {} a good thing? Say yes or no, and why.", "Give me a tip about {}."),
    *("Explain {} to a child.", "Which is older, {} or {}?", "Hi! I was just thinking about {}.", "How do I use {}?"),
    *("List four words that go with {}.", "Write a short message about {}.", "What is {} made of? One line, please."),
    *("When was {} first used?", "How many kinds of {} are there?", "Suggest a title about {} and {}."),
    *("Can you help me with {}?", "Ask me a question about {}.", "What colour or shape is {}?", "Thanks for the {}!"),
)


class Token(NamedTuple):
    id: int
    loss_weight: float = 1.0
    opens_document: bool = False
    temperature: float = 1.0
    """For the sample that follows it."""


Script = Generator[Token, int, None]
"""Makes a row. It is sent the teacher's sample for each next token, and may put one of its own in that place."""


class OwnText:
    def __init__(self, teacher: LanguageModel) -> None:
        self._teacher, self._ends = teacher, {teacher.tokenizer.eos_id, *teacher.conventions.stop_ids}
        spellings = enumerate(teacher.tokenizer.token_bytes if teacher.conventions.chat_template else ())
        self._words = [spelling.decode().strip() for _, spelling in spellings if _WORD.fullmatch(spelling)]

    def script(self, rng: np.random.Generator) -> Script:
        """Documents that don't see one another. Each has a first token, which the rest use as an attention sink."""
        while True:
            is_chat = bool(self._words) and rng.random() < _CHAT_SHARE
            # Some prose is long, so that distant attention is distilled too.
            longest = _LONGEST_ANSWER if is_chat else _USUAL_PROSE * (1 if rng.integers(12) else 5)
            for turn in range(rng.integers(1, 4) if is_chat else 1):
                prompt = (is_chat and self._question(rng, is_first=not turn)) or self._first_tokens(rng)
                if not (yield from self._turn(prompt, not turn, longest, is_chat)):
                    break

    def drafts(self, student: LanguageModel, tokens: int, context: int, rng: np.random.Generator) -> list[list[int]]:
        """For about `tokens` of corrections. Each is a question, and the student's greedy answer until it loops."""
        count = tokens // (_LONGEST_DRAFT + _LONGEST_CORRECTION) + 1
        questions = (self._question(rng, is_first=True) for _ in range(count if self._words else 0))
        prompts = [each for each in questions if 0 < len(each) < context - _LONGEST_DRAFT]
        answers = student.without_sampling_defaults().complete(prompts, _LONGEST_DRAFT, 0) if prompts else ()
        return [prompt + before_repeat(each.ids, self._ends) for prompt, each in zip(prompts, answers, strict=True)]

    def corrections(self, drafts: Iterator[list[int]]) -> Script:
        """The teacher finishes each draft, so the student learns to recover from its own mistakes."""
        for draft in drafts:
            yield from self._turn(draft, True, _LONGEST_CORRECTION, True)

    def _turn(self, prompt: list[int], is_first: bool, longest: int, is_chat: bool) -> Generator[Token, int, bool]:
        """Returns whether the teacher ended it."""
        temperature = _ANSWER_TEMPERATURE if is_chat else _PROSE_TEMPERATURE
        for place, token in enumerate(prompt):
            opens = is_first and not place
            sample = yield Token(token, float(not opens), opens, temperature)
        for _ in range(longest):
            if sample in self._ends:
                yield Token(sample, _ENDING_WEIGHT if is_chat else 1)
                return True
            sample = yield Token(sample, temperature=temperature)
        return False

    def _first_tokens(self, rng: np.random.Generator) -> list[int]:
        bos_id = self._teacher.conventions.bos_id
        return [*[bos_id or 0] * (bos_id is not None), _common_first(rng, self._teacher.tokenizer.vocab_size)]

    def _question(self, rng: np.random.Generator, is_first: bool) -> list[int]:
        """From the conversation's start, or from the end of the last answer."""
        topics = [self._words[_common_first(rng, len(self._words))] for _ in range(2)]
        question = {"role": "user", "content": _QUESTIONS[rng.integers(len(_QUESTIONS))].format(*topics)}
        earlier = [] if is_first else [question, {"role": "assistant", "content": topics[0]}]
        try:
            ids, weights, _ = self._teacher.renderer.render([*earlier, question], add_generation_prompt=True)
        except InputError as error:
            warn_once(log, f"Prose takes the place of questions that the model can't be asked. {error}")
            return []
        return ids[max((place + 1 for place, weight in enumerate(weights) if weight), default=0) :]


def recited(batch: Batch, row: int) -> Script:
    """A row of the user's text."""
    for place, (token, weight, start) in enumerate(zip(*(field[row].tolist() for field in batch[:3]), strict=True)):
        yield Token(token, weight, start == place)


def before_repeat(ids: list[int], ends: Container[int]) -> list[int]:
    """Up to an end, or a trigram's second use. Once a loop is under way, the teacher would go on with it too."""
    trigrams = [tuple(ids[max(place - 2, 0) : place + 1]) for place in range(len(ids))]
    stops = (place for place, token in enumerate(ids) if token in ends or trigrams[place] in trigrams[:place])
    return ids[: next(stops, None)]


def _common_first(rng: np.random.Generator, count: int) -> int:
    """A BPE vocabulary lists its common tokens first."""
    return int(count * rng.random() ** 2)
