"""What the commands share: their arguments, and how they print a result."""

import json
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from bitnet_jax.config import Config, DataConfig, override, presets
from bitnet_jax.config.data import READING_KEYS
from bitnet_jax.config.fields import json_object, unescape
from bitnet_jax.errors import InputError, showable
from bitnet_jax.system.console import format_bytes

if TYPE_CHECKING:
    from bitnet_jax.inference.language_model import LanguageModel

_READING = [f"data.{key}" for key in (*READING_KEYS, "packing", "skip_bad_records", "max_record_bytes", "cache_dir")]


def add_config(parser: ArgumentParser, required: bool = True) -> None:
    choices = f"a YAML file, or a preset: {', '.join(presets())}"
    parser.add_argument("--config", required=required, metavar="FILE_OR_PRESET", help=choices)
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="such as optimizer.lr=3e-4")


def add_json(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def add_model(parser: ArgumentParser) -> None:
    kinds = "a run folder, an export, a GGUF file or a Hugging Face name; latent:MODEL if its floats are latent weights"
    parser.add_argument("model", metavar="MODEL", help=kinds)
    parser.add_argument("--checkpoint", default="best", help="of a run: best (the default), last or a step")
    parser.add_argument("--base", metavar="MODEL", help="of LoRA adapters: where their base is now, if it has moved")


def add_loading(parser: ArgumentParser) -> None:
    """What `load_model` reads."""
    add_model(parser)
    parser.add_argument("--precision", default="auto", help="float32 for no low-precision cache or head")
    parser.add_argument("--kv-cache", default="auto", help="int8, bfloat16 (the default) or float32")
    parser.add_argument("--head", default="auto", help="int8 (a ternary model's default), bfloat16 or float32")
    parser.add_argument("--stream", action="store_true", help="hold only a few layers, and read the rest from the disk")
    purpose = "stream from a layer store here, not in the cache; repeat it for several drives"
    parser.add_argument("--stream-folder", action="append", metavar="DIR", help=purpose)
    purpose = "variables for the chat template, such as '{\"enable_thinking\": false}'"
    parser.add_argument("--chat-template-kwargs", default="{}", metavar="JSON", help=purpose)


@contextmanager
def load_model(arguments: Namespace, other: str | None = None) -> Iterator["LanguageModel"]:
    """MODEL, or an `other` in the same precision. What it traces and compiles is kept for the next command."""
    from bitnet_jax.inference.loading import load
    from bitnet_jax.system.compile_cache import caching_compiles
    from bitnet_jax.system.recall import recalling

    options = {name: getattr(arguments, name) for name in ("precision", "kv_cache", "head")}
    options["stream"] = arguments.stream_folder or arguments.stream
    variables = json_object(arguments.chat_template_kwargs, "--chat-template-kwargs")
    with caching_compiles(), recalling():
        if other is None:
            model = load(arguments.model, arguments.checkpoint, base=arguments.base, **options)
            yield model.with_template_variables(variables) if variables else model
        else:
            yield load(other, **options)


def add_reading(parser: ArgumentParser) -> None:
    purpose = "how the files are read, such as data.text_key=body"
    parser.add_argument("--set", action="append", default=[], metavar="data.KEY=VALUE", help=purpose)


def reading_of(arguments: Namespace, usual: DataConfig) -> DataConfig:
    for setting in arguments.set:
        if setting.partition("=")[0] not in _READING:
            keys = ", ".join(_READING)
            raise InputError(f"--set changes how the files are read, so it takes one of {keys}; got {setting!r}.")
    return override(Config(data=usual), arguments.set).data


def add_sampling(parser: ArgumentParser, max_new_tokens: int, temperature: float) -> None:
    default = "default: %(default)s"
    parser.add_argument("--max-new-tokens", type=int, default=max_new_tokens, metavar="N", help=default)
    purpose = f"0 is greedy. This and the next four default to the model's own values; without any, to {temperature:g}"
    parser.add_argument("--temperature", type=float, metavar="T", help=purpose)
    parser.add_argument("--top-k", type=int, metavar="K", help="sample from the K likeliest tokens")
    parser.add_argument("--top-p", type=float, metavar="P", help="sample from the likeliest tokens that add up to P")
    parser.add_argument("--min-p", type=float, metavar="P", help="drop tokens under P times the likeliest one's chance")
    purpose = "above 1, tokens that the text already holds become less likely"
    parser.add_argument("--repetition-penalty", type=float, metavar="R", help=purpose)
    parser.add_argument("--seed", type=int, metavar="S", help="makes the text repeatable")
    purpose = "end before TEXT, in which \\n is a line end and \\t a tab; may be repeated"
    parser.add_argument("--stop", action="append", default=[], metavar="TEXT", help=purpose)


def sampling_options(arguments: Namespace) -> dict[str, Any]:
    names = ("max_new_tokens", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "seed")
    return {name: getattr(arguments, name) for name in names} | {"stop": [*map(unescape, arguments.stop)]}


def print_stream(pieces: Iterable[str]) -> None:
    for piece in pieces:
        print(piece, end="", flush=True)
    print()


def print_report(report: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(report))
        return
    width = max(map(len, report))
    for key, value in report.items():
        is_size = isinstance(value, int) and key.endswith(("bytes_per_device", "limit_bytes"))
        print(showable(f"{key.replace('_', ' '):<{width}}  {format_bytes(value) if is_size else _readable(value)}"))


def _readable(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key.replace('_', ' ')} {_readable(item)}" for key, item in value.items())
    if isinstance(value, list) and not any(isinstance(item, dict) for item in value):
        return f"[{', '.join(map(_readable, value))}]"
    if value is None or isinstance(value, bool):
        return {None: "unknown", True: "yes", False: "no"}[value]
    if isinstance(value, int):
        return f"{value:,}"
    return f"{value:.5g}" if isinstance(value, float) else str(value)
