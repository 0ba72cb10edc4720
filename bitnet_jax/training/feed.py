"""Batches that Grain puts on the device ahead of time, and a measure of how long the device starved for one."""

import time
from typing import Any

import grain
import jax

from bitnet_jax.data.batch import Batch

PREFETCH_DEPTH = 8


class Feed:
    def __init__(self, batches: grain.MapDataset, depth: int = PREFETCH_DEPTH) -> None:
        self._made = self._taken = 0
        options = grain.ReadOptions(num_threads=1, prefetch_buffer_size=depth)
        self._batches = batches.map(self._count).to_iter_dataset(options).__iter__()
        self._batches.start_prefetch()

    def take(self, running_step: Any) -> tuple[Batch, float]:
        """The next batch, and the seconds spent waiting for it after `running_step` had finished.

        A wait behind a running step costs nothing, and the first batch's is start-up: neither counts.
        """
        if self._made == self._taken:
            jax.block_until_ready(running_step)
        is_starved, since = 0 < self._taken == self._made, time.perf_counter()
        batch = next(self._batches)
        self._taken += 1
        return batch, time.perf_counter() - since if is_starved else 0.0

    def close(self) -> None:
        self._batches.close()

    def _count(self, batch: Batch) -> Batch:
        self._made += 1
        return batch
