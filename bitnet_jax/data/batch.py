"""Rows of ids as the Batch that a step is given. Unlike the rest of this folder, it loads JAX."""

import numpy as np

from bitnet_jax.core.objectives import Batch
from bitnet_jax.data.flags import OPENS_SEQUENCE, split_flags


def as_batch(rows: np.ndarray, opening_id: int | None) -> Batch:
    """From rows with `flags`. Those of records say where each starts. In plain text, `opening_id` starts a document."""
    tokens, scored = split_flags(rows)
    opens = rows & OPENS_SEQUENCE > 0
    if opening_id is not None:
        opens |= (tokens == opening_id) & ~opens[..., :1]
    return Batch(tokens, scored.astype(np.float32), starts_of(opens))


def starts_of(opens: np.ndarray) -> np.ndarray:
    """For each place, the latest one at which `opens` is true, or 0."""
    return np.maximum.accumulate(np.where(opens, np.arange(opens.shape[-1], dtype=np.int32), 0), axis=-1)


def with_target(batch: Batch, old: int | None, new: int) -> Batch:
    """One token replaced by another. Only its `targets` are meant to be used."""
    return batch if old is None else batch._replace(tokens=batch.tokens + (batch.tokens == old) * (new - old))
