"""The comparison of the arms, as numbers and as a table."""

import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bitnet_jax.ablation.arms import cell_name, cell_settings
from bitnet_jax.ablation.noise import CONFIDENCE, Difference, Spread, paired_difference, spread
from bitnet_jax.ablation.outcomes import SCORED, SETTLED, ArmFacts, Outcome
from bitnet_jax.ablation.plan import Ablation
from bitnet_jax.ablation.scaling import Fit, Point, fit_cells, fit_notes, fit_series
from bitnet_jax.ablation.tuning import Candidate, Search
from bitnet_jax.config import flatten
from bitnet_jax.errors import InputError
from bitnet_jax.reporting.charts import Table
from bitnet_jax.reporting.markup import html_table, rounded, text_table
from bitnet_jax.reporting.study import METRICS


@dataclass(frozen=True)
class ArmResult:
    """`final`, `best` and `difference` are in the ablation's metric, over the seeds that reached a score."""

    name: str
    settings: dict[str, str]
    runs: tuple[Outcome, ...]
    final: Spread | None
    best: Spread | None
    difference: Difference | None
    verdict: str
    tokens_per_second: float | None
    packed_bytes: int
    parameters: int = 0
    flops_per_token: float = 0.0
    series: str = ""
    size: str = ""
    tuned: str = ""
    """The cell that won its tuning. `settings` includes that cell's."""
    values: dict[str, Any] = field(default_factory=dict)
    """Its config's value of each key that any arm sets or tunes, and its label on each named axis of a `grid`."""

    @property
    def tokens(self) -> float | None:
        """What a run with a score trained on, on average."""
        counts = [run.tokens for run in self.runs if run.status in SCORED and run.tokens]
        return statistics.fmean(counts) if counts else None

    @property
    def flops(self) -> float | None:
        return self.tokens and self.tokens * self.flops_per_token

    @property
    def scored(self) -> int:
        return sum(run.status in SCORED for run in self.runs)

    @property
    def shared_machine(self) -> bool:
        return any(run.shared_machine for run in self.runs)

    @property
    def troubles(self) -> str:
        counts = Counter(run.status for run in self.runs if run.status not in SCORED)
        return ", ".join(f"{count} {status.replace('_', ' ')}" for status, count in counts.items())


@dataclass(frozen=True)
class CellResult:
    """A cell that an arm was tuned over. `loss` is the compared one, over the tuning seeds."""

    arm: str
    name: str
    runs: tuple[Outcome, ...]
    loss: Spread | None
    has_won: bool
    values: dict[str, Any]
    swept: dict[str, Any]
    """Its place on each axis along which it leads to its grid's best cell."""


@dataclass(frozen=True, repr=False)
class AblationResult:
    name: str
    dir: Path | str
    baseline: str
    metric: str
    compare: str
    arms: dict[str, ArmResult]
    notes: tuple[str, ...]
    fits: tuple[Fit, ...] = ()
    """Empty, unless some series has arms of different costs."""
    fit_notes: tuple[str, ...] = ()
    tuning: tuple[CellResult, ...] = ()
    tuning_notes: tuple[str, ...] = ()
    grid: tuple[str, ...] = ()
    """The axes of the file's `grid`."""
    is_next_token: bool = True

    @property
    def complete(self) -> bool:
        """Whether every run has a result. Diverging and running out of memory are results."""
        return all(run.status in SETTLED for arm in self.arms.values() for run in arm.runs)

    def cells(self) -> list[list[str]]:
        header = ["arm", "seeds", "final", "best", "difference", "verdict", "tokens/s", "packed"]
        rows = [[*header, "parameters", "tokens", "FLOPs"], *map(_cells, self.arms.values())]
        tuned = ["tuned to", *(arm.tuned or "-" for arm in self.arms.values())]
        return [[row[0], cell, *row[1:]] for row, cell in zip(rows, tuned, strict=True)] if self.tuning else rows

    def tables(self) -> list[Table]:
        tuning = [Table("Tuning", _tuning_cells(self.tuning), self.tuning_notes)] if self.tuning else []
        fits = [Table("Power laws", fit_cells(self.fits), self.fit_notes)] if self.fits else []
        return [*tuning, Table("Arms", self.cells(), self.notes), *fits]

    def table(self) -> str:
        return "\n\n".join(text_table(each.cells, each.notes) for each in self.tables())

    def __repr__(self) -> str:
        return self.table()

    def _repr_html_(self) -> str:
        return "".join(html_table(each.cells, each.notes) for each in self.tables())


