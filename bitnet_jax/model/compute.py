"""How a model is computed, as opposed to what it is."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax

Tree = dict[str, Any]


@dataclass(frozen=True)
class Compute:
    """What the settings that say `auto` resolve to. `kernels` is the native kernels' variant, if any is in use."""

    precision: str = "float32"
    matmul: str = "int8"
    backward: str = "float"
    attention: str = "dense"
    kernels: str | None = None
    unroll: bool = False
    """Whether the layers run as a Python loop, not a scan."""

    @property
    def native(self) -> str | None:
        """The kernels' variant, if the projections, the head and the update run on it."""
        return self.kernels if self.matmul == "native" else None


class Placement:
    """Where a mesh steers the compiler. This base class, for one device, changes nothing."""

    @property
    def batch_shards(self) -> int:
        return 1

    def activations(self, x_BTD: jax.Array) -> jax.Array:
        return x_BTD

    def layer(self, quantized: Tree) -> Tree:
        """One layer's quantized weights, about to be used."""
        return quantized

    def head(self, head_VD: jax.Array) -> jax.Array:
        return head_VD

    def everywhere(self, x: jax.Array) -> jax.Array:
        """A copy on each device, so that every host can read it."""
        return x

    def on_each_shard(self, attend: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
        """Wraps a function of (q, k, v, first_visible) that the compiler can't partition by itself."""
        return attend
