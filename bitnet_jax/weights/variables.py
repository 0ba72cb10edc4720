"""A StoredModel as the Flax variables of a frozen Transformer: for generating, as LoRA's base, or as a teacher."""

from collections.abc import Callable
from typing import Any

from flax.traverse_util import unflatten_dict

from bitnet_jax.config import ModelConfig
from bitnet_jax.model import Tree
from bitnet_jax.model.tensors import Tensor, block_tensors, outer_tensors
from bitnet_jax.quant import Floats, Quantized
from bitnet_jax.quant.packed_table import PackedTable, pack_table
from bitnet_jax.weights.stored import Projection, StoredModel, row_ranges

Read = Callable[[Tensor], Any]


def frozen(projection: Projection) -> Quantized | Floats:
    """A projection of a quantized model, not yet packed."""
    return projection.ternary or Floats(projection.latent)  # type: ignore[arg-type]


def packed_table(stored: StoredModel, name: str) -> PackedTable:
    assert stored.table_group
    pieces = (stored.table(name, rows) for rows in row_ranges(stored.vocab_size))
    return pack_table(pieces, (stored.vocab_size, stored.config.width), stored.table_group)


def block_variables(config: ModelConfig, floats: Read, projections: Read) -> Tree:
    return _variables(block_tensors(config, "float"), floats, block_tensors(config, "projection"), projections)


def outer_variables(config: ModelConfig, vocab_size: int, floats: Read, tables: Read) -> Tree:
    """Of a model that has no blocks yet."""
    listed = [outer_tensors(config, vocab_size, kind) for kind in ("float", "table")]
    variables = _variables(listed[0], floats, listed[1], tables)
    return variables | {"params": variables["params"] | {"blocks": ()}}


def with_blocks(outer: Tree, blocks: list[Tree], join: Callable[[list[Tree]], Any] = tuple) -> Tree:
    return {name: outer.get(name, {}) | {"blocks": join([block[name] for block in blocks])} for name in blocks[0]}


def _variables(floats: list[Tensor], read_float: Read, compact: list[Tensor], read_compact: Read) -> Tree:
    return {
        "params": unflatten_dict({tensor.path: read_float(tensor) for tensor in floats}),
        "quantized": unflatten_dict({tensor.path: read_compact(tensor) for tensor in compact}),
    }
