"""The text that a conversion fits to, and the held-out text that it is scored on."""

import dataclasses
import itertools
import logging
from typing import NamedTuple

import numpy as np

from bitnet_jax.config import DataConfig, TokenizerConfig
from bitnet_jax.data import Tokenizer, evaluation_batches, prepare, training_batches
from bitnet_jax.data.batch import Batch
from bitnet_jax.data.prompts import split_flags
from bitnet_jax.errors import InputError

log = logging.getLogger(__name__)

BATCH_TOKENS = 1024
HELD_OUT_BATCHES = 4
_FEWEST_READ_TOKENS = 8_000_000


class Calibration(NamedTuple):
    fitted: list[Batch]
    held_out: list[Batch]


def read_calibration(data: DataConfig, tokenizer: Tokenizer, tokens: int, context: int, seed: int) -> Calibration:
    """Rows from random places, so that a long text counts with more than its start."""
    data = dataclasses.replace(data, max_tokens=max(tokens, _FEWEST_READ_TOKENS))
    corpus, rows = prepare(data, TokenizerConfig(), tokenizer), max(BATCH_TOKENS // context, 1)
    [validation], available = corpus.validation.values(), (corpus.train_tokens - 1) // (rows * context)
    if not available or len(validation) < 2:
        raise InputError(
            f"The text has {corpus.train_tokens:,} tokens to fit to and {len(validation):,} to hold out. A conversion "
            f"needs more than {rows * context:,}, and some to hold out. Add text."
        )
    if available < (wanted := -(-tokens // (rows * context))):
        log.warning(
            f"The text has only {corpus.train_tokens:,} tokens to fit to. {tokens:,} would give a better model."
        )
    shuffled = training_batches(corpus, context=context, batch_size=rows, seed=seed)
    fitted = [
        Batch.of(*split_flags(ids), tokenizer.eos_id) for ids in itertools.islice(shuffled, min(wanted, available))
    ]
    windows = itertools.islice(evaluation_batches(validation, context=context, batch_size=rows), HELD_OUT_BATCHES)
    held_out = [Batch.of(ids, np.pad(scored, ((0, 0), (1, 0))), tokenizer.eos_id) for ids, scored in windows]
    return Calibration(fitted, held_out)