def compare(
    ablation: Ablation,
    facts: dict[str, ArmFacts],
    outcomes: Sequence[Outcome],
    searches: Mapping[str, Search] | None = None,
) -> AblationResult:
    same_tokenizer = len({found.tokenizer for found in facts.values()}) == 1
    metric = "val_loss" if same_tokenizer else "val_bits_per_byte"
    compared = metric if ablation.options.compare == "final" else f"best_{metric}"
    series, searches = ablation.series(), searches or {}
    configs = {trial.arm: flatten(trial.config) for trial in ablation.trials[: len(ablation.arms)]}
    candidates = [(arm, each) for arm, found in searches.items() for each in found.candidates]
    varied = [*ablation.arms.values(), *(cell_settings(each.cell) for _, each in candidates)]
    keys = dict.fromkeys(key for settings in varied for key in settings)

    def by_seed(arm: str, key: str) -> dict[int, float]:
        return {run.seed: getattr(run, key) for run in outcomes if run.arm == arm and getattr(run, key) is not None}

    def summarize(arm: str) -> ArmResult:
        difference, verdict = None, "baseline"
        if arm != (baseline := ablation.baseline_of(arm)):
            difference = paired_difference(by_seed(arm, compared), by_seed(baseline, compared))
            verdict = _mismatch(facts[arm], facts[baseline]) or (difference.verdict if difference else "no pairs")
        speeds = by_seed(arm, "tokens_per_second").values()
        winner, cell = ablation.winners.get(arm, {}), ablation.cells.get(arm, {})
        return ArmResult(
            arm,
            ablation.arms[arm] | cell_settings(winner),
            tuple(run for run in outcomes if run.arm == arm),
            spread(list(by_seed(arm, metric).values())),
            spread(list(by_seed(arm, f"best_{metric}").values())),
            difference,
            verdict,
            statistics.fmean(speeds) if speeds else None,
            facts[arm].packed_bytes,
            facts[arm].parameters,
            facts[arm].flops_per_token,
            series[arm],
            ablation.sized[arm].size if ablation.sized else "",
            cell_name(winner),
            {_column(axis): choice.label for axis, choice in cell.items()} | {key: configs[arm][key] for key in keys},
        )

    def summarize_cell(arm: str, each: Candidate) -> CellResult:
        config, losses = each.settings, [getattr(run, compared) for run in each.runs]
        loss, has_won = None if None in losses else spread(losses), each is searches[arm].winner
        swept = {axis: config.get(axis, label) for axis, label in each.swept.items() if config}
        return CellResult(
            arm, cell_name(each.cell), each.runs, loss, has_won, {key: config.get(key) for key in keys}, swept
        )

    arms, root = {arm: summarize(arm) for arm in ablation.arms}, ablation.root
    notes = _notes(ablation, metric, list(arms.values()))
    about = ablation.name, root.local or root.url, ablation.baseline, metric, ablation.options.compare
    return AblationResult(
        *about,
        arms,
        notes,
        *_scaling(ablation, facts, arms),
        tuning=tuple(summarize_cell(*pair) for pair in candidates),
        tuning_notes=_tuning_notes(ablation, metric, searches),
        grid=tuple(map(_column, next(iter(ablation.cells.values()), ()))),
        is_next_token=all(config["train.objective"] == "next_token" for config in configs.values()),
    )


def _column(axis: str) -> str:
    """With a dot, as no other column has one."""
    return axis if "." in axis else f"grid.{axis}"


def check_comparable(arm: str, cells: Sequence[ArmFacts]) -> None:
    for mismatch in filter(None, (_mismatch(cells[0], each) for each in cells)):
        how = "on different text" if mismatch == "other text" else "by different measures"
        raise InputError(f"The cells that {arm} is tuned over are validated {how}, so none is best. Make them arms.")


def _tuning_notes(ablation: Ablation, metric: str, searches: Mapping[str, Search]) -> tuple[str, ...]:
    options = ablation.options
    return (
        f"loss: the {options.compare} {METRICS[metric]} with the seeds {[*options.tune_seeds]}. "
        f"Each winner is trained anew with the seeds {[*options.seeds]}, and only those runs are compared.",
        *(
            f"The best {axis} of {arm} is at its grid's edge. Add values, or raise widen."
            for arm, found in searches.items()
            for axis in found.edges
        ),
    )


