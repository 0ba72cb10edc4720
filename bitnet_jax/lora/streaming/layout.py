"""One layer as one block of bytes, which is how it is stored, read and handed to the device."""

import math
import mmap
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bitnet_jax.backends.grid import grid_of
from bitnet_jax.backends.packed import Packed, fits_two_bits, words_shape
from bitnet_jax.backends.tensors import Tensor, block_tensors, one_of_each_kind
from bitnet_jax.config import ModelConfig
from bitnet_jax.core.model import Tree, layer_at
from bitnet_jax.core.quant import Quantized, Quantizer
from bitnet_jax.weights.stored import StoredModel, block_params

PAGE_BYTES = 4096
"""Direct I/O reads whole pages."""
_ARRAY_ALIGNMENT = 64  # With less, JAX would copy an array that it could share with NumPy.


def page_aligned(size: int) -> np.ndarray:
    """Zero bytes, which take no memory until they are written."""
    try:
        return np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), np.uint8)
    except OSError as error:
        raise MemoryError(f"can't allocate {size:,} bytes") from error


class LayerLayout:
    """A block's frozen parameters, one array after another: the floats and then the projections, each by name.

    `float_type` is that of the projections that aren't quantized. Every layer takes the `size` of the largest kind.
    """

    def __init__(self, config: ModelConfig, float_type: str = "float32") -> None:
        def array(dtype: str, *shape: int) -> Any:
            return jax.ShapeDtypeStruct(shape, jnp.dtype(dtype))

        def projection(tensor: Tensor) -> Any:
            *experts, inputs, outputs = tensor.shape
            if config.weights == "float" or tensor.name in config.float_projections:
                return array(float_type, *tensor.shape)
            groups = Quantizer.of(config).scale_shape(inputs, outputs)[0]
            if not is_packed:
                return Quantized(array("i1", *tensor.shape), array("<f4", *experts, groups, outputs))
            scale = array("<f4", *experts, *[groups] * (groups > 1), outputs)
            return Packed(array("<u4", *experts, *words_shape(inputs, outputs)), scale)

        self.float_type, is_packed = float_type, config.weights == "ternary" and fits_two_bits(grid_of(config))
        self._config, self._kinds, self.size = config, dict[str, tuple[Tree, Tree]](), 0
        for layer in one_of_each_kind(config):
            params = partial(block_params, config, layer.index)
            shapes = params(lambda tensor: array("<f4", *tensor.shape), projection)
            is_projection = params(lambda _: False, lambda tensor: jax.tree.map(lambda _: np.True_, projection(tensor)))
            leaves, structure = jax.tree.flatten(shapes)
            offsets, end = [0] * len(leaves), 0
            for index in np.argsort(jax.tree.leaves(is_projection), kind="stable"):
                offsets[index], leaf = end, leaves[index]
                end += math.ceil(leaf.size * leaf.dtype.itemsize / _ARRAY_ALIGNMENT) * _ARRAY_ALIGNMENT
            self._kinds[layer.kind] = shapes, jax.tree.unflatten(structure, offsets)
            self.size = max(self.size, math.ceil(end / PAGE_BYTES) * PAGE_BYTES)

    @staticmethod
    def of(stored: StoredModel) -> "LayerLayout":
        """A float model takes 16 bits a weight where that is exact, as it is for most that are published."""
        config = stored.config
        exact = ["bfloat16", "float16"] if config.weights == "float" else []
        for layer, name in (
            (layer, each.name) for each in block_tensors(config, "projection") for layer in each.layers
        ):
            if not exact:
                break
            values: Any = stored.projection(layer, name).latent
            with np.errstate(over="ignore"):
                # The first row rules a type out at little cost.
                exact = [kind for kind in exact if _fits(values[:1], kind) and _fits(values, kind)]
        return LayerLayout(config, *exact[:1])

    def shapes(self, index: int) -> Tree:
        return self._kinds[layer_at(self._config, index).kind][0]

    def view(self, index: int, block: np.ndarray) -> Tree:
        """A layer's parameters, as arrays that share the block's memory."""
        shapes, offsets = self._kinds[layer_at(self._config, index).kind]
        return jax.tree.map(lambda leaf, at: np.ndarray(leaf.shape, leaf.dtype, block.data, at), shapes, offsets)

    def join(self, index: int, layer: Tree) -> np.ndarray:
        block = page_aligned(self.size)
        jax.tree.map(np.copyto, self.view(index, block), layer)
        return block


def widened(layer: Tree) -> Tree:
    """A float base may be held in 16 bits, and the kernels take float32."""
    return jax.tree.map(lambda x: jnp.float32(x) if jnp.issubdtype(x.dtype, jnp.floating) else x, layer)


def _fits(values: np.ndarray, float_type: str) -> bool:
    return np.array_equal(values.astype(jnp.dtype(float_type)).astype(np.float32), values)
