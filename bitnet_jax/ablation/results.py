"""The comparison of the arms, as numbers and as a table."""

import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from bitnet_jax.ablation.noise import CONFIDENCE, Difference, Spread, paired_difference, spread
from bitnet_jax.ablation.outcomes import SCORED, SETTLED, ArmFacts, Outcome
from bitnet_jax.ablation.plan import Ablation
from bitnet_jax.reporting.markup import html_table, text_table

_UNITS = {"val_loss": "validation loss", "val_bits_per_byte": "validation bits per byte"}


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


@dataclass(frozen=True, repr=False)
class AblationResult:
    name: str
    dir: Path | str
    baseline: str
    metric: str
    compare: str
    arms: dict[str, ArmResult]
    notes: tuple[str, ...]

    @property
    def complete(self) -> bool:
        """Whether every run has a result. Diverging and running out of memory are results."""
        return all(run.status in SETTLED for arm in self.arms.values() for run in arm.runs)

    def cells(self) -> list[list[str]]:
        header = ["arm", "seeds", "final", "best", "difference", "verdict", "tokens/s", "packed"]
        return [header, *map(_cells, self.arms.values())]

    def table(self) -> str:
        return text_table(self.cells(), self.notes)

    def __repr__(self) -> str:
        return self.table()

    def _repr_html_(self) -> str:
        return html_table(self.cells(), self.notes)


def compare(ablation: Ablation, facts: dict[str, ArmFacts], outcomes: Sequence[Outcome]) -> AblationResult:
    same_tokenizer = len({found.tokenizer for found in facts.values()}) == 1
    metric = "val_loss" if same_tokenizer else "val_bits_per_byte"
    compared = metric if ablation.options.compare == "final" else f"best_{metric}"

    def by_seed(arm: str, key: str) -> dict[int, float]:
        return {run.seed: getattr(run, key) for run in outcomes if run.arm == arm and getattr(run, key) is not None}

    def summarize(arm: str) -> ArmResult:
        difference, verdict = None, "baseline"
        if arm != ablation.baseline:
            difference = paired_difference(by_seed(arm, compared), by_seed(ablation.baseline, compared))
            verdict = difference.verdict if difference else "no pairs"
            if not _same_text(facts[arm], facts[ablation.baseline]):
                verdict = "other text"
        speeds = by_seed(arm, "tokens_per_second").values()
        return ArmResult(
            arm,
            ablation.arms[arm],
            tuple(run for run in outcomes if run.arm == arm),
            spread(list(by_seed(arm, metric).values())),
            spread(list(by_seed(arm, f"best_{metric}").values())),
            difference,
            verdict,
            statistics.fmean(speeds) if speeds else None,
            facts[arm].packed_bytes,
        )

    arms, root = {arm: summarize(arm) for arm in ablation.arms}, ablation.root
    notes = _notes(ablation, metric, list(arms.values()))
    return AblationResult(
        ablation.name, root.local or root.url, ablation.baseline, metric, ablation.options.compare, arms, notes
    )


def _same_text(one: ArmFacts, other: ArmFacts) -> bool:
    if one.tokenizer == other.tokenizer:
        return one.validation_sha256 == other.validation_sha256
    return one.validation_bytes == other.validation_bytes


def _notes(ablation: Ablation, metric: str, arms: list[ArmResult]) -> tuple[str, ...]:
    verdicts = {arm.verdict for arm in arms}
    reason = "" if metric == "val_loss" else " (the arms' tokenizers differ)"
    notes = [
        f"final, best: {_UNITS[metric]}{reason}, mean ± standard deviation over the seeds.",
        f"difference: of the {ablation.options.compare} value from {ablation.baseline}, paired by seed, "
        f"± its {CONFIDENCE:.0%} confidence interval.",
    ]
    if "noise unknown" in verdicts:
        notes.append("noise unknown: one pair of runs can't tell a difference from noise. Add seeds.")
    if "other text" in verdicts:
        notes.append("other text: validated on other text than the baseline. Give the arms one data.validation.")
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
    return [arm.name, seeds, *scores, difference, arm.verdict, speed, packed]


def _plus_minus(value: str, error: float | None) -> str:
    return value if error is None else f"{value} ± {error:.4f}"
