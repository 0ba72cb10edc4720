"""One W&B run for each of ours. Its step is our step, so the rows that share a step are sent as one.

W&B's step can only increase. A resume therefore sends only the steps after the last that W&B has.
"""

import logging
import os
import re
import tempfile
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from bitnet_jax.config import Config, flatten
from bitnet_jax.errors import InputError
from bitnet_jax.reporting.history import number
from bitnet_jax.runs.folder import RunFolder
from bitnet_jax.runs.metrics_log import Row

log = logging.getLogger(__name__)

STATE_VERSION = 1

_SUMMARY_KEYS = ("status", "parameters", "best_step", "best_val_loss", "best_val_bits_per_byte")


def log_in() -> None:
    import wandb

    try:
        if wandb.setup().settings.mode not in ("offline", "dryrun", "disabled"):
            wandb.login()
    except wandb.errors.UsageError as error:
        raise InputError(
            f"run.trackers=wandb can't log in: {error}\n"
            "Run `wandb login`, set WANDB_API_KEY, or set WANDB_MODE=offline."
        ) from error
    except Exception as error:
        log.warning("Couldn't start Weights & Biases (%s). Training doesn't depend on it.", error)


class WeightsAndBiases:
    def __init__(self, folder: RunFolder, config: Config, total_steps: int) -> None:
        import wandb

        self._eval_every, self._total_steps = config.eval.every, total_steps
        self._state_file = folder.root / "wandb.json"
        fresh: dict[str, Any] = {"id": os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:12], "sent_step": 0}
        state = self._state_file.read_json(STATE_VERSION) if self._state_file.exists() else fresh
        self._id, self._sent_step = state["id"], state["sent_step"]
        self._save_state()
        self._pending: Row = {}

        home = Path(os.environ.get("WANDB_DIR") or folder.root.local or tempfile.gettempdir())
        self._is_offline = wandb.setup().settings.mode in ("offline", "dryrun")
        *_, parent, name = folder.root.url.split("/")
        group = parent if re.fullmatch(r"seed-\d+", name) else None  # As in an ablation.
        self._run = wandb.init(
            id=self._id,
            resume=None if self._is_offline else "allow",
            project=os.environ.get("WANDB_PROJECT") or "bitnet-jax",
            name=os.environ.get("WANDB_NAME") or (f"{group}/{name}" if group else name),
            group=os.environ.get("WANDB_RUN_GROUP") or group,
            dir=home,
            config=flatten(config),
            allow_val_change=True,
            reinit="create_new",  # Leaves alone a run that the user's own code has open.
            settings=wandb.Settings(console="off", quiet=True),
        )
        if not self._is_offline:
            self._sent_step = max(self._run.step - 1, 0)

    def catch_up(self, rows: Iterable[Row]) -> None:
        step = 0
        for row in rows:
            self.write(row)
            step = row["step"]
        if step < self._sent_step:
            log.info("W&B has the steps up to %d from before, and keeps those values.", self._sent_step)

    def write(self, row: Row) -> None:
        if self._pending and self._pending["step"] != row["step"]:
            self._send()
        if row["step"] > self._sent_step:
            self._pending |= {key: number(value) for key, value in row.items()}
            # A run that stops early logs its last training row after the evaluation.
            if "loss" in self._pending and not self._awaits_evaluation():
                self._send()

    def close(self, summary: dict[str, Any] | None) -> None:
        status = summary["status"] if summary else "crashed"
        try:
            # An interrupt puts a due evaluation off. The resume then sends that step whole.
            if self._pending and not (status in ("interrupted", "crashed") and self._awaits_evaluation()):
                self._send()
            self._run.summary.update({key: summary[key] for key in _SUMMARY_KEYS} if summary else {})
        finally:
            self._run.finish(exit_code=int(status in ("diverged", "crashed")))
        self._save_state()

    def _awaits_evaluation(self) -> bool:
        step, every = self._pending["step"], self._eval_every
        return "val_loss" not in self._pending and (step == self._total_steps or bool(every and step % every == 0))

    def _send(self) -> None:
        row, self._pending = self._pending, {}
        self._run.log(row, step=row["step"], commit=True)
        self._sent_step = row["step"]
        if self._is_offline:  # There is no server to ask how far a killed process got.
            self._save_state()

    def _save_state(self) -> None:
        self._state_file.write_json({"id": self._id, "sent_step": self._sent_step}, STATE_VERSION)
