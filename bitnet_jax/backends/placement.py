"""The device mesh, and where each array lives on it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from bitnet_jax.backends.tensors import Tensor, block_tensors
from bitnet_jax.config import Config, ModelConfig
from bitnet_jax.core.model import Tree, entries, with_entries
from bitnet_jax.core.quant import Quantized
from bitnet_jax.errors import InputError
from bitnet_jax.system.devices import Device

AXES = ("data", "fsdp", "tensor")
BATCH_AXES = ("data", "fsdp")


def make_mesh(config: Config, devices: Sequence[Device]) -> Mesh:
    sizes = _axis_sizes(config, len(devices))
    _check_divisibility(config, sizes)
    count = math.prod(sizes.values())
    if count < len(devices) and jax.process_count() > 1:
        raise InputError(f"The mesh takes {count} of {len(devices)} devices. With several hosts it must take them all.")
    if devices[0].platform == "tpu" and count == len(devices):
        grid = mesh_utils.create_device_mesh(tuple(sizes.values()), devices, allow_split_physical_axes=True)
    else:
        grid = np.array(devices[:count]).reshape(tuple(sizes.values()))
    return Mesh(grid, AXES, axis_types=(AxisType.Auto,) * len(AXES))


def _axis_sizes(config: Config, available: int) -> dict[str, int]:
    sizes = {axis: getattr(config.mesh, axis) for axis in AXES}
    if -1 in (sizes["fsdp"], sizes["tensor"]):
        sizes["data"] = abs(sizes["data"])
    fixed = abs(math.prod(sizes.values()))
    if fixed > available or (-1 in sizes.values() and available % fixed):
        asked = ", ".join(f"mesh.{axis}={size}" for axis, size in sizes.items())
        raise InputError(f"{asked} doesn't fit the {available} device(s) that JAX has. Their product must divide it.")
    return {axis: available // fixed if size == -1 else size for axis, size in sizes.items()}


def _check_divisibility(config: Config, sizes: dict[str, int]) -> None:
    model, train = config.model, config.train
    shards = sizes["data"] * sizes["fsdp"]
    if train.batch_size % (train.accumulate * shards):
        raise InputError(
            f"train.batch_size ({train.batch_size}) must be a multiple of {train.accumulate * shards}: it is split "
            f"into {train.accumulate} micro-batch(es) over {shards} devices. Change it, or use fewer with mesh.data."
        )
    splits = [
        ("fsdp", "model.width", model.width),
        ("tensor", "model.heads", model.heads),
        ("tensor", "model.ffn", model.ffn),
        ("tensor", "the width of the KV heads", model.kv_head_count * model.head_size),
    ]
    for axis, name, size in splits:
        if size % sizes[axis]:
            raise InputError(f"mesh.{axis} ({sizes[axis]}) must divide {name} ({size}). Change one of them.")


@dataclass(frozen=True)
class Placement:
    """Without a mesh, or with one device, it constrains nothing."""

    mesh: Any = None
    config: ModelConfig = ModelConfig()

    @property
    def is_alone(self) -> bool:
        return self.mesh is None or self.mesh.size == 1

    @property
    def batch_shards(self) -> int:
        return 1 if self.is_alone else self.mesh.shape["data"] * self.mesh.shape["fsdp"]

    def sharding(self, *axes: Any) -> NamedSharding:
        return NamedSharding(self.mesh, P(*axes))

    def state_shardings(self, state: Any) -> Any:
        """By name, so an optimizer's moments lie where their parameters do."""

        def of_leaf(path: tuple[Any, ...], leaf: jax.ShapeDtypeStruct) -> NamedSharding:
            names = [getattr(key, "key", "") for key in path]
            for tensor in block_tensors(self.config, "projection"):
                if tuple(names[-len(tensor.path) - 1 :]) == ("blocks", *tensor.path) and leaf.shape[1:] == tensor.shape:
                    return self.sharding(None, *self._matrix_axes(tensor, "fsdp"))
            if names[-1] in ("embedding", "head") and leaf.ndim == 2:
                return self.sharding(self._vocab_axis(leaf.shape[0]), "fsdp")
            return self.sharding()

        return jax.tree.map_with_path(of_leaf, state)

    def with_shardings(self, shapes: Any) -> Any:
        return jax.tree.map(
            lambda leaf, sharding: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding),
            shapes,
            self.state_shardings(shapes),
        )

    def activations(self, x_BTD: jax.Array) -> jax.Array:
        return self._constrain(x_BTD, BATCH_AXES)

    def layer(self, params: Tree) -> Tree:
        """FSDP's gather, of int8 codes that were rounded where they lie with the whole matrix's scale."""
        if self.is_alone or self.mesh.shape["fsdp"] == self.mesh.shape["tensor"] == 1:
            return params
        gathered = {}
        for tensor in block_tensors(self.config, "projection"):
            if tensor.path[0] in params and isinstance(
                weights := entries(params, tensor.name).get("rounded"), Quantized
            ):
                # Without the first constraint the compiler may gather the float weights and round them afterwards.
                codes = self._constrain(weights.codes, *self._matrix_axes(tensor, "fsdp"))
                gathered[tensor.name] = weights._replace(codes=self._constrain(codes, *self._matrix_axes(tensor, None)))
        return with_entries(params, "rounded", gathered)

    def head(self, head_VD: jax.Array) -> jax.Array:
        return head_VD if self.is_alone else self._constrain(head_VD, self._vocab_axis(head_VD.shape[0]))

    def everywhere(self, x: jax.Array) -> jax.Array:
        """A copy on each device, so that every host can read it."""
        return self._constrain(x)

    def on_each_shard(self, attend: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
        """Wraps a function of (q, k, v, first_visible) that the compiler can't partition by itself."""
        if self.is_alone:
            return attend
        heads = P(BATCH_AXES, None, "tensor")
        specs: Any = {"in_specs": (heads, heads, heads, P(BATCH_AXES)), "out_specs": heads}
        sharded = jax.shard_map(attend, mesh=self.mesh, check_vma=False, **specs)

        def with_whole_heads(q: jax.Array, k: jax.Array, v: jax.Array, first_visible: jax.Array) -> jax.Array:
            copies = math.lcm(k.shape[2], self.mesh.shape["tensor"]) // k.shape[2]
            return sharded(q, jnp.repeat(k, copies, axis=2), jnp.repeat(v, copies, axis=2), first_visible)

        return with_whole_heads

    def _matrix_axes(self, tensor: Tensor, fsdp: str | None) -> list[str | None]:
        """Tensor parallelism splits the heads and the FFN's width, and FSDP the other side, of every expert alike."""
        axes = [*(None for _ in tensor.shape[2:]), *(("tensor", fsdp) if tensor.writes_residual else (fsdp, "tensor"))]
        pairs = zip(axes, tensor.shape, strict=True)
        return [axis if axis and size % self.mesh.shape[axis] == 0 else None for axis, size in pairs]

    def _vocab_axis(self, vocab_size: int) -> str | None:
        return None if vocab_size % self.mesh.shape["tensor"] else "tensor"

    def _constrain(self, x: jax.Array, *axes: Any) -> jax.Array:
        return x if self.is_alone else jax.lax.with_sharding_constraint(x, self.sharding(*axes))

    def local_rows(self, rows: int) -> list[int]:
        """The rows of a micro-batch that this host's devices hold."""
        slices = self.sharding(BATCH_AXES).addressable_devices_indices_map((rows,)).values()
        return sorted({row for index in slices if index for row in range(rows)[index[0]]})
