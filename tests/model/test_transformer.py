import dataclasses
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bitnet_jax.backends.attach import attach
from bitnet_jax.backends.choosing import Compute
from bitnet_jax.backends.kernels.library import chosen_variant
from bitnet_jax.backends.tensors import init_params
from bitnet_jax.config import ModelConfig
from bitnet_jax.core.model import BitLinear, Transformer
from tests import reference, steps
from tests.reference import kl_divergence, relative_error

pytestmark = [pytest.mark.core, pytest.mark.gpu]

VOCAB = 50
SHAPE = ModelConfig(width=48, layers=2, heads=4, kv_heads=2, ffn=80, context=32)
NATIVE = Compute(matmul="native", attention="native", kernels=chosen_variant(), unroll=True)
IDS = np.random.default_rng(0).integers(VOCAB, size=32)


def lively_params(config, vocab_size=VOCAB):
    """Large weights and uneven gains, so that every part of the model moves the logits."""
    rng = np.random.default_rng(1)
    shapes = jax.eval_shape(partial(init_params, Transformer(config, vocab_size)), jax.random.key(0))
    return jax.tree.map_with_path(
        lambda path, leaf: np.float32(rng.normal(path[-1].key == "gain", 0.2, leaf.shape)), shapes
    )


def logits(config, params, ids, matmul="int8", **options):
    compute = NATIVE if matmul == "native" else Compute(matmul=matmul)
    model = attach(config, VOCAB, compute)
    return jax.jit(model.apply)({"params": params}, ids[None], **options)[0]


@pytest.mark.parametrize("changes", [{}, {"activation": "relu2", "tie_head": False, "kv_heads": None, "window": 5}])
@pytest.mark.parametrize("matmul", ["native", "float"])
def test_the_unquantized_model_matches_numpy(changes, matmul):
    config = dataclasses.replace(SHAPE, weights="float", **changes)
    params = lively_params(config)
    expected = reference.logits(params, config, IDS, np.matmul)
    assert relative_error(logits(config, params, IDS, matmul), expected) < 1e-5


@pytest.mark.parametrize("matmul", ["native", "int8", "fake"])
def test_the_ternary_model_matches_numpy_and_planted_bugs_do_not(matmul):
    params, bound = lively_params(SHAPE), 1e-3
    found = logits(SHAPE, params, IDS, matmul)
    assert kl_divergence(reference.logits(params, SHAPE, IDS), found) < bound

    def interleaved_rope(x, base):
        return reference.rope(np.concatenate([x[..., ::2], x[..., 1::2]], -1), base)

    planted = [
        reference.logits(params, SHAPE, IDS, linear=lambda x, w: 1.1 * reference.bit_linear(x, w)),
        reference.logits(params, SHAPE, IDS, rope=interleaved_rope),
        reference.logits(params, dataclasses.replace(SHAPE, activation="relu2"), IDS),
    ]
    assert min(kl_divergence(wrong, found) for wrong in planted) > 3 * bound


@pytest.mark.parametrize("matmul", ["native", "int8"])
def test_no_token_sees_the_future(matmul):
    params = lively_params(SHAPE)
    before = logits(SHAPE, params, IDS, matmul)
    for position in (1, 17, 31):
        after = logits(SHAPE, params, np.where(np.arange(32) >= position, (IDS + 1) % VOCAB, IDS), matmul)
        np.testing.assert_array_equal(after[:position], before[:position])
        assert relative_error(after[position], before[position]) > 0.01


@pytest.mark.parametrize("matmul", ["native", "float"])
def test_masked_documents_do_not_see_each_other(matmul):
    config = dataclasses.replace(SHAPE, weights="float", document_mask=True)
    params, ids = lively_params(config), np.where(np.arange(32) == 11, 0, IDS % 49 + 1)
    assert relative_error(logits(config, params, ids, matmul)[11:], logits(config, params, ids[11:], matmul)) < 1e-5


def test_dropout_acts_only_with_a_key():
    config, params = dataclasses.replace(SHAPE, dropout=0.5), lively_params(SHAPE)
    plain = logits(SHAPE, params, IDS)
    np.testing.assert_array_equal(logits(config, params, IDS), plain)
    assert relative_error(logits(config, params, IDS, rngs={"dropout": jax.random.key(0)}), plain) > 0.1


def test_bit_linear_serves_in_another_flax_model():
    model = nn.Sequential([BitLinear(8), nn.relu, BitLinear(3)])
    x = np.random.default_rng(0).normal(size=(5, 6)).astype(np.float32)
    variables = model.init(jax.random.key(0), x)
    first, second = (np.asarray(kernel) for kernel in jax.tree.leaves(variables))
    expected = reference.bit_linear(np.maximum(reference.bit_linear(x, first), 0), second)
    assert relative_error(model.apply(variables, x), expected) < 1e-5


@pytest.mark.parametrize("count", [1, 4])
def test_the_chunked_loss_is_the_cross_entropy(count):
    cross_entropy = partial(steps.cross_entropy, max_logits=3 * 8 * VOCAB // count)
    rng = np.random.default_rng(0)
    hidden, head = jnp.float32(rng.normal(size=(3, 8, 16))), jnp.float32(rng.normal(size=(VOCAB, 16)))
    targets, weights = rng.integers(VOCAB, size=(3, 8)), np.float32(rng.integers(4, size=(3, 8)) / 2)
    log_shares, is_target = reference.log_softmax(np.asarray(hidden) @ np.asarray(head).T), np.eye(VOCAB)[targets]
    assert relative_error(cross_entropy(hidden, head, targets, weights)[1], -(log_shares * is_target).sum(-1)) < 1e-6
    d_hidden, d_head = jax.grad(lambda *x: 2 * cross_entropy(*x, targets, weights)[0], (0, 1))(hidden, head)
    d_logits = 2 * weights[..., None] * (np.exp(log_shares) - is_target)
    assert relative_error(d_hidden, d_logits @ np.asarray(head)) < 1e-5
    assert relative_error(d_head, np.einsum("btv,btd->vd", d_logits, hidden)) < 1e-5
