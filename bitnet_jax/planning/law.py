"""The loss to expect of a size and a length, and what repeated text needs. docs/planning.md has the measurements."""

import math

EXPONENT, OUTER_EXPONENT = 0.6, 0.245
BALANCED_TOKENS_PER_WEIGHT = 4.4
EPOCHS_OF_USE = 4
"""What all the repeats of a text are worth together, in epochs of fresh text."""
MOST_EPOCHS = 40
MOST_WEIGHTS_PER_TOKEN = 10
"""Of the text. Our runs end at about half of that."""


def relative_loss(weights: float, tokens: float, text_tokens: float) -> float:
    """Only ratios mean anything: the loss itself depends on the text."""
    fresh = effective_tokens(tokens, text_tokens)
    return (weights**-EXPONENT + (BALANCED_TOKENS_PER_WEIGHT / fresh) ** EXPONENT) ** OUTER_EXPONENT


def effective_tokens(tokens: float, text_tokens: float) -> float:
    """Each repeat is worth less than the one before (after arXiv 2305.16264)."""
    if tokens <= text_tokens:
        return tokens
    return text_tokens * (1 + EPOCHS_OF_USE * -math.expm1((1 - tokens / text_tokens) / EPOCHS_OF_USE))


def weight_decay_for_repeats(weights: float, text_tokens: float, epochs: float, steps: int, lr: float) -> float:
    """A model that could memorize its text should forget in about an epoch. A smaller one needs less."""
    decay_per_epoch = 1.7 * min(weights / text_tokens / 4, 1) ** 0.5 * max(1 - 1 / epochs, 0)
    return min(decay_per_epoch * epochs / steps, 0.05) / lr
