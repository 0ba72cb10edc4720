"""What may change between a run and its resume."""

import logging
from pathlib import Path
from typing import Any

from bitnet_jax.config import Config, flatten
from bitnet_jax.errors import InputError
from bitnet_jax.lora.identity import check_same_base
from bitnet_jax.runs.folder import RunFolder, RunRecord
from bitnet_jax.training.monitoring.progress import Progress
from bitnet_jax.training.schedules import make_schedule
from bitnet_jax.weights.stored import BaseIdentity

log = logging.getLogger(__name__)

# The data section is absent: it is compared by the tokens that it yields, so a corpus may move.
_FIXED = (
    "model.",
    "tokenizer.",
    "optimizer.",
    "run.seed",
    "train.batch_size",
    "train.float_steps",
    "train.ramp_steps",
    "distill.",
    "lora.",
)
_FREE = ("model.matmul", "model.backward", "model.attention", "model.remat", "tokenizer.path")
_PER_LAUNCH = ("run.dir", "run.take_over", "distributed.")


def changed_settings(saved: Config, current: Config) -> dict[str, str]:
    """Each differing key, with its old and new value."""

    def settings(config: Config) -> dict[str, Any]:
        return flatten(config) | {"model.kv_heads": config.model.kv_head_count}

    old, new = settings(saved), settings(current)
    return {
        key: f"{key}: {old[key]!r} -> {new[key]!r}"
        for key in old
        if old[key] != new[key] and not key.startswith(_PER_LAUNCH)
    }


def check_settings(folder: RunFolder, config: Config) -> None:
    diverged = (folder.read_summary() or {}).get("status") == "diverged"

    def is_fixed(key: str) -> bool:
        rescues_the_run = diverged and key.startswith("optimizer.") and key != "optimizer.name"
        is_base = key == "model.init_from" and config.lora.rank  # It may move: its fingerprint is compared.
        return key.startswith(_FIXED) and key not in _FREE and not (rescues_the_run or is_base)

    changes = changed_settings(folder.read_config(), config)
    _refuse(folder, "other settings", [change for key, change in changes.items() if is_fixed(key)])
    for drive in config.streaming.folders if "streaming.folders" not in changes else ():
        if not Path(drive).expanduser().is_dir():  # Building the store again would fill the disk underneath.
            raise InputError(
                f"A drive is missing: the run streamed its layers from {drive}, which is gone. Mount it, or create "
                "that folder to build the store there again."
            )


def check_content(folder: RunFolder, config: Config, record: RunRecord) -> None:
    saved, changes = folder.read_record(), changed_settings(folder.read_config(), config)
    if saved.base and record.base:
        fix = "Nothing was changed. Name that base in model.init_from, or set run.dir to start a new run."
        check_same_base(BaseIdentity(**saved.base), BaseIdentity(**record.base), fix)
    if saved.tokenizer != record.tokenizer:
        found = [changes["tokenizer.path"]] if "tokenizer.path" in changes else []
        _refuse(folder, "another tokenizer", [*found, f"fingerprint: {saved.tokenizer} -> {record.tokenizer}"])
    differences = [
        f"{key}: {old} -> {record.data.get(key)}" for key, old in saved.data.items() if old != record.data.get(key)
    ]
    if differences:
        settings = [change for key, change in changes.items() if key.startswith("data.")]
        _refuse(folder, "other data", [*(settings or ["the files' content has changed"]), *differences])


def _refuse(folder: RunFolder, what: str, differences: list[str]) -> None:
    if differences:
        listing = "".join(f"\n  {difference}" for difference in differences)
        raise InputError(
            f"{folder.root} holds a run with {what}:{listing}\n"
            "Nothing was changed. Undo the difference to resume it, or set run.dir to start a new run."
        )


def adapt(progress: Progress, saved: Config, saved_steps: int, config: Config, total_steps: int) -> None:
    """Fit a checkpoint's progress to the current config, saying what changes."""
    if total_steps < progress.step:
        raise InputError(
            f"The run is already at step {progress.step}, past the {total_steps} steps asked for. "
            f"Ask for {progress.step} or more, or set run.dir to start a new run."
        )
    for change in changed_settings(saved, config).values():
        log.info("Changed since the last start: %s", change)
    old_patience, patience = saved.eval.patience or 0, config.eval.patience
    more_patient = patience != saved.eval.patience and (patience is None or patience > old_patience)
    if progress.stopped_early and (total_steps > saved_steps or more_patient):
        progress.stopped_early, progress.evaluations_without_gain = False, 0
    if total_steps != saved_steps and not progress.stopped_early:
        old, new = (
            float(make_schedule(optimizer, steps)(progress.step))
            for optimizer, steps in ((saved.optimizer, saved_steps), (config.optimizer, total_steps))
        )
        log.warning(
            "The run's length changes from %d to %d steps. On the schedule for the new length, the learning rate "
            "at step %d jumps from %.3g to %.3g.",
            *(saved_steps, total_steps, progress.step, old, new),
        )
