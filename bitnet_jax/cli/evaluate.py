"""`bitnet-jax eval`"""

import math
from argparse import ArgumentParser, Namespace

from bitnet_jax.cli.arguments import add_json, add_loading, add_reading, load_model, reading_of
from bitnet_jax.cli.output import print_report
from bitnet_jax.config import DataConfig


def add_arguments(parser: ArgumentParser) -> None:
    add_loading(parser)
    parser.add_argument("files", nargs="+", metavar="FILE", help="files, folders or globs")
    add_reading(parser)
    add_json(parser)


def run(arguments: Namespace) -> int:
    reading_of(arguments, DataConfig())  # A mistake shows before the model is loaded.
    model = load_model(arguments)
    score = model.evaluate(arguments.files, reading_of(arguments, model.reading))
    report = {name: getattr(score, name) for name in ("loss", "perplexity", "bits_per_byte", "tokens")}
    finite = {name: value if math.isfinite(value) else None for name, value in report.items()}
    print_report({**finite, "bytes": score.text_bytes}, arguments.json)
    return 0
