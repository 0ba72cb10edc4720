"""Learning a tokenizer from spooled text."""

import logging
from collections.abc import Iterator, Sequence

from bitnet_jax.config import TokenizerConfig
from bitnet_jax.data.framed import plain_texts
from bitnet_jax.data.holdout import Holdout
from bitnet_jax.data.prompts import without_marks
from bitnet_jax.data.spool import Spool
from bitnet_jax.data.tokenizers import Tokenizer
from bitnet_jax.data.tokenizers.bpe import train_bpe
from bitnet_jax.data.tokenizers.simple import collect_characters

log = logging.getLogger(__name__)

_EXCERPT_BYTES = 2048


def learn_bpe(config: TokenizerConfig, holdouts: Sequence[Holdout], weights: Sequence[float] | None) -> Tokenizer:
    """Train on excerpts from all over the training text, each source getting its share of the sample."""
    shares = weights or [holdout.extent for holdout in holdouts]
    sample = [
        excerpt
        for holdout, share in zip(holdouts, shares, strict=True)
        for excerpt in _excerpts(holdout, config.sample_bytes * share / sum(shares))
    ]
    log.info(f"Training a BPE vocabulary of {config.vocab_size:,} on {sum(map(len, sample)):,} characters.")
    return train_bpe(sample, config.vocab_size)


def learn_characters(texts: Sequence[tuple[Spool, int]]) -> Tokenizer:
    """Every character in the given number of bytes of each spool. Held-out text is included, so it can be scored."""
    return collect_characters(
        "".join(_texts(spool, spool.boundary(start), spool.boundary(min(start + (1 << 20), extent))))
        for spool, extent in texts
        for start in range(0, extent, 1 << 20)
    )


def _excerpts(holdout: Holdout, budget: float) -> Iterator[str]:
    """About `budget` bytes of the training text, evenly spread."""
    rate = budget / (holdout.extent * (1 - holdout.fraction))
    credit = 0.0
    for start, stop, *_ in holdout.training_spans(holdout.extent):
        for offset in range(start, stop, _EXCERPT_BYTES):
            size = min(_EXCERPT_BYTES, stop - offset)
            credit += rate * size
            if credit > 0:
                credit -= size
                yield from _texts(holdout.spool, offset, offset + size)


def _texts(spool: Spool, start: int, stop: int) -> list[str]:
    texts = plain_texts(spool.read(start, stop))
    return [*map(without_marks, texts)] if spool.source.options.marks_prompts else texts
