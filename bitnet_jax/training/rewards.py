"""GRPO's reward functions."""

import math
import traceback
from typing import Any

from bitnet_jax.config.fields import brief
from bitnet_jax.config.plugins import Registry
from bitnet_jax.data.reading.conversations import choices_of, chosen_label
from bitnet_jax.errors import RewardError


def exact_answer(answer: str, record: dict[str, Any]) -> float:
    expected = record["answer"] if isinstance(record["answer"], list) else [record["answer"]]
    # A table with one fraction in it has every whole number as 18.0.
    whole = [int(each) for each in expected if isinstance(each, float) and each.is_integer()]
    choices = choices_of(record)
    labels = [label for each in (*expected, *whole) if (label := chosen_label(each, choices))]
    chosen = [text for label in labels for text in (label, choices[label], f"{label}. {choices[label]}")]
    wrong = {str(each) for pair in choices.items() for each in pair} if labels else set()  # A place may spell one.
    right = {str(each).strip() for each in (*expected, *whole)} - wrong | {str(each).strip() for each in chosen}
    return getattr(answer, "content", answer).strip() in right


REWARDS = Registry("grpo.reward", "register_reward", exact_answer)
register_reward = REWARDS.add


def reward_of(name: str, answer: str, record: dict[str, Any]) -> float:
    reward = REWARDS.named(name)
    case = f"for the answer {brief(answer)} to the record {brief(record)}"
    try:
        value = reward(answer, record)
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        raise RewardError(
            f"grpo.reward={name} raised {error!r} in {place.filename}, line {place.lineno}, {case}. Fix the function, "
            "and run the same command. A resume needs the data as it is."
        ) from error
    try:
        if not isinstance(value, str) and math.isfinite(number := float(value)):
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    raise RewardError(f"grpo.reward={name} returned {brief(value)} {case}. Make it return a finite number.")
