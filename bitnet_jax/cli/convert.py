"""`bitnet-jax convert`"""

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from bitnet_jax.cli.arguments import add_json, add_reading, print_report, reading_of
from bitnet_jax.config import DataConfig
from bitnet_jax.config.conversion import USUAL_CONTEXT, USUAL_GROUP, USUAL_STEPS, USUAL_TOKENS, ConversionSettings
from bitnet_jax.errors import exit_status_of, showable

if TYPE_CHECKING:
    from bitnet_jax.conversion.report import Report

_REPLIES_SHOWN, _CHARACTERS_SHOWN = 4, 160
_OPTIONS = {
    "minutes": "how long to take, where more gives a better model; 0 only fits the blocks to --data",
    "tokens": f"how much text the blocks are fitted to; default: {USUAL_TOKENS}, or by --minutes",
    "steps": f"gradient steps for each block; default: {USUAL_STEPS}, or by --minutes",
    "scale_group": f"how many inputs share a scale, or 0 for all of an output's; default: up to {USUAL_GROUP}",
    "context": f"tokens in a row of the text; default: up to {USUAL_CONTEXT}",
    "hadamard": "rotate each projection's input in blocks of this size, as Bonsai 2 does; needs a .gguf output",
    "seed": "chooses the rows; default: %(default)s",
}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a float model: a run, an export or a Hugging Face name")
    parser.add_argument(
        "--data", nargs="+", action="extend", metavar="FILE", help="text of your domain, beside the model's own"
    )
    parser.add_argument("--output", required=True, metavar="PATH", help="a folder, or a file that ends in .gguf")
    parser.add_argument("--checkpoint", default="best", help="of a run: best (the default), last or a step")
    for name, purpose in _OPTIONS.items():
        flag, default = f"--{name.replace('_', '-')}", getattr(ConversionSettings, name)
        parser.add_argument(flag, type=float if name == "minutes" else int, default=default, metavar="N", help=purpose)
    parser.add_argument("--no-rotation", action="store_true", help="keep a tied head, for a smaller and worse model")
    parser.add_argument("--all-ternary", action="store_true", help="give no projection four bits, for a worse model")
    add_reading(parser)
    add_json(parser)


def run(arguments: Namespace) -> int:
    return exit_status_of(lambda: _convert(arguments), resumable=True)


def _convert(arguments: Namespace) -> int:
    reading = reading_of(arguments, DataConfig())
    from bitnet_jax.conversion.converting import convert

    options = {name: getattr(arguments, name) for name in _OPTIONS}
    options |= {"rotate": not arguments.no_rotation, "widen": not arguments.all_ternary}
    result = convert(
        arguments.model, arguments.data, arguments.output, arguments.checkpoint, reading=reading, **options
    )
    summary, report = vars(result) | {"path": str(result.path)}, result.report
    del summary["report"]
    for side, model in enumerate(("before", "after") if report.replies else ()):
        replies = [pair[side] for pair in report.replies.values()]
        summary[f"replies_that_end_{model}"] = sum(reply.ends for reply in replies)
        summary[f"replies_that_loop_{model}"] = sum(reply.loops for reply in replies)
    if arguments.json:
        summary["texts"] = {kind: score._asdict() for kind, score in report.texts.items()}
        summary["replies"] = {
            asked: {"before": old.text, "after": new.text} for asked, (old, new) in report.replies.items()
        }
    print_report(summary, arguments.json)
    if not arguments.json:
        _print_details(report)
    return 0


def _print_details(report: "Report") -> None:
    if report.texts:
        print(f"\n{'other text':<12}{'float':>8}{'ternary':>9}{'KL':>7}")
    for kind, (before, after, kl) in report.texts.items():
        print(f"{kind:<12}{before:>8.2f}{after:>9.2f}{kl:>7.2f}")
    if report.replies:
        print(f"\nThe first {_REPLIES_SHOWN} of {len(report.replies)} greedy replies:")
    for question, pair in [*report.replies.items()][:_REPLIES_SHOWN]:
        print(question)
        for name, reply in zip(("float", "ternary"), pair, strict=True):
            text = " ".join(reply.text.split())
            print(showable(f"  {name + ':':<9}{text[:_CHARACTERS_SHOWN]}{'...' * (len(text) > _CHARACTERS_SHOWN)}"))
