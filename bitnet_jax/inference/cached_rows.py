"""A batch of sequences with their KV caches, fed to the decoder in chunks of a few fixed lengths."""

from collections.abc import Iterator, Sequence

import jax
import numpy as np

from bitnet_jax.inference.decoder import Chunk, Decoder, Weights
from bitnet_jax.quant import Dense

# Each length compiles once, whatever the lengths of the prompts.
SHORT_CHUNK, LONG_CHUNK = 16, 128
MIN_SLOTS = 512


class CachedRows:
    def __init__(self, decoder: Decoder, weights: Weights, eos_id: int, batch: int, longest: int) -> None:
        """`longest` is the most tokens that a row will hold."""
        config = decoder.config
        self._decoder, self._weights, self._eos_id = decoder, weights, eos_id
        self._long_chunk = min(LONG_CHUNK, config.context)
        within_window = (config.window or config.context) + self._long_chunk - 1
        self.slots = min(config.context, within_window, max(MIN_SLOTS, 1 << (longest - 1).bit_length()))
        # Placed like the caches that a call returns, or the second call would compile again.
        self._caches = jax.device_put(decoder.empty_caches(batch, self.slots), weights.final_gain.sharding)
        self._held: list[list[int]] = [[] for _ in range(batch)]

    @property
    def head(self) -> Dense:
        return self._weights.untied_head or self._weights.embedding

    def next_logits(self, rows: Sequence[list[int]]) -> np.ndarray:
        """[B, vocab] after each row's last token. What the cache already holds of a row isn't read again."""
        last_BD = np.zeros((len(rows), self._decoder.config.width), np.float32)
        for chunk, hidden_BTD in self.read(rows):
            ending = np.flatnonzero((chunk.count_B > 0) & (chunk.start_B + chunk.count_B == [*map(len, rows)]))
            if len(ending):
                last_BD[ending] = np.asarray(hidden_BTD)[ending, chunk.count_B[ending] - 1]
        return np.asarray(self._decoder.logits(self.head, last_BD))

    def read(self, rows: Sequence[list[int]]) -> Iterator[tuple[Chunk, jax.Array]]:
        """Bring the cache up to `rows`, yielding each chunk with its hidden states. A last token is always read."""
        start_B = np.array([self._reusable(held, row) for held, row in zip(self._held, rows, strict=True)], np.int32)
        end_B = np.array([len(row) for row in rows], np.int32)
        while (remaining := (end_B - start_B).max()) > 0:
            # Below this, short chunks cost less than a long one's padding.
            length = 1 if remaining == 1 else SHORT_CHUNK if remaining <= 4 * SHORT_CHUNK else LONG_CHUNK
            length = min(length, self._long_chunk)
            chunk = self._chunk(rows, start_B, np.minimum(end_B - start_B, length), length)
            self._held = [[] for _ in rows]  # Stays so if Ctrl-C interrupts the call.
            hidden_BTD, self._caches = self._decoder.read(self._weights, chunk, self._caches)
            start_B = start_B + chunk.count_B
            self._held = [row[:start] for row, start in zip(rows, start_B, strict=True)]
            yield chunk, hidden_BTD

    def _reusable(self, held: list[int], row: list[int]) -> int:
        if row[:-1] == held:
            return len(held)
        if len(held) > self.slots:  # The ring has overwritten what an earlier position would see.
            return 0
        shared = min(len(held), len(row) - 1)
        return next((index for index in range(shared) if held[index] != row[index]), max(shared, 0))

    def _chunk(self, rows: Sequence[list[int]], start_B: np.ndarray, count_B: np.ndarray, length: int) -> Chunk:
        tokens_BT, document_start_BT = np.zeros((2, len(rows), length), np.int32)
        for index, (row, start, count) in enumerate(zip(rows, start_B, count_B, strict=True)):
            tokens_BT[index, :count] = row[start : start + count]
            if self._decoder.config.document_mask:
                openings = np.where(np.array(row[: start + count]) == self._eos_id, np.arange(start + count), 0)
                document_start_BT[index, :count] = np.maximum.accumulate(openings)[start:]
        return Chunk(tokens_BT, document_start_BT, start_B, count_B)
