"""`bitnet-jax prepare`"""

from argparse import ArgumentParser, Namespace

from bitnet_jax.cli.arguments import add_config, add_json
from bitnet_jax.cli.output import print_report
from bitnet_jax.config import load_config
from bitnet_jax.data import check_sources, prepare


def add_arguments(parser: ArgumentParser) -> None:
    add_config(parser)
    add_json(parser)


def run(arguments: Namespace) -> int:
    config, tokenizer = load_config(arguments.config, arguments.overrides), None
    check_sources(config.data)
    if config.model.init_from:
        from bitnet_jax.training.startup.warm_start import resolve

        start = resolve(config)
        config, tokenizer = start.config, start.tokenizer
    print_report(prepare(config.data, config.tokenizer, tokenizer).summary(), arguments.json)
    return 0
