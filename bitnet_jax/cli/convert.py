"""`bitnet-jax convert`"""

import dataclasses
from argparse import ArgumentParser, Namespace

from bitnet_jax.cli.arguments import add_json, add_reading, print_report, reading_of
from bitnet_jax.config import DataConfig
from bitnet_jax.config.conversion import USUAL_CONTEXT, USUAL_GROUP, ConversionSettings
from bitnet_jax.errors import exit_status_of

_OPTIONS = {
    "tokens": "how much of the text to fit to; default: %(default)s",
    "steps": "gradient steps for each block; default: %(default)s",
    "scale_group": f"how many inputs share a scale, or 0 for all of an output's; default: up to {USUAL_GROUP}",
    "context": f"tokens in a row of the text; default: up to {USUAL_CONTEXT}",
    "seed": "chooses the rows; default: %(default)s",
}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a float model: a run, an export or a Hugging Face name")
    parser.add_argument("--data", required=True, nargs="+", action="extend", metavar="FILE", help="the text to fit to")
    parser.add_argument("--output", required=True, metavar="PATH", help="a folder, or a file that ends in .gguf")
    parser.add_argument("--checkpoint", default="best", help="of a run: best (the default), last or a step")
    for name, purpose in _OPTIONS.items():
        flag, default = f"--{name.replace('_', '-')}", getattr(ConversionSettings, name)
        parser.add_argument(flag, type=int, default=default, metavar="N", help=purpose)
    add_reading(parser)
    add_json(parser)


def run(arguments: Namespace) -> int:
    return exit_status_of(lambda: _convert(arguments), resumable=True)


def _convert(arguments: Namespace) -> int:
    reading = reading_of(arguments, DataConfig())
    from bitnet_jax.conversion.converting import convert

    options = {name: getattr(arguments, name) for name in _OPTIONS}
    result = convert(
        arguments.model, arguments.data, arguments.output, arguments.checkpoint, reading=reading, **options
    )
    print_report(dataclasses.asdict(result) | {"path": str(result.path)}, arguments.json)
    return 0
