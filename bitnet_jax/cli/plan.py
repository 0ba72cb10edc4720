"""`bitnet-jax plan`"""

import shlex
from argparse import ArgumentParser, Namespace

from bitnet_jax.errors import showable


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--minutes", type=float, required=True, metavar="N", help="how long the run may take")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="what is fixed, such as data.train=books/")
    parser.add_argument("--output", default="plan.yaml", metavar="FILE", help="default: %(default)s")


def run(arguments: Namespace) -> int:
    from bitnet_jax.planning.plan import plan

    print(plan(arguments.minutes, arguments.overrides, arguments.output))
    print(showable(f"Train it with: bitnet-jax train --config {shlex.quote(arguments.output)}"))
    return 0
