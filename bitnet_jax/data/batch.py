"""What a step is given."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Batch(NamedTuple):
    """Each field is [..., context + 1], in NumPy or on the devices. A row's first token is only read."""

    tokens: Any
    loss_weights: Any
    """How much predicting this token counts: 0 for a prompt or padding."""
    document_starts: Any
    """The position in the row of the token that opens this token's record or document, or 0."""
    advantages: Any = None
    """In GRPO, how much better this answer is than its group. In DPO, 1 for chosen and -1 for rejected."""
    reference_nats: Any = None
    """In DPO and GRPO, the reference model's loss."""

    @staticmethod
    def of(tokens: np.ndarray, loss_weights: np.ndarray, eos_id: int) -> "Batch":
        return Batch(tokens, loss_weights.astype(np.float32), find_document_starts(tokens, eos_id))

    def map(self, change: Callable[..., Any]) -> "Batch":
        return Batch(*(None if field is None else change(field) for field in self))

    @property
    def inputs(self) -> tuple[Any, Any]:
        """The tokens that the model reads, and their documents' starts."""
        return self.tokens[..., :-1], self.document_starts[..., :-1]

    @property
    def targets(self) -> tuple[Any, Any]:
        """The tokens that it predicts, and their weights."""
        return self.tokens[..., 1:], self.loss_weights[..., 1:]

    def with_target(self, old: int | None, new: int) -> "Batch":
        """One token replaced by another. Only its `targets` are meant to be used."""
        return self if old is None else self._replace(tokens=self.tokens + (self.tokens == old) * (new - old))

    @property
    def total_weight(self) -> Any:
        """What the summed loss is divided by. At least 1, as a batch may be all prompt."""
        return self.targets[1].sum().clip(1)


def find_document_starts(tokens: np.ndarray, eos_id: int) -> np.ndarray:
    return starts_of(tokens == eos_id)


def starts_of(opens: np.ndarray) -> np.ndarray:
    """For each place, the latest one at which `opens` is true, or 0."""
    return np.maximum.accumulate(np.where(opens, np.arange(opens.shape[-1], dtype=np.int32), 0), axis=-1)
