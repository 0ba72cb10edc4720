import dataclasses
import functools
import threading
from contextlib import closing

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from bitnet_jax.backends.attach import attach
from bitnet_jax.backends.choosing import Compute
from bitnet_jax.backends.kernels.library import chosen_variant
from bitnet_jax.backends.packed import FrozenTable, times_table
from bitnet_jax.backends.tensors import projection_shapes
from bitnet_jax.config import StreamingConfig
from bitnet_jax.core.model import Transformer, layer_at
from bitnet_jax.core.objectives import Head
from bitnet_jax.data.batch import as_batch
from bitnet_jax.data.flags import PROMPT_FLAG
from bitnet_jax.lora.adapters import as_pairs
from bitnet_jax.lora.base import open_base
from bitnet_jax.lora.streaming.sources import ReadAhead
from bitnet_jax.weights.latent import effective_weights
from tests import reference
from tests.formats.models import norm_sizes, random_model, weights_of
from tests.reference import relative_error
from tests.streaming.adapted import LORA, Passes, one_device, random_adapters
from tests.support import in_pairs

NATIVE = Compute(matmul="native", attention="native", kernels=chosen_variant())
PATHS = {"native": NATIVE, "native, int8 backward": dataclasses.replace(NATIVE, backward="int8"), "XLA": Compute()}
ROWS = list(np.random.default_rng(0).integers(257, size=(3, 2, 17), dtype=np.int32))


def opened(stored, **streaming):
    stamped = dataclasses.replace(stored, stamp="a test")
    return closing(open_base(stamped, StreamingConfig(**streaming), one_device()))


@functools.cache
def passes_for(config, path):
    return Passes(attach(config, 257, PATHS[path]), LORA)


def results(stored, path, **streaming):
    """Twice over, so that reading ahead runs from one pass into the next."""
    passes, adapters = passes_for(stored.config, path), random_adapters(stored.config)
    with opened(stored, **streaming) as base:
        return jax.device_get(
            [(passes.loss_and_gradients(base, adapters, ROWS), passes.logits(base, adapters, ROWS[0])) for _ in "12"]
        )


@pytest.mark.core
@in_pairs(path=["native, int8 backward", "XLA"], buffers=[1, 2, 3, 12], drives=[0, 1, 2, 3])
@pytest.mark.slow
def test_every_tier_gives_the_resident_models_logits_and_gradients(tmp_path, path, buffers, drives):
    tier = "disk" if drives else "host"
    stored, folders = random_model(layers=5, ffn=72), tuple(str(tmp_path / str(drive)) for drive in range(drives))
    expected = results(stored, path)
    assert all(np.abs(layer).max() > 0 for stacked in jax.tree.leaves(expected[0][0][1]) for layer in stacked)
    jax.tree.map(
        np.testing.assert_array_equal, results(stored, path, tier=tier, buffers=buffers, folders=folders), expected
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"scale_group": 16, "quantizer": "two_bit"},
        {"per_channel": True, "quantizer": "four_bit", "float_projections": ("key",)},
    ],
    ids=["grouped", "wide and part float"],
)
@pytest.mark.slow
def test_other_scales_and_grids_stream_and_match_numpy(tmp_path, settings):
    stored = random_model(**settings)
    adapters, resident = random_adapters(stored.config), results(stored, "native")
    streamed = results(stored, "native", tier="disk", folders=(str(tmp_path),))
    jax.tree.map(np.testing.assert_array_equal, streamed, resident)
    projections = iter([(layer, name) for layer in range(2) for name in projection_shapes(stored.config)])

    def linear(x, _):
        layer, name = next(projections)
        (a, b), rounded = as_pairs(adapters)[name], x if stored.config.is_float(layer, name) else reference.eight_bit(x)
        return rounded @ weights_of(stored.projection(layer, name)) + 1.5 * x @ a[layer] @ b[layer]

    expected = reference.logits(merged_params(stored, adapters), stored.config, ROWS[0][0, :3], linear)
    assert relative_error(resident[0][1][0, :3], expected) < 1e-5


def merged_params(stored, adapters):
    config, layers = stored.config, range(stored.config.layers)
    blocks = {name: {"gain": np.stack([stored.gain(i, name) for i in layers])} for name in norm_sizes(config)}
    for name in projection_shapes(config):
        a, b = as_pairs(adapters)[name]
        frozen = np.stack([effective_weights(stored.projection(i, name)) for i in layers])
        blocks[name] = {"kernel": frozen + LORA.alpha / LORA.rank * a @ b}
    found = {name: stored.table(name, slice(None)) for name in ("embedding", "head")[: 2 - config.tie_head]}
    return found | {"blocks": blocks, "final_norm": {"gain": stored.gain(None, "final_norm")}}


