"""`model.rotation`: fixed signs, then a Walsh-Hadamard transform in blocks. It spreads an outlier over its block."""

from functools import cache, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bitnet_jax.config import ModelConfig
from bitnet_jax.config.architecture import sign_bytes


def signs(config: ModelConfig, width: int) -> np.ndarray:
    return 1 - 2 * np.unpackbits(np.frombuffer(sign_bytes(config, width), np.uint8))[:width].astype(np.float32)


def rotated(config: ModelConfig, x: Any) -> Any:
    """Along the last axis, of a JAX or a NumPy array."""
    return hadamard(x * signs(config, x.shape[-1]), config.rotation or 1)


def unrotated(config: ModelConfig, x: Any) -> Any:
    return hadamard(x, config.rotation or 1) * signs(config, x.shape[-1])


def hadamard(x: Any, block: int) -> Any:
    """Orthonormal, and its own inverse. The matrix is a Kronecker product, so two small matmuls apply it."""
    inner = min(block, 32)
    blocks, options = x.reshape(-1, block // inner, inner), {"precision": "highest"}
    if isinstance(x, np.ndarray):
        return (_sylvester(block // inner) @ (blocks @ _sylvester(inner))).reshape(x.shape)
    # XLA sums in another order if it sees a constant, as it would only in a kept trace.
    left, right = jax.lax.optimization_barrier((_sylvester(block // inner), _sylvester(inner)))
    blocks = jnp.matmul(blocks, right, **options)  # type: ignore[arg-type]
    return jnp.einsum("ij,bjk->bik", left, blocks, **options).reshape(x.shape)  # type: ignore[call-overload]


@cache
def _sylvester(size: int) -> np.ndarray:
    doubled = reduce(np.kron, [np.array([[1, 1], [1, -1]])] * (size.bit_length() - 1), np.ones((1, 1)))
    return (doubled / size**0.5).astype(np.float32)
