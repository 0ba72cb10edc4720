"""`run.branch_from`: a new run whose first checkpoint is a copy of another's. From there on it is a resume."""

import dataclasses
import logging
import math
from operator import attrgetter
from typing import Any

from bitnet_jax.config import Config, checked
from bitnet_jax.config.loading import as_begun, given_settings
from bitnet_jax.config.schema import INHERITED_KEYS, RULES
from bitnet_jax.errors import InputError
from bitnet_jax.runs.folder import RunFolder, RunRecord
from bitnet_jax.runs.parent import Parent, open_parent
from bitnet_jax.training.monitoring.progress import Progress
from bitnet_jax.training.optimizers import make_schedule
from bitnet_jax.training.startup.resume import changed_settings

log = logging.getLogger(__name__)


def inherit(config: Config, resumed: RunFolder | None) -> tuple[Config, RunFolder]:
    """The complete config, and the run that completed it: the parent, or the branch itself once it has begun."""
    if resumed and resumed.read_record().branch:
        return checked(_filled(config, resumed.read_config())), resumed
    parent = open_parent(config.run)
    if resumed:
        raise InputError(f"{resumed.root} holds a run that is no branch. Set run.dir to a new folder.")
    saved = parent.folder.read_config()
    if config.data.train == saved.data.train:
        config = as_begun(config, saved)
    given = given_settings(config)
    # LoRA's base may have moved. Its fingerprint is compared instead.
    fixed = {
        key for key in given if RULES[key].change == "never" and not (key == "model.init_from" and saved.lora.rank)
    }
    conflicts = [change for key, change in changed_settings(saved, _filled(config, saved)).items() if key in fixed]
    if conflicts:
        raise InputError(
            f"A branch can't change these settings of {parent.folder.root}:"
            + "".join(f"\n  {conflict}" for conflict in conflicts)
            + "\nRemove them, and they are taken from the parent. Or use model.init_from in place of run.branch_from, "
            "which takes only the weights."
        )
    if config.train.steps:
        check_length(parent.step, config.train.steps)
    return checked(_filled(config, saved)), parent.folder


def _filled(config: Config, saved: Config) -> Config:
    given = given_settings(config)
    if given.get("optimizer.schedule", "wsd") != "wsd":
        saved = saved.with_settings({"optimizer.decay_fraction": None})
    taken = {key: attrgetter(key)(saved) for key in INHERITED_KEYS if key not in given}
    return dataclasses.replace(config.with_settings(taken), implied=frozenset())


def check_length(first_step: int, total_steps: int) -> None:
    if total_steps <= first_step:
        raise InputError(
            f"A branch goes on counting from step {first_step}, and this one would end at step {total_steps}. Raise "
            f"train.steps or train.epochs: for {total_steps} more steps, set train.steps={first_step + total_steps}."
        )


def parent_record(config: Config, parent: Parent) -> RunRecord:
    """As far as it applies to the branch, which may have another teacher."""
    has_same_teacher = config.distill.teacher == parent.folder.read_config().distill.teacher
    record = parent.folder.read_record()
    return record if has_same_teacher else dataclasses.replace(record, teacher=None)


def data_start(parent: Parent, inherited: RunRecord, fingerprint: dict[str, Any]) -> int:
    is_same = all(old == fingerprint.get(key) for key, old in inherited.data.items() if "validation" not in key)
    return inherited.data_start if is_same else parent.step


def take_checkpoint(folder: RunFolder, config: Config, record: RunRecord) -> dict[str, Any]:
    """Copy the parent's checkpoint into the branch's `folder`, and return the progress that goes with it."""
    parent = open_parent(config.run)
    if not record.branch or parent.files_crc32 != record.branch["files_crc32"]:
        raise InputError(
            f"{config.run.branch_from} isn't the checkpoint that this branch began with. Set run.dir to start anew."
        )
    saved, inherited = parent.folder.read_config(), parent.folder.read_record()
    changes = changed_settings(saved, config)
    del changes["run.branch_from"]
    log.info("Branching from step %d of %s.", parent.step, parent.folder.root)
    for change in changes.values():
        log.info("Changed from the parent: %s", change)
    if record.data_start == parent.step:
        log.info("The training text isn't the parent's, so its first epoch begins here, in an order of its own.")
    _warn_of_jump(parent.step, saved, inherited.total_steps, config, record.total_steps)

    old = Progress(**parent.progress)
    # Its best step and its metrics are its own. The interval's loss carries over, so that the next row is whole.
    new = Progress(old.step, skipped_updates=old.skipped_updates, bad_streak=old.bad_streak, evaluated_step=old.step)
    is_same_course = record.data == inherited.data and changes.keys().isdisjoint(INHERITED_KEYS)
    if record.data_start != parent.step:
        new.loss_sum, new.loss_count, new.grad_norm = old.loss_sum, old.loss_count, old.grad_norm
        new.step_values = old.step_values
    if is_same_course and record.total_steps == inherited.total_steps and not old.stopped_early:
        new.loss_to_beat, new.evaluations_without_gain = old.loss_to_beat, old.evaluations_without_gain
        new.evaluated_step = old.evaluated_step  # An interrupt may have put an evaluation off.
    parent.copy_checkpoint(folder, dataclasses.asdict(new))
    return dataclasses.asdict(new)


def _warn_of_jump(step: int, saved: Config, saved_steps: int, config: Config, total_steps: int) -> None:
    old = float(make_schedule(saved.optimizer, saved_steps)(step))
    new = float(make_schedule(config.optimizer, total_steps)(step))
    if math.isclose(old, new, rel_tol=1e-3):
        return
    cooldown = f"optimizer.schedule=wsd optimizer.decay_fraction={1 - step / total_steps:.10g}"
    log.warning(
        "At the branch, the learning rate jumps from %.3g to %.3g: a schedule spans all %d steps, the parent's too.%s",
        *(old, new, total_steps, f" For a cooldown that begins here, set {cooldown}." if new < old else ""),
    )