def _tuning_cells(cells: Sequence[CellResult]) -> list[list[str]]:
    best = {cell.arm: cell.loss.mean for cell in cells if cell.has_won and cell.loss}

    def row(cell: CellResult) -> list[str]:
        if cell.loss is None:
            failure = next(run.status for run in cell.runs if run.status not in SCORED)
            return [cell.arm, cell.name, failure.replace("_", " "), "-"]
        behind = f"{cell.loss.mean - best[cell.arm]:+.4f}" if cell.arm in best else "-"
        loss = _plus_minus(f"{cell.loss.mean:.4f}", cell.loss.deviation)
        return [cell.arm, cell.name, loss, "winner" if cell.has_won else behind]

    return [["arm", "cell", "loss", "behind the winner"], *map(row, cells)]


def _scaling(
    ablation: Ablation, facts: dict[str, ArmFacts], arms: dict[str, ArmResult]
) -> tuple[tuple[Fit, ...], tuple[str, ...]]:
    reference = arms[ablation.baseline_of(next(iter(arms)))]
    costs = {(arm.series, arm.packed_bytes, arm.flops_per_token, facts[arm.name].steps) for arm in arms.values()}
    points: dict[str, list[Point]] = {arm.series: [] for arm in (reference, *arms.values())}
    if len(costs) == len(points) and not ablation.sized:
        return (), ()
    notes = []
    for arm in arms.values():
        loss = arm.final if ablation.options.compare == "final" else arm.best
        if mismatch := _mismatch(facts[arm.name], facts[reference.name]):
            how = "on other text" if mismatch == "other text" else "by another measure"
            notes.append(f"{arm.name} is left out: it is validated {how} than {reference.name}.")
        elif loss and arm.tokens and arm.flops:
            points[arm.series].append(Point(arm.name, loss, arm.flops, arm.packed_bytes, arm.tokens))
        else:
            notes.append(f"{arm.name} is left out: it has no score.")
    if any(found.builds_on_a_model for found in facts.values()):
        notes.append("The FLOPs leave out the work of model.init_from and of a teacher.")
    fits = fit_series(points)
    return fits, (*fit_notes(fits), *notes)


def _mismatch(one: ArmFacts, other: ArmFacts) -> str | None:
    """The verdict on two arms whose losses can't be compared."""
    if one.measure != other.measure:
        return "other measure"
    if one.tokenizer == other.tokenizer:
        return None if one.validation_sha256 == other.validation_sha256 else "other text"
    return None if one.validation_bytes == other.validation_bytes else "other text"


def _notes(ablation: Ablation, metric: str, arms: list[ArmResult]) -> tuple[str, ...]:
    verdicts = {arm.verdict for arm in arms}
    reason = "" if metric == "val_loss" else " (the arms' tokenizers differ)"
    notes = [
        f"final, best: {METRICS[metric]}{reason}, mean ± standard deviation over the seeds.",
        f"difference: of the {ablation.options.compare} value from {ablation.baseline}"
        f"{' at the same size' if ablation.sized else ''}, paired by seed, ± its {CONFIDENCE:.0%} confidence interval.",
    ]
    if "noise unknown" in verdicts:
        notes.append("noise unknown: one pair of runs can't tell a difference from noise. Add seeds.")
    if "other text" in verdicts:
        notes.append("other text: validated on other text than the baseline. Give the arms one data.validation.")
    if "other measure" in verdicts:
        notes.append(
            "other measure: with another objective, dpo.beta or grpo.reward than the baseline's, the loss means "
            "something else. For betas, compare val_accuracy in the runs' metrics.jsonl."
        )
    if any(0 < arm.scored < len(arm.runs) for arm in arms):
        notes.append("A mean leaves out the seeds without a score, which flatters an arm that sometimes diverges.")
    if any(arm.shared_machine for arm in arms):
        notes.append("*: measured while other runs shared the machine.")
    return tuple(notes)


def _cells(arm: ArmResult) -> list[str]:
    seeds = f"{arm.scored}/{len(arm.runs)}" + (f" ({arm.troubles})" if arm.troubles else "")
    scores = [_plus_minus(f"{found.mean:.4f}", found.deviation) if found else "-" for found in (arm.final, arm.best)]
    difference = _plus_minus(f"{arm.difference.mean:+.4f}", arm.difference.margin) if arm.difference else "-"
    speed = f"{arm.tokens_per_second:,.0f}{'*' * arm.shared_machine}" if arm.tokens_per_second else "-"
    size = arm.packed_bytes
    packed = f"{size / 2**10:.1f} KiB" if size < 2**20 else f"{size / 2**20:,.2f} MiB"
    costs = [rounded(cost) if cost else "-" for cost in (arm.parameters, arm.tokens, arm.flops)]
    return [arm.name, seeds, *scores, difference, arm.verdict, speed, packed, *costs]


def _plus_minus(value: str, error: float | None) -> str:
    return value if error is None else f"{value} ± {error:.4f}"
