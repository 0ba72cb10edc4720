"""Tuning an arm over its grids. The search is replayed from the runs on disk, so it resumes as they do."""

import itertools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from bitnet_jax.ablation.arms import Cell, Choice, Grid, cells_of
from bitnet_jax.ablation.outcomes import SCORED, SETTLED, Outcome, read_outcome
from bitnet_jax.ablation.plan import Ablation, Trial
from bitnet_jax.config import flatten
from bitnet_jax.config.loading import KEY_TYPES
from bitnet_jax.errors import InputError

REFUSED = "refused"
"""The status of a cell that only the search led to, and that can't be trained. It loses."""


@dataclass(frozen=True)
class Candidate:
    """A cell of an arm's grid, trained with the tuning seeds."""

    cell: Cell
    trials: tuple[Trial, ...]
    runs: tuple[Outcome, ...]
    settings: dict[str, Any]
    swept: dict[str, str]
    """Its label on each axis along which it leads to its grid's best cell."""

    @property
    def is_refused(self) -> bool:
        return self.runs[0].status == REFUSED

    def loss(self, compare: str) -> float:
        """In bits per byte where there are any, as the cells' tokenizers may differ. A failed seed loses the cell."""
        if any(run.status not in SCORED for run in self.runs):
            return math.inf
        prefix = "best_" * (compare == "best")
        losses = [getattr(run, f"{prefix}val_bits_per_byte") or getattr(run, f"{prefix}val_loss") for run in self.runs]
        return statistics.fmean(losses)


@dataclass(frozen=True)
class Search:
    candidates: tuple[Candidate, ...]
    winner: Candidate | None
    """None until every candidate has a result."""
    edges: tuple[str, ...] = ()
    """The axes whose best value is still their lowest or their highest."""


def search(ablation: Ablation, arm: str) -> Search:
    """Each grid starts from the winner of the one before."""
    found: dict[str, Candidate] = {}

    def candidate(cell: Cell) -> Candidate:
        trials = ablation.tuning_trials(arm, cell)
        try:
            settings, refusal = flatten(trials[0].config) | {"run.dir": None}, ablation.refused.get(trials[0].arm)
        except InputError as error:
            settings, refusal = {}, str(error)
        runs = (
            Outcome(t.arm, t.seed, REFUSED, t.run_dir, message=refusal) if refusal else read_outcome(t) for t in trials
        )
        # A later grid often holds the value that the earlier one was trained with.
        return found.setdefault(repr(settings or cell), Candidate(cell, trials, tuple(runs), settings, {}))

    chosen: Cell = {}
    winner, edges = None, []
    for grid in ablation.grids[arm]:
        widenings = dict.fromkeys(grid, ablation.options.widen)
        while True:
            cells = [chosen | cell for cell in cells_of(grid)]
            pairs = [(cell, candidate(cell)) for cell in cells]
            if any(run.status not in (*SETTLED, REFUSED) for _, each in pairs for run in each.runs):
                return Search(tuple(found.values()), None)
            best, winner = min(pairs, key=lambda pair: (pair[1].loss(ablation.options.compare), pair[1].is_refused))
            if winner.is_refused:
                raise InputError(f"In the arm {winner.runs[0].arm}: {winner.runs[0].message}")
            beyond = {axis: _beyond(axis, choices, best[axis]) for axis, choices in grid.items()}
            if not (wider := _widened(ablation, arm, grid, best, beyond, widenings)):
                break
            grid = wider
        for (cell, each), axis in itertools.product(pairs, grid):
            if cell | {axis: best[axis]} == best:
                each.swept[axis] = cell[axis].label
        chosen = best
        edges += [axis for axis, choice in beyond.items() if choice]
    return Search(tuple(found.values()), winner, tuple(edges))


def _widened(
    ablation: Ablation, arm: str, grid: Grid, best: Cell, beyond: dict[str, Choice | None], left: dict[str, int]
) -> Grid | None:
    """With one more value on the first axis whose best is at an edge, if the config takes that value."""
    for axis, choice in beyond.items():
        if choice and left[axis]:
            wider = grid | {axis: tuple(sorted([*grid[axis], choice], key=lambda each: float(each.label)))}
            try:
                for cell in cells_of(wider):
                    _ = ablation.tuning_trials(arm, best | cell)[0].config
            except InputError:
                continue
            left[axis] -= 1
            return wider
    return None


def _beyond(axis: str, choices: Sequence[Choice], best: Choice) -> Choice | None:
    """The next number past the edge that `best` is at: by the ratio of the last two, or else by their difference."""
    try:
        numbers, edge = sorted(float(choice.label) for choice in choices), float(best.label)
    except ValueError:
        return None
    if "." not in axis or len(numbers) < 2 or numbers[0] < edge < numbers[-1] or edge == 0:
        return None
    inner = numbers[1] if edge == numbers[0] else numbers[-2]
    value = edge * edge / inner if edge * inner > 0 else 2 * edge - inner
    label = str(round(value)) if KEY_TYPES[axis] in (int, int | None) else f"{value:.3g}"
    return None if float(label) in numbers else Choice(label, {axis: label})
