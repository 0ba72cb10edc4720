"""What a researcher changes in the model's code is never ignored.

Each test has a `norm_eps` of its own, so that JAX's caches hold no trace of the model from before or after its edit.
"""

import dataclasses
import itertools
import re
import sys
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import bitnet_jax
from bitnet_jax import Config, InputError
from bitnet_jax.backends import checking, routes
from bitnet_jax.backends.attach import attach
from bitnet_jax.backends.choosing import Compute
from bitnet_jax.backends.kernels.library import available_variants
from bitnet_jax.backends.packed import Dense
from bitnet_jax.backends.placement import make_mesh
from bitnet_jax.backends.tensors import forward_flops
from bitnet_jax.config import LoraConfig, TrainConfig
from bitnet_jax.core import model as core
from bitnet_jax.core import objectives, quant
from bitnet_jax.core.model import Attention, BitLinear, FeedForward, RMSNorm, Transformer
from bitnet_jax.core.step import Step
from bitnet_jax.formats.exporting import target
from bitnet_jax.formats.exporting.limits import check_exportable
from bitnet_jax.inference.loading import pack_model
from bitnet_jax.training import optimizers
from bitnet_jax.training.plan import TrainingPlan
from tests import reference as numpy_model
from tests.formats.models import random_model as stored_model
from tests.inference.test_language_model import random_model
from tests.model.test_transformer import IDS, NATIVE, SHAPE, VOCAB, lively_params
from tests.reference import relative_error
from tests.steps import batch_of, loss_and_gradients, step_of
from tests.streaming.adapted import LORA, Passes, random_adapters
from tests.streaming.test_passes import merged_params, opened
from tests.training.test_step import assert_close

pytestmark = pytest.mark.edits

_COUNT = itertools.count(1)
FUSED = Compute(matmul="fused", attention="blockwise", unroll=True)


def fresh_shape(**changes):
    return dataclasses.replace(SHAPE, norm_eps=1e-5 * (1 + next(_COUNT) * 1e-6), **changes)


@pytest.fixture
def warnings(monkeypatch):
    """What the checks say, even if an earlier test has made them say it once already."""
    said = []
    monkeypatch.setattr(checking, "_verdicts", {key: True for key, agrees in checking._verdicts.items() if agrees})
    monkeypatch.setattr(checking.log, "warning", lambda message, *values: said.append(message % values))
    return said


def traced_step(compute, optimizer="adamw", **changes):
    config = Config(model=fresh_shape(**changes), train=TrainConfig(batch_size=1))
    config = dataclasses.replace(config, optimizer=dataclasses.replace(config.optimizer, name=optimizer))
    return TrainingPlan(config, VOCAB, 10, make_mesh(config, jax.devices()[:1]), compute).traced_step.jaxpr


def wrap(monkeypatch, owner, name, change):
    """Replaces a function or a compact method with `change(original, *arguments)`."""
    original = getattr(owner, name)
    if isinstance(owner, type) and name == "__call__":
        edited = type(owner.__name__, (nn.Module,), {name: nn.compact(lambda *x: change(original, *x))})
        monkeypatch.setattr(owner, name, getattr(edited, name))
    else:
        monkeypatch.setattr(owner, name, lambda *x, **options: change(original, *x, **options))


def cap(x, limit):
    return limit * jnp.tanh(x / limit)


def clipped_gradient(x):
    return jax.lax.stop_gradient(x) + (jnp.clip(x, -2, 2) - jax.lax.stop_gradient(jnp.clip(x, -2, 2)))


def windowed(original, self, q, k, v, positions, cache):
    return original(self, q, k, v, positions.replace(window=min(positions.window or 1000, 1000)), cache)


