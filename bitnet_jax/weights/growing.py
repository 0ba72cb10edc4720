"""`tokenizer.chat_template` on a trained model: its tables get a row for each token that the template adds."""

import dataclasses
import functools
import logging

import numpy as np

from bitnet_jax.data.rendering.conventions import with_template_of
from bitnet_jax.data.tokenizers import with_chat_template
from bitnet_jax.errors import InputError
from bitnet_jax.weights.stored import StoredModel, row_ranges

log = logging.getLogger(__name__)


def with_template(source: StoredModel, name: str | None, is_frozen: bool) -> StoredModel:
    """A new token takes a spare row if there is one. It starts as the mean token, which disturbs predictions least."""
    if name is None:
        return source
    tokenizer, known = with_chat_template(source.tokenizer, name), source.tokenizer.vocab_size
    model = dataclasses.replace(
        source, tokenizer=tokenizer, conventions=with_template_of(tokenizer, source.conventions)
    )
    if not (added := ", ".join(tokenizer.added_tokens[len(source.tokenizer.added_tokens) :])):
        return model
    if is_frozen:
        raise InputError(
            f"tokenizer.chat_template={name} needs the tokens {added}, which {source.origin} lacks, and LoRA can't "
            "learn new ones. Set tokenizer.chat_template=plain, or tune the whole model."
        )
    log.info("The chat template adds the tokens %s.", added)
    size = max(source.vocab_size, tokenizer.vocab_size)

    @functools.cache
    def mean_row(table: str) -> np.ndarray:
        return np.sum([source.table(table, rows).sum(0, np.float64) for rows in row_ranges(known)], axis=0) / known

    def grown(table: str, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(size)
        values = np.empty((stop - start, source.config.width), np.float32)
        if (old := min(stop, source.vocab_size) - start) > 0:
            values[:old] = source.table(table, slice(start, start + old))
        values[max(known - start, 0) : max(tokenizer.vocab_size - start, 0)] = mean_row(table)
        return values

    return dataclasses.replace(model, vocab_size=size, table=grown, table_group=None, stamp=None)
