"""Adapters for the tests. The second matrix is non-zero, or the first would have no gradient."""

import jax
import numpy as np

from bitnet_jax.config import LoraConfig
from bitnet_jax.lora.adapters import as_params
from bitnet_jax.model.tensors import projection_shapes

LORA = LoraConfig(rank=3, alpha=4.5)
BASE = "random:width=32,layers=5,heads=4,kv_heads=2,ffn=72"


def random_adapters(config, lora=LORA):
    rng = np.random.default_rng(1)

    def draw(*shape):
        return np.float32(rng.normal(0, 0.1, (config.layers, *shape)))

    shapes = {name: shape for name, shape in projection_shapes(config).items() if name in lora.targets}
    return as_params({name: (draw(i, lora.rank), draw(lora.rank, o)) for name, (i, o) in shapes.items()})


def one_device():
    return jax.sharding.NamedSharding(jax.sharding.Mesh(jax.devices()[:1], "data"), jax.sharding.PartitionSpec())
