"""The `bitnet-jax` command. Each subcommand is a module with `add_arguments` and `run`.

They import JAX only inside `run`, so that `--help` and a mistake in a config are answered at once.
"""

import argparse
import logging
import os
import sys
import traceback
from collections.abc import Sequence

from bitnet_jax.cli import chat, doctor, evaluate, export, generate, prepare, report, train
from bitnet_jax.errors import exit_status_of
from bitnet_jax.system.console import console_logging
from bitnet_jax.system.signals import exit_on_sigterm
from bitnet_jax.system.version import __version__

_COMMANDS = (
    ("train", train, "Train a model, or resume its run."),
    ("prepare", prepare, "Build the tokenizer and the token cache."),
    ("doctor", doctor, "Check this machine, or whether a config fits in memory."),
    ("eval", evaluate, "Measure a model's loss on text files."),
    ("generate", generate, "Continue a prompt."),
    ("chat", chat, "Talk with a model. An empty input (Ctrl-D) ends the conversation."),
    ("export", export, "Write a model for transformers or llama.cpp."),
    ("report", report, "Draw one run or several in a self-contained HTML file."),
)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="bitnet-jax", description="Train and use ternary language models.")
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module, summary in _COMMANDS:
        subparser = subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        subparser.set_defaults(action=module.run)
        module.add_arguments(subparser)
    return parser


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = build_parser()
    # argparse takes only one stretch of positionals, but overrides may stand on both sides of a flag.
    arguments, rest = parser.parse_known_args(argv)
    collected = getattr(arguments, "overrides", getattr(arguments, "files", None))
    if rest and (collected is None or any(word.startswith("-") for word in rest)):
        advice = ". A setting is written without dashes, as in train.steps=100" if "overrides" in arguments else ""
        parser.error(f"unrecognized arguments: {' '.join(rest)}{advice}")
    if collected is not None:
        collected.extend(rest)
    return arguments


def run(argv: Sequence[str] | None = None) -> int:
    """Carry out a command, and return its exit status."""
    arguments = parse(argv)
    with console_logging():
        return exit_status_of(lambda: arguments.action(arguments))


def _report_unraisable(problem: "sys.UnraisableHookArgs") -> None:
    # After one write of a save has failed and been reported, TensorStore's other writes end this way.
    if str(problem.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(problem)


def main(argv: Sequence[str] | None = None) -> None:
    exit_on_sigterm()
    sys.unraisablehook = _report_unraisable
    # Never restored, because a failed save's threads go on logging tracebacks after the command has returned.
    logging.getLogger("absl").setLevel(logging.CRITICAL)
    try:
        status = run(argv)
    except Exception:
        traceback.print_exc()
        status = 1
    jax = sys.modules.get("jax")
    if status == 1 and jax is not None and jax.distributed.is_initialized():
        # A normal exit would wait minutes for hosts that are waiting for this one.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
    sys.exit(status)
