"""One block, whose projections may be float or already ternary, run alone on a batch of its inputs."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from bitnet_jax.config import ModelConfig
from bitnet_jax.conversion.rounding import Rounded, codes_of, spread
from bitnet_jax.model import BitLinear, Block, Compute
from bitnet_jax.model.positions import locate_rows
from bitnet_jax.model.tensors import block_tensors
from bitnet_jax.quant import Floats, Quantized, straight_through
from bitnet_jax.weights.latent import effective_weights
from bitnet_jax.weights.stored import StoredModel
from bitnet_jax.weights.variables import block_variables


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
    """A batch of rows, between two blocks."""

    x_BTD: jax.Array
    document_start_BT: jax.Array


class Traffic(NamedTuple):
    """By projection: what it read, and the residual stream just before it and just after."""

    inputs: dict[str, jax.Array]
    before: dict[str, jax.Array]
    after: dict[str, jax.Array]


@dataclass(frozen=True)
class BlockRunner:
    config: ModelConfig
    compute: Compute

    @partial(jax.jit, static_argnums=0)
    def __call__(self, weights: BlockWeights, hidden: Hidden) -> Hidden:
        return self.run(weights, hidden)

    def run(self, weights: BlockWeights, hidden: Hidden, with_gradients: bool = False) -> Hidden:
        variables = block_variables(
            self.config, lambda tensor: weights.gains[tensor.name], lambda tensor: _ready(weights.matrices[tensor.name])
        )
        if with_gradients:
            variables["params"] |= {name: {"kernel": _surrogate(each)} for name, each in weights.matrices.items()}
        positions = locate_rows(self.config, hidden.document_start_BT)
        output: Any = Block(self.config, self.compute).apply(variables, hidden.x_BTD, positions)
        return hidden._replace(x_BTD=output[0])

    def listen(self, weights: BlockWeights, hidden: Hidden) -> Traffic:
        """Under `jit`, the block is computed only as far as the part of the result that is used."""
        writers = {each.name for each in block_tensors(self.config, "projection") if each.writes_residual}
        traffic, stream = Traffic({}, {}, {}), hidden.x_BTD

        def record(call: Any, arguments: Any, options: Any, context: Any) -> Any:
            nonlocal stream
            output, name = call(*arguments, **options), context.module.name
            if isinstance(context.module, BitLinear) and context.method_name == "__call__":
                traffic.inputs[name], traffic.before[name] = jnp.float32(arguments[0]), stream
                traffic.after[name] = stream = stream + output if name in writers else stream
            return output

        with nn.intercept_methods(record):
            self.run(weights, hidden)
        return traffic


def _ready(matrix: Any) -> Quantized | Floats:
    if not isinstance(matrix, Rounded):
        return Floats(matrix)
    steps_IO, scale_GO = jax.lax.stop_gradient(matrix)
    return Quantized(codes_of(steps_IO).astype(jnp.int8), scale_GO)


def _surrogate(matrix: Rounded) -> jax.Array:
    """Takes the matmul's gradient to the scales, and straight through the rounding to the steps."""
    steps_IO, scale_GO = matrix
    return straight_through(steps_IO, codes_of(steps_IO)) * spread(scale_GO, len(steps_IO))
