"""LoRA's passes for rows of ids, as `data.training_batches` gives them. The work is done in `bitnet_jax.lora`."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from bitnet_jax.config import LoraConfig
from bitnet_jax.data.batch import Batch
from bitnet_jax.data.flags import split_flags
from bitnet_jax.lora.base import Base, open_base
from bitnet_jax.lora.passes import LayerwisePasses
from bitnet_jax.model import Transformer, Tree
from bitnet_jax.training.objective import prediction_loss

__all__ = ["Base", "Passes", "open_base"]


class Passes:
    """`rows` holds each micro-batch's tokens [rows, context + 1]. The methods are those of `LayerwisePasses`."""

    def __init__(self, model: Transformer, lora: LoraConfig, jit: Callable[..., Any] = jax.jit) -> None:
        self._passes, self._eos_id = LayerwisePasses(model, lora, prediction_loss, jit), model.eos_id

    def loss_and_gradients(
        self, base: Base, adapters: Tree, rows: Sequence[Any], key: jax.Array | None = None, loss_scale: Any = 1.0
    ) -> tuple[jax.Array, Tree]:
        return self._passes.loss_and_gradients(base, adapters, self._batches(rows), key, loss_scale)

    def last_states(self, base: Base, adapters: Tree, rows: Sequence[Any]) -> list[jax.Array]:
        return self._passes.last_states(base, adapters, self._batches(rows))

    def token_losses(self, base: Base, adapters: Tree, rows: Sequence[Any]) -> list[jax.Array]:
        return self._passes.token_losses(base, adapters, self._batches(rows))

    def logits(self, base: Base, adapters: Tree, tokens_BT: Any) -> jax.Array:
        return self._passes.logits(base, adapters, *self._batches([tokens_BT]))

    def _batches(self, rows: Sequence[Any]) -> list[Batch]:
        return [Batch.of(*split_flags(np.asarray(tokens_BT)), self._eos_id) for tokens_BT in rows]
