"""Where a pass gets its layers: from the device's own memory, or through a bounded pool that is filled ahead of it."""

import itertools
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Protocol

import jax
import numpy as np

from bitnet_jax.core.model import Tree
from bitnet_jax.lora.streaming.layout import page_aligned

Visits = Generator[tuple[int, Tree], None, None]


@dataclass
class ReadTotals:
    """Totals over the layers that have been handed out."""

    bytes_read: int = 0
    wait_seconds: float = 0.0


class Layers(Protocol):
    read_totals: ReadTotals

    def visit(self, order: Sequence[int]) -> Visits:
        """Each layer's index and variables. `order` starts with all the layers, from first to last.

        Whatever uses a layer must have finished before the next is asked for: its memory is then filled anew.
        """

    def close(self) -> None: ...


class Resident:
    def __init__(self, layers: list[Tree]) -> None:
        self._layers, self.read_totals = layers, ReadTotals()

    def visit(self, order: Sequence[int]) -> Visits:
        return ((index, self._layers[index]) for index in order)

    def close(self) -> None:
        self._layers.clear()


class ReadAhead:
    """At most `buffers` layers are being read, waiting or in use. Reading goes on from one pass into the next."""

    def __init__(
        self, load: Callable[[int, np.ndarray], Tree], layers: int, layer_bytes: int, buffers: int, drives: int
    ) -> None:
        """`load` reads a layer through a buffer, and puts it on the device."""
        self.read_totals = ReadTotals()
        self._load, self._layers = load, layers
        self._free = [page_aligned(layer_bytes) for _ in range(buffers)]
        self._loading: deque[tuple[np.ndarray, Future[Tree]]] = deque()
        self._drives = [ThreadPoolExecutor(1, f"drive-{drive}") for drive in range(drives)]

    def visit(self, order: Sequence[int]) -> Visits:
        upcoming = itertools.islice(itertools.chain(order, range(self._layers)), len(self._loading), None)
        try:
            for index in order:
                self._fill(upcoming)
                buffer, loaded = self._loading[0]
                since = time.perf_counter()
                weights = loaded.result()
                self.read_totals.wait_seconds += time.perf_counter() - since
                self.read_totals.bytes_read += len(buffer)
                yield index, weights
                # On a CPU the arrays are the buffer. Deleted, a late use fails, where it would see another layer.
                for array in jax.tree.leaves(weights):
                    array.delete()
                self._free.append(self._loading.popleft()[0])
            self._fill(upcoming)
        except BaseException:
            self._abandon()
            raise

    def close(self) -> None:
        self._abandon()
        self._free = []
        for drive in self._drives:
            drive.shutdown()

    def _fill(self, upcoming: Iterator[int]) -> None:
        for index in itertools.islice(upcoming, len(self._free)):
            buffer = self._free.pop()
            self._loading.append((buffer, self._drives[index % len(self._drives)].submit(self._load, index, buffer)))

    def _abandon(self) -> None:
        wait([loaded for _, loaded in self._loading if not loaded.cancel()])
        self._free += [buffer for buffer, _ in self._loading]
        self._loading.clear()
