"""Each kind of stored file is damaged in turn. What reads it gives the unbroken result, or says what is wrong."""

import dataclasses
import logging
import random
import re
import shutil
from contextlib import suppress

import jax
import numpy as np
import pytest

import bitnet_jax
from bitnet_jax import BitnetError, InputError
from bitnet_jax.backends.tensors import block_tensors
from bitnet_jax.config.data import READING_KEYS
from bitnet_jax.data.preparation import prepare
from bitnet_jax.formats.opening import open_model
from tests.support import read_summary, sample_text, some_for_release, tiny_overrides, train_until, untimed_rows

SEED = 0


def before_the_padding(content):
    """A small token cache is nearly all padding, where damage changes nothing."""
    return range(len(content.rstrip(b"\xff") or content))


def nudge(content, rng):
    """The hardest to notice: text gets another digit and still parses, and other files one other bit."""
    digits = [found.start() for found in re.finditer(rb"[0-9]", content)] if b"\0" not in content else []
    place = rng.choice(digits or before_the_padding(content))
    return content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :]


def zero(content, rng):
    start = rng.choice(before_the_padding(content))
    return content[:start] + bytes(len(content[start : start + 4096])) + content[start + 4096 :]


def cut(content, rng):
    return content[: rng.randrange(len(content))]


def delete(content, rng):
    return None


@pytest.fixture(scope="module")
def stores(text_file, tmp_path_factory):
    """A folder with every kind of file, and a function that makes the configs of its runs."""
    root = tmp_path_factory.mktemp("stores") / "root"

    def config(name, *overrides):
        own = "tokenizer.kind=bpe", "tokenizer.vocab_size=290", f"data.cache_dir={root / 'cache'}"
        return bitnet_jax.load_config("quickstart", [*tiny_overrides(text_file, root / name), *own, *overrides])

    bitnet_jax.train(config("finished", "run.export=[hf,hf-latent,gguf]"))
    train_until(8, config("stopped"))
    streamed = f"model.init_from={root / 'finished'}", "lora.rank=2", "streaming.tier=disk"
    adapting = config("adapters", *streamed, f"streaming.folders={root / 'layers'}", "run.export=peft")
    bitnet_jax.train(adapting)
    return root, config, adapting


def model_in(path):
    stored = open_model(path)
    layers, config = range(stored.config.layers), stored.config
    arrays = [stored.table("embedding", slice(0, stored.vocab_size)), stored.gain(None, "final_norm")]
    arrays += [stored.projection(layer, each.name) for layer in layers for each in block_tensors(config, "projection")]
    arrays += [stored.gain(layer, each.name) for layer in layers for each in block_tensors(config, "float")]
    arrays += [stored.adapters.params] if stored.adapters else []
    return {
        "arrays": [np.asarray(array).tobytes() for array in jax.tree.leaves(arrays)],
        "settings": (config, stored.conventions, stored.adapters and stored.adapters.lora),
        "reading": [getattr(stored.reading, key) for key in READING_KEYS],
        "tokenizer": (stored.tokenizer.token_bytes, stored.tokenizer.encode(sample_text(seed=3, lines=5))),
    }


def trained(config):
    result, rows = bitnet_jax.train(config), None
    with suppress(ValueError, FileNotFoundError):
        rows = untimed_rows(result.run_dir)
    return read_summary(result.run_dir), rows, model_in(result.run_dir)


def tokens_of(config):
    corpus = prepare(config.data, config.tokenizer)
    streams = [*corpus.train.values(), *corpus.validation.values()]
    return [(each.read().tobytes(), each.text_bytes) for each in streams], corpus.tokenizer.token_bytes


def one_of_each_kind(folder, rng):
    kinds = {}
    for file in sorted(folder.rglob("*")) if folder.is_dir() else [folder]:
        if file.is_file() and file.stat().st_size and "exports" not in file.relative_to(folder).parts:
            name = re.sub(r"(weights|trainer)/.*", r"\1", file.relative_to(folder).as_posix())
            kinds.setdefault(re.sub(r"[0-9a-f]{16,}|\d+", "", name), []).append(file)
    return [rng.choice(files) for files in kinds.values()]


@pytest.mark.release
@pytest.mark.parametrize(
    "place",
    [
        *some_for_release(("cache", "stopped", "finished", "layers", "adapters/exports/peft"), "cache", "stopped"),
        *("finished/exports/hf", "finished/exports/hf-latent", "finished/exports/model.gguf"),
    ],
)
def test_no_damage_is_silent(stores, place, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("bitnet_jax"), "handlers", [caplog.handler])
    root, config, adapting = stores
    longer = dataclasses.replace(adapting, train=dataclasses.replace(adapting.train, steps=14))
    read = {
        "cache": lambda: tokens_of(config("new")),
        "stopped": lambda: trained(config("stopped")),
        "finished": lambda: trained(config("finished")),
        "layers": lambda: trained(longer),
    }.get(place, lambda: model_in(root / place))
    original, rng = shutil.copytree(root, tmp_path / "original"), random.Random(f"{SEED} {place}")

    def read_and_restore():
        caplog.clear()
        try:
            return read()
        finally:
            shutil.rmtree(root)
            shutil.copytree(original, root)

    def warnings():
        return {record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING}

    files, expected, usual = one_of_each_kind(root / place, rng), read_and_restore(), warnings()
    is_quick, noticed = place not in ("stopped", "finished", "layers"), 0
    for file in files:
        for damage in [nudge] * 4 + [zero, cut, delete] if is_quick else [nudge, rng.choice([zero, cut, delete])]:
            content = damage(file.read_bytes(), rng)
            file.unlink() if content is None else file.write_bytes(content)
            try:
                assert read_and_restore() == expected or warnings() - usual, f"{damage.__name__} {file}"
            except BitnetError:
                noticed += 1
    assert files and (noticed or place == "cache")  # A cache is built again instead.


@pytest.mark.parametrize("name", ["hf/model.safetensors", "hf-latent/model.safetensors", "model.gguf"])
def test_an_export_with_zeroed_weights_is_refused(finished_run, tmp_path, name):
    output = tmp_path / name.partition("/")[0]
    bitnet_jax.export(finished_run.run_dir, output.name.removeprefix("model."), output)
    content = (tmp_path / name).read_bytes()
    (tmp_path / name).write_bytes(content[:-6000] + bytes(4000) + content[-2000:])
    with pytest.raises(InputError, match="checksum"):
        bitnet_jax.load(output)