FASTER_DOWN = optax.stateless(
    lambda updates, _: jax.tree.map_with_path(lambda path, x: x * (4 if "down" in str(path) else 1), updates)
)
# The owner, the function, the edit, and what is then said to run in Python.
EDITS = {
    "centred norm": (RMSNorm, "__call__", lambda f, self, x: f(self, x - x.mean(-1, keepdims=True)), "the norms"),
    "epsilon": (RMSNorm, "__call__", lambda f, self, x: f(self, x * 0.7), "the norms"),
    "rare clip": (RMSNorm, "__call__", lambda f, self, x: f(self, x.clip(-5e3, 5e3)), "the norms"),
    "gradient only": (RMSNorm, "__call__", lambda f, self, x: f(self, clipped_gradient(x)), "the norms"),
    "seven bits": (quant, "quantize_activations", lambda f, x, *_, **__: f(x, 7), "the ternary matmul"),
    "threshold": (quant, "round_to_ternary", lambda f, w, scale: f(w, 1.4 * scale), "the weights' quantizer"),
    "sharper attention": (Attention, "attend", lambda f, self, q, *rest: f(self, 1.01 * q, *rest), "attention"),
    "a long window": (Attention, "attend", windowed, "attention"),
    "one projection": (
        BitLinear,
        "multiply",
        lambda f, self, *x: f(self, *x) * (1 + (self.name == "key")),
        "the ternary matmul",
    ),
    "no RoPE": (core, "rotate", lambda f, x, _: x, "attention"),
    "capped logits": (Transformer, "logits", lambda f, *x: cap(f(*x), 50), "the loss"),
    "z-loss": (objectives, "token_nll", lambda f, z, y: f(z, y) + 1e-4 * jax.nn.logsumexp(z, -1) ** 2, "the loss"),
    "estimator": (quant, "straight_through", lambda f, x, rounded: f(x / 2, rounded), "the ternary matmul"),
    "a faster layer": (optax, "adamw", lambda f, *x, **options: optax.chain(f(*x, **options), FASTER_DOWN), "AdamW"),
    "constant decay": (
        optax,
        "adamw",
        lambda f, rate, *x, weight_decay, **options: f(rate, *x, weight_decay=weight_decay / rate, **options),
        "AdamW",
    ),
    "Nesterov": (optax, "adamw", lambda f, *x, **options: f(*x, **options, nesterov=True), "AdamW"),
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_kernel_falls_back_on_an_edit(monkeypatch, warnings, edit):
    *where, what = EDITS[edit]
    wrap(monkeypatch, *where)
    called = set(re.findall(rf"bitnet_(\w+)_{NATIVE.kernels}", str(traced_step(NATIVE))))
    assert any(f"Python for {what}," in warning and ("differ by" in warning or "layer" in edit) for warning in warnings)
    kernel = {
        "attention": "attention",
        "the loss": "head_losses",
        "AdamW": "adamw",
        "the ternary matmul": None if edit == "one projection" else "projection",
    }
    assert kernel.get(what, "ternarize" if "quantizer" in what else None) not in called
    assert "sum_of_squares" in called and ("projection" in called or what == "the ternary matmul")


@pytest.mark.parametrize("edit", ["centred norm", "seven bits", "sharper attention", "capped logits"])
@pytest.mark.slow
def test_the_fused_operations_give_way_too(monkeypatch, warnings, edit):
    wrap(monkeypatch, *EDITS[edit][:3])
    traced_step(FUSED)
    assert any(f"Python for {EDITS[edit][3]}," in warning for warning in warnings)


def test_muons_kernel_gives_way(monkeypatch, warnings):
    wrap(monkeypatch, optimizers, "orthogonalize", lambda f, x, *rest: jnp.sign(x))
    assert not re.search("bitnet_(orthogonalize|muon)", str(traced_step(NATIVE, "muon"))) and "Muon" in warnings[0]


def test_an_edit_to_another_part_of_normuon_keeps_the_kernel_for_newton_schulz(monkeypatch, warnings):
    assert "bitnet_muon" in str(traced_step(NATIVE, "normuon")) and not warnings
    wrap(monkeypatch, optimizers, "_even_outputs", lambda f, decay: f(decay / 2))
    text = str(traced_step(NATIVE, "normuon"))
    assert "bitnet_orthogonalize" in text and "bitnet_muon" not in text and "Muon" in warnings[0]


COMPUTES = {
    **{variant: dataclasses.replace(NATIVE, kernels=variant, backward="int8") for variant in available_variants()},
    "fused": FUSED,
}
SHAPES = {
    "plain": {},
    "rare": {"activation": "relu2", "sub_norms": False, "activation_bits": 4},
    "2B": {"width": 2560, "heads": 20, "kv_heads": 5, "ffn": 6912},
    "70B": {"width": 8192, "heads": 64, "kv_heads": 8, "ffn": 28672, "activation": "relu2"},
}


def tier_of(compute, shape):
    """CI has each back end at the plain shape, and each shape on the default back end of a CPU and of a GPU."""
    is_default = compute in (available_variants()[0], "fused")
    return [pytest.mark.release, pytest.mark.slow, pytest.mark.core][is_default + (shape == "plain")]


@pytest.mark.parametrize(
    ("compute", "changes"),
    [
        pytest.param(COMPUTES[compute], SHAPES[shape], id=f"{shape}-{compute}", marks=tier_of(compute, shape))
        for compute in COMPUTES
        for shape in SHAPES
    ],
)
def test_unedited_code_keeps_every_kernel(warnings, compute, changes):
    traced_step(compute, **changes)
    assert warnings == []


def scaled_in_and_out(original, self, x, *rest):
    return original(self, x * jnp.linspace(0.5, 1.5, x.shape[-1]), *rest) + self.param(
        "bias", nn.initializers.zeros, (1,)
    )


@pytest.mark.parametrize("edit", ["activation", "centred norm", "BitLinear"])
def test_training_and_decoding_compute_the_edited_model(monkeypatch, edit):
    plain = fresh_shape(weights="float")
    if edit == "activation":
        monkeypatch.setitem(core.ACTIVATIONS, "silu", jax.nn.gelu)
    else:
        wrap(monkeypatch, *EDITS.get(edit, (BitLinear, "__call__", scaled_in_and_out))[:3])
    loaded, params = random_model(plain)
    native, python = (
        jax.jit(attach(plain, 257, how).apply)({"params": params}, IDS[None])[0] for how in (NATIVE, Compute())
    )
    assert max(relative_error(found, python) for found in (native, loaded.logits(IDS))) < 1e-5
    kernels = {name: {key: own[key] for key in own if key != "bias"} for name, own in params["blocks"].items()}
    assert relative_error(python, numpy_model.logits(params | {"blocks": kernels}, plain, IDS, np.matmul)) > 1e-2
    with pytest.raises(InputError, match=r"doesn't compute BitNet's|no place for"):
        check_exportable(plain, None, "hf")


@pytest.mark.parametrize(
    ("edit", "refused"),
    [
        ("epsilon", "hf"),
        ("rare clip", "gguf"),
        ("capped logits", "hf"),
        ("no RoPE", "gguf"),
        ("a long window", "hf"),
        ("seven bits", "hf"),
        ("threshold", "hf-latent"),
    ],
)
def test_an_export_refuses_what_its_target_would_compute_differently(monkeypatch, edit, refused):
    wrap(monkeypatch, *EDITS[edit][:3])
    with pytest.raises(InputError, match="Undo that edit"):
        check_exportable(fresh_shape(context=1100 if "window" in edit else 32), None, refused)
    if edit == "threshold":  # A packed export holds the codes themselves.
        check_exportable(fresh_shape(), None, "hf")


def by_index(original, self, x, *rest):
    """Only the unrolled loop could do this."""
    x, caches = original(self, x, *rest)
    return x + self.unroll, caches


def local_everywhere(original, self, x, positions, caches):
    """A window that only the real context is long enough to show."""
    return original(self, x, positions.replace(window=24), caches)


@pytest.mark.parametrize(
    ("owner", "name", "edit", "path"),
    [
        (Transformer, "__call__", lambda f, self, tokens_BT: cap(f(self, tokens_BT), 30), "Training"),
        (Transformer, "run_layers", by_index, "Training"),
        (Transformer, "read", lambda f, self, *x: (f(self, *x)[0] + self.embed(*x[:2]), None), "LoRA"),
        (
            Transformer,
            "embed",
            lambda f, self, ids, at: f(self, ids, at) + jnp.sin(jnp.arange(ids.shape[1])[:, None]),
            "Generating",
        ),
        (Attention, "attend", lambda f, self, q, *rest: f(self, q * (1 + (rest[-1] is None)), *rest), "Generating"),
        (Transformer, "run_layers", local_everywhere, "LoRA"),
        (Step, "loss", lambda f, self, params, *x: (f(self, params, *x)[0] + params["embedding"].sum(), {}), "LoRA"),
    ],
)
def test_an_edit_that_a_path_would_miss_is_refused(monkeypatch, owner, name, edit, path):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *x, **named: edit(original, *x, **named))
    with pytest.raises(InputError, match=f"would be missed. {path}"):
        if path == "Training":
            traced_step(Compute())
        elif path == "LoRA":
            Passes(attach(fresh_shape(), VOCAB, Compute()), LoraConfig(rank=2))
        else:
            random_model(fresh_shape())[0].logits([1, 2])


