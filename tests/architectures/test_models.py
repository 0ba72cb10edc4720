"""Hybrids, experts and rotations as models: against NumPy, on each back end, and from a cache."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

from bitnet_jax import InputError
from bitnet_jax.architectures import delta_net, experts, rotation
from bitnet_jax.backends import native
from bitnet_jax.backends.attach import attach
from bitnet_jax.backends.checking import draw
from bitnet_jax.backends.choosing import Compute
from bitnet_jax.backends.packed import Dense, pack, per_matrix
from bitnet_jax.backends.tensors import forward_flops, parameter_count
from bitnet_jax.config import ModelConfig, dump_config, parse_config
from bitnet_jax.core.model import Positions, Transformer
from bitnet_jax.core.quant import Quantized
from bitnet_jax.formats.exporting import reference
from bitnet_jax.inference.cached_rows import CachedRows, _slots
from bitnet_jax.inference.loading import pack_model
from tests.architectures.kinds import EVERYTHING, EXPERTS, HYBRID, errors, float_params, overrides
from tests.formats.models import SMALL, random_model, relative_error
from tests.model.test_transformer import NATIVE
from tests.support import kernel_variants

IDS = np.random.default_rng(0).integers(256, size=150).tolist()


@functools.cache
def stored():
    return random_model(**EVERYTHING, context=256, activation_bits=None, scale_group=16)


@functools.cache
def loaded():
    return pack_model(stored(), jax.devices()[0], "float32")


def expected_logits(ids):
    return reference.logits(*float_params(stored()), np.array(ids))


@pytest.mark.parametrize("decay", [1e-3, 0.3, 30])
def test_the_chunked_delta_rule_is_the_recurrence(decay):
    """The keys are nearly alike, which is the hard case for the triangular system."""
    q, k, v, beta = draw(2, 75, 3, 8), 1 + draw(2, 75, 3, 8, seed=1) / 4, draw(2, 75, 3, 5, seed=2), draw(2, 75, 3)
    k, beta, log_decay = (
        k / np.linalg.norm(k, axis=-1, keepdims=True),
        abs(np.sin(beta)),
        -decay * abs(draw(2, 75, 3, seed=3)),
    )
    is_first, state, expected = np.zeros((2, 75), bool), np.float64(first := draw(2, 3, 8, 5)), np.empty(v.shape)
    is_first[0, [31, 32, 50]] = True
    for at in range(75):
        state = state * (np.exp(log_decay[:, at]) * ~is_first[:, at, None])[..., None, None]
        error = v[:, at] - np.einsum("bhe,bhev->bhv", k[:, at], state)
        state = state + np.einsum("bhe,bhv,bh->bhev", k[:, at], error, beta[:, at])
        expected[:, at] = np.einsum("bhe,bhev->bhv", q[:, at], state)
    found = jax.jit(delta_net.delta_rule)(q, k, v, log_decay, beta, is_first, first)
    assert relative_error(found[0], expected) < 2e-5 and relative_error(found[1], state) < 2e-5


def test_the_delta_rules_backward_pass_keeps_memory_linear_in_the_context():
    def kept(length):
        arrays = [jax.ShapeDtypeStruct((1, length, 2, *size), "f4") for size in ([16], [16], [16], [], [])]
        rule = functools.partial(delta_net.delta_rule, is_first_BT=np.zeros((1, length), bool))
        return sum(leaf.size for leaf in jax.tree.leaves(jax.eval_shape(lambda *x: jax.vjp(rule, *x)[1], *arrays)))

    assert kept(4096) <= 16 * kept(256) < 4096 * 2 * 16 * 5


@pytest.mark.parametrize("block", [2, 32, 512])
def test_the_rotation_is_signs_and_then_sylvesters_matrix(block):
    config, x = ModelConfig(rotation=block), draw(3, 1024)
    expected = (x * rotation.signs(config, 1024)) @ np.kron(np.eye(1024 // block), scipy.linalg.hadamard(block))
    for array in (x, jnp.asarray(x)):
        assert relative_error(found := rotation.rotated(config, array), expected / block**0.5) < 1e-6
        assert relative_error(rotation.unrotated(config, found), x) < 1e-6
    assert rotation.signs(config, 1024)[:8].tolist() == [1, 1, -1, -1, 1, 1, -1, -1]  # Stored models rely on these.


@pytest.mark.parametrize("sizes", [[9, 0, 30, 1], [0, 0, 0, 40], [1, 0, 1, 0]], ids=str)
def test_each_row_meets_only_its_own_expert(sizes):
    x, w = draw(1, sum(sizes), 6), draw(4, 6, 5, seed=1)
    w[np.equal(sizes, 0) & (np.arange(4) < 3)] = np.nan
    found = jax.jit(functools.partial(experts.by_expert, jnp.matmul))(x, w, np.array([sizes]))
    assert relative_error(found[0], np.einsum("ri,rio->ro", x[0], w.repeat(sizes, axis=0))) < 1e-6


@pytest.mark.parametrize("variant", kernel_variants())
@pytest.mark.parametrize("form", ["float", "codes", "grouped codes", "packed", "grouped packed", "dense"])
def test_the_kernels_multiply_each_expert_as_they_would_alone(variant, form):
    sizes = np.array([70, 0, 1, 33, 2, 5], np.int32)
    gate, up, gain, w = draw(111, 128), draw(111, 128, seed=1), 1 + draw(128) / 4, draw(6, 128, 40, seed=2)
    codes = Quantized(np.sign(np.rint(w)).astype(np.int8), abs(draw(6, *((2, 40) if "grouped" in form else (1, 1)))))
    fusion = native.Fusion(variant, 1e-5, "silu", int8_backward=form != "float")
    frozen = (
        per_matrix(pack, codes)
        if "packed" in form
        else Dense(codes.codes.mT, draw(6, 40))
        if form == "dense"
        else codes
    )

    @jax.jit
    def run(gate, up, w, frozen, sizes=None):
        def multiply(gate, up, gain, w):
            if "packed" in form:
                return native.project_packed(fusion, [gate, up], gain, [frozen], sizes)[0]
            return native.project(fusion, [gate, up], gain, [w], [frozen] * (form != "float"), sizes)[0]

        if form == "dense":
            return [native.dense_matmul(variant, gate, frozen, sizes)]
        y, pull_back = jax.vjp(multiply, gate, up, gain, w)
        return y, *pull_back(y)

    found, d_gain = run(gate, up, w, frozen, sizes), 0
    for expert, rows in enumerate(np.split(np.arange(111), sizes.cumsum()[:-1])):
        if len(rows):
            alone = run(gate[rows], up[rows], *jax.tree.map(lambda stack: stack[expert], (w, frozen)))  # noqa: B023
            for ours, theirs in zip(found[:3], alone, strict=False):
                np.testing.assert_array_equal(ours[rows], theirs)
        if form != "dense":
            np.testing.assert_array_equal(found[4][expert], alone[4] * bool(len(rows)))
            d_gain += alone[3] * bool(len(rows))
    assert form == "dense" or np.allclose(found[3], d_gain, rtol=1e-4, atol=1e-2)


@pytest.mark.parametrize("variant", kernel_variants())
def test_the_delta_kernel_takes_wide_heads_and_skips_idle_rows(variant):
    q, k, v, states = draw(3, 9, 1, 24), draw(3, 9, 1, 24, seed=1) / 5, draw(3, 9, 2, 70), draw(4, 2, 24, 70)
    index = np.array([[0], [5], [0]]) + np.arange(9)
    positions = Positions(index, None, None, None, np.array([9, 4, 0]), np.array([3, 0, 0]))
    inputs = q, k, v, -abs(draw(3, 9, 2)), abs(np.sin(draw(3, 9, 2, seed=1))), positions, states
    out, new = jax.jit(functools.partial(native.delta_rule, variant))(*inputs)
    expected = jax.jit(delta_net.LinearAttention(SMALL, parent=None).recur)(*inputs)
    assert max(relative_error(out[0], expected[0][0]), relative_error(out[1, :4], expected[0][1, :4])) < 1e-5
    assert relative_error(new, expected[1]) < 1e-5 and np.array_equal(new[1:3], states[1:3])


@pytest.mark.core
def test_prefill_and_decoding_give_numpys_logits():
    assert relative_error(loaded().logits(IDS), expected_logits(IDS)) < 1e-4
    written = loaded().generate_ids(IDS[:9], 20, temperature=0, stop_at_eos=False)
    assert written == expected_logits(IDS[:9] + written)[8:-1].argmax(-1).tolist()


def test_packed_records_equal_each_alone():
    config, params = float_params(stored())
    model, lengths = Transformer(dataclasses.replace(config, document_mask=True), 257), [2, 30, 1, 47]
    starts = np.repeat(np.cumsum(lengths) - lengths, lengths)[None]
    hidden = jax.jit(lambda: model.apply({"params": params}, np.array([IDS[:80]]), starts, method="features")[0])()
    alone = [expected_logits(record) for record in np.split(IDS[:80], np.cumsum(lengths)[:-1])]
    assert relative_error(hidden[0] @ params["embedding"].T, np.vstack(alone)) < 1e-4


@pytest.mark.parametrize(
    "compute",
    [NATIVE, pytest.param(Compute(matmul="fused", attention="blockwise"), marks=pytest.mark.slow)],
    ids=["native", "fused"],
)
def test_the_back_ends_give_the_pythons_gradients(compute):
    config, params = float_params(stored())
    config = dataclasses.replace(config, weights="ternary", activation_bits=None)

    def gradients(model):
        return jax.jit(
            jax.grad(lambda own: jax.nn.logsumexp(model.apply({"params": own}, np.array([IDS[:40]])), -1).sum())
        )(params)

    found = errors(gradients(attach(config, 257, compute)), gradients(Transformer(config, 257)))
    assert max(found.values()) < 2e-4, found


def test_scores_that_share_prefixes_are_right_and_read_little_twice(monkeypatch):
    contexts = [IDS[:100] + IDS[100 + n : 104 + 2 * n] for n in range(5)]
    pairs = [(context, IDS[n : n + 3 + n]) for context in contexts for n in range(3)]
    read, chunk = [], CachedRows._chunk
    monkeypatch.setattr(CachedRows, "_chunk", lambda *x: read.append((own := chunk(*x)).count_B.sum()) or own)
    for (context, continuation), found in zip(pairs, loaded().score(pairs), strict=True):
        logprobs = scipy.special.log_softmax(expected_logits(context + continuation)[len(context) - 1 : -1], axis=-1)
        assert found.logprob == pytest.approx(logprobs[range(len(continuation)), continuation].sum(), rel=1e-4)
    assert sum(read) < 3 * 100 + 100


def test_a_refilled_batch_and_a_rewound_row_write_what_a_fresh_row_does():
    prompts = [IDS[:40], IDS[:1], IDS[:40] + IDS[60:70], IDS[5:8], IDS[:30], IDS[:1], IDS[:40] + IDS[60:75], IDS[:40]]
    options = {"stop_at_eos": False, "logprobs": True}
    reader = loaded().reader(1, 256)
    reused = [[*loaded().write([each], (), 4, 0, reader=reader, **options)][-1][1] for each in prompts]
    for found in (reused, loaded().complete(prompts, 4, 0, batch_size=2, **options)):
        for prompt, completion in zip(prompts, found, strict=True):
            logprobs = scipy.special.log_softmax(
                expected_logits(prompt + completion.ids)[len(prompt) - 1 : -1], axis=-1
            )
            assert completion.logprobs == pytest.approx(logprobs.max(-1), abs=1e-3)


def test_a_state_has_a_fixed_size():
    short, long = (jax.eval_shape(functools.partial(loaded().decoder.empty_caches, 1, slots)) for slots in (8, 256))
    assert (short[0], short[2]) == (long[0], long[2]) and short[1] != long[1]


def test_a_window_bounds_a_hybrids_kv_cache():
    model = pack_model(random_model(**HYBRID, context=8192, window=8), jax.devices()[0], "float32")
    assert _slots(model.decoder, 8192) < 1024


def test_a_token_costs_only_its_own_experts():
    mixture = dataclasses.replace(SMALL, **EXPERTS)
    dense = dataclasses.replace(mixture, experts=None, ffn=2 * SMALL.ffn)
    routers = SMALL.layers * SMALL.width * 5
    assert forward_flops(mixture, 257)["projections"] == forward_flops(dense, 257)["projections"] + 2 * routers
    assert parameter_count(mixture, 257) == parameter_count(dense, 257) + routers + SMALL.layers * 3 * 3 * 32 * 64


def test_the_settings_survive_a_saved_config(tiny):
    config = tiny(
        *overrides(HYBRID),
        "model.rotation=32",
        f"model.rotation_signs=['32:{'01' * 4}', '64:{'1e' * 8}', '96:{'00' * 12}']",
    )
    assert parse_config(dump_config(config), "a dump") == config
    assert rotation.signs(config.model, 32)[:8].tolist() == [1] * 7 + [-1]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("linear_heads=2", "no effect without linear_attention"),
        ("layer_types=[linear_attention] window=8", "no effect without full_attention"),
        ("shared_ffn=8", "no effect without model.experts"),
        ("experts=2 experts_per_token=3", "exceeds model.experts"),
        ("experts=4 experts_per_token=1", "the router would learn nothing"),
        ("layer_types=[linear_attention] linear_key_heads=3", "must divide model.linear_heads"),
        ("layer_types=[a,b,c]", "3 entries for 2 layers"),
        ("rope_fraction=0.4", "RoPE turns pairs"),
        ("rotation=64", "Use 32 or less"),
        ("rotation=12", "a power of two"),
        ("rotation=4 rotation_signs=[32:ff]", "WIDTH:HEX for each"),
    ],
)
def test_bad_settings_are_refused(tiny, settings, message):
    with pytest.raises(InputError, match=message):
        tiny(*(f"model.{each}" for each in settings.split()))
