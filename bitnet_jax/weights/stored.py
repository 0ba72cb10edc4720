"""A model as any format holds it. Tensors are read one at a time, so that a packed model is never expanded whole."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from flax.traverse_util import unflatten_dict

from bitnet_jax.backends.packed import Packed, PackedTable, pack_table
from bitnet_jax.backends.tensors import Tensor, block_tensors, outer_tensors, projection_shapes
from bitnet_jax.config import DataConfig, LoraConfig, ModelConfig
from bitnet_jax.core.model import Tree
from bitnet_jax.core.quant import Quantized
from bitnet_jax.data.rendering.conventions import Conventions
from bitnet_jax.data.tokenizers.base import Tokenizer
from bitnet_jax.errors import InputError

_ROWS_AT_ONCE = 1024
T = TypeVar("T")
Read = Callable[[Tensor], Any]


class MissingTensorError(InputError):
    def __init__(self, name: str) -> None:
        super().__init__(
            f"The stored model has no {name}, which the model's code now asks for. Undo that edit to load it, or "
            "name it in model.init_from, which starts added tensors afresh."
        )


class Projection(NamedTuple):
    """[..., inputs, outputs] in NumPy. A float one has only `latent`, and a packed one only `ternary`.

    `ternary` holds the codes, on whatever grid, and scales of the shape that the model's config calls for.
    """

    latent: np.ndarray | None
    ternary: Quantized | None

    @property
    def frozen(self) -> Any:
        return self.ternary or self.latent

    @property
    def matrices(self) -> "list[Projection]":
        """Each expert's, or the one."""
        if (first := jax.tree.leaves(self)[0]).ndim == 2:
            return [self]
        return [jax.tree.map(itemgetter(expert), self) for expert in range(len(first))]


@dataclass(frozen=True)
class BaseIdentity:
    """Which model some adapters belong to. Two that share a fingerprint are the same."""

    origin: str
    stamp: str | None
    fingerprints: list[str]


class Adapters(NamedTuple):
    lora: LoraConfig
    params: Tree
    """As in `lora.adapters`, in NumPy."""
    base: BaseIdentity


@dataclass(frozen=True, eq=False)
class StoredModel:
    origin: str
    config: ModelConfig
    vocab_size: int
    """The embedding's rows. They may outnumber the tokenizer's tokens."""
    tokenizer: Tokenizer
    table: Callable[[str, slice], np.ndarray]
    """Some rows of "embedding", or of an untied "head", in float32."""
    gain: Callable[[int | None, str], np.ndarray]
    """A norm's gain or any other float tensor, by layer and name: (0, "ffn_norm"), or (None, "final_norm")."""
    projection: Callable[[int, str], Projection]
    """A layer's matrix by its name, such as "query"."""
    conventions: Conventions = Conventions()
    reading: DataConfig = DataConfig()
    """How the training text was read, where that is known."""
    adapters: Adapters | None = None
    """If there are any, the tensors above are their base's."""
    stamp: str | None = None
    """Changes whenever the weights may have, and is known without reading them."""
    packed: Callable[[int, str], Packed] | None = None
    """A faster way to a packed projection, if the source has one."""
    checkpoint: int | None = None
    """The step, if it comes from the run at `origin`."""
    source_context: int | None = None
    """Of the model that it was tuned from, which may be longer than its own."""
    table_group: int | None = None
    """If the embedding and the head are ternary too: how many neighbours in a row share a scale."""
    as_floats: "StoredModel | None" = None
    """If it is a float checkpoint whose values turned out to be ternary: the same model, read as floats."""
    merged_adapters: Adapters | None = None
    """Those of a run with `lora.ternary`. The tensors above already include them."""

    @property
    def longest_context(self) -> int:
        """Tuning on short rows doesn't unlearn long ones. A window does."""
        return self.config.context if self.config.window else max(self.config.context, self.source_context or 0)


def by_expert(config: ModelConfig, read: Callable[[int, str, Any], T]) -> Callable[[int, str], T]:
    """A StoredModel's `projection`, from `read(layer, name, expert)`. The expert is None for a plain matrix."""

    def projection(layer: int, name: str) -> T:
        if len(shape := projection_shapes(config).get(name, ())) < 3:
            return read(layer, name, None)
        return jax.tree.map(lambda *each: np.stack(each), *(read(layer, name, expert) for expert in range(shape[0])))

    return projection


def row_ranges(rows: int) -> Iterator[slice]:
    """For reading a table a little at a time."""
    return (slice(start, min(start + _ROWS_AT_ONCE, rows)) for start in range(0, rows, _ROWS_AT_ONCE))


def packed_table(stored: StoredModel, name: str) -> PackedTable:
    assert stored.table_group
    pieces = (stored.table(name, rows) for rows in row_ranges(stored.vocab_size))
    return pack_table(pieces, (stored.vocab_size, stored.config.width), stored.table_group)


def block_params(config: ModelConfig, layer: int, floats: Read, projections: Read) -> Tree:
    """`projections` gives an array for a float projection, and otherwise its rounded form."""
    flat = {tensor.path: floats(tensor) for tensor in block_tensors(config, "float", layer)}
    for tensor in block_tensors(config, "projection", layer):
        weights = projections(tensor)
        flat[*tensor.path[:-1], "kernel" if hasattr(weights, "dtype") else "rounded"] = weights
    return unflatten_dict(flat)


def outer_params(config: ModelConfig, vocab_size: int, floats: Read, tables: Read) -> Tree:
    """Of a model that has no blocks yet."""
    readers = ("float", floats), ("table", tables)
    flat = {tensor.path: read(tensor) for kind, read in readers for tensor in outer_tensors(config, vocab_size, kind)}
    return unflatten_dict(flat) | {"blocks": ()}
