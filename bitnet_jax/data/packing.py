"""Which records share a row. Runs resume by this order, so it must never change."""

import bisect
import functools

import numpy as np


class Packing:
    """Rows of `capacity` tokens for items of these lengths. Each takes the longest that still fits, until none does.

    That fixes a row's lengths. Which item of a length goes where is left to `row`'s seed, so an epoch can give
    records new neighbours and still have as many rows as the last.
    """

    def __init__(self, lengths: np.ndarray, capacity: int) -> None:
        self._lengths = lengths
        sizes, counts = (each.tolist() for each in np.unique(lengths, return_counts=True))
        left = dict(zip(sizes, counts, strict=True))
        following = dict(zip(sizes, np.cumsum([0, *counts]).tolist(), strict=False))
        self.rows = 0
        self._first_rows: list[int] = []
        self._groups: list[list[tuple[int, int]]] = []
        """For each run of rows with the same lengths: a length's first place in the order, and how many a row has."""
        while sizes:
            taken, room, below = {}, capacity, len(sizes)
            while below := bisect.bisect_right(sizes, room, hi=below):
                size = sizes[below := below - 1]
                taken[size] = min(left[size], room // size)
                room -= size * taken[size]
            repeats = min(left[size] // count for size, count in taken.items())
            self._first_rows.append(self.rows)
            self._groups.append([(following[size], count) for size, count in taken.items()])
            self.rows += repeats
            for size, count in taken.items():
                following[size] += repeats * count
                left[size] -= repeats * count
                if not left[size]:
                    del sizes[bisect.bisect_left(sizes, size)]
        self._order = functools.lru_cache(maxsize=2)(self._sorted)

    def row(self, number: int, seed: int | None = None) -> list[int]:
        """The items of a row, longest first."""
        group, order = bisect.bisect_right(self._first_rows, number) - 1, self._order(seed)
        repeat = number - self._first_rows[group]
        return [int(order[first + repeat * count + at]) for first, count in self._groups[group] for at in range(count)]

    def _sorted(self, seed: int | None) -> np.ndarray:
        """By length, and then by a hash: NumPy's own shuffles may change from release to release."""
        keys = np.arange(len(self._lengths), dtype=np.uint64)
        if seed is not None:
            keys += np.uint64(seed << 32)
            for factor in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
                keys *= np.uint64(factor)
                keys ^= keys >> np.uint64(31)
        return np.lexsort((keys, self._lengths))
