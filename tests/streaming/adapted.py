"""Adapters for the tests. The second matrix is non-zero, or the first would have no gradient."""

from functools import partial

import jax
import numpy as np

from bitnet_jax.backends.tensors import projection_shapes
from bitnet_jax.config import Config, LoraConfig
from bitnet_jax.core.objectives import Objective
from bitnet_jax.data.batch import as_batch
from bitnet_jax.lora.adapters import as_params, attached
from bitnet_jax.lora.passes import LayerwisePasses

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


class Passes(LayerwisePasses):
    """For micro-batches of ids with their flags, and the cross-entropy."""

    def __init__(self, model, lora):
        super().__init__(model, partial(attached, lora), Objective(Config()))

    def loss_and_gradients(self, base, adapters, rows, recompute=True):
        batches = [as_batch(own, None) for own in rows]
        token_weight = np.float32(1 / sum(batch.targets[1].sum() for batch in batches))
        inputs = [(batch, None) for batch in batches]
        (loss, _), grads = super().loss_and_gradients(base, adapters, inputs, token_weight, recompute)
        return loss, grads

    def logits(self, base, adapters, rows):
        [x] = self.last_states(base, adapters, [batch := as_batch(rows, None)])
        (hidden, head), _ = self._features(base.tables, batch, None, x)
        return head.logits(hidden)