def test_unedited_code_passes_the_checks_of_every_path(monkeypatch):
    monkeypatch.setattr(routes.log, "warning", lambda *words: pytest.fail(str(words)))
    for check in (routes.check_training, routes.check_layerwise, routes.check_layerwise_loss, routes.check_decoding):
        assert check(fresh_shape(tie_head=False, window=5, document_mask=True, remat="full", dropout=0.1)) is None


def test_a_frozen_head_follows_edited_logits(monkeypatch, warnings):
    hidden, head, *_ = checking.loss_probe()
    wrap(monkeypatch, Transformer, "unembed", lambda f, *x: 2 * f(*x))
    found = attach(fresh_shape(), VOCAB, NATIVE).logits(hidden, Dense(head, np.ones(len(head), np.float32)))
    assert relative_error(found, 2 * hidden @ head.T) < 1e-5 and "the logits" in warnings[0]


def test_edited_adapters_are_not_exported(monkeypatch):
    target.check_adapters()
    wrap(monkeypatch, BitLinear, "__call__", lambda f, self, x: f(self, 2 * x))
    with pytest.raises(InputError, match="standard LoRA"):
        target.check_adapters()


@pytest.mark.release
def test_added_layers_of_every_kind_train_shard_load_and_take_adapters(monkeypatch, tiny, held_out):
    def with_more_layers(original, self, x):
        extra = self.linear("extra", x.shape[-1])(self.norm("extra_norm")(x))
        return (
            original(self, x) * self.param("strength", nn.initializers.ones, ()) + nn.Dense(1, name="router")(x) * extra
        )

    own = f"model.norm_eps={fresh_shape().norm_eps}"
    wrap(monkeypatch, FeedForward, "__call__", with_more_layers)
    result = bitnet_jax.train(tiny(own, "mesh.fsdp=2", "optimizer.name=muon", f"data.validation={held_out}"))
    model = bitnet_jax.load(result.run_dir, precision="float32")
    assert model.evaluate([held_out]).loss == pytest.approx(result.best_val_loss, rel=1e-4)
    assert model.weights["params"]["blocks"][0]["extra"]["rounded"].words.dtype == np.uint32
    assert model.weights["params"]["blocks"][0]["feed_forward"]["strength"] != 1
    adapted = bitnet_jax.train(
        tiny(f"model.init_from={result.run_dir}", "lora.rank=2", "lora.targets=[extra]", name="lora")
    )
    assert (
        adapted.parameters == 2 * 2 * (32 + 32) and np.isfinite(bitnet_jax.load(adapted.run_dir).logits([1, 2])).all()
    )


