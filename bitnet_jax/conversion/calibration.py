"""The text that a conversion fits to, and the held-out text that it is scored on."""

import itertools
import logging
from typing import NamedTuple

import numpy as np

from bitnet_jax.config import ModelConfig
from bitnet_jax.config.conversion import USUAL_CONTEXT, ConversionSettings
from bitnet_jax.data import Corpus, evaluation_batches, training_batches
from bitnet_jax.data.batch import Batch
from bitnet_jax.data.flags import split_flags
from bitnet_jax.errors import InputError

log = logging.getLogger(__name__)

_BATCH_TOKENS = 1024
_HELD_OUT_BATCHES = 4


class Calibration(NamedTuple):
    fitted: list[Batch]
    held_out: list[Batch]


def draw_calibration(corpus: Corpus, model: ModelConfig, settings: ConversionSettings) -> Calibration:
    """Rows from random places, so that a long text counts with more than its start."""
    context, eos_id = settings.context or min(USUAL_CONTEXT, model.context), corpus.tokenizer.eos_id
    rows, validation = max(_BATCH_TOKENS // context, 1), max(corpus.validation.values(), key=len)
    wanted, available = -(-settings.tokens // (rows * context)), (corpus.train_tokens - 1) // (rows * context)
    if not available or len(validation) < 2:
        raise InputError(
            f"The text has {corpus.train_tokens:,} tokens to fit to and {len(validation):,} held out. A conversion "
            f"needs more than {rows * context:,}, and some held out. Add text."
        )
    if available < wanted:
        log.warning(f"The text has only {corpus.train_tokens:,} tokens to fit to. More would give a better model.")
    shuffled = training_batches(corpus, context=context, batch_size=rows, seed=settings.seed)
    fitted = [Batch.of(*split_flags(ids), eos_id) for ids in itertools.islice(shuffled, min(wanted, available))]
    windows = itertools.islice(evaluation_batches(validation, context=context, batch_size=rows), _HELD_OUT_BATCHES)
    return Calibration(fitted, [Batch.of(ids, np.pad(scored, ((0, 0), (1, 0))), eos_id) for ids, scored in windows])
