"""Token healing. A prompt that ends inside a token, or in a space, ends in tokens that training never has there.

So the model chooses how the prompt's end is tokenized: as it stands, or with a longer token that covers the end.
"""

import bisect
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

MOST_TOKENS_REPLACED = 8


class Ending(NamedTuple):
    """After the prompt's first `kept` tokens, any of `tokens` would spell the rest of the prompt, and more."""

    kept: int
    tokens: list[int]
    covered_bytes: int


class Healed(NamedTuple):
    kept: int
    token: int
    covered_bytes: int
    logprob: float


class Healer:
    def __init__(self, token_bytes: Sequence[bytes]) -> None:
        self._token_bytes = token_bytes

    def endings(self, prompt: list[int]) -> list[Ending]:
        """The longest comes first. A special token has no bytes, and is never replaced."""
        found, end = list[Ending](), b""
        for kept in reversed(range(len(prompt))[-MOST_TOKENS_REPLACED:]):
            if not (spelling := self._token_bytes[prompt[kept]]):
                break
            end = spelling + end
            first = bisect.bisect_right(self._sorted, end, key=self._token_bytes.__getitem__)
            stop = bisect.bisect_right(self._sorted, end, key=lambda token: self._token_bytes[token][: len(end)])
            found = [Ending(kept, self._sorted[first:stop], len(end))] * (first < stop) + found
        return found

    def choose(
        self, prompt: list[int], endings: list[Ending], logits_TV: np.ndarray, sample: Callable[[np.ndarray], int]
    ) -> Healed | None:
        """Samples an ending by its probability. None is the prompt's own.

        Row t of `logits_TV` predicts the token at `endings[0].kept + t`.
        """
        first = endings[0].kept
        logprobs_TV = logits_TV - np.logaddexp.reduce(logits_TV, axis=1, keepdims=True)
        own_path = np.cumsum([0, *logprobs_TV[np.arange(len(prompt) - first), prompt[first:]]])
        # Indexed by token, which also gives the sampler one shape. The prompt's own last token stands for no change.
        scores_V, ending_of = np.full(logits_TV.shape[1], -1e30, np.float32), dict[int, Ending]()
        for ending in endings:
            scores = own_path[ending.kept - first] + logprobs_TV[ending.kept - first, ending.tokens]
            is_better = scores > scores_V[ending.tokens]
            scores_V[ending.tokens] = np.maximum(scores, scores_V[ending.tokens])
            ending_of |= dict.fromkeys(np.compress(is_better, ending.tokens).tolist(), ending)
        scores_V[prompt[-1]] = own_path[-1]
        token = sample(scores_V)
        if token == prompt[-1] or token not in ending_of:
            return None
        kept, _, covered_bytes = ending_of[token]
        return Healed(kept, token, covered_bytes, float(logprobs_TV[kept - first, token]))

    @functools.cached_property
    def _sorted(self) -> list[int]:
        return sorted(range(len(self._token_bytes)), key=self._token_bytes.__getitem__)
