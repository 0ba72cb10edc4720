"""The probe's arguments, output and exit status."""

import argparse
import json
import sys
from collections.abc import Sequence

from bitnet_jax.config import presets
from bitnet_jax.system.storage import Location
from experiments.probe import records
from experiments.probe.plan import load_plan
from experiments.probe.presenting import as_html, as_text
from experiments.probe.protocol import run_protocol
from experiments.probe.verdict import summarize


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m experiments.probe",
        description="Measure what a larger batch costs, and whether a second drive is worth it.",
        allow_abbrev=False,
    )
    what = parser.add_mutually_exclusive_group(required=True)
    choices = f"any training config or preset, a probe's file, or a shipped probe: {', '.join(presets('probes'))}"
    what.add_argument("--config", metavar="FILE_OR_PRESET", help=choices)
    what.add_argument("--summarize", metavar="DIR", help="compute the verdict again from a probe's files")
    parser.add_argument("--dry-run", action="store_true", help="print the plan and its duration, and run nothing")
    parser.add_argument("--json", action="store_true", help="print the verdict as one JSON object")
    examples = "a key of the probe, such as batches=[1,2,4], or a setting of every arm, such as model.context=512"
    parser.add_argument("overrides", nargs="*", metavar="key=value", help=examples)
    arguments = parser.parse_intermixed_args(argv)
    if arguments.summarize is not None and (arguments.overrides or arguments.dry_run):
        parser.error("--summarize reads the saved files alone, so it takes neither overrides nor --dry-run")
    if arguments.dry_run and arguments.json:
        parser.error("--json prints a verdict, and --dry-run has none")
    return arguments


def carry_out(arguments: argparse.Namespace) -> int:
    if arguments.summarize is not None:
        verdict = summarize(arguments.summarize)
    else:
        plan = load_plan(arguments.config, arguments.overrides)
        if arguments.dry_run:
            from experiments.probe.estimate import describe_plan  # It starts JAX, which the arms need to themselves.

            print(describe_plan(plan))
            return 0
        run_protocol(plan)
        verdict = summarize(plan.folder)
        records.write(plan.folder / "verdict.json", verdict)
        Location(str(plan.folder / "report.html")).write(as_html(plan.folder.name, verdict).encode())
        print(f"Report: {plan.folder / 'report.html'}", file=sys.stderr)
    print(json.dumps(verdict) if arguments.json else as_text(verdict))
    return 0 if verdict["valid"] else 1
