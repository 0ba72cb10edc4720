"""Batches that Grain puts on the device ahead of time, and a measure of how long the device starved for one."""

import time
from typing import Any

import grain
import jax

from bitnet_jax.core.objectives import Batch

PREFETCH_DEPTH = 8
BUCKET_THREADS = 32
"""Each row from a bucket is a request of its own, so many steps' rows are fetched at once."""


class Feed:
    def __init__(self, batches: grain.MapDataset, depth: int = PREFETCH_DEPTH, threads: int = 1) -> None:
        self._taken = 0
        self._ready: set[int] = set()
        options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=max(depth, threads))
        self._batches = batches.map_with_index(self._note).to_iter_dataset(options).__iter__()
        self._batches.start_prefetch()

    def take(self, running_step: Any) -> tuple[Batch, float]:
        """The next batch, and the seconds spent waiting for it after `running_step` had finished.

        A wait behind a running step costs nothing, and the first batch's is start-up: neither counts.
        """
        if self._taken not in self._ready:
            jax.block_until_ready(running_step)
        is_starved, since = self._taken > 0 and self._taken not in self._ready, time.perf_counter()
        batch = next(self._batches)
        self._ready.discard(self._taken)
        self._taken += 1
        return batch, time.perf_counter() - since if is_starved else 0.0

    def close(self) -> None:
        self._batches.close()

    def _note(self, index: int, batch: Batch) -> Batch:
        self._ready.add(index)
        return batch
