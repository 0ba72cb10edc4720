"""A batch of sequences with their KV caches, fed to the decoder in chunks of a few fixed lengths."""

from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from bitnet_jax.data.batch import find_document_starts
from bitnet_jax.inference.decoder import Chunk, Decoder
from bitnet_jax.inference.sampling import Sampler
from bitnet_jax.model import Tree, routes

# Each length compiles once, whatever the lengths of the prompts.
SHORT_CHUNK, LONG_CHUNK, ACCELERATOR_CHUNK = 16, 128, 512
MIN_SLOTS = 512
ACCELERATOR_BURST = 16
"""How many tokens are written between two visits to the host. On a CPU a visit is free."""


class CachedRows:
    def __init__(self, decoder: Decoder, variables: Tree, batch: int, longest: int) -> None:
        """`longest` is the most tokens that a row will hold."""
        config = decoder.config
        routes.check_decoding(config)
        self._decoder, self._variables = decoder, variables
        self.burst = 1 if decoder.on_cpu else ACCELERATOR_BURST
        self._long_chunk = min(LONG_CHUNK if decoder.on_cpu else ACCELERATOR_CHUNK, config.context)
        within_window = (config.window or config.context) + self._long_chunk - 1
        self._most_slots = min(config.context, within_window)
        self.slots = min(self._most_slots, max(MIN_SLOTS, 1 << (longest - 1).bit_length()))
        # Placed like the caches that a call returns, or the second call would compile again.
        place = variables["quantized"]["embedding"].scale_O.sharding
        self._caches = jax.device_put(decoder.empty_caches(batch, self.slots), place)
        self._held: list[list[int]] = [[] for _ in range(batch)]

    def has_room(self, tokens: int) -> bool:
        return min(tokens, self._most_slots) <= self.slots

    def next_logits(self, rows: Sequence[list[int]]) -> np.ndarray:
        """[B, vocab] after each row's last token. What the cache already holds of a row isn't read again."""
        last_BD = np.zeros((len(rows), self._decoder.config.width), jnp.dtype(self._decoder.compute.precision))
        for chunk, hidden_BTD in self.read(rows):
            ending = np.flatnonzero((chunk.count_B > 0) & (chunk.start_B + chunk.count_B == [*map(len, rows)]))
            if len(ending):
                last_BD[ending] = np.asarray(hidden_BTD)[ending, chunk.count_B[ending] - 1]
        return np.asarray(self._decoder.logits(self._variables, last_BD))

    def write(self, rows: Sequence[list[int]], sampler: Sampler, draws_NB: np.ndarray) -> list[list[int]]:
        """The next N tokens of each row. Those of an empty row, and those past the context, mean nothing."""
        for _ in self.read(rows, leave_last=True):
            pass
        count_B = np.array([bool(row) for row in rows], np.int32)
        last = self._chunk(rows, np.array([len(row) for row in rows], np.int32) - count_B, count_B, 1)
        self._held = [[] for _ in rows]
        tokens_NB, self._caches = self._decoder.write(self._variables, last, sampler, draws_NB, self._caches)
        written = np.asarray(tokens_NB).T.tolist()
        self._held = [row and row + new[:-1] for row, new in zip(rows, written, strict=True)]
        return written

    def read(self, rows: Sequence[list[int]], leave_last: bool = False) -> Iterator[tuple[Chunk, jax.Array]]:
        """Bring the cache up to `rows`, yielding each chunk with its hidden states."""
        start_B = np.array([self._reusable(held, row) for held, row in zip(self._held, rows, strict=True)], np.int32)
        end_B = np.array([max(len(row) - leave_last, 0) for row in rows], np.int32)
        while (remaining := (end_B - start_B).max()) > 0:
            # On a CPU, a few short chunks cost less than a long one's padding.
            is_short = self._decoder.on_cpu and remaining <= 4 * SHORT_CHUNK
            length = min(SHORT_CHUNK, self._long_chunk) if is_short else self._long_chunk
            length = 1 if remaining == 1 and not leave_last else length
            chunk = self._chunk(rows, start_B, np.minimum(end_B - start_B, length), length)
            self._held = [[] for _ in rows]  # Stays so if Ctrl-C interrupts the call.
            hidden_BTD, self._caches = self._decoder.read(self._variables, chunk, self._caches)
            start_B = start_B + chunk.count_B
            self._held = [row[:start] for row, start in zip(rows, start_B, strict=True)]
            yield chunk, hidden_BTD

    def _reusable(self, held: list[int], row: list[int]) -> int:
        """How much of `row` the cache holds. Its last token never counts, as that one's output is wanted."""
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
                ids = np.array(row[: start + count], np.int32)
                document_start_BT[index, :count] = find_document_starts(ids, self._decoder.model.eos_id)[start:]
        return Chunk(tokens_BT, document_start_BT, start_B, count_B)
