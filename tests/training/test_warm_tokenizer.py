"""The tokenizer's settings beside model.init_from."""

import json

import pytest

import bitnet_jax
from bitnet_jax import InputError
from bitnet_jax.config import TokenizerConfig, dump_config, parse_config
from bitnet_jax.data.tokenizer_loading import fixed_tokenizer
from bitnet_jax.formats.exporting.export import export
from bitnet_jax.training.startup.warm_start import resolve
from tests.formats.models import random_model

pytest.importorskip("tokenizers")


def start_from(source, *overrides):
    return resolve(bitnet_jax.load_config("quickstart", [f"model.init_from={source}", *overrides]))


@pytest.fixture(scope="module")
def tokenizer_file(tmp_path_factory):
    """A byte tokenizer as it is exported, with a second special token."""
    path = export(random_model(), "hf", tmp_path_factory.mktemp("bytes") / "m") / "tokenizer.json"
    layout = json.loads(path.read_text(encoding="utf-8"))
    layout["added_tokens"].append(layout["added_tokens"][0] | {"id": 257, "content": "<|im_end|>"})
    path.write_text(json.dumps(layout))
    return path


@pytest.fixture(scope="module", params=["hf", "gguf"])
def source(request, tokenizer_file, tmp_path_factory):
    tokenizer = fixed_tokenizer(TokenizerConfig("pretrained", path=str(tokenizer_file)))
    return export(random_model(tokenizer), request.param, tmp_path_factory.mktemp("source") / f"m.{request.param}")


@pytest.mark.parametrize("more", [[], ["tokenizer.kind=pretrained"]])
def test_the_end_of_text_can_be_chosen(source, more):
    assert start_from(source, *more).tokenizer.eos_id == 256
    start = start_from(source, "tokenizer.eos_token=<|im_end|>", *more)
    assert (start.tokenizer.eos_id, start.config.tokenizer.eos_token) == (257, "<|im_end|>")
    again = resolve(parse_config(dump_config(start.config), "a run's config"))
    assert (again.config, again.tokenizer.fingerprint) == (start.config, start.tokenizer.fingerprint)


def test_a_path_needs_no_kind(source, tokenizer_file):
    start = start_from(source, f"tokenizer.path={tokenizer_file}", "tokenizer.eos_token=<|im_end|>")
    assert (start.config.tokenizer.kind, start.tokenizer.eos_id) == ("pretrained", 257)


def test_an_end_of_text_that_the_source_lacks_is_refused(source, tmp_path):
    with pytest.raises(InputError, match=r"no special token </s>.*<\|im_end\|>"):
        start_from(source, "tokenizer.eos_token=</s>")
    with pytest.raises(InputError, match="the source's byte tokenizer has a fixed end of text"):
        start_from(export(random_model(), "hf", tmp_path / "m"), "tokenizer.eos_token=</s>")
