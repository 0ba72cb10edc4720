"""One block, whose projections may be float or already ternary, run alone on a batch of its inputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from bitnet_jax.backends.attach import Accelerated
from bitnet_jax.backends.tensors import block_tensors, first_of_kind, outer_tensors
from bitnet_jax.config import ModelConfig
from bitnet_jax.conversion.rounding import Rounded, spread
from bitnet_jax.core.model import BitLinear, Sublayer, Tree, locate, with_entries
from bitnet_jax.core.objectives import Batch, Head
from bitnet_jax.core.quant import Quantized, straight_through
from bitnet_jax.weights.latent import effective_weights
from bitnet_jax.weights.stored import StoredModel, block_params


class BlockWeights(NamedTuple):
    gains: dict[str, jax.Array]
    matrices: dict[str, Any]
    """Each is a float array or `Rounded`."""

    @staticmethod
    def of(stored: StoredModel, layer: int) -> "BlockWeights":
        gains, matrices = (
            [each.name for each in block_tensors(stored.config, kind, layer)] for kind in ("float", "projection")
        )
        return BlockWeights(
            {name: jnp.asarray(stored.gain(layer, name)) for name in gains},
            {name: jnp.asarray(effective_weights(stored.projection(layer, name))) for name in matrices},
        )


class Hidden(NamedTuple):
    """A batch of rows on its way into `layer`."""

    x_BTD: jax.Array
    document_start_BT: jax.Array
    layer: Any = None


class BlockActivations(NamedTuple):
    """By projection: what it was called with, and the residual stream around those whose output is added to it."""

    inputs: dict[str, tuple[jax.Array, ...]]
    before: dict[str, jax.Array]
    after: dict[str, jax.Array]
    output: Any = None


class OuterWeights(NamedTuple):
    """The parts of the model before and after its blocks. They stay float."""

    tables: Tree
    gain_D: jax.Array

    @staticmethod
    def of(stored: StoredModel) -> "OuterWeights":
        names = [tensor.name for tensor in outer_tensors(stored.config, stored.vocab_size, "table")]
        tables = {name: jnp.asarray(stored.table(name, slice(0, stored.vocab_size))) for name in names}
        return OuterWeights(tables, jnp.asarray(stored.gain(None, "final_norm")))

    @property
    def variables(self) -> Tree:
        return {"params": self.tables | {"final_norm": {"gain": self.gain_D}, "blocks": ()}}


@dataclass(frozen=True)
class BlockRunner:
    model: Accelerated

    @property
    def config(self) -> ModelConfig:
        return self.model.config

    @partial(jax.jit, static_argnums=0)
    def __call__(self, weights: BlockWeights, hidden: Hidden) -> Hidden:
        return self.run(weights, hidden)

    def run(self, weights: BlockWeights, hidden: Hidden, with_gradients: bool = False) -> Hidden:
        params = block_params(
            self.config,
            first_of_kind(self.config, hidden.layer),
            lambda tensor: weights.gains[tensor.name],
            lambda tensor: _ready(weights.matrices[tensor.name]),
        )
        if with_gradients:
            params = with_entries(params, "kernel", {name: _surrogate(each) for name, each in weights.matrices.items()})
        positions = locate(self.config, hidden.document_start_BT)
        return hidden._replace(x_BTD=self.model.run_layer(params, hidden.layer, hidden.x_BTD, positions)[0])

    def activations(self, weights: BlockWeights, hidden: Hidden) -> BlockActivations:
        """Under `jit`, the block is computed only as far as the part of the result that is used."""
        found, outputs = BlockActivations({}, {}, {}), dict[str, jax.Array]()

        def record(call: Any, arguments: Any, options: Any, context: Any) -> Any:
            output, module = call(*arguments, **options), context.module
            if context.method_name != "__call__" or module.is_initializing():  # `run_layer` traces names once.
                return output
            if isinstance(module, BitLinear):
                name = "/".join(module.path)
                found.inputs[name], outputs[name] = (jnp.float32(arguments[0]), *arguments[1:]), output
            if isinstance(module, Sublayer):
                for name in [name for name, own in outputs.items() if own is jax.tree.leaves(output)[0]]:
                    found.before[name], found.after[name] = arguments[0], arguments[0] + outputs[name]
            return output

        with nn.intercept_methods(record):
            return found._replace(output=self.run(weights, hidden).x_BTD)

    @partial(jax.jit, static_argnums=0)
    def embed(self, outer: OuterWeights, batch: Batch) -> Hidden:
        tokens_BT, document_start_BT = batch.inputs
        x_BTD = self.model.bind(outer.variables).embed(tokens_BT, locate(self.config, document_start_BT))
        return Hidden(x_BTD, document_start_BT)

    def features(self, outer: OuterWeights, hidden: Hidden) -> tuple[jax.Array, Head]:
        model = self.model.clone(dtype="float32").bind(outer.variables)
        return model.finish(hidden.x_BTD), model.head()

    def loss(self, outer: OuterWeights, outputs: Sequence[Hidden], batches: Sequence[Batch]) -> float:
        """Given the last block's outputs for these batches."""
        total = sum(self._summed_nll(outer, *pair) for pair in zip(outputs, batches, strict=True))
        return float(total / max(sum(batch.targets[1].sum() for batch in batches), 1))

    @partial(jax.jit, static_argnums=0)
    def _summed_nll(self, outer: OuterWeights, hidden: Hidden, batch: Batch) -> jax.Array:
        hidden_BTD, head = self.features(outer, hidden)
        return head.cross_entropy(hidden_BTD, *batch.targets)[0]


def _ready(matrix: Any) -> Any:
    if not isinstance(matrix, Rounded):
        return matrix
    matrix = jax.lax.stop_gradient(matrix)
    return Quantized(matrix.codes_IO.astype(jnp.int8), matrix.scale_GO)


def _surrogate(matrix: Rounded) -> jax.Array:
    """Takes the matmul's gradient to the scales, and straight through the rounding to the steps."""
    return straight_through(matrix.steps_IO, matrix.codes_IO) * spread(matrix.scale_GO, matrix.steps_IO.shape[-2])
