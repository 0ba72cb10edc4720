"""What a researcher changes in the model's code is never ignored.

Each test has a `norm_eps` of its own, so that JAX's caches hold no trace of the model from before or after its edit.
"""

import dataclasses
import itertools
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import bitnet_jax
from bitnet_jax import Config, InputError
from bitnet_jax.config import LoraConfig, TrainConfig
from bitnet_jax.formats.exporting import target
from bitnet_jax.formats.exporting.limits import check_exportable
from bitnet_jax.kernels import available_variants
from bitnet_jax.model import Attention, BitLinear, Compute, FeedForward, RMSNorm, Transformer, block, routes
from bitnet_jax.ops import checking, reference
from bitnet_jax.quant import Dense, matmul, quantizers
from bitnet_jax.streaming import Passes
from bitnet_jax.training.distributed.sharding import make_mesh
from bitnet_jax.training.plan import TrainingPlan
from tests import reference as numpy_model
from tests.inference.test_language_model import random_model
from tests.model.test_transformer import IDS, NATIVE, SHAPE, VOCAB, lively_params
from tests.reference import relative_error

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
    if isinstance(owner, type):
        edited = type(owner.__name__, (nn.Module,), {name: nn.compact(lambda *x: change(original, *x))})
        monkeypatch.setattr(owner, name, getattr(edited, name))
    else:
        monkeypatch.setattr(owner, name, lambda *x, **options: change(original, *x, **options))


def cap(x, limit):
    return limit * jnp.tanh(x / limit)


def clipped_gradient(x):
    return jax.lax.stop_gradient(x) + (jnp.clip(x, -2, 2) - jax.lax.stop_gradient(jnp.clip(x, -2, 2)))


FASTER_DOWN = optax.stateless(
    lambda updates, _: jax.tree.map_with_path(lambda path, x: x * (4 if "down" in str(path) else 1), updates)
)
# The owner, the function, the edit, and what is then said to run in Python.
EDITS = {
    "centred norm": (RMSNorm, "__call__", lambda f, self, x: f(self, x - x.mean(-1, keepdims=True)), "the norms"),
    "epsilon": (RMSNorm, "__call__", lambda f, self, x: f(self, x * 0.7), "the norms"),
    "rare clip": (RMSNorm, "__call__", lambda f, self, x: f(self, x.clip(-5e3, 5e3)), "the norms"),
    "gradient only": (RMSNorm, "__call__", lambda f, self, x: f(self, clipped_gradient(x)), "the norms"),
    "seven bits": (matmul, "quantize_activations", lambda f, x, *_, **__: f(x, 7), "the linear layers"),
    "threshold": (quantizers, "round_to_ternary", lambda f, w, scale: f(w, 1.4 * scale), "the weights' quantizer"),
    "sharper attention": (reference, "masked_attention", lambda f, q, *rest: f(1.01 * q, *rest), "attention"),
    "no RoPE": (reference, "rotate", lambda f, x, _: x, "attention"),
    "capped logits": (reference, "logits", lambda f, *x: cap(f(*x), 50), "the loss"),
    "z-loss": (reference, "token_loss", lambda f, z, y: f(z, y) + 1e-4 * jax.nn.logsumexp(z, -1) ** 2, "the loss"),
    "estimator": (matmul, "straight_through", lambda f, x, rounded: f(x / 2, rounded), "the ternary matmul"),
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
def test_a_kernel_gives_way_to_an_edit(monkeypatch, warnings, edit):
    *where, what = EDITS[edit]
    wrap(monkeypatch, *where)
    called = set(re.findall(rf"bitnet_(\w+)_{NATIVE.kernels}", str(traced_step(NATIVE))))
    assert any(f"Python for {what}," in warning and ("differ by" in warning or "layer" in edit) for warning in warnings)
    kernel = {
        "attention": "attention",
        "the loss": "head_losses",
        "AdamW": "adamw",
        "the linear layers": "projection",
        "the ternary matmul": "projection",
    }
    assert kernel.get(what, "ternarize" if "quantizer" in what else None) not in called
    assert "sum_of_squares" in called and (
        "projection" in called or what in ("the linear layers", "the ternary matmul")
    )


@pytest.mark.parametrize("edit", ["centred norm", "seven bits", "sharper attention", "capped logits"])
@pytest.mark.slow
def test_the_fused_operations_give_way_too(monkeypatch, warnings, edit):
    wrap(monkeypatch, *EDITS[edit][:3])
    traced_step(FUSED)
    assert any(f"Python for {EDITS[edit][3]}," in warning for warning in warnings)


def test_muons_kernel_gives_way(monkeypatch, warnings):
    wrap(monkeypatch, reference, "orthogonalize", lambda f, x, *rest: jnp.sign(x))
    assert "bitnet_orthogonalize" not in str(traced_step(NATIVE, "muon")) and "Muon" in warnings[0]


COMPUTES = {
    **{variant: dataclasses.replace(NATIVE, kernels=variant, backward="int8") for variant in available_variants()},
    "fused": FUSED,
    "triton": dataclasses.replace(FUSED, kernels="triton"),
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
        monkeypatch.setitem(block.ACTIVATIONS, "silu", jax.nn.gelu)
    else:
        wrap(monkeypatch, *EDITS.get(edit, (BitLinear, "__call__", scaled_in_and_out))[:3])
    loaded, params = random_model(plain)
    native, python = (
        jax.jit(Transformer(plain, 257, how).apply)({"params": params}, IDS[None])[0] for how in (NATIVE, Compute())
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
        ("seven bits", "hf"),
        ("threshold", "hf-latent"),
    ],
)
def test_an_export_refuses_what_its_target_would_compute_differently(monkeypatch, edit, refused):
    wrap(monkeypatch, *EDITS[edit][:3])
    with pytest.raises(InputError, match="Undo that edit"):
        check_exportable(fresh_shape(), None, refused)
    if edit == "threshold":  # A packed export holds the codes themselves.
        check_exportable(fresh_shape(), None, "hf")


def by_index(original, self, x, *rest):
    """Only the unrolled loop could do this."""
    x, caches = original(self, x, *rest)
    return x + self.compute.unroll, caches


@pytest.mark.parametrize(
    ("owner", "name", "edit", "path"),
    [
        (Transformer, "__call__", lambda f, self, tokens_BT: cap(f(self, tokens_BT), 30), "Training"),
        (Transformer, "run_blocks", by_index, "Training"),
        (Transformer, "read", lambda f, self, *x: (f(self, *x)[0] + self.embed(*x[:2]), None), "LoRA"),
        (
            Transformer,
            "embed",
            lambda f, self, ids, at: f(self, ids, at) + jnp.sin(jnp.arange(ids.shape[1])[:, None]),
            "Generating",
        ),
        (reference, "attention", lambda f, q, *rest: f(2 * q, *rest), "Generating"),
    ],
)
def test_an_edit_that_a_path_would_miss_is_refused(monkeypatch, owner, name, edit, path):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *x, **named: edit(original, *x, **named))
    with pytest.raises(InputError, match=f"would be missed. {path}"):
        if path == "Training":
            traced_step(Compute())
        elif path == "LoRA":
            Passes(Transformer(fresh_shape(), VOCAB), LoraConfig(rank=2))
        else:
            random_model(fresh_shape())[0].logits([1, 2])


