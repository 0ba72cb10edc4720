"""What may change between a run and its resume."""

import dataclasses
import logging
from pathlib import Path
from typing import Any

from bitnet_jax.config import Config, flatten
from bitnet_jax.config.schema import RULES
from bitnet_jax.errors import InputError
from bitnet_jax.migrations.records import unmarked_role
from bitnet_jax.runs.folder import RunFolder, RunRecord
from bitnet_jax.runs.manifest import CheckpointFolder, DamagedCheckpointError
from bitnet_jax.runs.metrics_log import checked_lines
from bitnet_jax.training.monitoring.progress import Progress
from bitnet_jax.training.optimizers import make_schedule

log = logging.getLogger(__name__)

_READ_ANEW = (
    ", or its token cache is gone and this release reads its conversations differently, as CHANGELOG.md lists. To go "
    "on with the new tokens, name this run in another's run.branch_from"
)


def changed_settings(saved: Config, current: Config) -> dict[str, str]:
    """Each differing key, with its old and new value."""

    def settings(config: Config) -> dict[str, Any]:
        return flatten(config) | {
            "model.kv_heads": config.model.kv_head_count,
            "model.head_dim": config.model.head_size,
        }

    old, new = settings(saved), settings(current)
    return {
        key: f"{key}: {old[key]!r} -> {new[key]!r}"
        for key in old
        if old[key] != new[key] and RULES[key].change != "launch"
    }


def check_settings(folder: RunFolder, config: Config) -> None:
    diverged = (folder.read_summary() or {}).get("status") == "diverged"
    # Their fingerprints are compared instead.
    may_move = {
        "tokenizer.path": True,
        "model.init_from": config.lora.rank,
        "distill.teacher": config.distill.teacher and folder.read_record().teacher,
    }

    def is_fixed(key: str) -> bool:
        rescues_the_run = diverged and key.startswith("optimizer.") and key != "optimizer.name"
        return RULES[key].change in ("never", "branch", "start") and not (rescues_the_run or may_move.get(key))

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
    if saved.tokenizer != record.tokenizer:
        found = [changes["tokenizer.path"]] if "tokenizer.path" in changes else []
        _refuse(folder, "another tokenizer", [*found, f"fingerprint: {saved.tokenizer} -> {record.tokenizer}"])
    differences = [
        f"{key}: {old} -> {record.data.get(key)}" for key, old in saved.data.items() if old != record.data.get(key)
    ]
    if differences:
        settings = [change for key, change in changes.items() if key.startswith("data.")]
        cause = "the files' content has changed" + _READ_ANEW * (not saved.code)
        _refuse(folder, "other data", [*(settings or [cause]), *differences])


def _refuse(folder: RunFolder, what: str, differences: list[str]) -> None:
    if differences:
        listing = "".join(f"\n  {difference}" for difference in differences)
        raise InputError(
            f"{folder.root} holds a run with {what}:{listing}\n"
            "Nothing was changed. Undo the difference to resume it, or set run.dir to start a new run."
        )


def take_up(folder: RunFolder, config: Config, record: RunRecord) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """The progress to go on from, and the summary if there is nothing left to do."""
    check_content(folder, config, record)
    checkpoints, saved, summary = CheckpointFolder(folder.checkpoints), folder.read_config(), folder.read_summary()
    ended = summary if summary and summary["status"] in ("completed", "early_stopped") else None
    progress = Progress(**(checkpoints.newest_whole(may_start_over=not ended) or {}))
    if not progress.step and summary and summary["checkpoint_step"] and (ended or not checkpoints.has_set_aside()):
        problem = f"The run in {folder.root} reached step {summary['step']}, and has no whole checkpoint left"
        if ended and ended["total_steps"] == record.total_steps and saved.eval.patience == config.eval.patience:
            log.warning("%s. It has finished, and can't be extended.", problem)
            return {}, ended
        raise InputError(
            f"{problem}. Starting over would overwrite its results. Restore {checkpoints.root}, or set run.dir to "
            "start a new run."
        )
    adapt(progress, saved, folder.read_record().total_steps, config, record.total_steps)
    is_done = progress.stopped_early or progress.evaluated_step == record.total_steps
    if is_done and ended and ended["step"] == progress.step:
        log.info("The run in %s has already finished. Raise train.steps to extend it.", folder.root)
        checked_lines(folder.metrics, progress.step, progress.metrics_rows, progress.metrics_crc32)
        return {}, ended
    if not (progress.step or progress.metrics_rows):
        log.warning("The run has no checkpoint, so it starts over.")
    elif progress.best_step not in (None, progress.step):
        _check_best(checkpoints, progress)
    return dataclasses.asdict(progress), None


def _check_best(checkpoints: CheckpointFolder, progress: Progress) -> None:
    """Later steps would have to beat a damaged checkpoint's loss, and the export would fail after all the training."""
    try:
        checkpoints.verify(progress.best_step or 0, "weights/")
    except DamagedCheckpointError as damage:
        log.warning(
            "The best checkpoint, %d, is damaged (%s). The next evaluation is the new best.", progress.best_step, damage
        )
        progress.best_step = progress.best_val_loss = progress.best_val_bits_per_byte = None


def go_on(folder: RunFolder, config: Config, record: RunRecord, progress: Progress) -> None:
    """Write what has changed, now that nothing more can refuse the resume."""
    checkpoints = CheckpointFolder(folder.checkpoints)
    if progress.step:
        if reason := unmarked_role(folder.read_record().config):
            checkpoints.pin(progress.best_step or progress.step, reason)
        checkpoints.pin_requested(config.checkpoint.keep_steps)
        checkpoints.amend(progress.step, dataclasses.asdict(progress))
    folder.update(record if progress.step else dataclasses.replace(record, code=record.code[-1:]), config)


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
