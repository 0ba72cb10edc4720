"""`bitnet-jax prepare`"""

from argparse import ArgumentParser, Namespace

from bitnet_jax.cli.arguments import add_config, add_json
from bitnet_jax.cli.output import print_report
from bitnet_jax.config import load_config
from bitnet_jax.config.upgrading import as_begun
from bitnet_jax.data import check_sources, prepare
from bitnet_jax.runs.folder import RunFolder
from bitnet_jax.system.storage import Location


def add_arguments(parser: ArgumentParser) -> None:
    add_config(parser)
    add_json(parser)


def run(arguments: Namespace) -> int:
    config, tokenizer = load_config(arguments.config, arguments.overrides), None
    check_sources(config.data)
    # Only a local run is looked at, so that preparing needs no access to a run's bucket.
    if "://" not in config.run.dir and (folder := RunFolder(Location.of(config.run.dir))).has_progress():
        config = as_begun(config, folder.read_config())
    if config.model.init_from or config.run.branch_from:
        from bitnet_jax.training.startup.warm_start import resolve

        start = resolve(config)
        config, tokenizer = start.config, start.tokenizer
    print_report(prepare(config.data, config.tokenizer, tokenizer).summary(), arguments.json)
    return 0
