"""`bitnet-jax inspect`"""

from argparse import ArgumentParser, Namespace

from bitnet_jax.cli.arguments import add_json, add_model, print_report
from bitnet_jax.system.console import format_bytes


def add_arguments(parser: ArgumentParser) -> None:
    add_model(parser)
    add_json(parser)


def run(arguments: Namespace) -> int:
    from bitnet_jax.formats.inspecting import inspect_model, template_name
    from bitnet_jax.formats.opening import open_model

    report = inspect_model(open_model(arguments.model, arguments.checkpoint, arguments.base))
    if not arguments.json:
        report |= {f"runs in {program}": verdict for program, verdict in report.pop("runs_in").items()}
        report["chat_template"] = template_name(template) if (template := report["chat_template"]) else "none"
        report = {
            key.replace("_bytes", "_size"): format_bytes(value) if key.endswith("_bytes") else value
            for key, value in report.items()
            if value not in (None, {})
        }
    print_report(report, arguments.json)
    return 0
