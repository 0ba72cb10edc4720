"""The checkpoint that a branch starts from. Its run is only read, so it may be training or be read-only."""

import dataclasses
import re
from dataclasses import dataclass
from typing import Any

from bitnet_jax.config import RunConfig
from bitnet_jax.errors import InputError
from bitnet_jax.runs.folder import RunFolder
from bitnet_jax.runs.manifest import CheckpointFolder, DamagedCheckpointError
from bitnet_jax.system.storage import Location, json_checksum


@dataclass(frozen=True)
class Branch:
    """In a branch's run.json."""

    parent: str
    step: int
    files_crc32: int
    """Tells that checkpoint from another in the same place."""
    data_start: int
    """The step from which the batches count: where this run or an ancestor changed the training text, or else 0."""


@dataclass(frozen=True)
class Parent:
    folder: RunFolder
    step: int
    progress: dict[str, Any] = dataclasses.field(repr=False)
    files_crc32: int

    def copy_checkpoint(self, target: RunFolder, progress: dict[str, Any]) -> None:
        source = CheckpointFolder(self.folder.checkpoints)
        try:
            CheckpointFolder(target.checkpoints).copy_from(source, self.step, progress)
        except DamagedCheckpointError as damage:
            raise _unusable(self.folder, self.step, damage) from None


def parent_and_step(branch_from: str) -> tuple[str, int | None]:
    """The folder's name may hold an @ too."""
    match = re.fullmatch(r"(.+)@([0-9]{1,10})", branch_from, re.DOTALL)
    return (match[1], int(match[2])) if match else (re.sub(r"@(best|last)?$", "", branch_from), None)


def open_parent(run: RunConfig) -> Parent:
    assert run.branch_from
    name, step = parent_and_step(run.branch_from)
    folder, own = RunFolder(Location.of(name)), Location.of(run.dir)
    if f"{own}/".startswith(f"{folder.root}/"):
        raise InputError(
            f"A branch needs a folder of its own, outside its parent's. Set run.dir, as in {folder.root}-2."
        )
    if not folder.is_run():
        raise InputError(
            f"run.branch_from: {folder.root} is not a run folder. Only a run has an optimizer's state; to start from "
            "any other model's weights, use model.init_from."
        )
    checkpoints = CheckpointFolder(folder.checkpoints)
    if step is None:
        raise InputError(
            f"run.branch_from takes RUN@STEP, and {run.branch_from} names no step. {_choices(checkpoints)}"
        )
    if step not in checkpoints.steps():
        raise _unusable(folder, step)
    try:
        return Parent(folder, step, checkpoints.progress(step), json_checksum(checkpoints.checksums(step)))
    except DamagedCheckpointError as damage:
        raise _unusable(folder, step, damage) from None


def _unusable(folder: RunFolder, step: int, damage: DamagedCheckpointError | None = None) -> InputError:
    checkpoints = CheckpointFolder(folder.checkpoints)
    if damage and step in checkpoints.steps():  # Otherwise its run has just pruned it.
        return InputError(
            f"run.branch_from: {checkpoints.folder(step)} is damaged ({damage}). {_choices(checkpoints, step)}"
        )
    return InputError(
        f"run.branch_from: {folder.root} has no checkpoint at step {step}. {_choices(checkpoints)} A run keeps only "
        f"its newest and its best, unless it is given steps before it passes them: checkpoint.keep_steps=[{step}]."
    )


def _choices(checkpoints: CheckpointFolder, but: int | None = None) -> str:
    steps = sorted(set(checkpoints.steps()) - {but})
    return f"Its checkpoints are at {', '.join(map(str, steps))}." if steps else "It has none to branch from."
