"""Small programs that use only names that release 0.1.0 offered.

record.py runs them on the release and keeps their results; the tests run them on this code. Paths are relative to a
folder that holds the content of stored.tar.xz.
"""

import itertools
import json
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import bitnet_jax
from bitnet_jax import quant
from bitnet_jax.config import DataConfig, ModelConfig, SourceConfig, StreamingConfig, TokenizerConfig
from bitnet_jax.data import evaluation_batches, prepare, training_batches
from bitnet_jax.formats import open_model
from bitnet_jax.model import BitLinear, Block, Compute, Transformer, init_params, ternarize
from bitnet_jax.streaming import Passes, open_base

# Another CPU may round an activation to the next int8 code, so these allow for more than float32's own error.
# Many such roundings move a run's logits or losses by up to 3e-3, and an untrained model's outputs or a gradient by
# 9e-3. A lost norm moves the logits by 8e-3, and batches that are off by a row move the losses by 1.4e-2.
RUN_TOLERANCE = 5e-3
MODULE_TOLERANCE = 2e-2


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
RUNS = ("muon", "adamw", "lora")
MODELS = (
    *RUNS,
    "exports/hf",
    "exports/hf-latent",
    "exports/peft",
    "exports/q4.gguf",
    "exports/tq2.gguf",
    "exports/tq1.gguf",
)
IDS = [5, 17, 3, 20, 8, 8, 13, 2]
SMALL = ModelConfig(width=16, layers=2, heads=4, kv_heads=2, ffn=24, context=8, tie_head=False)

ABLATION = {
    "base": "configs/adamw.yaml",
    "settings": {"model.width": 8, "model.ffn": 8, "model.layers": 1, "train.steps": 4, "eval.every": 0},
    "arms": {"ternary": {}, "Float twin": {"model.weights": "float"}},
    "seeds": [0, 1],
    "baseline": "ternary",
    "compare": "final",
    "parallel": 1,
    "in_process": True,
    "dir": "ablation",
}
PROBE = """--config configs/adamw.yaml dir=probe batches=[1,2] micro_batch=1 warmup_steps=1 timed_steps=2 rest_seconds=0
    time_cap_seconds=600 idle_wait_seconds=1 max_busy=1 max_foreign_read_bytes=1e15 model.layers=1 --json"""


def by_path(tree):
    leaves = jax.tree_util.tree_leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


def wave(*shape):
    return np.sin(np.arange(np.prod(shape)) ** 2 % 1009).reshape(shape).astype(np.float32)


def training_order(name):
    data, options = ORDERS[name]
    corpus = prepare(data, TokenizerConfig(kind="byte"))
    with closing(training_batches(corpus, **{"context": 8, "batch_size": 4, "seed": 0} | options)) as batches:
        return {"tokens": np.stack(list(itertools.islice(batches, 30)))}


def evaluation_order():
    [stream] = prepare(PROMPTS, TokenizerConfig(kind="byte")).validation.values()
    found = {}
    for name, rows in (("all", None), ("some", [2, 0])):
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
        "unpacked": quant.pack(weights).unpack(20).dequantize(),
        "dense": quant.Dense(w.T, wave(6)).multiply(x),
        "through": jax.value_and_grad(lambda w: (quant.straight_through(w, jnp.round(w)) ** 2).sum())(w),
    }
    for path in ("int8", "fake"):
        found[path] = jax.value_and_grad(lambda w, path=path: (quant.ternary_matmul(x, w, path=path) ** 2).sum())(w)
    return by_path(found) | {"words": quant.pack(weights).words.view(np.uint8)}


def initial_weights():
    return by_path(jax.jit(lambda key: init_params(Transformer(SMALL, 24), key))(jax.random.key(7)))


class Positions(NamedTuple):
    """What a Block takes. The release offered no function that makes one."""

    index_BT: Any
    first_visible_BT: Any
    cos_BTE: Any
    sin_BTE: Any
    count_B: Any = None


@jax.jit
def modules():
    model, tokens, x = Transformer(SMALL, 24, Compute("float32", "int8")), jnp.array([IDS]), wave(1, 8, 16)
    params = init_params(model, jax.random.key(7))
    quantized = ternarize(params, model)
    index = jnp.arange(8)[None]
    positions = Positions(index, 0 * index, jnp.cos(wave(1, 8, 2)), jnp.sin(wave(1, 8, 2)))
    block_output, cache = Block(SMALL).apply({"params": jax.tree.map(lambda p: p[1], params["blocks"])}, x, positions)
    assert cache is None
    return {
        "logits": model.apply({"params": params}, tokens),
        "logits, quantized once": model.apply({"params": params, "quantized": quantized}, tokens),
        "features": model.apply({"params": params}, tokens, method="features")[0],
        "ternarize": quantized["blocks"]["down"]["kernel"].dequantize(),
        "Block": block_output - x,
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
    corpus = prepare(PROMPTS, TokenizerConfig(), stored.tokenizer)
    rows = list(itertools.islice(training_batches(corpus, context=16, batch_size=2, seed=0), 2))
    model = Transformer(stored.config, stored.vocab_size, eos_id=stored.tokenizer.eos_id)
    passes, adapters = Passes(model, stored.adapters.lora), stored.adapters.params
    device = jax.sharding.NamedSharding(jax.sharding.Mesh(jax.devices()[:1], "data"), jax.sharding.PartitionSpec())
    streaming = StreamingConfig(tier=tier, folders=("store",) if tier == "disk" else ())
    with closing(open_base(open_model("muon"), streaming, device)) as base:
        loss, grads = passes.loss_and_gradients(base, adapters, rows)
        losses = np.stack(passes.token_losses(base, adapters, rows))
        return {"loss": loss, "losses": losses, "logits": passes.logits(base, adapters, rows[0])[0, -2:]} | by_path(
            grads
        )


def outputs_of(name):
    model = bitnet_jax.load(name, precision="float32")
    score = model.evaluate(["text/questions.jsonl" if name in ("adamw", "lora") else "text/c.txt"])
    return {"logits": model.logits(IDS), "loss": score.loss, "bits_per_byte": score.bits_per_byte}


def resumed(name):
    """The whole history of a run, after it has been trained to its end from its own config.yaml."""
    result = bitnet_jax.train(bitnet_jax.load_config(f"{name}/config.yaml"))
    assert result.status == "completed"
    rows = [json.loads(line) for line in Path(name, "metrics.jsonl").read_text().splitlines()]
    keys = ("loss", "val_loss", "learning_rate", "tokens_seen")
    return {key: np.array([row[key] for row in rows if key in row]) for key in keys}


def ablation_table():
    arms = bitnet_jax.ablate(ABLATION).arms
    twin = arms["Float twin"]
    return {
        "final": np.array([arm.final.mean for arm in arms.values()]),
        "difference": np.array([twin.difference.mean, twin.difference.margin]),
        "verdict": np.array(twin.verdict),
        "run_dirs": np.array([Path(run.run_dir).parent.name for arm in arms.values() for run in arm.runs]),
    }
