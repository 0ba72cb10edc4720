"""Programs whose results in results.npz are those of release 0.1.0, written with today's internal names."""

import dataclasses
import itertools
from contextlib import closing

import jax
import jax.numpy as jnp
import numpy as np

from bitnet_jax import quant
from bitnet_jax.backends.attach import attach
from bitnet_jax.backends.choosing import Compute
from bitnet_jax.backends.packed import Dense, pack
from bitnet_jax.backends.tensors import init_params
from bitnet_jax.config import DataConfig, ModelConfig, SourceConfig, StreamingConfig, TokenizerConfig
from bitnet_jax.core.model import BitLinear, Positions, Transformer, layer_at, with_entries
from bitnet_jax.data.batch import as_batch
from bitnet_jax.data.preparation import prepare
from bitnet_jax.formats.opening import open_model
from bitnet_jax.lora.base import open_base
from bitnet_jax.training.monitoring.statistics import quantized
from tests.released.programs import IDS
from tests.steps import evaluation_batches, quantized_matmul, training_batches
from tests.streaming.adapted import Passes


def as_released(data):
    """A released run has these settings when it resumes."""
    return dataclasses.replace(data, holdout="legacy", packing="legacy")


def mixture(*weights):
    return DataConfig(
        tuple(SourceConfig((f"text/{name}.txt",), weight) for name, weight in zip("abc", weights, strict=True))
    )


PROMPTS = DataConfig(("text/questions.jsonl",), prompt_key="Q: {question}\nA:", text_key=" {answer}")
SHORT = DataConfig(("text/a.txt",), max_tokens=50)
# Each is the data, then arguments of training_batches.
ORDERS = {
    "one source over several epochs": (SHORT, {}),
    "another seed": (SHORT, {"seed": 1}),
    "a mixture by size": (mixture(None, None, None), {}),
    "a weighted mixture": (mixture(5, 3, 2), {}),
    "weights that round unevenly": (mixture(0.17, 0.7, 0.13), {"batch_size": 5}),
    "a late start": (mixture(5, 3, 2), {"start_step": 1_000_003}),
    "some rows": (mixture(0.17, 0.7, 0.13), {"start_step": 7, "rows": [3, 1]}),
    "prompts": (PROMPTS, {}),
}
SMALL = ModelConfig(width=16, layers=2, heads=4, kv_heads=2, ffn=24, context=8, tie_head=False)


def by_path(tree):
    leaves = jax.tree_util.tree_leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


def wave(*shape):
    return np.sin(np.arange(np.prod(shape)) ** 2 % 1009).reshape(shape).astype(np.float32)


def training_order(name):
    data, options = ORDERS[name]
    corpus = prepare(as_released(data), TokenizerConfig(kind="byte"))
    with closing(training_batches(corpus, **{"context": 8, "batch_size": 4, "seed": 0} | options)) as batches:
        return {"tokens": np.stack(list(itertools.islice(batches, 30)))}


def evaluation_order():
    [stream] = prepare(as_released(PROMPTS), TokenizerConfig(kind="byte")).validation.values()
    found = {}
    for name, rows in (("all", slice(None)), ("some", [2, 0])):
        tokens, masks = zip(*evaluation_batches(stream, context=8, batch_size=3, rows=rows), strict=True)
        found |= {f"{name}.tokens": np.stack(tokens), f"{name}.mask": np.stack(masks)}
    return found


def quantizers():
    w, x = wave(20, 6), wave(3, 20)
    weights = quant.quantize_weights(w)
    found = {
        "absmean": weights,
        "median": quant.quantize_weights(w, "median", True),
        "rounded": quant.round_to_ternary(w, 0.8),
        "activations": quant.quantize_activations(x, 4),
        "unpacked": pack(weights).unpack(20).dequantize(),
        "dense": Dense(w.T, wave(6)).multiply(x),
        "through": jax.value_and_grad(lambda w: (quant.straight_through(w, jnp.round(w)) ** 2).sum())(w),
    }
    for path in ("int8", "fake"):
        found[path] = jax.value_and_grad(lambda w, path=path: (quantized_matmul(x, w, path=path) ** 2).sum())(w)
    return by_path(found) | {"words": pack(weights).words.view(np.uint8)}


def initial_weights():
    return by_path(jax.jit(lambda key: init_params(Transformer(SMALL, 24), key))(jax.random.key(7)))


@jax.jit
def modules():
    model, tokens, x = Transformer(SMALL, 24), jnp.array([IDS]), wave(1, 8, 16)
    params = init_params(model, jax.random.key(7))
    rounded = quantized(attach(model.config, model.vocab_size, Compute()), params)
    once = params | {"blocks": with_entries(params["blocks"], "rounded", rounded)}
    positions = Positions(jnp.arange(8)[None], jnp.cos(wave(1, 8, 2)), jnp.sin(wave(1, 8, 2)))
    second = jax.tree.map(lambda stacked: stacked[1], once["blocks"])
    return {
        "logits": model.apply({"params": params}, tokens),
        "logits, quantized once": model.apply({"params": once}, tokens),
        "features": model.apply({"params": params}, tokens, method="features")[0],
        "ternarize": rounded["down"].dequantize(),
        "Block": model.run_layer(second, layer_at(SMALL, 1), x, positions)[0] - x,
        "BitLinear": BitLinear(5).init_with_output(jax.random.key(1), x)[0],
    }


def stored_tensors():
    stored = open_model("muon", "last")
    latent, ternary = stored.projection(1, "key")
    return {
        "embedding": stored.table("embedding", slice(3, 6)),
        "final_norm": stored.gain(None, "final_norm"),
        "ffn_sub_norm": stored.gain(1, "ffn_sub_norm"),
        "latent": latent,
        "ternary": ternary.dequantize(),
        "ids": np.array(stored.tokenizer.encode("my café sees 7 stones, naïvely.\n")),
    }


def lora_passes(tier):
    stored = open_model("lora", "last")
    corpus = prepare(as_released(PROMPTS), TokenizerConfig(), stored.tokenizer)
    rows = list(itertools.islice(training_batches(corpus, context=16, batch_size=2, seed=0), 2))
    model = attach(stored.config, stored.vocab_size, Compute(), eos_id=stored.tokenizer.eos_id)
    passes, adapters = Passes(model, stored.adapters.lora), stored.adapters.params
    device = jax.sharding.NamedSharding(jax.sharding.Mesh(jax.devices()[:1], "data"), jax.sharding.PartitionSpec())
    streaming = StreamingConfig(tier=tier, folders=("store",) if tier == "disk" else ())
    with closing(open_base(open_model("muon"), streaming, device)) as base:
        loss, grads = passes.loss_and_gradients(base, adapters, rows)
        losses = np.stack(passes.token_nll(base, adapters, [as_batch(own, None) for own in rows]))
        return {"loss": loss, "losses": losses, "logits": passes.logits(base, adapters, rows[0])[0, -2:]} | by_path(
            grads
        )
