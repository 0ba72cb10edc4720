"""How likely continuations are after their contexts. A context that several share is prefilled once."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from bitnet_jax.core.model import Tree
from bitnet_jax.inference.cached_rows import CachedRows, rows_that_fit
from bitnet_jax.inference.decoder import Decoder

log = logging.getLogger(__name__)

LOGITS_AT_ONCE = 128
"""In tokens."""

Ids = tuple[int, ...]


class Likelihood(NamedTuple):
    logprob: float
    """Of the whole continuation, in nats."""
    is_greedy: bool
    """Whether each of its tokens is the likeliest one."""


class _Target(NamedTuple):
    pair: int
    token: int
    hidden_D: np.ndarray


def score_pairs(decoder: Decoder, variables: Tree, pairs: Sequence[tuple[Ids, Ids]]) -> list[Likelihood]:
    """No context is empty."""
    groups: dict[Ids, list[tuple[int, Ids]]] = {}
    limit = decoder.config.context
    for number, pair in enumerate(pairs):
        for context, continuation in _windows(*pair, limit):
            groups.setdefault(context, []).append((number, continuation))
    if cut := sum(bool(second) and len(first) + len(second) > limit + 1 for first, second in pairs):
        log.warning("%d pair(s) outgrow the model's context of %d, so it sees only their latest tokens.", cut, limit)
    logprobs, is_greedy = np.zeros(len(pairs)), np.ones(len(pairs), bool)
    targets = _targets(decoder, variables, groups)
    while block := list(itertools.islice(targets, LOGITS_AT_ONCE)):
        numbers, tokens, hidden = zip(*block, *block[-1:] * (LOGITS_AT_ONCE - len(block)), strict=True)
        found = decoder.likelihoods(variables, np.stack(hidden), np.array(tokens, np.int32))
        for combine, totals, each in zip((np.add, np.logical_and), (logprobs, is_greedy), found, strict=True):
            combine.at(totals, list(numbers[: len(block)]), np.asarray(each)[: len(block)])
    return [Likelihood(*each) for each in zip(logprobs.tolist(), is_greedy.tolist(), strict=True)]


def _windows(context: Ids, continuation: Ids, limit: int) -> Iterator[tuple[Ids, Ids]]:
    """Pairs that fit the model. A continuation that is too long is scored half a context at a time."""
    size = limit if len(continuation) <= limit else limit // 2
    for start in range(0, len(continuation), size):
        piece = continuation[start : start + size]
        yield (context + continuation[:start])[len(piece) - limit - 1 :], piece


def _targets(decoder: Decoder, variables: Tree, groups: dict[Ids, list[tuple[int, Ids]]]) -> Iterator[_Target]:
    """Each token of each continuation, with the hidden state that predicts it."""
    if not groups:
        return
    longest = max(len(context) + len(each) - 1 for context, members in groups.items() for _, each in members)
    reader = CachedRows(decoder, variables, rows_that_fit(decoder, len(groups), longest), longest)
    # Sorted, so that the KV cache already holds the prefix that contexts share.
    contexts = sorted(groups)
    for first in range(0, len(contexts), reader.batch):
        batch = contexts[first : first + reader.batch]
        for states in reader.read([*map(list, batch)], [len(context) - 1 for context in batch]):
            yield from (_Target(number, each[0], states.hidden_TD[0]) for number, each in groups[batch[states.row]])
        # Rows that are read together should end together, so each context's longest continuation comes first.
        queues = [sorted(groups[context], key=lambda member: -len(member[1])) for context in batch]
        for members in itertools.zip_longest(*queues, fillvalue=(0, ())):
            rows = [[*context, *each[:-1]] * (len(each) > 1) for context, (_, each) in zip(batch, members, strict=True)]
            for row, start, hidden_TD in reader.read(rows, [*map(len, batch)]):
                number, continuation = members[row]
                tokens = continuation[start + 1 - len(batch[row]) :]
                yield from (_Target(number, *each) for each in zip(tokens, hidden_TD, strict=False))