@pytest.mark.parametrize("path", ["native", "XLA"])
@pytest.mark.parametrize("settings", [{}, {"layers": 1, "tie_head": False, "sub_norms": False, "window": 5}], ids=str)
@pytest.mark.slow
def test_with_unquantized_activations_it_is_the_merged_float_model(path, settings):
    stored = random_model(activation_bits=None, **settings)
    adapters, tokens = random_adapters(stored.config), np.concatenate(ROWS)
    scored = np.random.default_rng(0).random(tokens.shape) < 0.6
    whole = Transformer(dataclasses.replace(stored.config, weights="float", activation_bits=8), 257)

    def loss_of(adapters):
        logits = whole.apply({"params": merged_params(stored, adapters)}, tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean(where=scored[:, 1:])

    with opened(stored) as base:
        rows = np.split(np.where(scored, tokens, tokens | PROMPT_FLAG), 3)
        found = passes_for(stored.config, path).loss_and_gradients(base, adapters, rows)
    errors = jax.tree.map(relative_error, found, jax.jit(jax.value_and_grad(loss_of))(adapters))
    assert max(jax.tree.leaves(errors)) < 2e-5


@pytest.mark.parametrize("path", ["native, int8 backward", "XLA"])
@pytest.mark.slow
def test_the_logits_are_those_of_the_numpy_reference(path):
    stored = random_model(layers=5, ffn=72)
    adapters = random_adapters(stored.config)
    projections = iter([(layer, name) for layer in range(5) for name in projection_shapes(stored.config)])

    def linear(x, _):
        layer, name = next(projections)
        a, b = as_pairs(adapters)[name]
        return reference.bit_linear(x, stored.projection(layer, name).latent) + 1.5 * x @ a[layer] @ b[layer]

    # Few tokens, so that no activation rounds the other way.
    expected = reference.logits(merged_params(stored, adapters), stored.config, ROWS[0][0, :3], linear)
    assert relative_error(results(stored, path)[0][1][0, :3], expected) < 1e-5


@pytest.mark.core
@pytest.mark.parametrize("path", ["native, int8 backward", "XLA"])
def test_keeping_the_activations_changes_no_bit_and_copies_no_weights(path):
    stored = random_model(layers=5, ffn=72)
    passes, adapters = passes_for(stored.config, path), random_adapters(stored.config)
    batch = as_batch(ROWS[0], None)
    with opened(stored) as base:
        both = [passes.loss_and_gradients(base, adapters, ROWS, recompute=choice) for choice in (True, False)]
        x = passes.embed(base.tables, batch, None)
        *_, kept = passes.forward(base.read_layer(0), adapters, layer_at(stored.config, 0), batch, None, x)
    jax.tree.map(np.testing.assert_array_equal, *both)
    assert not any(leaf.dtype == np.uint32 for leaf in jax.tree.leaves(kept))


def test_bytes_read_do_not_grow_with_accumulation(tmp_path):
    stored = random_model(layers=5, ffn=72)
    passes, adapters = passes_for(stored.config, "XLA"), random_adapters(stored.config)
    for rows in (ROWS[:1], ROWS):
        with opened(stored, tier="disk", folders=(str(tmp_path),)) as base:
            passes.loss_and_gradients(base, adapters, rows)
            assert base.layers.read_totals.bytes_read == 9 * next(tmp_path.glob("*/layer-0000.bin")).stat().st_size


@pytest.mark.parametrize("buffers", [1, 3])
def test_reads_run_ahead_as_far_as_the_pool_allows_and_a_used_layer_is_gone(buffers):
    started, seen = threading.Semaphore(0), set()

    def load(index, buffer):
        seen.add(id(buffer))
        started.release()
        return jnp.full(2, index)

    with closing(ReadAhead(load, layers=6, layer_bytes=4096, buffers=buffers, drives=2)) as layers:
        visits = layers.visit(range(6))
        _, first = next(visits)
        assert all(started.acquire(timeout=60) for _ in range(buffers))
        assert not started.acquire(timeout=0.05)
        next(visits)
        with pytest.raises(RuntimeError, match="deleted"):
            first + 1
        visits.close()  # A pass that is given up leaves the next one in step.
        assert [(index, int(weights[0])) for index, weights in layers.visit(range(6))] == [(i, i) for i in range(6)]
    assert len(seen) == buffers


@pytest.mark.parametrize("vocabulary", [5, 256, 777])
def test_the_head_in_slices_is_the_softmax(monkeypatch, vocabulary):
    monkeypatch.setattr("bitnet_jax.backends.packed.MAX_WIDENED_VALUES", 8 * 128)
    rng = np.random.default_rng(0)
    hidden, targets = np.float32(rng.normal(size=(2, 9, 8))), rng.integers(vocabulary, size=(2, 9))
    head = rng.normal(0, 3, (vocabulary, 8)).astype(jnp.bfloat16)
    table = FrozenTable(jnp.asarray(head.view(np.uint16)))
    gradient, losses = jax.grad(Head(table, times_table).cross_entropy, has_aux=True)(hidden, targets, jnp.ones((2, 9)))
    log_shares = reference.log_softmax(hidden @ np.float64(head).T)
    assert relative_error(losses, -np.take_along_axis(log_shares, targets[..., None], -1)[..., 0]) < 1e-6
    assert relative_error(gradient, np.exp(log_shares) @ np.float64(head) - np.float64(head)[targets]) < 1e-5
