"""`python -m experiments.ablate`: its arguments, output and exit status."""

import sys
from collections.abc import Sequence

from bitnet_jax.system.signals import die_of_stray_signals, run_command


def run(argv: Sequence[str] | None = None) -> int:
    return run_command(lambda: _carry_out(argv), resumable=True)


def _carry_out(argv: Sequence[str] | None) -> int:
    import argparse

    from bitnet_jax.ablation.running import ablate
    from bitnet_jax.config import presets

    parser = argparse.ArgumentParser(
        prog="python -m experiments.ablate",
        description="Train every arm with every seed and compare them, or resume doing so.",
        allow_abbrev=False,
    )
    choices = f"a YAML file, or a shipped ablation: {', '.join(presets('ablations'))}"
    parser.add_argument("--config", required=True, metavar="FILE_OR_PRESET", help=choices)
    examples = "a key of the ablation, such as seeds=[0,1], or a setting of every arm, such as train.steps=200"
    parser.add_argument("overrides", nargs="*", metavar="key=value", help=examples)
    arguments = parser.parse_intermixed_args(argv)
    result = ablate(arguments.config, arguments.overrides)
    print(f"{result.table()}\n\nresults.csv, runs.csv, results.json and report.html are in {result.dir}")
    if not result.complete:
        print(
            "Error: some runs have no result; runs.csv or tuning.csv says why. The same command retries them.",
            file=sys.stderr,
        )
    return 0 if result.complete else 1


def main(argv: Sequence[str] | None = None) -> None:
    die_of_stray_signals()
    sys.exit(run(argv))
