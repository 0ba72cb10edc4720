"""`bitnet-jax doctor`"""

from argparse import ArgumentParser, Namespace

from bitnet_jax.cli.arguments import add_config, add_json, print_report
from bitnet_jax.config import load_config
from bitnet_jax.errors import InputError


def add_arguments(parser: ArgumentParser) -> None:
    add_config(parser, required=False)
    parser.add_argument("--topology", help="compile the config for a TPU slice, such as v5e:4x4, without having one")
    add_json(parser)


def run(arguments: Namespace) -> int:
    if arguments.config is None and (arguments.overrides or arguments.topology):
        raise InputError("Overrides and --topology apply to a config. Add --config FILE_OR_PRESET.")
    config = None if arguments.config is None else load_config(arguments.config, arguments.overrides)
    from bitnet_jax.training.doctor import examine_config, examine_machine

    report = examine_machine() if config is None else examine_config(config, arguments.topology)
    if not arguments.json and "all_gathers" in report:
        report.pop("duration_seconds", None)
        gathers = report.pop("all_gathers")
        report["all_gathers"] = ", ".join(f"{gather['dtype']}{list(gather['shape'])}" for gather in gathers) or "none"
    print_report(report, arguments.json)
    return 0
