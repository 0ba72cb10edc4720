"""An event file that mirrors metrics.jsonl, with one event for each row."""

import io
import time
from collections.abc import Iterable
from typing import IO, Any

from bitnet_jax.config import Config
from bitnet_jax.reporting.history import number
from bitnet_jax.runs.folder import RunFolder
from bitnet_jax.runs.metrics_log import UPLOAD_SECONDS, Row

_PREFIX, _SUFFIX = "events.out.tfevents.", ".bitnet_jax"


class TensorBoard:
    """Each start replaces the file. Appending would leave the steps after the checkpoint in it twice."""

    def __init__(self, folder: RunFolder, config: Config, total_steps: int) -> None:
        from tensorboard.compat.proto import event_pb2
        from tensorboard.summary.writer.record_writer import RecordWriter

        self._event_type, self._folder = event_pb2.Event, folder.root / "tensorboard"
        self._older = [self._folder / name for name in self._folder.names() if name.endswith(_SUFFIX)]
        self._file = self._folder / f"{_PREFIX}{time.time():017.6f}{_SUFFIX}"
        self._output: IO[bytes] = io.BytesIO()
        if self._file.local:
            self._file.local.parent.mkdir(exist_ok=True)
            self._output = self._file.local.open("wb")
        self._records, self._uploaded_at = RecordWriter(self._output), time.monotonic()

    def catch_up(self, rows: Iterable[Row]) -> None:
        self._records.write(self._event_type(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
        # A TensorBoard that is already open takes this as the sign to forget what it has read.
        restart = self._event_type(wall_time=time.time(), step=0, session_log={"status": "START"})
        self._records.write(restart.SerializeToString())
        for row in rows:
            self._records.write(self._event(row).SerializeToString())
        self._publish()
        for file in self._older[:-1]:
            file.remove()
        if self._older:  # TensorBoard's Python loader stops following a run whose current file disappears.
            self._older[-1].write(b"")

    def write(self, row: Row) -> None:
        self._records.write(self._event(row).SerializeToString())
        if self._file.local or time.monotonic() - self._uploaded_at > UPLOAD_SECONDS:
            self._publish()

    def close(self, summary: dict[str, Any] | None) -> None:
        with self._output:
            self._publish()

    def _publish(self) -> None:
        self._output.flush()
        if isinstance(self._output, io.BytesIO):
            self._file.write(self._output.getvalue())
            self._uploaded_at = time.monotonic()

    def _event(self, row: Row) -> Any:
        values = [{"tag": key, "simple_value": number(value)} for key, value in row.items() if key != "step"]
        return self._event_type(wall_time=time.time(), step=row["step"], summary={"value": values})
