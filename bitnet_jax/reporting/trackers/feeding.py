"""Each tracker works on a thread of its own, so that one that fails or hangs can't stop training."""

import itertools
import logging
import queue
import threading
from collections.abc import Callable, Iterable
from typing import Any, Protocol

from bitnet_jax.config import Config
from bitnet_jax.errors import import_extra
from bitnet_jax.reporting.history import read_rows
from bitnet_jax.reporting.trackers.tensorboard_events import TensorBoard
from bitnet_jax.reporting.trackers.wandb_run import WeightsAndBiases, log_in
from bitnet_jax.runs.folder import RunFolder
from bitnet_jax.runs.metrics_log import Row

log = logging.getLogger(__name__)

CLOSING_SECONDS = 120.0
HURRIED_CLOSING_SECONDS = 15.0


class Tracker(Protocol):
    def catch_up(self, rows: Iterable[Row]) -> None:
        """Called first, with the rows that this start of the run keeps."""

    def write(self, row: Row) -> None: ...

    def close(self, summary: dict[str, Any] | None) -> None:
        """Called last, even after a failure. A run that crashed has no summary."""


KINDS: dict[str, Callable[[RunFolder, Config, int], Tracker]] = {"tensorboard": TensorBoard, "wandb": WeightsAndBiases}


def check_trackers(config: Config) -> None:
    """Before training starts, while there is still someone to install a package or to log in."""
    for name in config.run.trackers:
        import_extra(name, name, f"run.trackers={name}")
    if "wandb" in config.run.trackers:
        log_in()


def complete_trackers(folder: RunFolder, config: Config, summary: dict[str, Any]) -> None:
    """Send a finished run's trackers what they lack."""
    trackers = Trackers(folder, config, summary["total_steps"], kept_rows=None)
    trackers.summary = summary
    trackers.close()


class Trackers:
    """Open this after metrics.jsonl has been cut back to its `kept_rows`."""

    def __init__(self, folder: RunFolder, config: Config, total_steps: int, kept_rows: int | None) -> None:
        self.summary: dict[str, Any] | None = None
        self._arguments, self._kept_rows = (folder, config, total_steps), kept_rows
        self._queues: dict[str, queue.SimpleQueue[Row | None]] = {
            name: queue.SimpleQueue() for name in config.run.trackers
        }
        self._threads = [
            threading.Thread(target=self._feed, args=pair, name=pair[0], daemon=True) for pair in self._queues.items()
        ]
        for thread in self._threads:
            thread.start()

    def write(self, row: Row) -> None:
        for rows in list(self._queues.values()):
            rows.put(dict(row))

    def close(self) -> None:
        for rows in list(self._queues.values()):
            rows.put(None)
        is_hurried = self.summary is None or self.summary["status"] == "interrupted"
        patience = HURRIED_CLOSING_SECONDS if is_hurried else CLOSING_SECONDS
        for thread in self._threads:
            thread.join(patience)
            if thread.is_alive():
                log.warning("The tracker %s hasn't finished in %.0f s, and may lack some rows.", thread.name, patience)

    def _feed(self, name: str, rows: "queue.SimpleQueue[Row | None]") -> None:
        try:
            tracker = KINDS[name](*self._arguments)
            try:
                tracker.catch_up(itertools.islice(read_rows(self._arguments[0].metrics), self._kept_rows))
                for row in iter(rows.get, None):
                    tracker.write(row)
            finally:
                tracker.close(self.summary)
        except Exception as error:
            self._queues = {other: waiting for other, waiting in self._queues.items() if other != name}
            log.warning(
                "The tracker %s failed (%s: %s). Training goes on, and metrics.jsonl has every row. "
                "Running the same command again sends what the tracker lacks.",
                *(name, type(error).__name__, error),
            )
