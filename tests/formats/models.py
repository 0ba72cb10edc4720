"""Models and texts for the tests of export and import."""

import dataclasses
import functools
import json
import random
import sysconfig
from pathlib import Path

import jax
import numpy as np

from bitnet_jax.backends.tensors import block_tensors
from bitnet_jax.config import ModelConfig, RopeScaling
from bitnet_jax.core.quant import Quantized
from bitnet_jax.data.tokenizers.bpe import train_bpe
from bitnet_jax.data.tokenizers.simple import ByteTokenizer
from bitnet_jax.formats import StoredModel
from bitnet_jax.weights.stored import Projection

SMALL = ModelConfig(width=32, layers=2, heads=4, kv_heads=2, ffn=64, context=16)
QWEN3 = {"head_dim": 16, "qk_norm": True, "sub_norms": False}
BONSAI = (
    "random:width=256,layers=2,kv_heads=2,ffn=384,sub_norms=false,scale_group=128,table_group=128,activation_bits=null"
)
LINEAR, YARN = RopeScaling("linear", 4), RopeScaling("yarn", 4, 32)
LLAMA3 = RopeScaling("llama3", 8, 48, high_freq_factor=6)
GRIDS = {"absmean": (1, -1, 1), "two_bit": (1, -2, 1), "four_bit": (0.4, -8, 7), "eight_bit": (0.02, -128, 127)}
AWKWARD_TEXTS = [
    "",
    " ",
    "  two  spaces ",
    "\n\n\tx\r\n",
    "naïve café 日本語 🙂",
    "<0x41> 12345",
    "it's , . n't",
    " " * 37,
]


def python_source(*modules):
    folder = Path(sysconfig.get_path("stdlib"))
    return "".join((folder / f"{module}.py").read_text(encoding="utf-8") for module in modules)


def probe_texts():
    rng = random.Random(0)
    noise = ["".join(rng.choices(" \n_-=#self(é.:'1", k=60)) for _ in range(200)]
    return [*AWKWARD_TEXTS, python_source("textwrap")[:12_000], *noise]


@functools.cache
def bpe():
    return train_bpe([python_source("argparse")], 600)


def norm_sizes(config):
    return {tensor.name: tensor.shape[0] for tensor in block_tensors(config, "float")}


def random_model(tokenizer=None, spare_rows=0, **settings):
    """With its quantizer written out here, and gains that aren't 1."""
    config, tokenizer = dataclasses.replace(SMALL, **settings), tokenizer or ByteTokenizer()
    rng, rows = np.random.default_rng(0), tokenizer.vocab_size + spare_rows

    def draw(*shape):
        return rng.standard_normal(shape, np.float32) * np.float32(0.1)

    def projection(layer, name, shape):
        if len(shape) > 2:
            return jax.tree.map(
                lambda *each: np.stack(each), *(projection(layer, name, shape[1:]) for _ in range(shape[0]))
            )
        latent = draw(*shape)
        if config.is_float(layer, name):
            return Projection(latent, None)
        scale = np.abs(latent).mean(keepdims=True)
        if config.per_channel or config.scale_group:
            latent *= np.exp(5 * draw(shape[1]))
            scale = np.abs(latent).reshape(-1, config.scale_group or shape[0], shape[1]).mean(1)
        factor, lowest, highest = GRIDS[config.quantizer]
        scale = scale * np.float32(factor)
        codes = np.clip(np.rint(latent / np.repeat(scale, shape[0] // len(scale), axis=0)), lowest, highest)
        return Projection(latent, Quantized(codes.astype(np.int8), scale))

    layers = range(config.layers)
    tables = {name: draw(rows, config.width) for name in ("embedding", "head")}
    gains = {
        (layer, each.name): 1 + draw(*each.shape)
        if "norm" in each.name
        else 4 * draw(*each.shape) - 2 * (each.name == "a_log")
        for layer in layers
        for each in block_tensors(config, "float", layer)
    }
    gains[None, "final_norm"] = 1 + draw(config.width)
    matrices = {
        (layer, each.name): projection(layer, each.name, each.shape)
        for layer in layers
        for each in block_tensors(config, "projection", layer)
    }
    readers = (lambda name, rows: tables[name][rows], lambda *key: gains[key], lambda *key: matrices[key])
    return StoredModel("a test", config, rows, tokenizer, *readers)


def weights_of(projection):
    """What a projection multiplies by, in float64."""
    if projection.ternary is None:
        return np.float64(projection.latent)
    codes, scale = projection.ternary
    return codes * np.repeat(np.float64(scale), len(codes) // len(scale), axis=0)


def edit_json(path, /, **changes):
    path.write_text(json.dumps(json.loads(path.read_text(encoding="utf-8")) | changes))


def relative_error(found, expected):
    return np.linalg.norm(np.asarray(found) - np.asarray(expected)) / np.linalg.norm(expected)
