import dataclasses
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bitnet_jax import InputError
from bitnet_jax.backends import flash
from bitnet_jax.backends.choosing import Compute, Setting, choose_compute
from bitnet_jax.backends.overrides import Overrides
from bitnet_jax.backends.placement import Placement, make_mesh
from bitnet_jax.backends.routes import empty_caches
from bitnet_jax.config import ModelConfig
from bitnet_jax.core.model import Attention, locate
from tests import reference
from tests.reference import relative_error
from tests.support import kernel_variants

CASES = {
    "causal": ModelConfig(width=40, heads=4, kv_heads=2, context=301),
    "window": ModelConfig(width=128, heads=2, context=640, window=70),
    "documents": ModelConfig(width=48, heads=3, kv_heads=1, context=384, window=200, document_mask=True),
}
NATIVE = kernel_variants(lambda variant: Compute(attention="native", kernels=variant))


def operands(config, dtype="float32"):
    rng, heads = np.random.default_rng(0), (config.heads, config.kv_head_count, config.kv_head_count, config.heads)
    *qkv, d_out = (rng.normal(size=(2, config.context, n, config.head_size)).astype(jnp.dtype(dtype)) for n in heads)
    return qkv, d_out, rng.integers(40, size=(2, config.context))


def attend(config, compute, placement, positions, *qkv, cache=None):
    """Through the back end's override of `Attention.attend`."""
    with nn.intercept_methods(Overrides(config, compute, placement, {}, positions)):
        return Attention(config).apply({}, *qkv, positions, cache, method="attend")


@partial(jax.jit, static_argnums=(0, 1, 2))
def both_ways(config, compute, placement, qkv, d_out, tokens):
    positions = locate(config, jax.lax.cummax(jnp.where(tokens == 0, jnp.arange(config.context), 0), axis=1))
    out, pull_back = jax.vjp(lambda qkv: attend(config, compute, placement, positions, *qkv)[0], qkv)
    return [out, *pull_back(d_out)[0]]


ONE_DEVICE = Placement()


def error_against_dense(config, compute, dtype="float32", placement=ONE_DEVICE):
    found = both_ways(config, compute, placement, *operands(config, dtype))
    return max(map(relative_error, found, both_ways(config, Compute(), ONE_DEVICE, *operands(config, dtype))))


def test_dense_attention_matches_numpy_on_each_document():
    config = CASES["documents"]
    qkv, d_out, tokens = operands(config)
    out = both_ways(config, Compute(), ONE_DEVICE, qkv, d_out, tokens)[0][1]
    documents = np.split(np.arange(config.context), np.flatnonzero(tokens[1] == 0))
    assert len(documents) > 3
    for span in filter(len, documents):
        q, k, v = (np.float64(x[1, span]) for x in qkv)
        expected = reference.attention(reference.rope(q, 1e4), reference.rope(k, 1e4), v, config.window)
        assert relative_error(out[span], expected) < 1e-5


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("compute", [Compute(attention="blockwise"), *NATIVE], ids=lambda c: c.kernels or c.attention)
@pytest.mark.parametrize(("dtype", "bound"), [("float32", 1e-5), ("bfloat16", 1e-2)])
@pytest.mark.slow
def test_a_back_end_matches_dense_attention(case, compute, dtype, bound):
    assert error_against_dense(CASES[case], compute, dtype) < bound


@pytest.mark.gpu
@pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU")
@pytest.mark.parametrize("changes", [{}, {"window": 70}, {"window": 200, "document_mask": True}], ids=str)
def test_cudnn_matches_dense_attention(changes):
    config = ModelConfig(width=256, heads=4, kv_heads=2, context=384, **changes)
    assert error_against_dense(config, Compute(attention="cudnn"), "bfloat16") < 1e-2


@pytest.mark.parametrize("changes", [{}, {"window": 70}, {"window": 200, "document_mask": True}], ids=str)
@pytest.mark.slow
def test_splash_matches_dense_attention(monkeypatch, changes):
    monkeypatch.setattr(flash, "splash_attention", partial(flash.splash_attention, interpret=True))
    config = ModelConfig(width=256, heads=2, kv_heads=1, context=384, **changes)
    assert error_against_dense(config, Compute(attention="splash")) < 1e-5


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_cudnn_is_asked_for_the_right_mask(monkeypatch, case):
    monkeypatch.setattr(flash, "cudnn_attention", partial(flash.cudnn_attention, implementation="xla"))
    assert error_against_dense(CASES[case], Compute(attention="cudnn")) < 1e-5


@pytest.mark.core
@pytest.mark.parametrize("back_end", ["blockwise", "splash"])
@pytest.mark.slow
def test_flash_attention_runs_under_sharding(tiny, monkeypatch, back_end):
    monkeypatch.setattr(flash, "splash_attention", partial(flash.splash_attention, interpret=True))
    config = ModelConfig(width=768, heads=6, kv_heads=3, context=128, document_mask=True)
    placement = Placement(make_mesh(tiny("mesh.fsdp=2", "mesh.tensor=2"), jax.devices()), config)
    assert error_against_dense(config, Compute(attention=back_end), placement=placement) < 1e-5


@pytest.mark.parametrize("compute", [Compute(), *NATIVE], ids=lambda compute: compute.kernels or "xla")
@pytest.mark.parametrize(("dtype", "bound"), [("float32", 1e-5), ("bfloat16", 6e-3), ("int8", 1.5e-2)])
@pytest.mark.parametrize(("window", "slots"), [(None, 301), (20, 89)])
def test_cached_attention_matches_dense_attention(compute, dtype, bound, window, slots):
    config = dataclasses.replace(CASES["causal"], window=window)
    qkv, d_out, tokens = operands(config)
    expected = both_ways(config, Compute(), ONE_DEVICE, qkv, d_out, tokens)[0]
    found, start_B, cache = np.zeros_like(expected), np.zeros(2, int), empty_caches(config, 2, slots, dtype)[0]
    rng = np.random.default_rng(0)
    while start_B.min() < config.context:
        length = rng.choice([2, 70])
        count_B, index_BT = (
            np.minimum(rng.integers(length + 1, size=2), 301 - start_B),
            start_B[:, None] + range(length),
        )
        chunk = [np.take_along_axis(x, np.minimum(index_BT, 300)[..., None, None], 1) for x in qkv]
        out, cache = through_cache(config, compute, chunk, index_BT, count_B, cache)
        for row, (start, count) in enumerate(zip(start_B, count_B, strict=True)):
            found[row, start : start + count] = np.asarray(out)[row, :count]
        start_B += count_B
    assert relative_error(found, expected) < bound


@partial(jax.jit, static_argnums=(0, 1))
def through_cache(config, compute, qkv, index_BT, count_B, cache):
    positions = locate(config, 0 * index_BT, index_BT).replace(count_B=count_B)
    return attend(config, compute, ONE_DEVICE, positions, *qkv, cache=cache)


@pytest.mark.parametrize(("back_end", "needs"), [("cudnn", "NVIDIA"), ("splash", "TPU"), ("native", "one CPU device")])
def test_a_forced_back_end_that_cannot_run_is_refused(back_end, needs):
    with pytest.raises(InputError, match=needs):
        choose_compute(ModelConfig(attention=back_end), "auto", Setting(jax.devices()))


def test_a_long_context_never_gets_dense_attention():
    assert choose_compute(ModelConfig(context=2048), "auto", Setting(jax.devices())).attention == "blockwise"
