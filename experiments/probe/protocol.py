"""The sequence: a check of the store, the rule, a build arm, a rest, and two rounds of arms."""

import dataclasses
import json
import logging
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from bitnet_jax.ablation.processes import child_environment, failure_reason, helper_process
from bitnet_jax.config import Config
from bitnet_jax.data.sources import check_sources
from bitnet_jax.errors import BitnetError, InputError, OutOfMemoryError
from bitnet_jax.system.files import explain_write_errors, file_lock
from experiments.probe import records
from experiments.probe.evidence import MAX_VOIDS, gather
from experiments.probe.plan import Plan, Position, positions
from experiments.probe.records import ProbeFolder, Record
from experiments.probe.rule import Thresholds
from experiments.probe.watching import Watch, wait_until_idle

log = logging.getLogger("bitnet_jax.probe")

BUILD_ARM = "build"

OnStart = Callable[[str, subprocess.Popen[bytes]], None]


def run_protocol(plan: Plan, on_start: OnStart = lambda name, process: None) -> None:
    """Run the arms that the plan's folder still lacks. `on_start` is told each one's name and process."""
    for config in plan.layouts.values():
        check_sources(config.data)
    folder = ProbeFolder(plan.folder)
    folder.refuse_foreign_content()
    with explain_write_errors(plan.folder, "set dir to another folder"):
        plan.folder.mkdir(parents=True, exist_ok=True)
    busy = f"Another probe is running in {plan.folder}. Wait for it to end."
    with file_lock(plan.folder, if_busy=busy, wait=False, if_unsupported="Start no second probe in it."):
        log.info("Checking the data and the layer store.")
        folder.fix_rule(_make_rule(plan, _check(plan)))
        sequence = _Sequence(plan, folder, *folder.read_rule(), on_start)
        log.info("The rule is fixed in %s.", plan.folder / records.RULE)
        sequence.run()


@dataclasses.dataclass(frozen=True)
class _Sequence:
    plan: Plan
    folder: ProbeFolder
    rule: Record
    rule_hash: str
    on_start: OnStart

    def run(self) -> None:
        is_warm = False
        while (position := self._next_position()) is not None:
            if not is_warm:  # It fills the caches, which the first judged arm would otherwise do alone.
                log.info("The build arm, which isn't judged, and a rest.")
                self._run_arm(BUILD_ARM, position.layout, 1, with_floor=False)
                time.sleep(self.plan.options.rest_seconds)
                is_warm = True
            self._run_arm(
                position.name, position.layout, position.batch, self.rule["layouts"][position.layout]["floor"]
            )
            arm = self.folder.arm(position)
            assert arm
            void = arm.why_void(self.rule)
            outcome = f"void, as {void}" if void else arm.why_stopped() or f"{arm.seconds:.4g} s a step"
            log.info("Round %d, %s, batch %d: %s.", *position, outcome)

    def _next_position(self) -> Position | None:
        """From the files, so that a probe that was stopped goes on where it was."""
        order = list(positions(self.plan.layouts, self.plan.options.batches))
        for position in order:
            if (arm := self.folder.arm(position)) and arm.why_void(self.rule):
                self.folder.keep_as_void(position)
            if len(self.folder.voids(position)) >= MAX_VOIDS:
                return None
        return next(iter(gather(self.folder, self.rule).missing), None)

    def _run_arm(self, name: str, layout: str, batch: int, with_floor: bool) -> None:
        options, own, place = self.plan.options, self.rule["layouts"][layout], self.folder.arm_folder(name)
        on_gpu = own["path"]["platform"] == "gpu"
        before = wait_until_idle(options, on_gpu)
        shutil.rmtree(place, ignore_errors=True)  # What an interrupt left.
        job = {"config": own["config"], "batch": batch, "floor": with_floor, **dataclasses.asdict(options)}
        watch = Watch(on_gpu)
        with _child("arm", job, place) as process:
            self.on_start(name, process)
            seen = watch.until_end(process, options.time_cap_seconds)
        if process.returncode == InputError.exit_status:
            raise InputError(_reason(place))
        records.write(place / records.WATCH, {"rule_sha256": self.rule_hash, "before": before, **seen})


def _check(plan: Plan) -> Record:
    job = {"base": plan.base, "overrides": plan.overrides, "largest_batch": plan.options.batches[-1]}
    with tempfile.TemporaryDirectory() as work:
        with _child("check", job, Path(work)) as process:
            status = process.wait()
        if status:
            kind = {error.exit_status: error for error in (InputError, OutOfMemoryError)}.get(status, BitnetError)
            raise kind(_reason(Path(work)) or f"The check failed with status {status}, and no arm was run.")
        return records.read(Path(work) / records.RESULT)["layouts"]


def _make_rule(plan: Plan, checked: Record) -> Record:
    """A layout's `path` is what its config declares, with what that leaves to `auto` as the check found it."""
    single = plan.with_floors
    one_drive = [layout for layout in single if plan.layouts[layout].streaming.tier == "disk"] or single
    layouts = {
        layout: checked[layout]
        | {"path": checked[layout]["path"] | _declared(config), "band": plan.bands.get(layout)}
        | {"floor": layout in single, "floor_from": layout if layout in single else one_drive[0]}
        for layout, config in plan.layouts.items()
    }
    rule = {"thresholds": dataclasses.asdict(Thresholds()), "options": dataclasses.asdict(plan.options)}
    return json.loads(json.dumps(rule | {"layouts": layouts}))


def _declared(config: Config) -> Record:
    streaming = config.streaming
    declared: Record = {"tier": streaming.tier if config.lora.rank else "ordinary", "platform": config.run.device}
    declared |= {"drives": streaming.drives, "io": streaming.io} if streaming.tier == "disk" else {}
    return {key: value for key, value in declared.items() if value != "auto"}


@contextmanager
def _child(kind: str, job: Record, place: Path) -> Iterator[subprocess.Popen[bytes]]:
    records.write(place / "job.json", job)
    command = [sys.executable, "-m", "experiments.probe.worker", kind, f"{place}/job.json", f"{place}/{records.RESULT}"]
    # Otherwise JAX takes three quarters of a GPU, and the sampler can't see what the arm needs.
    environment = child_environment() | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    with (
        (place / records.LOG).open("wb") as output,
        helper_process(command, stdout=output, stderr=output, env=environment) as process,
    ):
        yield process


def _reason(place: Path) -> str:
    return failure_reason((place / records.LOG).read_text(errors="replace"))
