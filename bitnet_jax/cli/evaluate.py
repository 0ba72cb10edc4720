"""`bitnet-jax eval`"""

import json
import math
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bitnet_jax.cli.arguments import add_json, add_loading, add_reading, load_model, print_report, reading_of
from bitnet_jax.config import DataConfig
from bitnet_jax.errors import InputError, showable
from bitnet_jax.system.files import explain_write_errors

if TYPE_CHECKING:
    from bitnet_jax.inference.language_model import LanguageModel

_FOR_TASKS = ("include_path", "limit", "num_fewshot", "apply_chat_template", "samples")


def add_arguments(parser: ArgumentParser) -> None:
    add_loading(parser)
    parser.add_argument("files", nargs="*", metavar="FILE", help="files, folders or globs")
    parser.add_argument(
        "--context", type=int, metavar="N", help="read at most N tokens at a time; default: the model's"
    )
    purpose = "also score this MODEL, and give the KL divergence from it and how often their likeliest tokens agree"
    parser.add_argument("--against", metavar="OTHER", help=purpose)
    add_reading(parser)
    add_json(parser)
    tasks = parser.add_argument_group("lm-evaluation-harness's tasks, in place of files")
    tasks.add_argument("--tasks", metavar="A,B", help="tasks, groups or patterns, such as hellaswag,arc_*")
    tasks.add_argument("--include-path", action="append", metavar="DIR", help="a folder of your own tasks")
    tasks.add_argument("--limit", type=int, metavar="N", help="only the first N examples of each task")
    tasks.add_argument("--num-fewshot", type=int, metavar="N", help="solved examples before each question")
    tasks.add_argument("--apply-chat-template", action="store_const", const=True, help="ask in the model's template")
    tasks.add_argument("--samples", metavar="FILE", help="write each example and its answer to a new JSONL file")


def run(arguments: Namespace) -> int:
    if (arguments.tasks is None) != bool(arguments.files):
        raise InputError("Name either some files to score, or --tasks.")
    return _score_files(arguments) if arguments.files else _score_tasks(arguments)


@contextmanager
def _model(arguments: Namespace) -> Iterator["LanguageModel"]:
    with load_model(arguments) as model:
        yield model if arguments.context is None else model.with_context(arguments.context)


def _score_files(arguments: Namespace) -> int:
    for name in (name for name in _FOR_TASKS if getattr(arguments, name) is not None):
        raise InputError(f"--{name.replace('_', '-')} has no effect without --tasks. Leave it out.")
    reading_of(arguments, DataConfig())  # A mistake shows before the model is loaded.
    with _model(arguments) as model:
        reading, compared = reading_of(arguments, model.reading), {}
        if arguments.against is None:
            score = model.evaluate(arguments.files, reading)
        else:
            with load_model(arguments, arguments.against) as other:
                score, theirs, divergence, agreement = model.compare(other, arguments.files, reading)
            compared = {"against_loss": theirs.loss, "kl_divergence": divergence, "top_token_agreement": agreement}
    report = {name: getattr(score, name) for name in ("loss", "perplexity", "bits_per_byte", "tokens")}
    print_report({**_for_json(report), "bytes": score.text_bytes, **_for_json(compared)}, arguments.json)
    return 0


def _score_tasks(arguments: Namespace) -> int:
    from bitnet_jax.inference.tasks import Tasks, metrics_of

    if arguments.against is not None:
        raise InputError("--against compares two models on files. For tasks, run eval on each.")
    if arguments.chat_template_kwargs != "{}" and not arguments.apply_chat_template:
        raise InputError("--chat-template-kwargs has no effect on tasks without --apply-chat-template. Add that.")
    if arguments.set:
        raise InputError("--set changes how files are read, and a task reads its own. Leave it out.")
    samples = Path(arguments.samples).expanduser() if arguments.samples else None
    if samples and (samples.exists() or not samples.parent.is_dir()):
        raise InputError(f"--samples takes a new file in a folder that exists, not {samples}.")
    tasks = Tasks(
        [name for name in map(str.strip, arguments.tasks.split(",")) if name],
        arguments.include_path or (),
        limit=arguments.limit,
        num_fewshot=arguments.num_fewshot,
        apply_chat_template=bool(arguments.apply_chat_template),
    )
    with _model(arguments) as model:
        scores = tasks.score(model, with_samples=bool(samples))
    examples = [{"task": task, **each} for task, own in scores.pop("samples", {}).items() for each in own]
    task_width = max(map(len, scores["results"]), default=0)
    lines = {
        f"{task:<{task_width}}  {metric}": f"{value:.4f}" + ("" if error is None else f" ± {error:.4f}")
        for task, metric, value, error in metrics_of(scores)
    }
    width = max(map(len, lines), default=0)
    table = "\n".join(f"{name:<{width}}  {value}" for name, value in lines.items())
    print(json.dumps(_for_json(scores)) if arguments.json else showable(table))
    if samples:
        with explain_write_errors(samples, "name another path"):
            samples.write_text("".join(f"{json.dumps(_for_json(each))}\n" for each in examples))
    return 0


def _for_json(value: Any) -> Any:
    """With null for a number that isn't finite."""
    if isinstance(value, dict):
        return {str(key): _for_json(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [*map(_for_json, value)]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, str | int | None):
        return value
    return _for_json(value.tolist()) if hasattr(value, "tolist") else str(value)
