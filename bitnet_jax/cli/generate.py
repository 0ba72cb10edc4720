"""`bitnet-jax generate`"""

from argparse import ArgumentParser, Namespace

from bitnet_jax.cli.arguments import add_loading, add_sampling, load_model, sampling_options
from bitnet_jax.cli.output import print_stream


def add_arguments(parser: ArgumentParser) -> None:
    add_loading(parser)
    parser.add_argument("--prompt", default="", help="the text to continue; by default a new document")
    add_sampling(parser, max_new_tokens=100, temperature=1.0)


def run(arguments: Namespace) -> int:
    print_stream(load_model(arguments).stream(arguments.prompt, **sampling_options(arguments)))
    return 0
