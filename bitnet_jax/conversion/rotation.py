"""Rotations that fold into a float model's weights and leave its logits as they are (after QuaRot).

They spread a few huge channels over all, so that each matrix's weights are about normal, and three levels fit them.
"""

import dataclasses

import numpy as np

from bitnet_jax.backends.tensors import block_tensors
from bitnet_jax.config import ModelConfig
from bitnet_jax.weights.latent import effective_weights
from bitnet_jax.weights.stored import Projection, StoredModel

_READERS = {
    "attention_norm": ("query", "key", "value", "delta_qkv", "delta_gate", "delta_beta/kernel", "delta_decay/kernel"),
    "ffn_norm": ("gate", "up", "router/kernel", "shared_gate", "shared_up", "shared_router/kernel"),
}
"""The matrices that read the residual stream, by the norm that they read it through."""
_NORMS = {name: norm for norm, names in _READERS.items() for name in names}
_WRITERS = ("output", "down", "delta_output", "shared_down")


def can_rotate(config: ModelConfig) -> bool:
    """The head has to be untied, which GGUF doesn't allow a model with sub-norms. Added projections aren't known."""
    are_known = all(each.name in (*_NORMS, *_WRITERS) for each in block_tensors(config, "projection"))
    return are_known and not (config.sub_norms or config.rotation)


def rotated(source: StoredModel, seed: int) -> StoredModel:
    """The residual stream, and each head's values unless they are gated.

    An RMS norm commutes with a rotation once its gain is folded.
    """
    config, rng = source.config, np.random.default_rng(seed)
    stream_DD, values_EE = (
        np.linalg.qr(rng.normal(size=(size, size)))[0].astype(np.float32) for size in (config.width, config.head_size)
    )

    def folded(layer: int, name: str) -> np.ndarray:
        w_IO = effective_weights(source.projection(layer, name))
        return w_IO * source.gain(layer, _NORMS[name])[:, None] if name in _NORMS else w_IO

    def with_rotated_values(layer: int, name: str) -> np.ndarray:
        """A value's size is first shared evenly between its two matrices, or the largest would drown the others."""
        value_DKE = folded(layer, "value").reshape(config.width, config.kv_head_count, -1)
        output_KGED = folded(layer, "output").reshape(config.kv_head_count, -1, config.head_size, config.width)
        factor_KE = ((np.square(output_KGED).mean((1, 3)) + 1e-20) / (np.square(value_DKE).mean(0) + 1e-20)) ** 0.25
        if name == "value":
            return ((value_DKE * factor_KE) @ values_EE).reshape(config.width, -1)
        return (values_EE.T @ (output_KGED / factor_KE[:, None, :, None])).reshape(-1, config.width)

    def projection(layer: int, name: str) -> Projection:
        w_IO = (
            with_rotated_values(layer, name)
            if name in ("value", "output") and not config.attention_gate
            else folded(layer, name)
        )
        return Projection(stream_DD.T @ w_IO if name in _NORMS else w_IO @ stream_DD, None)

    def table(name: str, rows: slice) -> np.ndarray:
        values_VD = source.table("embedding" if config.tie_head else name, rows)
        return (values_VD * source.gain(None, "final_norm") if name == "head" else values_VD) @ stream_DD

    def gain(layer: int | None, name: str) -> np.ndarray:
        own = source.gain(layer, name)
        if name in _NORMS:
            return stream_DD.T @ (own * source.gain(layer, _NORMS[name])[:, None])
        return np.ones_like(own) if name in (*_NORMS.values(), "final_norm") else own

    untied = dataclasses.replace(config, tie_head=False)
    return dataclasses.replace(source, config=untied, projection=projection, table=table, gain=gain, packed=None)
