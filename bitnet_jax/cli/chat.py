"""`bitnet-jax chat`"""

import logging
import sys
from argparse import ArgumentParser, Namespace

from bitnet_jax.cli.arguments import add_loading, add_sampling, load_model, print_stream, sampling_options

log = logging.getLogger(__name__)


def add_arguments(parser: ArgumentParser) -> None:
    add_loading(parser)
    parser.add_argument("--system", metavar="TEXT", help="a system message")
    add_sampling(parser, max_new_tokens=256, temperature=0.7)


def run(arguments: Namespace) -> int:
    from bitnet_jax.inference import Chat

    with load_model(arguments) as model:
        conversation = Chat(model, arguments.system)
        while line := _read_turn():
            if line.strip():
                print_stream(conversation.reply(line.rstrip("\r\n"), **sampling_options(arguments)))
                if conversation.reasoning:
                    log.info(f"Its reasoning was: {conversation.reasoning}")
                if conversation.finish_reason == "length":
                    log.warning(f"The reply was cut off at {arguments.max_new_tokens} tokens. Raise --max-new-tokens.")
    return 0


def _read_turn() -> str:
    if sys.stdin.isatty():
        print("> ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline()
