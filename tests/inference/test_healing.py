"""Prompts that end inside a token, and a model's own sampling defaults."""

import collections
import dataclasses
import io
import json

import numpy as np
import pytest

import bitnet_jax
from bitnet_jax import InputError
from bitnet_jax.cli import run as run_command
from bitnet_jax.config import DataConfig
from bitnet_jax.formats.exporting.export import export
from bitnet_jax.formats.opening import open_model
from bitnet_jax.inference import Chat
from tests import reference
from tests.formats.models import random_model
from tests.support import tiny_overrides

SAMPLING = {"temperature": 0.6, "top_p": 0.9, "top_k": 3, "repetition_penalty": 1.1}


@pytest.fixture(scope="module")
def model(text_file, tmp_path_factory):
    """Each word of its text is one token."""
    settings = "tokenizer.kind=bpe tokenizer.vocab_size=400 train.steps=400 optimizer.lr=0.01 eval.every=0"
    overrides = [*tiny_overrides(text_file, tmp_path_factory.mktemp("words") / "run"), *settings.split()]
    run = bitnet_jax.train(bitnet_jax.load_config("quickstart", [*overrides, "checkpoint.every_steps=0"])).run_dir
    return bitnet_jax.load(run, precision="float32")


def test_a_prompt_that_ends_inside_a_word_or_in_a_space_goes_on_as_the_text_does(model):
    prompts = {
        "the cat lik": "es ",
        "a dog sees 7 sto": "nes.",
        "that bird finds fi": "sh.",
        "a dog ": ("sees", "likes", "finds"),
    }
    for (prompt, wanted), text in zip(prompts.items(), model.generate_batch([*prompts], 3, 0), strict=True):
        assert text.startswith(wanted) and text == "".join(model.stream(prompt, 3, 0))
        assert not model.tokenizer.decode(model.generate_ids(model.tokenizer.encode(prompt), 3, 0)).startswith(wanted)


def test_a_prompt_that_ends_with_a_whole_token_goes_on_as_its_ids_do(model):
    text = "a dog sees fish.\na"
    assert model._healer.endings(model.tokenizer.encode(text))
    [of_text], [of_ids] = (model.complete([each], 8, seed=1) for each in (text, model.tokenizer.encode(text)))
    assert of_text == of_ids


def test_an_ending_is_drawn_by_its_probability(model):
    ids, spellings = model.tokenizer.encode("a dog "), model.tokenizer.token_bytes
    logprobs = reference.log_softmax(model.logits(ids[:-1]))[-1]
    odds = {token: np.exp(logprobs[token]) for token, spelling in enumerate(spellings) if spelling.startswith(b" ")}
    completions = [*model.complete(["a dog "] * 1000, 1, seed=0, logprobs=True)]
    counts = collections.Counter(each.ids[0] for each in completions)
    for [token] in map(model.tokenizer.encode, (" sees", " likes", " finds")):
        assert counts[token] / 1000 == pytest.approx(odds[token] / sum(odds.values()), abs=0.05)
        healed = next(each for each in completions if each.ids == [token])
        assert (healed.text.encode(), *healed.logprobs) == (
            spellings[token][1:],
            pytest.approx(logprobs[token], abs=1e-2),
        )


def test_a_prompt_that_ends_as_in_training_is_left_alone(model):
    tuned = dataclasses.replace(model, reading=DataConfig(prompt_key="{text} lik"))
    assert not tuned.generate("the cat lik", 3, 0).startswith("es ")
    assert tuned.generate("that bird finds fi", 3, 0).startswith("sh.")


def test_chat_says_when_it_cuts_a_reply_off(finished_run, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO("the\n"))
    assert run_command(["chat", str(finished_run.run_dir), "--max-new-tokens", "2", "--temperature", "0"]) == 0
    assert "cut off at 2 tokens" in capsys.readouterr().err


def test_a_models_sampling_defaults_apply_unless_an_option_is_given(model):
    own = dataclasses.replace(model, conventions=dataclasses.replace(model.conventions, sampling=SAMPLING))

    def written(model, **options):
        """The model is so sure of itself that one seed may give the same text under any options."""
        texts = [model.generate("a dog", 12, seed=seed, **options) for seed in range(8)]
        return texts, "".join(Chat(model).reply("a", 6, seed=0, **options))

    assert written(own) == written(model, **SAMPLING) != written(model)
    assert written(own, temperature=5, top_k=50) == written(model, **SAMPLING | {"temperature": 5, "top_k": 50})


def test_sampling_defaults_are_read_and_exported(tmp_path):
    folder = export(random_model(), "hf", tmp_path / "published")
    (folder / "bitnet_export.json").unlink()
    (folder / "generation_config.json").write_text(json.dumps({"do_sample": True, **SAMPLING}))
    for format in ("hf", "gguf"):
        assert open_model(export(folder, format, tmp_path / format)).conventions.sampling == SAMPLING
    assert json.loads((tmp_path / "hf/generation_config.json").read_text()).items() >= SAMPLING.items()
    modelfile = (export(folder, "ollama", tmp_path / "ollama") / "Modelfile").read_text()
    assert all(f"PARAMETER {line}\n" in modelfile for line in ("temperature 0.6", "top_k 3", "repeat_penalty 1.1"))
    (folder / "generation_config.json").write_text('{"top_p": 7}')
    with pytest.raises(InputError, match=r"generation_config\.json has an invalid default for top_p"):
        open_model(folder)
