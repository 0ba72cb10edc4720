"""A frozen base, opened on the tier that `streaming.tier` names."""

import dataclasses
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from bitnet_jax.backends.packed import FrozenTable
from bitnet_jax.backends.tensors import Tensor, one_of_each_kind
from bitnet_jax.config import ModelConfig, StreamingConfig
from bitnet_jax.core.model import Tree, layer_at
from bitnet_jax.lora.identity import identity_of, read_base
from bitnet_jax.lora.streaming.disk import DiskReader
from bitnet_jax.lora.streaming.layout import LayerLayout, page_aligned
from bitnet_jax.lora.streaming.sources import Layers, ReadAhead, Resident
from bitnet_jax.lora.streaming.store import open_store
from bitnet_jax.system.console import format_bytes
from bitnet_jax.system.devices import Device
from bitnet_jax.weights.stored import BaseIdentity, StoredModel, outer_params, packed_table, row_ranges

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Base:
    identity: BaseIdentity
    tables: Tree
    """The variables of the model without its blocks."""
    layers: Layers
    path: dict[str, Any]
    """How the layers really come: their tier, and from a disk the drives and the kind of I/O."""
    read_layer: Callable[[int], Tree]
    layout: LayerLayout | None = None

    def close(self) -> None:
        self.layers.close()

    def without_reads(self, config: ModelConfig) -> "Base":
        """Closes this base. The result is only for timing: the first layer of a kind stands for them all."""
        first = {layer.kind: self.read_layer(layer.index) for layer in one_of_each_kind(config)}
        resident = Resident([first[layer_at(config, index).kind] for index in range(config.layers)])
        self.close()
        return dataclasses.replace(self, layers=resident)


def open_base(
    stored: StoredModel,
    config: StreamingConfig,
    sharding: jax.sharding.Sharding,
    check: Callable[[LayerLayout], None] = lambda _: None,
) -> Base:
    """`check` sees the layers' size before any of them is held."""
    return dataclasses.replace(open_layers(stored, config, sharding, check), tables=load_tables(stored, sharding))


def open_layers(
    stored: StoredModel,
    config: StreamingConfig,
    sharding: jax.sharding.Sharding | Device,
    check: Callable[[LayerLayout], None],
) -> Base:
    """A base without its tables."""
    store = open_store(stored, config.folders) if config.tier == "disk" else None
    layout, count = (
        LayerLayout(stored.config, store.float_type) if store else LayerLayout.of(stored),
        stored.config.layers,
    )
    check(layout)
    path: dict[str, Any] = {"tier": config.tier}
    held: list[Any] = []
    layers: Layers

    def place(index: int, block: np.ndarray) -> Tree:
        return jax.block_until_ready(jax.device_put(layout.view(index, block), sharding))

    if config.tier == "resident":
        identity = read_base(stored, lambda index, layer: held.append(place(index, layout.join(index, layer))))
        layers, read_layer = Resident(held), lambda index: held[index]
    else:
        if store is None:
            identity = read_base(stored, lambda index, layer: held.append(layout.join(index, layer)))
            read: Callable[[int, np.ndarray], np.ndarray] = lambda index, _: held[index]  # noqa: E731
        else:
            reader = DiskReader(store, config)
            identity, read = identity_of(stored, store.fingerprints), reader.read
            path |= {
                "drives": len(store.folders),
                "file_systems": len({folder.stat().st_dev for folder in store.folders}),
                "io": reader.io,
                "simulated_mb_per_second": config.simulated_mb_per_second,
            }
        layers = ReadAhead(
            lambda *into: place(into[0], read(*into)), count, layout.size, config.pool_size, config.drives
        )
        read_layer = lambda index: place(index, read(index, page_aligned(layout.size)))  # noqa: E731
    pool = "" if config.tier == "resident" else f", through {config.pool_size} buffer(s)"
    size = format_bytes(layout.size) + (f" in {layout.float_type}" if stored.config.weights == "float" else "")
    log.info("Base: %d frozen layers of %s, %s%s.", count, size, describe_path(path), pool)
    return Base(identity, {}, layers, path, read_layer, layout)


def describe_path(path: dict[str, Any]) -> str:
    if path["tier"] != "disk":
        return "resident" if path["tier"] == "resident" else "streamed from host memory"
    words = f"streamed from {path['drives']} folder(s) with {path['io']} I/O"
    if path["file_systems"] < path["drives"]:
        words += f", on {path['file_systems']} file system(s)"
    rate = path["simulated_mb_per_second"]
    return f"{words}, at a simulated {rate:g} MB/s each" if rate else words


def load_tables(stored: StoredModel, sharding: jax.sharding.Sharding) -> Tree:
    """The variables of the model without its blocks. A table is packed, or bfloat16 bits, where that loses nothing."""

    def table(tensor: Tensor) -> Any:
        name = tensor.name
        held = packed_table(stored, name) if stored.table_group else FrozenTable(_read_table(stored, name))
        return jax.block_until_ready(jax.device_put(held, sharding))

    params = outer_params(stored.config, stored.vocab_size, lambda tensor: stored.gain(None, tensor.name), table)
    return jax.device_put({"params": params}, sharding)


def _read_table(stored: StoredModel, name: str) -> np.ndarray:
    ranges = list(row_ranges(stored.vocab_size))

    def bits(rows: slice) -> np.ndarray:
        return np.ascontiguousarray(stored.table(name, rows), np.float32).view(np.uint32)

    is_narrow = not any((bits(rows) & 0xFFFF).any() for rows in ranges)
    dtype = np.dtype(np.uint16 if is_narrow else np.float32)
    table = page_aligned(stored.vocab_size * stored.config.width * dtype.itemsize).view(dtype)
    table = table.reshape(stored.vocab_size, -1)
    for rows in ranges:
        table[rows] = bits(rows) >> 16 if is_narrow else bits(rows).view(np.float32)
    return table
