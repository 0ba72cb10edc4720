"""A probe's folder: the rule with its hash, and the files of each arm. The verdict comes from these alone."""

import hashlib
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bitnet_jax.config import parse_config
from bitnet_jax.config.loading import as_begun, comparable_text
from bitnet_jax.errors import InputError, OutOfMemoryError
from bitnet_jax.system.files import TEMPORARY_SUFFIX
from bitnet_jax.system.storage import Location, refuse_foreign_folder
from experiments.probe.plan import Position

FORMAT_VERSION = 1

RULE, RULE_HASH = "rule.json", "rule.sha256"
RESULT, WATCH, LOG = "result.json", "watch.json", "log.txt"

Record = dict[str, Any]


def read(path: Path) -> Record:
    return Location(str(path)).read_json(FORMAT_VERSION)


def write(path: Path, content: Record) -> None:
    Location(str(path)).write_json(content, FORMAT_VERSION)


def _same_layouts(saved: Record, current: Record) -> bool:
    """Configs count by their settings, since the text that an earlier release wrote lacks the keys added since."""

    def is_same(old: Record, new: Record) -> bool:
        before, now = (parse_config(each["config"], RULE) for each in (old, new))
        is_same_config = comparable_text(before) == comparable_text(as_begun(now, before))
        return is_same_config and old | {"config": ""} == new | {"config": ""}

    return saved.keys() == current.keys() and all(is_same(saved[name], current[name]) for name in saved)


@dataclass(frozen=True)
class Arm:
    watch: Record
    """What was seen from outside: how the process ended, and the sensors."""
    result: Record | None
    """What the process itself measured."""

    @property
    def seconds(self) -> float:
        assert self.result
        return statistics.median(step["seconds"] for step in self.result["steps"] if step["timed"])

    @property
    def floor_seconds(self) -> float | None:
        return statistics.median(floor) if self.result and (floor := self.result["floor_seconds"]) else None

    def why_stopped(self) -> str | None:
        """Why the arm left no result, if that is because its batch was too slow or too large."""
        if self.watch["timed_out"]:
            return "passed its time cap"
        is_out = self.watch["exit_status"] == OutOfMemoryError.exit_status or self.watch["killed_for_memory"]
        return "out of memory" if is_out else None

    def why_void(self, rule: Record) -> str | None:
        watch = self.watch
        if (watch["suspended_seconds"] or 0) >= rule["thresholds"]["suspend_seconds"]:
            return "the machine was suspended"
        if watch["on_battery"]:
            return "the machine was on battery"
        if (watch["foreign_read_bytes"] or 0) >= rule["options"]["max_foreign_read_bytes"]:
            return f"other processes read {watch['foreign_read_bytes'] / 1e9:.2f} GB"
        if self.result is None and not self.why_stopped():
            return f"it left no result (exit status {watch['exit_status']})"
        return None


@dataclass(frozen=True)
class ProbeFolder:
    root: Path

    def refuse_foreign_content(self) -> None:
        root = Location(str(self.root))
        refuse_foreign_folder(root, RULE, "dir", "isn't a probe's folder", lambda name: name.endswith(TEMPORARY_SUFFIX))

    def fix_rule(self, rule: Record) -> str:
        """Write the rule, or check that it is the one already there. Returns its hash."""
        if not (self.root / "arms").exists():
            write(self.root / RULE, rule)
            Location(str(self.root / RULE_HASH)).write(f"{self._hash()}  {RULE}\n".encode())
        saved, digest = self.read_rule()
        if rule != saved and _same_layouts(saved.get("layouts", {}), rule["layouts"]):
            rule = rule | {"layouts": saved["layouts"]}
        if changed := [key for key in rule if rule[key] != saved.get(key)]:
            raise InputError(
                f"{self.root} holds a probe with other {' and '.join(changed)}, and a rule can't change once an arm "
                "has run. Nothing was changed. Set dir to a new folder."
            )
        return digest

    def read_rule(self) -> tuple[Record, str]:
        if not ((self.root / RULE).is_file() and (self.root / RULE_HASH).is_file()):
            raise InputError(f"{self.root} has no {RULE} and {RULE_HASH}. Name the folder of a probe.")
        digest = self._hash()
        # Each arm holds the hash too, so editing both files doesn't pass.
        claimed = {(self.root / RULE_HASH).read_text(errors="replace")[:64]}
        claimed |= {read(watch).get("rule_sha256", "") for watch in self.root.glob(f"arms/*/{WATCH}")}
        if claimed != {digest}:
            raise InputError(
                f"{self.root / RULE} has been edited since it was fixed, so there is no verdict. Restore it, or run "
                "a new probe with the new rule."
            )
        return read(self.root / RULE), digest

    def arm_folder(self, name: str) -> Path:
        return self.root / "arms" / name

    def arm(self, position: Position) -> Arm | None:
        """None unless it has run to its end."""
        return self._read_arm(self.arm_folder(position.name))

    def voids(self, position: Position) -> list[Arm]:
        found = map(self._read_arm, sorted((self.root / "arms").glob(f"{position.name}.void*")))
        return [arm for arm in found if arm]

    def keep_as_void(self, position: Position) -> None:
        self.arm_folder(position.name).rename(self.arm_folder(f"{position.name}.void{len(self.voids(position)) + 1}"))

    def _read_arm(self, folder: Path) -> Arm | None:
        if not (folder / WATCH).exists():
            return None
        return Arm(read(folder / WATCH), read(folder / RESULT) if (folder / RESULT).exists() else None)

    def _hash(self) -> str:
        return hashlib.sha256((self.root / RULE).read_bytes()).hexdigest()
