"""A plot that follows a run in a notebook."""

import time
from typing import Any

from bitnet_jax.config import Config
from bitnet_jax.errors import import_extra
from bitnet_jax.reporting.history import POINTS, History, RecordedRun, read_rows
from bitnet_jax.reporting.page import CHART_STYLE, items_html
from bitnet_jax.reporting.panels import single_run_losses
from bitnet_jax.runs.folder import RunFolder
from bitnet_jax.runs.metrics_log import Row
from bitnet_jax.system.storage import Location


class LivePlot:
    """`with LivePlot(config) as plot: train(config, on_metrics=plot)`. A resumed run shows its earlier steps too."""

    def __init__(self, config: Config, every_seconds: float = 2.0) -> None:
        self._display = import_extra("IPython.display", "notebook", "A live plot")
        self._metrics = RunFolder(Location.of(config.run.dir)).metrics
        self._last_step, self._every_seconds = config.known_steps or 0, every_seconds
        self._history, self._is_following = History(read_rows(self._metrics)), False
        self._objective = config.train.objective
        self._handle: Any = None
        self._drawn_at = -every_seconds

    def __enter__(self) -> "LivePlot":
        self._draw()
        return self

    def __exit__(self, *_: object) -> None:
        self._draw()

    def __call__(self, row: Row) -> None:
        if not self._is_following:
            # By now a resume has dropped the rows that came after its checkpoint.
            place = row["step"], "val_loss" in row
            earlier = (old for old in read_rows(self._metrics) if (old["step"], "val_loss" in old) != place)
            self._history, self._is_following = History(earlier), True
        self._history.add(row)
        if time.monotonic() - self._drawn_at >= self._every_seconds or row["step"] == self._last_step:
            self._draw()

    def html(self) -> str:
        curves = self._history.curves()
        best = curves["val_loss"].lowest() if "val_loss" in curves else None
        thinned = {key: curve.thinned(POINTS) for key, curve in curves.items() if key in ("loss", "val_loss")}
        run = RecordedRun("", "", {}, "", {"train.objective": self._objective}, thinned, {"val_loss": best}, None)
        charts = items_html(single_run_losses(run, self._last_step)) or "Waiting for the first steps."
        return f'<div class="bitnet" style="max-width:1000px"><style>{CHART_STYLE}</style>{charts}</div>'

    def _draw(self) -> None:
        picture = self._display.HTML(self.html())
        if self._handle is None:
            self._handle = self._display.display(picture, display_id=True)
        else:
            self._handle.update(picture)
        self._drawn_at = time.monotonic()
