"""`ablate`: check every arm, train the trials that have no result yet, and write the comparison."""

import dataclasses
import gc
import logging
import time
from collections import ChainMap, deque
from collections.abc import Container, Iterable, Iterator
from contextlib import ExitStack, contextmanager

from bitnet_jax.ablation import processes
from bitnet_jax.ablation.arms import cells_of
from bitnet_jax.ablation.outcomes import (
    SCORED,
    SETTLED,
    ArmFacts,
    Outcome,
    read_outcome,
    without_other_code,
    write_note,
)
from bitnet_jax.ablation.plan import FORMAT_VERSION, Ablation, Source, Trial, load_ablation
from bitnet_jax.ablation.results import AblationResult, check_comparable, compare
from bitnet_jax.ablation.tuning import Search, search
from bitnet_jax.ablation.writing import write_results
from bitnet_jax.config import RunConfig
from bitnet_jax.errors import BitnetError, InputError, OutOfMemoryError
from bitnet_jax.migrations.configs import ablation_marks, ablation_overrides
from bitnet_jax.runs.folder import RunFolder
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
        with _claim(ablation.root, ablation.trials[0].config.run):
            marker = ablation.root / _MARKER
            marks = ablation_marks(marker.read_json(FORMAT_VERSION) if marker.exists() else None)
            ablation = _as_begun(ablation, marks)
            # The cells that were written down must pass. Those that the search adds may be refused.
            written = [(arm, cell) for arm, grids in ablation.grids.items() for cell in cells_of(grids[0])]
            facts = _check(
                ablation, [*_ready(ablation), *(t for pair in written for t in ablation.tuning_trials(*pair))]
            )
            marker.write_json({"name": ablation.name, **marks}, FORMAT_VERSION)
            try:
                ablation = _tune(ablation, facts)
                _train(ablation, _ready(ablation))
            finally:
                write_results(result := _results(ablation, facts))
            return result


def _searches(ablation: Ablation) -> dict[str, Search]:
    return {arm: search(ablation, arm) for arm in ablation.grids}


def _untried(ablation: Ablation, tried: Container[str]) -> list[Trial]:
    candidates = (each for found in _searches(ablation).values() for each in found.candidates if not each.is_refused)
    return [trial for each in candidates for trial in each.trials if trial.arm not in tried]


def _tune(ablation: Ablation, facts: dict[str, ArmFacts]) -> Ablation:
    """A round's results decide what the next round trains."""
    tried: set[str] = set()
    while trials := _untried(ablation, tried):
        facts |= _check_cells(ablation, [each for each in trials if each.arm not in facts])
        for arm, found in _searches(ablation).items():
            check_comparable(arm, [facts[name] for each in found.candidates if (name := each.trials[0].arm) in facts])
        tried |= {each.arm for each in trials}
        _train(ablation, [each for each in trials if each.arm in facts])
    ablation = _with_winners(ablation, _searches(ablation))
    facts |= _check(ablation, [each for each in _ready(ablation) if each.arm in ablation.grids])
    return ablation


def _check_cells(ablation: Ablation, trials: list[Trial]) -> dict[str, ArmFacts]:
    try:
        return _check(ablation, trials)
    except InputError as error:
        if len(names := dict.fromkeys(each.arm for each in trials)) > 1:
            each_alone = (_check_cells(ablation, [each for each in trials if each.arm == name]) for name in names)
            return dict(ChainMap(*each_alone))
        if any(RunFolder(each.folder).has_progress() for each in trials):  # It was trained differently.
            raise
        log.warning("%s It loses its grid.", error)
        ablation.refused[trials[0].arm] = str(error)
        return {}


def _with_winners(ablation: Ablation, searches: dict[str, Search]) -> Ablation:
    winners = {arm: found.winner.cell for arm, found in searches.items() if found.winner}
    return dataclasses.replace(ablation, winners=winners)


