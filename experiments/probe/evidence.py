"""What the arms' files say: which arms count, which batches don't fit, and whether the whole is valid."""

import statistics
from dataclasses import dataclass, field

from experiments.probe.plan import Position, positions
from experiments.probe.records import Arm, ProbeFolder, Record
from experiments.probe.rule import Floor, fit_floor

MAX_VOIDS = 2


@dataclass
class Evidence:
    rule: Record
    arms: dict[Position, Arm] = field(default_factory=dict)
    """The arms that aren't void."""
    unfit: dict[str, tuple[int, str]] = field(default_factory=dict)
    """A layout's smallest batch that doesn't fit, and why."""
    voids: dict[Position, list[str]] = field(default_factory=dict)
    missing: list[Position] = field(default_factory=list)

    def fits(self, layout: str, batch: int) -> bool:
        return layout not in self.unfit or batch < self.unfit[layout][0]

    def timed(self, layout: str, batch: int) -> list[Arm]:
        """In the order of the rounds."""
        return [arm for (_, *which), arm in sorted(self.arms.items()) if which == [layout, batch] and arm.result]

    def floor_points(self, layout: str) -> list[tuple[int, float]]:
        source = self.rule["layouts"][layout]["floor_from"]
        row_tokens = self.rule["layouts"][source]["row_tokens"]
        return [
            (position.batch * row_tokens, seconds)
            for position, arm in self.arms.items()
            if position.layout == source and self.fits(source, position.batch) and (seconds := arm.floor_seconds)
        ]


def gather(folder: ProbeFolder, rule: Record) -> Evidence:
    evidence, batches = Evidence(rule), rule["options"]["batches"]
    order = list(positions(rule["layouts"], batches))
    for position in order:
        arm = folder.arm(position)
        voids = [void.why_void(rule) or "it was set aside" for void in folder.voids(position)]
        if arm and (reason := arm.why_void(rule)):
            voids.append(reason)
        elif arm:
            evidence.arms[position] = arm
        if voids:
            evidence.voids[position] = voids
    for position, arm in sorted(evidence.arms.items(), key=lambda item: item[0].batch):
        if position.layout not in evidence.unfit and (reason := arm.why_stopped() or _spill(evidence, position)):
            evidence.unfit[position.layout] = position.batch, reason
    evidence.missing = [each for each in order if each not in evidence.arms and evidence.fits(each.layout, each.batch)]
    return evidence


def _spill(evidence: Evidence, position: Position) -> str | None:
    """The compute time comes from smaller batches' floors, as the arm's own floor would spill with it."""
    arm, rule, first = evidence.arms[position], evidence.rule, evidence.timed(position.layout, 1)
    tokens = position.batch * rule["layouts"][position.layout]["row_tokens"]
    smaller = [point for point in evidence.floor_points(position.layout) if point[0] < tokens]
    if not (smaller and first) or (arm.watch["fullest_memory_share"] or 0) < rule["thresholds"]["full_memory_share"]:
        return None
    floor = fit_floor(smaller) or Floor(0, statistics.fmean(seconds / size for size, seconds in smaller))
    in_series = statistics.fmean(each.seconds for each in first) + floor.at(tokens)
    return "spills" if arm.seconds > in_series else None


def problems(evidence: Evidence) -> list[str]:
    """The reasons, if any, for giving no verdict."""
    found = [
        f"{position.name} was void twice: {', then '.join(reasons)}. See its logs, and try again in a new dir."
        for position, reasons in evidence.voids.items()
        if len(reasons) >= MAX_VOIDS
    ]
    if evidence.missing and not found:
        found.append(f"{len(evidence.missing)} arm(s) haven't run. The probe's own command goes on with them.")
    rows: dict[int, tuple[Position, list[list[str]]]] = {}
    for position, arm in evidence.arms.items():
        if arm.result is None:
            continue
        layout, path = evidence.rule["layouts"][position.layout], arm.result["path"]
        found += [
            f"{position.name} ran with {key} {path.get(key)}, where the rule declares {declared}."
            for key, declared in layout["path"].items()
            if path.get(key) != declared
        ]
        hashes = [step["row_sha256"] for step in arm.result["steps"]]
        first, expected = rows.setdefault(position.batch, (position, hashes))
        if hashes != expected:
            found.append(f"The row hashes of {position.name} differ from those of {first.name}.")
        if position.batch == 1 and (band := layout["band"]) and not band[0] <= arm.seconds <= band[1]:
            found.append(f"{position.name} took {arm.seconds:.4g} s, outside its band of {band[0]:g} to {band[1]:g} s.")
    return found
