"""`prepare --show`: rows as the model sees them."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from bitnet_jax.config import Config
from bitnet_jax.core.objectives import Batch
from bitnet_jax.data.batch import as_batch
from bitnet_jax.data.corpus import Corpus
from bitnet_jax.data.flags import FIELD_BYTE, OPENS_SEQUENCE, PROMPT_FLAG
from bitnet_jax.data.pipeline import evaluation_rows, training_samples
from bitnet_jax.data.rendering.renderer import Renderer


def first_rows(corpus: Corpus, config: Config, count: int) -> dict[str, list[dict[str, Any]]]:
    """The validation sources take turns."""
    context, renderer = config.model.context, Renderer(corpus.tokenizer, corpus.conventions)
    samples = training_samples(corpus, context, config.run.seed)
    held_out = itertools.zip_longest(*(evaluation_rows(stream, context) for stream in corpus.validation.values()))
    rows = {
        "train_rows": (samples[index] for index in range(count)),
        "validation_rows": itertools.islice((row for rows in held_out for row in rows if row is not None), count),
    }

    def describe(row: np.ndarray) -> dict[str, Any]:
        row = _without_padding(row[row & FIELD_BYTE == 0])
        return _describe(as_batch(row, corpus.opening_id if config.model.document_mask else None), renderer)

    return {name: [*map(describe, own)] for name, own in rows.items()}


def _without_padding(row: np.ndarray) -> np.ndarray:
    starts = np.flatnonzero(row & OPENS_SEQUENCE)
    is_padded = len(starts) > 1 and (row[starts[-1] :] & ~OPENS_SEQUENCE == PROMPT_FLAG).all()
    return row[: starts[-1]] if is_padded else row


def _describe(row: Batch, renderer: Renderer) -> dict[str, Any]:
    ids, weights, starts = (field.tolist() for field in row[:3])
    scored = [False, *(weight > 0 for weight in weights[1:])]

    def runs() -> Iterator[dict[str, Any]]:
        for (start, is_scored), places in itertools.groupby(range(len(ids)), lambda at: (starts[at], scored[at])):
            yield {"text": renderer.spell([ids[at] for at in places]), "scored": is_scored, "sees_from": start}

    return {
        "ids": ids,
        "text": renderer.spell(ids),
        "scored_text": renderer.spell([*itertools.compress(ids, scored)]),
        "scored": scored,
        "parts": [*runs()],
    }
