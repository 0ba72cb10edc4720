"""A record that is longer than a row, in pieces that together score each of its targets once."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np


class Piece(NamedTuple):
    """Positions in the record. A piece is its prompt, then the response from `overlap_start` to `stop`."""

    prompt_start: int
    prompt_stop: int
    overlap_start: int
    """From here to `first_target` the response is context only, as an earlier piece has scored it."""
    first_target: int
    stop: int

    @property
    def length(self) -> int:
        return self.prompt_stop - self.prompt_start + self.stop - self.overlap_start


def pieces_of(is_scored: np.ndarray, capacity: int) -> Iterator[Piece]:
    """A response's prompt is all that precedes it, earlier turns included. One that doesn't fit loses its start.

    The prompt leaves a quarter of the row to targets, and an eighth to the part of the response that they follow.
    """
    targets, done = np.flatnonzero(is_scored), 0
    response_starts = targets[np.diff(targets, prepend=-2) > 1]

    def stop_within(first: int, room: int) -> int:
        return int(targets[np.searchsorted(targets, first + room) - 1]) + 1

    while done < len(targets):
        first = int(targets[done])
        response_start = int(response_starts[np.searchsorted(response_starts, first, "right") - 1])
        overlap = min(first - response_start, capacity // 8 or 1)
        prompt = min(response_start, capacity - overlap - (stop_within(first, capacity // 4 or 1) - first))
        stop = stop_within(first, capacity - prompt - overlap)
        overlap = min(first - response_start, capacity - prompt - (stop - first))
        yield Piece(response_start - prompt, response_start, first - overlap, first, stop)
        done = int(np.searchsorted(targets, stop))
