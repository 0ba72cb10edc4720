"""`bitnet-jax generate`"""

import json
from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from bitnet_jax.cli.arguments import (
    add_loading,
    add_reading,
    add_sampling,
    load_model,
    print_stream,
    reading_of,
    sampling_options,
)
from bitnet_jax.config import DataConfig
from bitnet_jax.errors import InputError

if TYPE_CHECKING:
    from bitnet_jax.inference.language_model import LanguageModel


def add_arguments(parser: ArgumentParser) -> None:
    add_loading(parser)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--prompt", default="", help="the text to continue; by default a new document")
    purpose = "a prompt on each line, or records with a field `prompt`; - is standard input. Writes JSONL"
    source.add_argument("--input", metavar="FILE", help=purpose)
    add_sampling(parser, max_new_tokens=100, temperature=1.0)
    parser.add_argument("--logprobs", action="store_true", help="with --input: add each token's log-probability")
    parser.add_argument("--batch-size", type=int, metavar="N", help="with --input: how many rows are written at once")
    purpose = "with --input: ask each prompt as a user's message, in the model's template"
    parser.add_argument("--apply-chat-template", action="store_true", help=purpose)
    add_reading(parser)


def run(arguments: Namespace) -> int:
    if arguments.input is not None:
        return _complete_file(arguments)
    if arguments.logprobs or arguments.set or arguments.apply_chat_template or arguments.batch_size is not None:
        raise InputError(
            "--logprobs, --batch-size, --apply-chat-template and --set have no effect without --input. Add it, or "
            "drop them."
        )
    with load_model(arguments) as model:
        print_stream(model.stream(arguments.prompt, **sampling_options(arguments)))
    return 0


def _complete_file(arguments: Namespace) -> int:
    from bitnet_jax.data.prompt_files import PROMPT_KEY, read_prompts

    prompts = read_prompts(arguments.input, reading_of(arguments, DataConfig(text_key=PROMPT_KEY)))
    options = sampling_options(arguments) | {"logprobs": arguments.logprobs, "batch_size": arguments.batch_size}
    with load_model(arguments) as model:
        asked = _as_messages(model, prompts) if arguments.apply_chat_template else prompts
        for prompt, completion in zip(prompts, model.complete(asked, **options), strict=True):
            result = {"prompt": prompt, "text": completion.text, "finish_reason": completion.finish_reason}
            scores = {"ids": completion.ids, "logprobs": completion.logprobs} if arguments.logprobs else {}
            print(json.dumps(result | scores), flush=True)
    return 0


def _as_messages(model: "LanguageModel", prompts: list[str]) -> list[list[int]]:
    if model.conventions.chat_template is None:
        raise InputError("This model has no chat template. Leave out --apply-chat-template.")
    chats = ([{"role": "user", "content": prompt}] for prompt in prompts)
    return [model.renderer.render(chat, add_generation_prompt=True).ids for chat in chats]
