"""What each command does and prints. JAX is imported late, so that a mistake in a config is reported at once."""

import json
import math
import sys
from argparse import Namespace
from collections.abc import Callable, Iterable
from typing import Any

import bitnet_jax
from bitnet_jax import data
from bitnet_jax.config import Config, load_config, override
from bitnet_jax.config.data import READING_KEYS
from bitnet_jax.errors import InputError
from bitnet_jax.system.console import format_bytes

Command = Callable[[Namespace], int]

_EVAL_KEYS = (*READING_KEYS, "skip_bad_records", "max_record_bytes", "cache_dir")


def train(arguments: Namespace) -> int:
    config = load_config(arguments.config, arguments.overrides)
    data.check_sources(config.data)
    result = bitnet_jax.train(config)
    from bitnet_jax.training.distributed.hosts import is_primary

    if result.status == "diverged":
        return 1
    if is_primary():
        print(
            f"Run {result.status.replace('_', ' ')} at step {result.step}: {result.run_dir}\n"
            f"Best validation, at step {result.best_step}: loss {result.best_val_loss:.4f}, "
            f"{result.best_val_bits_per_byte:.4f} bits per byte."
        )
        if result.sample is not None:
            print(f"\nSample:\n{_printable(result.sample)}")
    return 0


def prepare(arguments: Namespace) -> int:
    config = load_config(arguments.config, arguments.overrides)
    data.check_sources(config.data)
    tokenizer = None
    if config.model.init_from:
        from bitnet_jax.training.startup.warm_start import resolve

        start = resolve(config)
        config, tokenizer = start.config, start.tokenizer
    _print_report(data.prepare(config.data, config.tokenizer, tokenizer).summary(), arguments.json)
    return 0


def doctor(arguments: Namespace) -> int:
    if arguments.config is None and (arguments.overrides or arguments.topology):
        raise InputError("Overrides and --topology apply to a config. Add --config FILE_OR_PRESET.")
    config = None if arguments.config is None else load_config(arguments.config, arguments.overrides)
    from bitnet_jax.training.doctor import examine_config, examine_machine

    report = examine_machine() if config is None else examine_config(config, arguments.topology)
    if not arguments.json and "all_gathers" in report:
        gathers = report.pop("all_gathers")
        report["all_gathers"] = ", ".join(f"{gather['dtype']}{list(gather['shape'])}" for gather in gathers) or "none"
    _print_report(report, arguments.json)
    return 0


def evaluate(arguments: Namespace) -> int:
    for setting in arguments.set:
        if not setting.startswith("data.") or setting.partition("=")[0].removeprefix("data.") not in _EVAL_KEYS:
            keys = ", ".join(f"data.{key}" for key in _EVAL_KEYS)
            raise InputError(f"--set changes how the files are read, so it takes one of {keys}; got {setting!r}.")
    model = _load(arguments)
    score = model.evaluate(arguments.files, override(Config(data=model.reading), arguments.set).data)
    report = {name: getattr(score, name) for name in ("loss", "perplexity", "bits_per_byte", "tokens")}
    finite = {name: value if math.isfinite(value) else None for name, value in report.items()}
    _print_report({**finite, "bytes": score.text_bytes}, arguments.json)
    return 0


def generate(arguments: Namespace) -> int:
    _print_as_written(_load(arguments).stream(arguments.prompt, **_sampling(arguments)))
    return 0


def chat(arguments: Namespace) -> int:
    from bitnet_jax.inference import Chat

    conversation = Chat(_load(arguments), arguments.system)
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        line = sys.stdin.readline()
        if not line:
            return 0
        if line.strip():
            _print_as_written(conversation.reply(line.rstrip("\r\n"), **_sampling(arguments)))


def export(arguments: Namespace) -> int:
    options = {name: getattr(arguments, name) for name in ("ternary_type", "embedding_type", "base", "merge")}
    print(bitnet_jax.export(arguments.model, arguments.format, arguments.output, arguments.checkpoint, **options))
    return 0


def report(arguments: Namespace) -> int:
    print(bitnet_jax.write_report(arguments.files, arguments.output))
    return 0


def _load(arguments: Namespace) -> "bitnet_jax.LanguageModel":
    storage = {"kv_cache": arguments.kv_cache, "head": arguments.head}
    return bitnet_jax.load(arguments.model, arguments.checkpoint, arguments.precision, base=arguments.base, **storage)


def _sampling(arguments: Namespace) -> dict[str, Any]:
    names = ("max_new_tokens", "temperature", "top_k", "top_p", "seed", "stop")
    return {name: getattr(arguments, name) for name in names}


def _print_as_written(pieces: Iterable[str]) -> None:
    for piece in pieces:
        print(_printable(piece) if sys.stdout.isatty() else piece, end="", flush=True)
    print()


def _printable(text: str) -> str:
    """A barely trained model writes control characters, which would garble the terminal."""
    return "".join(char if char.isprintable() or char in "\n\t\u3000" else "\ufffd" for char in text)


def _print_report(report: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(report))
        return
    width = max(map(len, report))
    for key, value in report.items():
        is_size = isinstance(value, int) and key.endswith(("bytes_per_device", "limit_bytes"))
        print(f"{key.replace('_', ' '):<{width}}  {format_bytes(value) if is_size else _readable(value)}")


def _readable(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key.replace('_', ' ')} {_readable(item)}" for key, item in value.items())
    if value is None or isinstance(value, bool):
        return {None: "unknown", True: "yes", False: "no"}[value]
    if isinstance(value, int):
        return f"{value:,}"
    return f"{value:.5g}" if isinstance(value, float) else str(value)