def _ready(ablation: Ablation) -> list[Trial]:
    return [each for each in ablation.trials if each.arm not in ablation.grids or each.arm in ablation.winners]


def _results(ablation: Ablation, facts: dict[str, ArmFacts]) -> AblationResult:
    searches = _searches(ablation)
    ablation = _with_winners(ablation, searches)
    for arm, found in searches.items():
        names = [each.trials[0].arm for each in (found.winner, *found.candidates) if each]
        facts.setdefault(arm, next(facts[name] for name in names if name in facts))
    ready = _ready(ablation)
    outcomes = [
        without_other_code(read_outcome(each), facts[each.arm].code)
        if each in ready
        else Outcome(each.arm, each.seed, "not_started", each.run_dir, message="Its tuning hasn't finished.")
        for each in ablation.trials
    ]
    return compare(ablation, facts, outcomes, searches)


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
    firsts = ablation.trials[: len(ablation.arms)]
    if shown := dict.fromkeys(text for each in firsts for text in ablation_overrides(marks, each.config)):
        log.info(f"Keeping what this ablation began with: {' '.join(shown)}.")
    return dataclasses.replace(ablation, marks=marks)


def _check(ablation: Ablation, trials: list[Trial]) -> dict[str, ArmFacts]:
    if not trials:
        return {}
    log.info("Checking %d arm(s).", len({each.arm for each in trials}))
    if not ablation.options.in_process:
        return processes.check_in_child(trials)
    from bitnet_jax.ablation.checking import check_trials

    return check_trials(trials)


def _train(ablation: Ablation, trials: list[Trial]) -> None:
    pending = [each for each in trials if read_outcome(each).status not in SETTLED]
    log.info("%d of %d run(s) to train, in %s", len(pending), len(trials), ablation.root)
    if ablation.options.in_process:
        _train_in_process(pending)
    else:
        _train_in_children(pending, min(ablation.options.parallel, len(pending)))


def _train_in_process(pending: list[Trial]) -> None:
    from bitnet_jax.training.run import train

    for number, trial in enumerate(pending, 1):
        log.info("[%d/%d] %s", number, len(pending), trial)
        write_note(trial, shared_machine=False)
        failure, reason = None, ""
        try:
            train(trial.config)
        except BitnetError as error:
            failure, reason = "out_of_memory" if isinstance(error, OutOfMemoryError) else "failed", str(error)
        except Exception as error:  # Such as a bug in one arm's plug-in. The other arms are still worth having.
            log.exception("%s raised %r", trial, error)
            failure, reason = "failed", repr(error)
        gc.collect()  # A traceback's cycles would keep a failed run's arrays on the device.
        _record(trial, False, failure, reason)


def _train_in_children(pending: list[Trial], at_once: int) -> None:
    waiting = deque(pending)
    children: list[processes.Child] = []
    try:
        while waiting or children:
            while waiting and len(children) < at_once:
                trial = waiting.popleft()
                write_note(trial, at_once > 1)
                with (
                    stopping_on_signals(),
                    stopping_on_signals(defers=True),
                ):  # Or a child could be left running, unlisted.
                    children.append(processes.Child(trial))
                log.info("[%d/%d] %s: %s", len(pending) - len(waiting), len(pending), trial, children[-1].log_file)
            time.sleep(POLL_SECONDS)
            for child in [child for child in children if child.process.poll() is not None]:
                children.remove(child)
                _record(child.trial, at_once > 1, *child.finish())
    finally:
        processes.stop(children)


def _record(trial: Trial, shared_machine: bool, failure: str | None, reason: str) -> None:
    write_note(trial, shared_machine, failure, reason)
    outcome = read_outcome(trial)
    if outcome.status in SCORED:
        log.info("%s: val_loss %.4f at step %d", trial, outcome.val_loss, outcome.step)
    if failure or outcome.status not in SCORED:
        log.warning("%s: %s. %s", trial, outcome.status.replace("_", " "), outcome.message)