@pytest.mark.core
@pytest.mark.parametrize("path", ["loaded", "scan", "native with remat"])
def test_each_layers_activations_can_be_seen(monkeypatch, path):
    def looking(original, self, x, *rest):
        self.sow("intermediates", "largest", abs(x).max())
        return original(self, x, *rest)

    wrap(monkeypatch, Attention, "__call__", looking)
    config = fresh_shape(remat="full" if "remat" in path else "none")
    if path == "loaded":
        loaded, params = random_model(config)
        module, variables = loaded.as_flax()
    else:
        params = lively_params(config)
        module, variables = attach(config, VOCAB, Compute() if path == "scan" else NATIVE), {"params": params}
    logits, state = jax.jit(lambda: module.apply(variables, IDS[None, :3], capture_intermediates=True))()
    blocks, outputs = state["intermediates"]["blocks"], []
    expected = numpy_model.logits(
        params, config, IDS[:3], lambda *x: outputs.append(numpy_model.bit_linear(*x)) or outputs[-1]
    )
    assert relative_error(logits[0], expected) < 1e-5
    for name, index in (("query", 0), ("up", 5), ("feed_forward", 6)):
        assert relative_error(blocks[name]["__call__"][0][:, 0], outputs[index::7]) < 1e-5
    first_output = params["embedding"][IDS[:3]] + outputs[3] + outputs[6]
    assert relative_error(blocks["__call__"][0][0][0, 0], first_output) < 1e-5
    assert blocks["attention"]["largest"][0][1] == pytest.approx(abs(first_output).max(), rel=1e-5)


