"""A trial's outcome, read from its run folder and from a note beside it that records crashes and a shared machine."""

import dataclasses
import hashlib
import statistics
from dataclasses import dataclass
from typing import Any

from bitnet_jax.ablation.plan import Trial
from bitnet_jax.config.loading import comparable_text
from bitnet_jax.errors import InputError
from bitnet_jax.reporting.history import read_rows
from bitnet_jax.runs.folder import RunFolder
from bitnet_jax.system.storage import Location

NOTE_VERSION = 1

SCORED = ("completed", "early_stopped")
SETTLED = (*SCORED, "diverged", "out_of_memory")
"""The statuses that count as a result. A trial with any other is run again."""


@dataclass(frozen=True)
class ArmFacts:
    """What is known of an arm before it trains."""

    packed_bytes: int
    tokenizer: str
    validation_sha256: str
    validation_bytes: int
    parameters: int
    flops_per_token: float
    steps: int
    builds_on_a_model: bool = False
    """It has a source or a teacher, whose work its FLOPs leave out."""
    measure: str = ""
    """The settings that give `val_loss` its meaning."""
    code: dict[str, Any] | None = None


@dataclass(frozen=True)
class TrialNote:
    config_sha256: str = ""
    failure: str | None = None
    message: str = ""
    shared_machine: bool = False


@dataclass(frozen=True)
class Outcome:
    """The result of one trial. Only a run that reached its end, or stopped early, has losses."""

    arm: str
    seed: int
    status: str
    run_dir: str
    step: int | None = None
    val_loss: float | None = None
    val_bits_per_byte: float | None = None
    best_step: int | None = None
    best_val_loss: float | None = None
    best_val_bits_per_byte: float | None = None
    tokens_per_second: float | None = None
    shared_machine: bool = False
    message: str = ""
    tokens: int | None = None


def write_note(trial: Trial, shared_machine: bool, failure: str | None = None, why: str = "") -> None:
    folder = trial.folder
    was_shared = _read_note(folder).shared_machine and RunFolder(folder).has_progress()
    note = TrialNote(_digest(trial), failure, why, shared_machine or was_shared)
    _note_file(folder).write_json(dataclasses.asdict(note), NOTE_VERSION)


def read_outcome(trial: Trial) -> Outcome:
    note, run = _read_note(trial.folder), RunFolder(trial.folder)
    summary = run.read_summary() or {}
    failure = note.failure if note.failure and note.config_sha256 == _digest(trial) else None
    status = summary.get("status", "interrupted" if run.has_progress() else "not_started")
    # A run that failed after its last step, as in an export, has work left. Diverging also exits as a failure.
    if failure and status != "diverged" and (status not in SCORED or failure == "failed"):
        status = failure
    message = note.message if failure and status != "diverged" else ""
    outcome = Outcome(trial.arm, trial.seed, status, trial.run_dir, summary.get("step"), message=message)
    outcome = dataclasses.replace(outcome, tokens=summary.get("tokens_seen"))
    if status not in SCORED:
        return outcome
    speeds = [row["tokens_per_second"] for row in read_rows(run.metrics) if row.get("tokens_per_second")]
    scores = ("val_loss", "val_bits_per_byte", "best_step", "best_val_loss", "best_val_bits_per_byte")
    return dataclasses.replace(
        outcome,
        **{name: summary[name] for name in scores},
        # The first row includes warming up.
        tokens_per_second=statistics.median(speeds[1:] or speeds) if speeds else None,
        shared_machine=note.shared_machine,
    )


def without_other_code(outcome: Outcome, code: dict[str, Any] | None) -> Outcome:
    """A run that started after an edit, while the ablation was under way, doesn't count."""
    if code and outcome.status in SCORED:
        history = RunFolder(Location(outcome.run_dir)).read_record().code
        if any(each["release"] == code["release"] and each != code for each in history):
            message = (
                "The code was edited while the ablation ran. Undo the edit and delete this run, or set another dir."
            )
            return Outcome(outcome.arm, outcome.seed, "failed", outcome.run_dir, outcome.step, message=message)
    return outcome


def _note_file(folder: Location) -> Location:
    return Location(f"{folder.url}.json")


def _read_note(folder: Location) -> TrialNote:
    file = _note_file(folder)
    try:
        return TrialNote(**file.read_json(NOTE_VERSION)) if file.exists() else TrialNote()
    except TypeError as error:
        raise InputError(f"{file} is damaged. Delete it.") from error


def _digest(trial: Trial) -> str:
    config = trial.config
    movable = dataclasses.replace(config, run=dataclasses.replace(config.run, dir="."))
    return hashlib.sha256(comparable_text(movable).encode()).hexdigest()
