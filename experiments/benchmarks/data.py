"""How `prepare` scales in time and memory, how it compares with Hugging Face `tokenizers`, and the loader's speed.

Each measurement is a fresh process, and they take turns. `prepare` is timed twice: from nothing, which includes
training the vocabulary, and with the vocabulary given, as the peer has it.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import platform
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from bitnet_jax.config import DataConfig, TokenizerConfig
from bitnet_jax.data.corpus import Corpus
from bitnet_jax.data.pipeline import training_rows
from bitnet_jax.data.preparation import prepare
from bitnet_jax.system.host import peak_resident_bytes
from experiments.benchmarks.data_peer import batch_encode, byte_level_json
from experiments.benchmarks.data_text import SEPARATOR, write_text

_LOADER_CONTEXTS = (256, 2048)
_LOADER_BATCH = 64
_LOADER_SECONDS = 1.0


def measure(megabytes: list[int], vocab_size: int, rounds: int, folder: Path) -> dict[str, Any]:
    sizes = [_measure_size(size, vocab_size, rounds, folder) for size in sorted(megabytes)]
    return {
        "machine": f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores",
        "vocab_size": vocab_size,
        "sizes": sizes,
        "memory_largest_over_smallest": round(sizes[-1]["peak_mib"] / sizes[0]["peak_mib"], 2),
        "time_per_byte_largest_over_smallest": round(sizes[0]["given_mb_per_s"] / sizes[-1]["given_mb_per_s"], 2),
    }


def _measure_size(megabytes: int, vocab_size: int, rounds: int, folder: Path) -> dict[str, Any]:
    text = folder / "text.txt"
    _in_process(write_text, text, megabytes * 1_000_000)
    learned, given = TokenizerConfig(vocab_size=vocab_size), TokenizerConfig("pretrained", path=str(folder / "own"))
    runs: dict[str, list[dict[str, Any]]] = {"cold": [], "peer": [], "given": []}
    for _ in range(rounds):
        shutil.rmtree(folder / "cache", ignore_errors=True)
        runs["cold"].append(_in_process(_prepare, folder, learned))
        _in_process(_export_vocabulary, folder, learned)
        runs["peer"].append(_in_process(batch_encode, text, folder / "peer.json"))
        shutil.rmtree(folder / "cache")
        runs["given"].append(_in_process(_prepare, folder, given))
    seconds = {name: statistics.median(run["seconds"] for run in found) for name, found in runs.items()}
    loader = _in_process(_load, folder, given)
    return {
        "megabytes": megabytes,
        "tokens": runs["cold"][0]["tokens"],
        "peer_tokens": runs["peer"][0]["tokens"],
        "peer_version": runs["peer"][0]["version"],
        "peak_mib": round(max(run["peak_mib"] for run in runs["cold"] + runs["given"])),
        **{f"{name}_seconds": round(taken, 2) for name, taken in seconds.items()},
        **{f"{name}_mb_per_s": round(megabytes / taken, 1) for name, taken in seconds.items()},
        **{f"{name}_speed_over_peer": round(seconds["peer"] / seconds[name], 2) for name in ("cold", "given")},
        **{f"loader_tokens_per_s_at_{context}": loader[str(context)] for context in _LOADER_CONTEXTS},
    }


def _in_process(function: Callable[..., Any], *arguments: Any) -> dict[str, Any]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_timed, function, *arguments).result()


def _timed(function: Callable[..., Any], *arguments: Any) -> dict[str, Any]:
    start = time.perf_counter()
    result = function(*arguments) or {}
    return {**result, "seconds": time.perf_counter() - start, "peak_mib": peak_resident_bytes() / 2**20}


def _corpus(folder: Path, tokenizer: TokenizerConfig) -> Corpus:
    settings = DataConfig(train=(str(folder / "text.txt"),), separator=SEPARATOR, cache_dir=str(folder / "cache"))
    return prepare(settings, tokenizer)


def _prepare(folder: Path, tokenizer: TokenizerConfig) -> dict[str, int]:
    corpus = _corpus(folder, tokenizer)
    return {"tokens": corpus.train_tokens + corpus.validation_tokens}


def _export_vocabulary(folder: Path, config: TokenizerConfig) -> None:
    tokenizer = _corpus(folder, config).tokenizer
    (folder / "peer.json").write_text(byte_level_json(tokenizer.token_bytes))
    (folder / "own").mkdir(exist_ok=True)
    for name, content in tokenizer.to_files().items():
        (folder / "own" / name).write_bytes(content)


def _load(folder: Path, tokenizer: TokenizerConfig) -> dict[str, int]:
    corpus, speeds = _corpus(folder, tokenizer), {}
    for context in _LOADER_CONTEXTS:
        batches = map(training_rows(corpus, context, _LOADER_BATCH, seed=0).__getitem__, itertools.count())
        next(batches)
        start, count = time.perf_counter(), 0
        while time.perf_counter() - start < _LOADER_SECONDS:
            next(batches)
            count += 1
        speeds[str(context)] = round(count * _LOADER_BATCH * context / (time.perf_counter() - start))
    return speeds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--vocab-size", type=int, default=TokenizerConfig.vocab_size)
    parser.add_argument("--rounds", type=int, default=3, help="times are the median over the rounds")
    parser.add_argument("--folder", help="a folder on the disk to measure; by default the temporary one")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        report = measure(arguments.megabytes, arguments.vocab_size, arguments.rounds, Path(folder))
    if arguments.json:
        print(json.dumps(report))
        return
    sizes = report.pop("sizes")
    for key in sizes[0]:
        print(f"{key:<38}" + "".join(f"{size[key]:>14}" for size in sizes))
    print("\n".join(f"{key:<38}{value}" for key, value in report.items()))


if __name__ == "__main__":
    main()