def with_bare_linear(original, self, x, *rest):
    x, cache = original(self, x, *rest)
    return x + BitLinear(x.shape[-1], name="extra")(x), cache


@pytest.mark.parametrize("changes", [{"weights": "float"}, {"quantizer": "binary", "activation_bits": None}], ids=str)
def test_a_bare_bitlinear_follows_the_config(monkeypatch, changes):
    wrap(monkeypatch, core.Block, "__call__", with_bare_linear)
    config = fresh_shape(layers=1, **changes)
    params = lively_params(config)
    _, state = attach(config, VOCAB, NATIVE).apply({"params": params}, IDS[None], capture_intermediates=True)
    blocks, w = state["intermediates"]["blocks"], params["blocks"]["extra"]["kernel"][0]
    y = blocks["extra"]["__call__"][0]
    expected = w if config.weights == "float" else np.sign(w) * abs(w).mean()
    assert relative_error(y, blocks["__call__"][0][0] @ expected) < 1e-4


def sowing(collection, name):
    def edit(original, self, x):
        self.sow(collection, name, jnp.square(y := original(self, x)).mean())
        return y

    return edit


@pytest.mark.parametrize(("collection", "name"), [("aux", "balance"), ("intermediates", "balance_loss")])
def test_a_loss_that_is_sown_elsewhere_is_refused(monkeypatch, collection, name):
    wrap(monkeypatch, FeedForward, "__call__", sowing(collection, name))
    with pytest.raises(InputError, match=f'{name} in the collection "{collection}", which training would drop'):
        traced_step(Compute())


@pytest.mark.slow
@pytest.mark.parametrize("compute", [NATIVE, Compute()], ids=["loop", "scan"])
def test_a_sown_loss_has_its_gradient_in_the_step_and_in_loras_passes(monkeypatch, compute):
    wrap(monkeypatch, FeedForward, "__call__", sowing("losses", "size"))
    stored = stored_model(activation_bits=None, norm_eps=fresh_shape().norm_eps)
    adapters, rows = random_adapters(stored.config), np.random.default_rng(0).integers(257, size=(2, 2, 9), dtype="i4")
    floats = dataclasses.replace(stored.config, weights="float", activation_bits=8)

    def expected(params):
        logits, state = Transformer(floats, 257).apply(
            {"params": params}, np.vstack(rows)[:, :-1], capture_intermediates=True
        )
        sizes = jnp.square(state["intermediates"]["blocks"]["feed_forward"]["__call__"][0]).mean((1, 2, 3))
        return optax.softmax_cross_entropy_with_integer_labels(logits, np.vstack(rows)[:, 1:]).mean() + sizes.sum()

    params, step = merged_params(stored, adapters), step_of(attach(floats, 257, compute))
    whole = jax.jit(lambda params: loss_and_gradients(step, params, batch_of(rows, np.ones(rows.shape))))(params)
    assert_close(whole, jax.jit(jax.value_and_grad(expected))(params), 1e-4)
    with opened(stored) as base:
        adapted = Passes(attach(stored.config, 257, compute), LORA).loss_and_gradients(base, adapters, rows)
    assert_close(adapted, jax.jit(jax.value_and_grad(lambda own: expected(merged_params(stored, own))))(adapters), 1e-4)


