"""The `bitnet-jax` command: its arguments and exit statuses. The work is in commands.py."""

import argparse
import logging
import os
import signal
import sys
import traceback
from collections.abc import Sequence

from bitnet_jax import __version__
from bitnet_jax.cli import commands
from bitnet_jax.config import presets
from bitnet_jax.config.schema import EXPORT_FORMATS
from bitnet_jax.errors import BitnetError
from bitnet_jax.system.console import console_logging


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="bitnet-jax", description="Train and use ternary language models.")
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, action: commands.Command, summary: str) -> argparse.ArgumentParser:
        subparser = subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        subparser.set_defaults(action=action)
        return subparser

    train = command("train", commands.train, "Train a model, or resume its run.")
    prepare = command("prepare", commands.prepare, "Build the tokenizer and the token cache.")
    doctor = command("doctor", commands.doctor, "Check this machine, or whether a config fits in memory.")
    evaluate = command("eval", commands.evaluate, "Measure a model's loss on text files.")
    generate = command("generate", commands.generate, "Continue a prompt.")
    chat = command("chat", commands.chat, "Talk with a model. An empty input (Ctrl-D) ends the conversation.")
    export = command("export", commands.export, "Write a model for transformers or llama.cpp.")
    report = command("report", commands.report, "Draw one run or several in a self-contained HTML file.")

    for subparser in (train, prepare, doctor):
        choices = f"a YAML file, or a preset: {', '.join(presets())}"
        subparser.add_argument("--config", required=subparser is not doctor, metavar="FILE_OR_PRESET", help=choices)
        subparser.add_argument("overrides", nargs="*", metavar="key=value", help="such as optimizer.lr=3e-4")
    doctor.add_argument("--topology", help="compile the config for a TPU slice, such as v5e:4x4, without having one")

    for subparser in (evaluate, generate, chat):
        _add_model(subparser)
        subparser.add_argument("--precision", default="auto", help="float32 for no low-precision cache or head")
        subparser.add_argument("--kv-cache", default="auto", help="int8, bfloat16 (the default) or float32")
        subparser.add_argument("--head", default="auto", help="int8 (a ternary model's default), bfloat16 or float32")
    evaluate.add_argument("files", nargs="+", metavar="FILE", help="files, folders or globs")
    evaluate.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="data.KEY=VALUE",
        help="read the files differently from the training data, such as data.text_key=body",
    )
    generate.add_argument("--prompt", default="", help="the text to continue; by default a new document")
    _add_sampling(generate, max_new_tokens=100, temperature=1.0)
    chat.add_argument("--system", metavar="TEXT", help="a system message")
    _add_sampling(chat, max_new_tokens=256, temperature=0.7)

    _add_model(export)
    formats = "hf is packed, hf-latent trains in transformers, gguf is for llama.cpp, and peft holds LoRA adapters"
    export.add_argument("--format", required=True, choices=EXPORT_FORMATS, help=formats)
    export.add_argument("--output", required=True, metavar="PATH", help="a folder, or a file for gguf")
    export.add_argument("--ternary-type", metavar="TYPE", help="for gguf: TQ2_0 (the default) or the smaller TQ1_0")
    export.add_argument("--embedding-type", metavar="TYPE", help="for gguf: F16 (the default), BF16, F32 or Q8_0")
    export.add_argument("--merge", action="store_true", help="round LoRA adapters into their base, which is lossy")

    report.add_argument("files", nargs="+", metavar="RUN", help="a run folder, or a folder of runs")
    place = "default: report.html, in the run's folder for one run and in the working directory for several"
    report.add_argument("--output", metavar="FILE", help=place)

    for subparser in (prepare, doctor, evaluate):
        subparser.add_argument("--json", action="store_true", help="print one JSON object")
    return parser


def _add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a run folder, an export, a GGUF file or a Hugging Face name")
    parser.add_argument("--checkpoint", default="best", help="of a run: best (the default), last or a step")
    parser.add_argument("--base", metavar="MODEL", help="of LoRA adapters: where their base is now, if it has moved")


def _add_sampling(parser: argparse.ArgumentParser, max_new_tokens: int, temperature: float) -> None:
    default = "default: %(default)s"
    parser.add_argument("--max-new-tokens", type=int, default=max_new_tokens, metavar="N", help=default)
    parser.add_argument("--temperature", type=float, default=temperature, metavar="T", help=f"0 is greedy; {default}")
    parser.add_argument("--top-k", type=int, metavar="K", help="sample from the K likeliest tokens")
    parser.add_argument("--top-p", type=float, metavar="P", help="sample from the likeliest tokens that add up to P")
    parser.add_argument("--seed", type=int, metavar="S", help="makes the text repeatable")
    parser.add_argument("--stop", action="append", default=[], metavar="TEXT", help="end before TEXT; may be repeated")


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
    try:
        with console_logging():
            return arguments.action(arguments)
    except BitnetError as error:
        print(f"Error: {error}", file=sys.stderr)
        return error.exit_status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _report_unraisable(problem: "sys.UnraisableHookArgs") -> None:
    # After one write of a save has failed and been reported, TensorStore's other writes end this way.
    if str(problem.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(problem)


def main(argv: Sequence[str] | None = None) -> None:
    # Unwinding, rather than dying, releases the run's lease and removes temporary files.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    sys.unraisablehook = _report_unraisable
    # For good, not just for the command: a failed save's threads go on logging tracebacks after it has been reported.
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
