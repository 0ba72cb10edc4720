"""Batches put on the device ahead of time, and a measure of how long the device starved for one."""

import queue
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import jax

PREFETCH_DEPTH = 8


class Feed:
    def __init__(self, batches: Iterator[jax.Array], depth: int = PREFETCH_DEPTH) -> None:
        self._queue: queue.Queue[jax.Array | BaseException] = queue.Queue(depth)
        self._closed = threading.Event()
        self._started = False
        self._thread = threading.Thread(target=self._fill, args=(batches,), name="feed", daemon=True)
        self._thread.start()

    def take(self, running_step: Any) -> tuple[jax.Array, float]:
        """The next batch, and the seconds spent waiting for it after `running_step` had finished.

        A wait behind a running step costs nothing, and the first batch's is start-up: neither counts.
        """
        if self._queue.empty():
            jax.block_until_ready(running_step)
        starved = self._started and self._queue.empty()
        since = time.perf_counter()
        item = self._queue.get()
        if isinstance(item, BaseException):
            raise item
        self._started = True
        return item, time.perf_counter() - since if starved else 0.0

    def close(self) -> None:
        self._closed.set()
        with suppress(queue.Empty):  # Wakes the thread if it is waiting for room.
            self._queue.get_nowait()
        self._thread.join()

    def _fill(self, batches: Iterator[jax.Array]) -> None:
        while not self._closed.is_set():
            try:
                self._queue.put(next(batches))
            except BaseException as error:
                self._queue.put(error)
                return