def test_stacked_experts_are_counted_sharded_and_given_to_muon(monkeypatch, tiny):
    def experts(original, self, x):
        stacked = nn.vmap(BitLinear, variable_axes={"params": 0}, split_rngs={"params": True})
        return original(self, x) + stacked(x.shape[-1], name="experts")(jnp.stack([x] * 3)).sum(0)

    config = tiny(f"model.norm_eps={fresh_shape().norm_eps}", "mesh.fsdp=2", "mesh.tensor=2", "optimizer.name=normuon")
    before = forward_flops(tiny().model, 257)["projections"]
    wrap(monkeypatch, FeedForward, "__call__", experts)
    assert forward_flops(config.model, 257)["projections"] == before + 2 * 2 * 3 * 32 * 32
    state = TrainingPlan.planned(config, jax.devices()).abstract_state
    held = {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(state) if leaf.ndim == 4}
    assert len(held) == 2 and sum("'muon'" in path for path in held) == 1
    assert {leaf.sharding.shard_shape(leaf.shape) for leaf in held.values()} == {(2, 3, 16, 16)}


def test_a_window_that_follows_the_traced_index_is_not_exported(monkeypatch):
    def local(original, self, x, layer, positions, cache=None):
        return original(self, x, layer, positions.replace(window=jnp.where(layer.index == 2, 100, 4096)), cache)

    wrap(monkeypatch, core.Block, "__call__", local)
    check_exportable(fresh_shape(layers=2, context=128), None, "hf")
    with pytest.raises(InputError, match="doesn't compute BitNet's"):
        check_exportable(fresh_shape(layers=3, context=128), None, "hf")


def test_the_core_is_small_and_a_plain_step_crosses_few_files(tiny):
    package, crossed = Path(bitnet_jax.__file__).parent, set()
    plan = TrainingPlan.planned(tiny("model.matmul=fake", "model.attention=dense"), jax.devices())
    step, inputs = plan.step.train_step, (plan.abstract_state, plan.abstract_batch)
    sys.setprofile(lambda frame, *_: crossed.add(frame.f_code.co_filename))
    try:
        jax.eval_shape(step, *inputs)
    finally:
        sys.setprofile(None)
    crossed = {Path(name).relative_to(package).as_posix() for name in crossed if Path(name).is_relative_to(package)}
    assert "core/model.py" in crossed and len(crossed) <= 8, crossed
    assert sum(len(file.read_text("utf-8").splitlines()) for file in package.glob("core/**/*.py")) <= 900


@pytest.mark.slow
@pytest.mark.parametrize("by_position", [True, False])
def test_a_token_shift_generates_only_if_its_state_can_be_rewound(monkeypatch, by_position):
    def empty_cache(original, self, layer, batch, slots, dtype):
        vectors = jnp.zeros((batch, 1, slots, self.config.width))
        return original(self, layer, batch, slots, dtype), core.KVCache(*[vectors, vectors[..., 0]] * 2)

    def shifted(original, self, x, layer, positions, cache=None):
        if cache is None:
            return original(self, x + jnp.pad(x, [(0, 0), (1, 0), (0, 0)])[:, :-1], layer, positions)
        attention, inputs = cache
        if by_position:
            inputs, held, _, index = inputs.append(x[:, :, None], x[:, :, None], positions)
            previous = jnp.float32(index[:, None] == positions.index_BT[..., None] - 1) @ held[:, :, 0]
        else:
            previous = jnp.concatenate([inputs.keys_BKSE[:, 0, :1], x[:, :-1]], axis=1)
            inputs = inputs._replace(keys_BKSE=inputs.keys_BKSE.at[:, 0, 0].set(x[:, -1]))
        x, attention = original(self, x + previous, layer, positions, attention)
        return x, (attention, inputs)

    wrap(monkeypatch, core.Block, "__call__", shifted)
    wrap(monkeypatch, core.Block, "empty_cache", empty_cache)
    stored = stored_model(activation_bits=None, norm_eps=fresh_shape().norm_eps)
    model = pack_model(stored, jax.devices()[0], precision="float32")
    if not by_position:
        with pytest.raises(InputError, match="as the cache gets rewound"):
            model.generate_ids([1, 2], 2)
        return
    module, variables = model.as_flax()
    pairs = [([5, 6, 7], [8, 9, 10]), ([5, 6, 7], [11, 12]), ([5, 6, 9], [3, 4])]
    for (context, continuation), found in zip(pairs, model.score(pairs), strict=True):
        logprobs = jax.nn.log_softmax(module.apply(variables, jnp.array([context + continuation]))[0, 2:-1])
        assert found.logprob == pytest.approx(np.asarray(logprobs)[range(len(continuation)), continuation].sum(), 1e-4)
