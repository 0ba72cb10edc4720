"""One layer as one block of bytes, which is how it is stored, read and handed to the device."""

import itertools
import math
import mmap
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bitnet_jax.backends.grid import grid_of
from bitnet_jax.backends.packed import Packed, fits_two_bits, words_shape
from bitnet_jax.backends.tensors import Tensor, projection_shapes
from bitnet_jax.config import ModelConfig
from bitnet_jax.core.model import Tree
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

    `float_type` is that of the projections that aren't quantized.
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
        self.shapes = block_params(config, lambda tensor: array("<f4", *tensor.shape), projection)
        self._leaves, self._structure = jax.tree.flatten(self.shapes)
        is_projection = jax.tree.leaves(
            block_params(config, lambda _: False, lambda tensor: jax.tree.map(lambda _: np.True_, projection(tensor)))
        )
        self._offsets, end = [0] * len(self._leaves), 0
        for index in np.argsort(is_projection, kind="stable"):
            self._offsets[index], leaf = end, self._leaves[index]
            end += math.ceil(leaf.size * leaf.dtype.itemsize / _ARRAY_ALIGNMENT) * _ARRAY_ALIGNMENT
        self.size = math.ceil(end / PAGE_BYTES) * PAGE_BYTES

    @staticmethod
    def of(stored: StoredModel) -> "LayerLayout":
        """A float model takes 16 bits a weight where that is exact, as it is for most that are published."""
        config = stored.config
        exact = ["bfloat16", "float16"] if config.weights == "float" else []
        for layer, name in itertools.product(range(config.layers), projection_shapes(config)):
            if not exact:
                break
            values: Any = stored.projection(layer, name).latent
            with np.errstate(over="ignore"):
                # The first row rules a type out at little cost.
                exact = [kind for kind in exact if _fits(values[:1], kind) and _fits(values, kind)]
        return LayerLayout(config, *exact[:1])

    def view(self, block: np.ndarray) -> Tree:
        """The parameters, as arrays that share the block's memory."""
        places = zip(self._leaves, self._offsets, strict=True)
        arrays = [np.ndarray(leaf.shape, leaf.dtype, block.data, offset) for leaf, offset in places]
        return jax.tree.unflatten(self._structure, arrays)

    def join(self, layer: Tree) -> np.ndarray:
        block = page_aligned(self.size)
        jax.tree.map(np.copyto, self.view(block), layer)
        return block


def widened(layer: Tree) -> Tree:
    """A float base may be held in 16 bits, and the kernels take float32."""
    return jax.tree.map(lambda x: jnp.float32(x) if jnp.issubdtype(x.dtype, jnp.floating) else x, layer)


def _fits(values: np.ndarray, float_type: str) -> bool:
    return np.array_equal(values.astype(jnp.dtype(float_type)).astype(np.float32), values)
