"""What a conversion cost: loss and KL on kinds of text that it wasn't fitted to, and how its replies behave."""

import logging
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from bitnet_jax.errors import InputError
from bitnet_jax.inference.language_model import LanguageModel

log = logging.getLogger(__name__)

_REPLY_TOKENS = 128
_LOOPING_SHARE = 0.7
"""A reply loops if fewer of its word 4-grams are distinct."""
_TEXTS = {
    "story": (
        'One wet morning, a small fox named Pip found a red boot by the river. "Whose boot is this?" he asked the '
        "duck. The duck did not know, so they carried it to the farm together. At the gate stood a little girl "
        "with one red boot and one muddy sock. She was so happy that she gave each of them a piece of her apple. "
        "From that day on, Pip and the duck came to see her whenever it rained, and the three of them jumped in "
        "the puddles until it was time to go home."
    ),
    "play": (
        "DUKE:\nWho knocks so late, and will not give his name?\n\nSERVANT:\nA rider from the north, my gracious "
        "lord,\nThat swears his letter will not keep till day.\n\nDUKE:\nThen bid him in. I fear what he doth "
        "bring;\nGood news was never yet in so much haste.\n\nMESSENGER:\nYour brother, sir, hath yielded up the "
        "town,\nAnd all his men are scatter'd to the hills.\n\nDUKE:\nGo, saddle me my horse, and wake the guard."
    ),
    "arithmetic": (
        "Question: A baker makes 48 rolls and packs them in bags of 6. She sells 5 bags at $3 each, and the rest "
        "at $2 each. How much does she earn?\nAnswer: She has 48 / 6 = 8 bags. The first 5 bags bring 5 * 3 = $15. "
        "That leaves 8 - 5 = 3 bags, which bring 3 * 2 = $6. In total she earns 15 + 6 = $21."
    ),
    "contract": (
        "7. Termination. Either party may terminate this Agreement upon thirty (30) days' written notice if the "
        "other party is in material breach of its obligations hereunder and fails to remedy such breach within "
        "that period. Upon termination, the Tenant shall vacate the Premises and return all keys to the Landlord. "
        "Nothing in this section shall limit any right or remedy that is available to either party under "
        "applicable law."
    ),
    "code": (
        'def count_words(path):\n    """Return how often each word occurs in a file."""\n    counts = {}\n    with '
        "open(path) as file:\n        for line in file:\n            for word in "
        "line.lower().split():\n                counts[word] = counts.get(word, 0) + 1\n    return counts\n\n\nif "
        '__name__ == "__main__":\n    for word, count in sorted(count_words("notes.txt").items()):\n        '
        "print(word, count)\n"
    ),
}
_QUESTIONS = (
    *("What is the capital of France?", "What colour is the sky on a clear day?", "How many days are in a week?"),
    *("What is 2 + 2?", "Which animal says meow?", "Who wrote Romeo and Juliet?", "What do bees make?"),
    *("Which planet do we live on?", "What is the capital of Japan?", "How many legs does a dog have?"),
    *("Which month comes after January?", "Which language is spoken in Germany?", "Which ocean is the largest?"),
    *("At what temperature does water freeze?", "Which season is the coldest?", "What do cows give us to drink?"),
)


class TextScore(NamedTuple):
    """In nats a token."""

    loss_before: float
    loss_after: float
    kl: float


class Reply(NamedTuple):
    text: str
    ends: bool

    @property
    def loops(self) -> bool:
        words = self.text.split()
        grams = [*zip(words, words[1:], words[2:], words[3:], strict=False)]
        return len(set(grams)) < _LOOPING_SHARE * len(grams)


@dataclass(frozen=True)
class Report:
    texts: dict[str, TextScore]
    replies: dict[str, tuple[Reply, Reply]]
    """The float model's and the ternary one's greedy reply to each question. A model with no template has none."""


def report_on(floats: LanguageModel, ternary: LanguageModel) -> Report:
    texts, replies = {}, {}
    for kind, text in _TEXTS.items():
        try:
            texts[kind] = _scored(floats, ternary, floats.renderer.render(text).ids[: floats.config.context])
        except InputError as error:
            log.info(f"The report has no {kind}. {error}")
    if floats.conventions.chat_template:
        try:
            replies = dict(zip(_QUESTIONS, zip(_replies(floats), _replies(ternary), strict=True), strict=True))
        except InputError as error:
            log.info(f"The report has no replies. {error}")
    return Report(texts, replies)


def _scored(floats: LanguageModel, ternary: LanguageModel, ids: list[int]) -> TextScore:
    before_TV, after_TV = (np.asarray(jax.nn.log_softmax(each.logits(ids[:-1]))) for each in (floats, ternary))
    before, after = (-each[np.arange(len(each)), ids[1:]].mean() for each in (before_TV, after_TV))
    return TextScore(float(before), float(after), float((np.exp(before_TV) * (before_TV - after_TV)).sum(-1).mean()))


def _replies(model: LanguageModel) -> list[Reply]:
    chats = ([{"role": "user", "content": question}] for question in _QUESTIONS)
    prompts = [model.renderer.render(chat, add_generation_prompt=True).ids for chat in chats]
    written = model.without_sampling_defaults().complete(prompts, _REPLY_TOKENS, 0, as_replies=True)
    return [Reply(each.text, each.finish_reason == "end") for each in written]
