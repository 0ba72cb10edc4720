"""One block, whose projections may be float or already ternary, run alone on a batch of its inputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from bitnet_jax.backends.attach import Accelerated
from bitnet_jax.backends.tensors import block_tensors, outer_tensors
from bitnet_jax.config import ModelConfig
from bitnet_jax.conversion.rounding import Rounded, spread
from bitnet_jax.core.model import BitLinear, Tree, locate, with_entries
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
            [each.name for each in block_tensors(stored.config, kind)] for kind in ("float", "projection")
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
    """By projection: its input, and the residual stream just before it and just after."""

    inputs: dict[str, jax.Array]
    before: dict[str, jax.Array]
    after: dict[str, jax.Array]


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
            self.config, lambda tensor: weights.gains[tensor.name], lambda tensor: _ready(weights.matrices[tensor.name])
        )
        if with_gradients:
            params = with_entries(params, "kernel", {name: _surrogate(each) for name, each in weights.matrices.items()})
        positions = locate(self.config, hidden.document_start_BT)
        return hidden._replace(x_BTD=self.model.run_layer(params, hidden.layer, hidden.x_BTD, positions)[0])

    def activations(self, weights: BlockWeights, hidden: Hidden) -> BlockActivations:
        """Under `jit`, the block is computed only as far as the part of the result that is used."""
        found, stream = BlockActivations({}, {}, {}), hidden.x_BTD

        def record(call: Any, arguments: Any, options: Any, context: Any) -> Any:
            nonlocal stream
            output, name = call(*arguments, **options), context.module.name
            is_traced_for_names = context.module.is_initializing()  # `run_layer` does that, once for each config.
            if isinstance(context.module, BitLinear) and context.method_name == "__call__" and not is_traced_for_names:
                found.inputs[name], found.before[name] = jnp.float32(arguments[0]), stream
                found.after[name] = stream = stream + output if context.module.writes_residual else stream
            return output

        with nn.intercept_methods(record):
            self.run(weights, hidden)
        return found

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
    return straight_through(matrix.steps_IO, matrix.codes_IO) * spread(matrix.scale_GO, len(matrix.steps_IO))
