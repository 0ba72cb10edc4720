"""Held-out loss and bits per byte: one loop for validation, LoRA and `bitnet-jax eval`."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from bitnet_jax.config import ModelConfig
from bitnet_jax.core.objectives import Batch
from bitnet_jax.data.batch import as_batch
from bitnet_jax.data.pipeline import evaluation_rows, padded_batches
from bitnet_jax.data.streams import TokenStream
from bitnet_jax.data.tokenizers.base import Tokenizer


@dataclass(frozen=True)
class Score:
    """Sums over a text. `text_nll` and `text_bytes` leave special tokens out."""

    nll: float = 0.0
    tokens: int = 0
    text_nll: float = 0.0
    text_bytes: int = 0

    @staticmethod
    def of(nll: np.ndarray, sizes: np.ndarray) -> "Score":
        """From each token's NLL, and its length in bytes."""
        nll = np.asarray(nll, np.float64)
        return Score(float(nll.sum()), len(nll), float(nll[sizes > 0].sum()), int(sizes.sum()))

    def __add__(self, other: "Score") -> "Score":
        return Score(*(ours + theirs for ours, theirs in zip(vars(self).values(), vars(other).values(), strict=True)))

    @property
    def loss(self) -> float:
        return self.nll / self.tokens

    @property
    def perplexity(self) -> float:
        return math.inf if self.loss > 700 else math.exp(self.loss)

    @property
    def bits_per_byte(self) -> float:
        return self.text_nll / math.log(2) / self.text_bytes


def score_text(
    text: TokenStream,
    tokenizer: Tokenizer,
    model: ModelConfig,
    batch_size: int,
    losses_of: Callable[[Iterator[Batch]], Iterable[Any]],
    should_stop: Callable[[], bool] = lambda: False,
) -> Score:
    """`losses_of` turns a stream of batches into a stream of their tokens' NLL, each [rows, context]."""
    windows = padded_batches(evaluation_rows(text, model.context), model.context, batch_size)
    until_stopped = itertools.takewhile(lambda _: not should_stop(), windows)
    opening_id = tokenizer.eos_id if text.bos_id is None else text.bos_id
    batches, again = itertools.tee(
        as_batch(rows, opening_id if model.document_mask else None) for rows in until_stopped
    )
    results: Any = itertools.chain(zip(losses_of(batches), again, strict=False), [None])
    byte_lengths, total = tokenizer.byte_lengths(), Score()
    # Each result is read once the next batch has been started, so the device stays busy.
    for (nll_BT, batch), _ in itertools.pairwise(results):
        targets_BT, is_scored_BT = batch.targets[0], batch.targets[1] > 0
        total += Score.of(np.asarray(nll_BT)[is_scored_BT], byte_lengths[targets_BT[is_scored_BT]])
    return total
