import dataclasses
import functools

import jax
import numpy as np
import pytest

from bitnet_jax.core.model import Transformer
from bitnet_jax.inference.decoder import Decoder
from tests import reference
from tests.inference.test_language_model import random_model
from tests.model.test_transformer import SHAPE

pytestmark = [pytest.mark.core, pytest.mark.gpu]
CONTEXT = 200


def model_and_logprobs(**changes):
    """The second gives the log-probabilities after each of some ids, from one pass with no cache."""
    config = dataclasses.replace(SHAPE, context=CONTEXT, weights="float", **changes)
    model, params = random_model(config)
    apply = jax.jit(Transformer(config, model.vocab_size, eos_id=model.tokenizer.eos_id).apply)

    def logprobs(ids):
        logits = apply({"params": params}, np.pad(ids, (0, CONTEXT - len(ids)))[None])[0]
        return reference.log_softmax(np.float64(logits)[: len(ids)])

    return model, logprobs


@pytest.fixture(scope="module")
def plain():
    return model_and_logprobs()


@pytest.fixture
def tokens_read(monkeypatch):
    counts = []

    def counting(self, variables, chunk, caches, read):
        counts.extend([chunk.count_B.sum()] if isinstance(chunk.count_B, np.ndarray) else [])
        return read(self, variables, chunk, caches)

    for name in ("read", "prefill"):
        monkeypatch.setattr(Decoder, name, functools.partialmethod(counting, read=getattr(Decoder, name)))
    return counts


@pytest.mark.parametrize(
    ("kernels", "changes"), [("auto", {}), ("off", {"window": 9, "document_mask": True})], ids=["plain", "rare"]
)
def test_scores_equal_each_pair_alone(monkeypatch, kernels, changes):
    monkeypatch.setenv("BITNET_JAX_KERNELS", kernels)
    model, logprobs = model_and_logprobs(**changes)
    rng = np.random.default_rng(0)

    def draw(most):
        return rng.choice([*range(20), model.tokenizer.eos_id], rng.integers(1, most)).tolist()

    shared = draw(2) * 90
    contexts = [draw(150) for _ in range(10)] + [shared + draw(60) for _ in range(10)]
    pairs = [(context, draw(most)) for context in contexts for most in (2, 9, 50)]
    pairs += [(context, [int(logprobs(context)[-1].argmax())]) for context in contexts]
    pairs = [pairs[index] for index in rng.permutation(len(pairs))]
    for (context, continuation), found in zip(pairs, model.score(pairs), strict=True):
        expected = logprobs(context + continuation[:-1])[len(context) - 1 :]
        assert found.logprob == pytest.approx(expected[np.arange(len(continuation)), continuation].sum(), rel=1e-4)
        assert found.is_greedy == (expected.argmax(-1).tolist() == continuation)


def test_a_shared_context_or_beginning_is_read_once(plain, tokens_read):
    examples = "x" * 128
    plain[0].score([(examples + letter * 10, answer) for letter in "abcdefghijklmnop" for answer in ("1", "22", "333")])
    assert sum(tokens_read) == 128 + 16 * (10 + 1 + 2)


def test_pairs_of_any_lengths(plain, caplog):
    model, logprobs = plain
    eos, long = model.tokenizer.eos_id, np.random.default_rng(0).integers(99, size=350).tolist()
    empty, opening, cut, rolled = model.score([("a", ""), ("", "a"), (long, [5, 6]), ([7], long)])
    assert empty == (0, True) and model.score([]) == [] and "2 pair(s) outgrow" in caplog.text
    assert opening.logprob == pytest.approx(logprobs([eos])[0, model.tokenizer.encode("a")[0]], rel=1e-4)
    assert cut.logprob == pytest.approx(logprobs([*long[-199:], 5])[[-2, -1], [5, 6]].sum(), rel=1e-4)
    ids, expected = [7, *long], 0
    for start, end in ((1, 101), (101, 201), (201, 301), (301, 351)):
        expected += logprobs(ids[: end - 1][-CONTEXT:])[np.arange(start - end, 0), ids[start:end]].sum()
    assert rolled.logprob == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_a_batch_stays_full_and_changes_no_text(plain, monkeypatch):
    model, logprobs = plain
    prompts = [letter * length for letter, length in zip("abcdefghijkl", [1, 90, 7, 30] * 3, strict=True)]
    options = {"seed": 1, "temperature": 3.0, "stop": [*"aeiou0123456789"], "logprobs": True}
    alone = list(model.complete(prompts, 20, batch_size=1, **options))
    rows, write = [], Decoder.write

    def counting(self, variables, last, *rest, **flags):
        rows.append(last.count_B.sum())
        return write(self, variables, last, *rest, **flags)

    monkeypatch.setattr(Decoder, "write", counting)
    together = list(model.complete(prompts, 20, batch_size=4, **options))
    assert [each.ids for each in together] == [each.ids for each in alone]
    assert rows[0] == 4 and rows == sorted(rows, reverse=True)
    assert {"stop", "length"} <= {each.finish_reason for each in together}
    for prompt, (ids, found) in zip(prompts, ((each.ids, each.logprobs) for each in together), strict=True):
        expected = logprobs(model.tokenizer.encode(prompt) + ids[:-1])[np.arange(-len(ids), 0), ids]
        np.testing.assert_allclose(found, expected, atol=1e-4)


def test_a_cpus_bursts_take_the_same_steps_in_fewer_calls(plain, monkeypatch):
    """None is wasted after an end token, the last token or the context's end."""
    ends = dataclasses.replace(plain[0].conventions, stop_ids=(40, 41, 42, 43))
    decoder, write = dataclasses.replace(plain[0].decoder, on_cpu=True), Decoder.write
    model = dataclasses.replace(plain[0], conventions=ends, decoder=decoder)
    prompts = [letter * length for letter, length in zip("abcdefgh", [1, CONTEXT - 5, 7, 30] * 2, strict=True)]

    def completions_and_steps():
        steps = []

        def counting(*arguments, **flags):
            written, caches = write(*arguments, **flags)
            steps.append(int((written.tokens[:, 0] >= 0).sum()))
            return written, caches

        monkeypatch.setattr(Decoder, "write", counting)
        return list(model.complete(prompts, 40, seed=2, temperature=3.0, logprobs=True, batch_size=4)), steps

    found, bursts = completions_and_steps()
    monkeypatch.setattr("bitnet_jax.inference.cached_rows.CPU_BURST_BYTES", 0)
    expected, singles = completions_and_steps()
    assert found == expected and {each.finish_reason for each in found} == {"end", "length"}
    assert set(singles) == {1} and sum(bursts) == len(singles) > 3 * len(bursts) and bursts[0] == 1


@pytest.mark.parametrize("on_cpu", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_the_repetition_penalty_follows_its_definition(plain, on_cpu):
    model = dataclasses.replace(plain[0], decoder=dataclasses.replace(plain[0].decoder, on_cpu=on_cpu))
    ids = [5, 6, 7]
    for _ in range(20):
        logits = plain[0].logits(ids)[-1]
        logits[ids] = np.where(logits[ids] > 0, logits[ids] / 1.7, logits[ids] * 1.7)
        ids.append(int(logits.argmax()))
    options = {"temperature": 0, "stop_at_eos": False}
    assert model.generate_ids(ids[:3], 20, repetition_penalty=1.7, **options) == ids[3:]
    assert plain[0].generate_ids(ids[:3], 20, **options) != ids[3:]
