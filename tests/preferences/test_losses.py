"""Against the papers' formulas in NumPy, on each sequence alone. Gradients are checked by finite differences."""

import dataclasses
from functools import partial

import jax
import numpy as np
import pytest

from bitnet_jax.data.flags import OPENS_SEQUENCE, PROMPT_FLAG
from bitnet_jax.training.examples.pairs import key_of, pair_batch
from bitnet_jax.training.examples.prompts import advantages_of, answer_batch
from bitnet_jax.training.plan import TrainingPlan
from tests import reference
from tests.steps import loss_and_gradients

pytestmark = [pytest.mark.core, pytest.mark.gpu]

BETA, KL, CONTEXT = 0.7, 0.3, 31
PATHS = [
    pytest.param("model.matmul=auto"),
    pytest.param("model.matmul=fused model.attention=blockwise mesh.data=2", marks=pytest.mark.slow),
]


def token_logprobs(params, model, prompt, answer):
    ids = [*prompt, *answer]
    logits = reference.logits(params, model, ids[:-1], linear=np.matmul)
    return reference.log_softmax(logits)[np.arange(len(ids) - 1), ids[1:]][len(prompt) - 1 :]


def draw(rng, longest=4):
    return rng.integers(20, size=rng.integers(1, longest + 1)).tolist()


def check(config, make_batch, expected_loss):
    """Both functions are given the first weights, which serve as the reference."""
    plan = dataclasses.replace(TrainingPlan.planned(config, jax.devices()), vocab_size=20)
    rng = np.random.default_rng(1)
    first = jax.tree.map(np.float64, jax.device_get(plan.new_state().params))
    noise, direction = (jax.tree.map(lambda leaf: rng.normal(0, 0.05, leaf.shape), first) for _ in range(2))

    def moved(by):
        return jax.tree.map(lambda leaf, offset, way: leaf + offset + by * way, first, noise, direction)

    differentiate = jax.jit(partial(loss_and_gradients, plan.step))
    loss, grads = differentiate(jax.tree.map(np.float32, moved(0)), plan.put(make_batch(first)))
    slope = (expected_loss(moved(1e-5), moved(0), first) - expected_loss(moved(-1e-5), moved(0), first)) / 2e-5
    assert loss == pytest.approx(expected_loss(moved(0), moved(0), first), rel=1e-4)
    assert sum(jax.tree.leaves(jax.tree.map(np.vdot, grads, direction))) == pytest.approx(slope, rel=1e-3)


def tuned(tiny, path, *settings):
    usual = f"model.init_from=any model.weights=float model.context={CONTEXT} train.accumulate=2 {path}"
    return tiny(*usual.split(), *settings)


@pytest.mark.parametrize("path", PATHS)
def test_dpo(tiny, path):
    config, rng = tuned(tiny, path, "train.objective=dpo", f"dpo.beta={BETA}"), np.random.default_rng(0)
    pairs_by_row = [[(draw(rng), draw(rng), draw(rng)) for _ in range(count)] for count in (2, 1, 2, 1)]
    pairs_by_row[0] = [([1, 2, 3, 4], [5, 6, 7, 8], [9, 8, 7, row]) for row in range(2)]  # with no padding

    def make_batch(first):
        rows, table = np.full((4, CONTEXT + 1), PROMPT_FLAG, np.int32), {}
        for row, pairs in zip(rows, pairs_by_row, strict=True):
            tokens = []
            for prompt, answer in ((prompt, answer) for prompt, *answers in pairs for answer in answers):
                own = np.array([*(token | PROMPT_FLAG for token in prompt), *answer])
                key = key_of(np.array(prompt + answer), own < PROMPT_FLAG)
                table[key] = -token_logprobs(first, config.model, prompt, answer).sum()
                tokens += [own[0] | OPENS_SEQUENCE, *own[1:]]
            row[: len(tokens) + 1] = [*tokens, OPENS_SEQUENCE | PROMPT_FLAG][: len(row)]
        return pair_batch(rows, table)

    def expected_loss(params, _, first):
        def reward(*sequence):
            ours, theirs = (token_logprobs(each, config.model, *sequence).sum() for each in (params, first))
            return BETA * (ours - theirs)

        pairs = [pair for own in pairs_by_row for pair in own]
        return np.mean([np.log1p(np.exp(reward(p, rejected) - reward(p, chosen))) for p, chosen, rejected in pairs])

    check(config, make_batch, expected_loss)


@pytest.mark.parametrize("path", PATHS)
def test_grpo(tiny, path):
    settings = "train.objective=grpo", "grpo.reward=exact_answer", f"grpo.kl={KL}", "grpo.samples=4"
    config, rng = tuned(tiny, path, *settings, "train.batch_size=8"), np.random.default_rng(0)
    prompts = [prompt for prompt in (draw(rng), draw(rng)) for _ in range(4)]
    answers, rewards = [draw(rng, 9) for _ in prompts], rng.normal(size=(2, 4))

    def make_batch(first):
        batch = answer_batch(prompts, answers, advantages_of(rewards).ravel(), CONTEXT)
        logprobs = [token_logprobs(first, config.model, *each) for each in zip(prompts, answers, strict=True)]
        batch.reference_nll[batch.loss_weights > 0] = -np.concatenate(logprobs)
        return batch

    def expected_loss(*weights):
        losses = []
        for number, sequence in enumerate(zip(prompts, answers, strict=True)):
            group = rewards[number // 4]
            advantage = (group[number % 4] - group.mean()) / (np.sqrt(group.var() * 4 / 3) + 1e-4)
            now, sampled, first = (token_logprobs(each, config.model, *sequence) for each in weights)
            ratio = np.exp(now - sampled)
            gain = np.minimum(ratio * advantage, ratio.clip(0.8, 1.2) * advantage)
            losses += [*(KL * ratio * (np.exp(first - now) - (first - now) - 1) - gain)]
        return np.mean(losses)

    check(config, make_batch, expected_loss)
