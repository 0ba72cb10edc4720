"""The record of operations that the model calls, and what they take."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from bitnet_jax.quant import Dense, Floats, Packed, Quantized

Tree = dict[str, Any]


@dataclass(frozen=True)
class Ops:
    """Each has the arguments and the results of the function of its name in `reference.py`."""

    quantize: Callable[..., Quantized]
    linear: Callable[..., list[jax.Array]]
    attention: Callable[..., jax.Array]
    cached_attention: Callable[..., tuple[jax.Array, Any]]
    logits: Callable[..., jax.Array]
    cross_entropy: Callable[..., tuple[jax.Array, jax.Array]]
    gradient_norm: Callable[..., jax.Array]
    orthogonalize: Callable[..., jax.Array]
    update: Callable[..., tuple[Tree, Any]]


class Weights(NamedTuple):
    """A linear layer's float parameter, which gets the gradient, and its form ready for use. One may be None."""

    latent: jax.Array | None
    ready: Quantized | Packed | Dense | Floats | None

    @property
    def floats(self) -> Any:
        """Of a layer that isn't quantized."""
        return self.ready.values_IO if self.latent is None and isinstance(self.ready, Floats) else self.latent


class Arithmetic(NamedTuple):
    """How a linear layer multiplies. `matmul` is a path of `quant.ternary_matmul`, or "float"."""

    matmul: str
    dtype: DTypeLike
    result_dtype: DTypeLike
    quantize: Callable[[jax.Array], Quantized]
    activation_bits: int | None

    def made_ready(self, weights: Weights) -> Weights:
        if self.matmul == "float" or weights.ready is not None:
            return weights
        assert weights.latent is not None
        return Weights(weights.latent, self.quantize(weights.latent))


class Prologue(NamedTuple):
    """How a linear layer's input was made: it is `function(params, inputs)`. A kernel may redo that as it reads."""

    function: Callable[[Tree, Sequence[jax.Array]], jax.Array]
    params: Tree
    inputs: Sequence[jax.Array]
    activation: str
    """This and `eps` are from the config. If the function has been edited, it may not follow them."""
    eps: float


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Positions:
    """Where each token stands. B is 1 where all rows are alike."""

    index_BT: jax.Array
    cos_BTE: jax.Array
    sin_BTE: jax.Array
    document_start_BT: jax.Array | None = None
    count_B: jax.Array | None = None
    """With a cache: how many of each row's tokens are real. The rest is padding."""
    window: int | None = field(default=None, metadata={"static": True})
    cache_row_B: jax.Array | None = None
    """Which of the cache's rows each row continues, if not the one in its own place."""

    @property
    def first_visible_BT(self) -> jax.Array:
        """A token sees the positions from this one to its own."""
        window_start_BT = self.index_BT + 1 - self.window if self.window else jnp.zeros_like(self.index_BT)
        return jnp.maximum(window_start_BT, 0 if self.document_start_BT is None else self.document_start_BT)


class Table(Protocol):
    """A frozen embedding or head in a compact form, such as `quant.Dense`."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def rows(self, indices: jax.Array) -> jax.Array: ...

    def multiply(self, x: jax.Array) -> jax.Array: ...


class Update(NamedTuple):
    grads: Tree
    clip_factor: jax.Array
    learning_rate: jax.Array
    is_finite: jax.Array
    """If false, the weights and the optimizer stay as they are."""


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
