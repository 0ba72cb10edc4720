"""Telling complete checkpoints from unfinished and damaged ones.

A checkpoint is a folder named after its step. Its manifest.json holds the size and CRC-32 of every other file, and
the run's progress. While the folder is being written or deleted, a marker `STEP.partial` lies beside it: that tells
an interrupted save, which is normal, from damage, which is worth a warning.
"""

import json
import logging
import re
import zlib
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from bitnet_jax.errors import check_format_version
from bitnet_jax.system.storage import Location, json_checksum

log = logging.getLogger(__name__)

FORMAT_VERSION = 1

_MANIFEST = "manifest.json"
_MARKER = ".partial"
_PIN = ".keep"
_READ_BYTES = 8 << 20


class DamagedCheckpointError(Exception):
    pass


@dataclass(frozen=True)
class CheckpointFolder:
    """The `checkpoints/` folder. Only one host changes it."""

    root: Location

    def folder(self, step: int) -> Location:
        return self.root / str(step)

    def steps(self) -> list[int]:
        """The checkpoints that were finished, newest first."""
        names = self.root.names()
        return sorted((int(name) for name in names if name.isdecimal() and name + _MARKER not in names), reverse=True)

    def begin(self, step: int) -> None:
        self._marker(step).write(b"")
        if not self.folder(step).files():  # Empty folders that a bucket has kept would block the save.
            self.folder(step).remove()

    def seal(self, step: int, progress: dict[str, Any]) -> None:
        folder = self.folder(step)
        self._write_manifest(step, {name: _measure(folder / name) for name in folder.files()}, progress)
        self._marker(step).remove()

    def copy_from(self, source: "CheckpointFolder", step: int, progress: dict[str, Any]) -> None:
        """The copy counts only once it matches the source's manifest, so the source may be pruned meanwhile."""
        files = source.checksums(step)
        if odd := [name for name in files if ".." in name.split("/")]:
            raise DamagedCheckpointError(f"{_MANIFEST} lists {odd[0]}, which lies outside it")
        self.begin(step)
        try:
            for name in files:
                with suppress(FileNotFoundError):  # `verify` names it.
                    (self.folder(step) / name).copy_from(source.folder(step) / name)
            self._write_manifest(step, files, progress)
            self.verify(step)
            self._marker(step).remove()
        finally:
            self.discard_unfinished()

    def amend(self, step: int, progress: dict[str, Any]) -> None:
        """Record more progress at the same step, such as an evaluation that an interrupt had put off."""
        self._write_manifest(step, self.checksums(step), progress)

    def checksums(self, step: int) -> dict[str, Any]:
        return self._read_manifest(step)["files"]

    def progress(self, step: int) -> dict[str, Any]:
        return self._read_manifest(step)["progress"]

    def verify(self, step: int, prefix: str = "") -> dict[str, Any]:
        """Check every file whose path starts with `prefix`, and return the progress."""
        manifest = self._read_manifest(step)
        for name, expected in manifest["files"].items():
            try:
                found = _measure(self.folder(step) / name) if name.startswith(prefix) else expected
            except FileNotFoundError:
                raise DamagedCheckpointError(f"{name} is missing") from None
            if found["bytes"] != expected["bytes"]:
                raise DamagedCheckpointError(f"{name} has {found['bytes']} bytes instead of {expected['bytes']}")
            if found != expected:
                raise DamagedCheckpointError(f"{name} doesn't match its checksum")
        return manifest["progress"]

    def newest_whole(self, may_start_over: bool = True) -> dict[str, Any] | None:
        """The progress of the newest checkpoint that verifies. Damaged ones above it are set aside, never deleted.

        If there is none and the run won't start over, they stay, as their weights may still load.
        """
        self.discard_unfinished()
        progress, damaged = None, {}
        for step in self.steps():
            try:
                progress = self.verify(step)
                break
            except DamagedCheckpointError as damage:
                damaged[step] = f"Checkpoint {step} is damaged ({damage})"
        for step, problem in damaged.items():
            if progress or may_start_over:
                names = (f"{step}.damaged{f'-{n}' if n else ''}" for n in range(1 << 30))
                aside = next(self.root / name for name in names if not (self.root / name).exists())
                self.folder(step).move_folder(aside)
                problem += f", and was set aside as {aside}"
            log.warning("%s.", problem)
        return progress

    def pin(self, step: int, reason: str) -> None:
        """Keep a checkpoint that something else depends on, until the user deletes the file that says so."""
        file = self.root / f"{step}{_PIN}"
        line, reasons = f"{reason}\n".encode(errors="replace"), file.read() if file.exists() else b""
        if line not in reasons:
            file.write(reasons + line)

    def pin_requested(self, steps: Collection[int]) -> None:
        for step in set(steps) & set(self.steps()) if steps else ():
            self.pin(step, "It is in checkpoint.keep_steps.")

    def pinned(self) -> list[int]:
        names = self.root.names()
        return [step for step in self.steps() if f"{step}{_PIN}" in names]

    def has_set_aside(self) -> bool:
        return any(".damaged" in name for name in self.root.names())

    def prune(self, keep: int) -> None:
        """Keep the pinned ones, the newest `keep`, and the best that each of those records: a resume may use any."""
        steps = self.steps()
        kept = {*steps[:keep], *self.pinned()}
        for step in steps[:keep]:
            try:
                kept.add(self.progress(step)["best_step"])
            except DamagedCheckpointError:
                kept.update(steps[: keep + 1])
        for step in set(steps) - kept:
            self.begin(step)
        self.discard_unfinished()

    def discard_unfinished(self) -> None:
        names = self.root.names()
        for name in names:
            if re.match(r"\d+\.orbax", name):  # A late write may leave one of these without a marker.
                (self.root / name).remove()
        for step in (name.removesuffix(_MARKER) for name in names if name.endswith(_MARKER)):
            (self.root / step).remove()
            (self.root / f"{step}{_MARKER}").remove()

    def _marker(self, step: int) -> Location:
        return self.root / f"{step}{_MARKER}"

    def _write_manifest(self, step: int, files: dict[str, Any], progress: dict[str, Any]) -> None:
        content = {"progress": progress, "files": files}
        checksum = json_checksum({"format_version": FORMAT_VERSION, **content})
        (self.folder(step) / _MANIFEST).write_json({"crc32": checksum, **content}, FORMAT_VERSION)

    def _read_manifest(self, step: int) -> dict[str, Any]:
        file = self.folder(step) / _MANIFEST
        try:
            manifest = json.loads(file.read())
            intact = manifest.pop("crc32") == json_checksum(manifest)
        except FileNotFoundError:
            raise DamagedCheckpointError(f"{_MANIFEST} is missing") from None
        except (ValueError, KeyError, TypeError, AttributeError):
            intact = False
        if not intact:
            raise DamagedCheckpointError(f"{_MANIFEST} doesn't match its checksum")
        check_format_version(manifest.get("format_version"), FORMAT_VERSION, file.url)
        if manifest["progress"]["step"] != step:
            raise DamagedCheckpointError(f"it holds step {manifest['progress']['step']}")
        return manifest


def _measure(file: Location) -> dict[str, int]:
    size = checksum = 0
    with file.open() as stream:
        while block := stream.read(_READ_BYTES):
            size, checksum = size + len(block), zlib.crc32(block, checksum)
    return {"bytes": size, "crc32": checksum}
