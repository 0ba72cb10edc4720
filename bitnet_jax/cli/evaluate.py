"""`bitnet-jax eval`"""

import math
from argparse import ArgumentParser, Namespace

from bitnet_jax.cli.arguments import add_json, add_loading, load_model
from bitnet_jax.cli.output import print_report
from bitnet_jax.config import Config, override
from bitnet_jax.config.data import READING_KEYS
from bitnet_jax.errors import InputError

_SETTABLE = [f"data.{key}" for key in (*READING_KEYS, "skip_bad_records", "max_record_bytes", "cache_dir")]


def add_arguments(parser: ArgumentParser) -> None:
    add_loading(parser)
    parser.add_argument("files", nargs="+", metavar="FILE", help="files, folders or globs")
    purpose = "read the files differently from the training data, such as data.text_key=body"
    parser.add_argument("--set", action="append", default=[], metavar="data.KEY=VALUE", help=purpose)
    add_json(parser)


def run(arguments: Namespace) -> int:
    for setting in arguments.set:
        if setting.partition("=")[0] not in _SETTABLE:
            keys = ", ".join(_SETTABLE)
            raise InputError(f"--set changes how the files are read, so it takes one of {keys}; got {setting!r}.")
    model = load_model(arguments)
    score = model.evaluate(arguments.files, override(Config(data=model.reading), arguments.set).data)
    report = {name: getattr(score, name) for name in ("loss", "perplexity", "bits_per_byte", "tokens")}
    finite = {name: value if math.isfinite(value) else None for name, value in report.items()}
    print_report({**finite, "bytes": score.text_bytes}, arguments.json)
    return 0