def test_unedited_code_passes_the_checks_of_every_path(monkeypatch):
    monkeypatch.setattr(routes.log, "warning", lambda *words: pytest.fail(str(words)))
    for check in (routes.check_training, routes.check_layerwise, routes.check_decoding):
        assert check(fresh_shape(tie_head=False, window=5, document_mask=True, remat="full", dropout=0.1)) is None


def test_a_frozen_head_follows_an_edited_loss(monkeypatch):
    hidden, head, *labels = checking.loss_probe()
    before = NATIVE.ops.cross_entropy(hidden, Dense(head, head[:, 0]), *labels)[0]
    wrap(monkeypatch, reference, "cross_entropy", lambda f, *x: jax.tree.map(lambda loss: 2 * loss, f(*x)))
    assert NATIVE.ops.cross_entropy(hidden, Dense(head, head[:, 0]), *labels)[0] == 2 * before


def test_edited_adapters_are_not_exported(monkeypatch):
    target.check_adapters()
    adapt = BitLinear.adapt
    monkeypatch.setattr(BitLinear, "adapt", lambda self, x, y: adapt(self, 2 * x, y))
    with pytest.raises(InputError, match="standard LoRA"):
        target.check_adapters()


@pytest.mark.slow
def test_added_layers_of_every_kind_train_shard_load_and_take_adapters(monkeypatch, tiny, held_out):
    def with_more_layers(original, self, x):
        [extra] = self.project(x, self.norm("extra_norm"), extra=x.shape[-1])
        return (
            original(self, x) * self.param("strength", nn.initializers.ones, ()) + nn.Dense(1, name="router")(x) * extra
        )

    own = f"model.norm_eps={fresh_shape().norm_eps}"
    wrap(monkeypatch, FeedForward, "__call__", with_more_layers)
    result = bitnet_jax.train(tiny(own, "mesh.fsdp=2", "optimizer.name=muon", f"data.validation={held_out}"))
    model = bitnet_jax.load(result.run_dir, precision="float32")
    assert model.evaluate([held_out]).loss == pytest.approx(result.best_val_loss, rel=1e-4)
    assert model.weights["quantized"]["blocks"][0]["extra"]["kernel"].words.dtype == np.uint32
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
    def sowing(original, self, x, *rest):
        self.sow("intermediates", "largest", abs(x).max())
        return original(self, x, *rest)

    wrap(monkeypatch, Attention, "__call__", sowing)
    config = fresh_shape(remat="full" if "remat" in path else "none")
    if path == "loaded":
        loaded, params = random_model(config)
        module, variables = loaded.as_flax()
    else:
        params = lively_params(config)
        module, variables = Transformer(config, VOCAB, Compute() if path == "scan" else NATIVE), {"params": params}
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
