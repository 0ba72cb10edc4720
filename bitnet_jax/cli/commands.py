"""The subcommands of `bitnet-jax`. Each is a module with `add_arguments` and `run`.

They import JAX only inside `run`, so that `--help` and a mistake in a config are answered at once.
"""

import argparse
from collections.abc import Sequence

from bitnet_jax.cli import (
    cache,
    chat,
    convert,
    doctor,
    evaluate,
    export,
    generate,
    inspect,
    plan,
    prepare,
    report,
    train,
)
from bitnet_jax.system.console import console_logging
from bitnet_jax.system.version import __version__

_COMMANDS = (
    ("plan", plan, "Write the config that makes the best of some minutes on this device."),
    ("train", train, "Train a model, or resume its run."),
    ("prepare", prepare, "Build the tokenizer and the token cache."),
    ("doctor", doctor, "Check this machine, or whether a config fits in memory and how long it takes."),
    ("inspect", inspect, "Show a model's shape, size, chat template and stop tokens, and where it runs."),
    ("eval", evaluate, "Measure a model's loss on text files, or score it on tasks."),
    ("generate", generate, "Continue a prompt, or a file of them."),
    ("chat", chat, "Talk with a model. An empty input (Ctrl-D) ends the conversation."),
    ("convert", convert, "Make a float model ternary from a little text, or resume that."),
    ("export", export, "Write a model for transformers, llama.cpp or Ollama."),
    ("report", report, "Draw one run or several in a self-contained HTML file."),
    ("cache", cache, "List or prune the caches of tokens, compiled programs and layers."),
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
    # argparse takes only one run of positionals, but overrides may stand on both sides of a flag.
    arguments, rest = parser.parse_known_args(argv)
    collected = getattr(arguments, "overrides", getattr(arguments, "files", None))
    if rest and (collected is None or any(word.startswith("-") for word in rest)):
        advice = ". A setting is written without dashes, as in train.steps=100" if "overrides" in arguments else ""
        parser.error(f"unrecognized arguments: {' '.join(rest)}{advice}")
    if collected is not None:
        collected.extend(rest)
    return arguments


def carry_out(argv: Sequence[str] | None) -> int:
    arguments = parse(argv)
    with console_logging():
        return arguments.action(arguments)
