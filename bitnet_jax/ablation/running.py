"""`ablate`: check every arm, train the trials that have no result yet, and write the comparison."""

import dataclasses
import gc
import logging
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

from bitnet_jax.ablation import processes
from bitnet_jax.ablation.outcomes import SCORED, SETTLED, ArmFacts, read_outcome, without_other_code, write_note
from bitnet_jax.ablation.plan import FORMAT_VERSION, Ablation, Source, Trial, load_ablation
from bitnet_jax.ablation.results import AblationResult, compare
from bitnet_jax.ablation.writing import write_results
from bitnet_jax.config import RunConfig
from bitnet_jax.errors import BitnetError, InputError, OutOfMemoryError
from bitnet_jax.migrations.configs import ablation_marks, ablation_overrides
from bitnet_jax.runs.lock import LEASE_FILE, lock_run
from bitnet_jax.system.console import console_logging
from bitnet_jax.system.signals import stopping_on_signals
from bitnet_jax.system.storage import Location, refuse_foreign_folder

log = logging.getLogger(__name__)

POLL_SECONDS = 0.05
_MARKER = "ablation.json"


@stopping_on_signals()
def ablate(source: Source, overrides: Iterable[str] = ()) -> AblationResult:
    """Run the ablation in a YAML file, a shipped one by name, or a mapping with the same keys; or resume it.

    After Ctrl-C the runs under way are saved and the results so far written, and then KeyboardInterrupt is raised.
    """
    with console_logging():
        ablation = load_ablation(source, overrides)
        with _claim(ablation.root, ablation.trials[0].config().run):
            marker = ablation.root / _MARKER
            marks = ablation_marks(marker.read_json(FORMAT_VERSION) if marker.exists() else None)
            ablation = _as_begun(ablation, marks)
            log.info("Checking %d arm(s).", len(ablation.arms))
            facts = _check(ablation)
            marker.write_json({"name": ablation.name, **marks}, FORMAT_VERSION)
            pending = [
                each for each in ablation.trials if read_outcome(each, ablation.folder(each)).status not in SETTLED
            ]
            log.info("%d of %d run(s) to train, in %s", len(pending), len(ablation.trials), ablation.root)
            try:
                (_train_in_process if ablation.options.in_process else _train_in_children)(ablation, pending)
            finally:
                outcomes = [read_outcome(each, ablation.folder(each)) for each in ablation.trials]
                result = compare(ablation, facts, [without_other_code(each, facts[each.arm].code) for each in outcomes])
                write_results(result)
            return result


@contextmanager
def _claim(root: Location, run: RunConfig) -> Iterator[None]:
    refuse_foreign_folder(
        root, _MARKER, "dir", "is not an ablation's folder", lambda name: name == LEASE_FILE or name.startswith(".")
    )
    with ExitStack() as held:
        try:
            held.enter_context(lock_run(root, force_lease=run.lock == "lease", take_over=run.take_over))
        except InputError as error:
            raise InputError(str(error).replace("run.dir", "dir")) from error
        yield


def _as_begun(ablation: Ablation, marks: dict[str, bool]) -> Ablation:
    kept = {each: ablation_overrides(marks, each.config()) for each in ablation.trials}
    if shown := dict.fromkeys(text for overrides in kept.values() for text in overrides):
        log.info(f"Keeping what this ablation began with: {' '.join(shown)}.")
    trials = (dataclasses.replace(each, overrides=(*own, *each.overrides)) for each, own in kept.items())
    return dataclasses.replace(ablation, trials=tuple(trials))


def _check(ablation: Ablation) -> dict[str, ArmFacts]:
    if not ablation.options.in_process:
        return processes.check_in_child(ablation.trials)
    from bitnet_jax.ablation.checking import check_trials

    return check_trials(ablation.trials)


def _train_in_process(ablation: Ablation, pending: list[Trial]) -> None:
    from bitnet_jax.training.run import train

    for number, trial in enumerate(pending, 1):
        log.info("[%d/%d] %s", number, len(pending), trial)
        write_note(trial, ablation.folder(trial), shared_machine=False)
        failure, reason = None, ""
        try:
            train(trial.config())
        except BitnetError as error:
            failure, reason = "out_of_memory" if isinstance(error, OutOfMemoryError) else "failed", str(error)
        except Exception as error:  # Such as a bug in one arm's plug-in. The other arms are still worth having.
            log.exception("%s raised %r", trial, error)
            failure, reason = "failed", repr(error)
        gc.collect()  # A traceback's cycles would keep a failed run's arrays on the device.
        _record(ablation, trial, False, failure, reason)


def _train_in_children(ablation: Ablation, pending: list[Trial]) -> None:
    waiting, at_once = deque(pending), min(ablation.options.parallel, len(pending))
    children: list[processes.Child] = []
    try:
        while waiting or children:
            while waiting and len(children) < at_once:
                trial = waiting.popleft()
                write_note(trial, ablation.folder(trial), at_once > 1)
                with (
                    stopping_on_signals(),
                    stopping_on_signals(defers=True),
                ):  # Or a child could be left running, unlisted.
                    children.append(processes.Child(trial, ablation.folder(trial)))
                log.info("[%d/%d] %s: %s", len(pending) - len(waiting), len(pending), trial, children[-1].log_file)
            time.sleep(POLL_SECONDS)
            for child in [child for child in children if child.process.poll() is not None]:
                children.remove(child)
                _record(ablation, child.trial, at_once > 1, *child.finish())
    finally:
        processes.stop(children)


def _record(ablation: Ablation, trial: Trial, shared_machine: bool, failure: str | None, reason: str) -> None:
    folder = ablation.folder(trial)
    write_note(trial, folder, shared_machine, failure, reason)
    outcome = read_outcome(trial, folder)
    if outcome.status in SCORED:
        log.info("%s: val_loss %.4f at step %d", trial, outcome.val_loss, outcome.step)
    if failure or outcome.status not in SCORED:
        log.warning("%s: %s. %s", trial, outcome.status.replace("_", " "), outcome.message)
