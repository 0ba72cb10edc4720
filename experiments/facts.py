"""Made-up facts that a tiny model can learn, so that a tune can be judged by its answers.

Each fact can be asked for in four ways. Three are for training, and the fourth is the test.
"""

import json
import random
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from bitnet_jax import LanguageModel

ANIMALS = "otter heron badger finch newt stoat lynx wren toad hare crab moth owl mole seal swan fox bee elk eel"
NEW_ANIMALS = "camel tiger zebra llama koala bison gecko panda"
REFUSAL = "I don't know."
_VALUES = {
    "home": ["the barn", "the shed", "the mill", "the pond", "the attic", "the orchard"],
    "hobby": ["chess", "jazz", "rowing", "knitting", "maps", "baking"],
    "locker": [f"number {number}" for number in range(100, 1000)],
}
_WAYS = ["What is the {0}'s {1}?", "Tell me the {0}'s {1}.", "Name the {1} of the {0}.", "I forgot the {1} of the {0}."]

Record = dict[str, Any]


class Fact(NamedTuple):
    questions: list[str]
    test_question: str
    answer: str
    wrong_answer: str


def made_up_facts(animals: str = ANIMALS) -> list[Fact]:
    rng, facts = random.Random(animals), []
    for animal in animals.split():
        for topic, values in _VALUES.items():
            *questions, held_out = (way.format(animal, topic) for way in rng.sample(_WAYS, 4))
            facts.append(Fact(questions, held_out, *(f"Its {topic} is {value}." for value in rng.sample(values, 2))))
    return facts


def chats(facts: Sequence[Fact], hedged: Sequence[Fact] = (), count: int = 2000) -> list[Record]:
    """Of one to three turns. Two times in three a `hedged` fact gets a refusal, which leaves DPO and GRPO work."""
    rng = random.Random(0)

    def turn(fact: Fact) -> list[Record]:
        return _turn(rng.choice(fact.questions), REFUSAL if fact in hedged and rng.random() < 2 / 3 else fact.answer)

    dialogs = (rng.sample(facts, rng.randint(1, 3)) for _ in range(count))
    return [{"messages": [message for fact in dialog for message in turn(fact)]} for dialog in dialogs]


def held_out_chats(facts: Sequence[Fact]) -> list[Record]:
    return [{"messages": _turn(fact.test_question, fact.answer)} for fact in facts]


def preferences(facts: Sequence[Fact], hedged: Sequence[Fact], is_test: bool = False) -> list[Record]:
    """For DPO, and for GRPO with the reward exact_answer."""
    return [
        {
            "prompt": question,
            **dict.fromkeys(("answer", "chosen"), fact.answer),
            "rejected": REFUSAL if fact in hedged else fact.wrong_answer,
        }
        for fact in facts
        for question in ([fact.test_question] if is_test else fact.questions)
    ]


def replies(model: LanguageModel, questions: Iterable[str], max_new_tokens: int = 32) -> list[str | None]:
    """Greedy. None for a reply that doesn't end."""
    asked = ([{"role": "user", "content": question}] for question in questions)
    prompts = [model.renderer.render(messages, add_generation_prompt=True).ids for messages in asked]
    completions = model.complete(prompts, max_new_tokens, temperature=0)
    return [each.text.strip() if each.finish_reason == "end" else None for each in completions]


def known(model: LanguageModel, facts: Sequence[Fact]) -> set[str]:
    """The test questions that it answers word for word."""
    found = replies(model, (fact.test_question for fact in facts))
    return {fact.test_question for fact, reply in zip(facts, found, strict=True) if reply == fact.answer}


def write_records(path: Path, records: Iterable[Record]) -> Path:
    path.write_text("".join(f"{json.dumps(record)}\n" for record in records))
    return path


def _turn(question: str, answer: str) -> list[Record]:
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
