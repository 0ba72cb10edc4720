import math

import numpy as np
import pytest

import bitnet_jax
from bitnet_jax import InputError
from bitnet_jax.inference.sampling import Sampler
from tests import reference

pytestmark = pytest.mark.core


@pytest.fixture(scope="module")
def model(finished_run):
    return bitnet_jax.load(finished_run.run_dir, precision="float32")


@pytest.mark.parametrize("prompt_length", [1, 5])
def test_cached_decoding_equals_the_full_forward_pass(model, monkeypatch, prompt_length):
    ids, seen = model.tokenizer.encode("the cat sees fis"), []

    def follow_the_text(self, logits, rng):
        seen.append(logits)
        return [*ids, 0][prompt_length + len(seen) - 1]

    monkeypatch.setattr(Sampler, "choose", follow_the_text)
    model.generate_ids(ids[:prompt_length], 17 - prompt_length, stop_at_eos=False)
    assert reference.relative_error(seen, model.logits(ids)[prompt_length - 1 :]) < 1e-5


def test_generation_goes_on_past_the_context(model):
    new = model.generate_ids([5] * 40, max_new_tokens=50, temperature=0, stop_at_eos=False)
    assert len(new) == 50 and new[0] == model.logits([5] * 16)[-1].argmax()


def test_a_seed_repeats_the_text(model):
    first, again, other = (model.generate("the", 30, seed=seed) for seed in (1, 1, 2))
    assert first == again != other


def test_evaluation_scores_every_token_once(model, tmp_path):
    text = "my café sees the sun, and 7 stones lie in it."
    (tmp_path / "a.txt").write_text(text, encoding="utf-8")
    ids, nats = [model.tokenizer.eos_id, *model.tokenizer.encode(text)], 0
    for start in range(0, len(ids) - 1, 16):
        window = ids[start : start + 17]
        nats -= reference.log_softmax(model.logits(window[:-1]))[np.arange(len(window) - 1), window[1:]].sum()
    score = model.evaluate([tmp_path / "a.txt"])
    assert score.tokens == score.text_bytes == len(text.encode())
    assert score.bits_per_byte == pytest.approx(nats / math.log(2) / len(text.encode()), rel=1e-5)


@pytest.mark.parametrize(
    ("sampler", "expected"),
    [
        (Sampler(), [0.1, 0.4, 0.2, 0.3]),
        (Sampler(temperature=0), [0, 1, 0, 0]),
        (Sampler(temperature=0.5), [1 / 30, 16 / 30, 4 / 30, 9 / 30]),
        (Sampler(top_k=2), [0, 4 / 7, 0, 3 / 7]),
        (Sampler(top_p=0.75), [0, 4 / 9, 2 / 9, 3 / 9]),
    ],
)
def test_sampling_frequencies(sampler, expected):
    rng, logits = np.random.default_rng(0), np.log(np.float32([0.1, 0.4, 0.2, 0.3]))
    shares = np.bincount([sampler.choose(logits, rng) for _ in range(5000)], minlength=4) / 5000
    np.testing.assert_allclose(shares, expected, atol=0.025)
    assert (shares > 0).tolist() == [share > 0 for share in expected]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.logits([0] * 17), "context of 16"),
        (lambda model: model.logits([999]), "outside the vocabulary"),
        (lambda model: model.logits("text"), "token ids"),
        (lambda model: model.generate("a", temperature=-1), "temperature"),
        (lambda model: model.generate("a", top_p=0), "top_p"),
    ],
)
def test_wrong_arguments_are_explained(model, call, message):
    with pytest.raises(InputError, match=message):
        call(model)
