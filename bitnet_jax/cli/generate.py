"""`bitnet-jax generate`"""

import json
import logging
from argparse import ArgumentParser, Namespace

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

log = logging.getLogger(__name__)


def add_arguments(parser: ArgumentParser) -> None:
    add_loading(parser)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--prompt", default="", help="the text to continue; by default a new document")
    purpose = "a prompt on each line, or records as in training; - is standard input. Writes JSONL"
    source.add_argument("--input", metavar="FILE", help=purpose)
    add_sampling(parser, max_new_tokens=100, temperature=1.0)
    parser.add_argument("--logprobs", action="store_true", help="with --input: add each token's log-probability")
    parser.add_argument("--batch-size", type=int, metavar="N", help="with --input: how many rows are written at once")
    purpose = "with --input: ask each prompt as a user's message, in the model's template"
    parser.add_argument("--apply-chat-template", action="store_true", help=purpose)
    add_reading(parser)


def run(arguments: Namespace) -> int:
    if arguments.chat_template_kwargs != "{}" and not arguments.apply_chat_template:
        raise InputError("--chat-template-kwargs has no effect without --apply-chat-template. Add that, or drop it.")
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
    from bitnet_jax.data.prompt_files import read_prompts

    prompts, is_chat = read_prompts(arguments.input, reading_of(arguments, DataConfig())), arguments.apply_chat_template
    texts = [prompt.messages[-1]["content"] for prompt in prompts]
    if not is_chat and any(len(prompt.messages) > 1 + (prompt.messages[0]["role"] == "system") for prompt in prompts):
        raise InputError("Some records are conversations of several turns. Add --apply-chat-template.")
    if not is_chat and any(len(prompt.messages) > 1 or prompt.tools or prompt.variables for prompt in prompts):
        log.warning("Without --apply-chat-template, a record's system message, tools and variables are left out.")
    options = sampling_options(arguments) | {"logprobs": arguments.logprobs, "batch_size": arguments.batch_size}
    with load_model(arguments) as model:
        if is_chat and model.conventions.chat_template is None:
            raise InputError("This model has no chat template. Leave out --apply-chat-template.")
        asked = [model.renderer.render(each, add_generation_prompt=True).ids for each in prompts] if is_chat else texts
        for prompt, completion in zip(texts, model.complete(asked, as_replies=is_chat, **options), strict=True):
            result = {"prompt": prompt, "text": completion.text, "finish_reason": completion.finish_reason}
            if completion.reply is not None and completion.reply.reasoning:
                result["reasoning"] = completion.reply.reasoning
            scores = {"ids": completion.ids, "logprobs": completion.logprobs} if arguments.logprobs else {}
            print(json.dumps(result | scores), flush=True)
    return 0
