"""A batch of sequences with their KV caches, fed to the decoder in chunks of a few fixed shapes."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from bitnet_jax.backends import routes
from bitnet_jax.backends.tensors import attention_windows
from bitnet_jax.core.model import Tree
from bitnet_jax.data.batch import starts_of
from bitnet_jax.inference.decoder import UNWRITTEN, Burst, Chunk, Decoder, Written
from bitnet_jax.inference.sampling import Sampler
from bitnet_jax.inference.snapshots import Snapshots

# Each shape compiles once, whatever the lengths of the prompts.
SHORT_CHUNK, LONG_CHUNK, ACCELERATOR_CHUNK = 16, 128, 512
SIDE_BY_SIDE_CHUNK = 8
"""The rests of several prompts are prefilled together, in chunks of this many tokens."""
MIN_SLOTS = 512
CPU_BURST_BYTES = 5 << 30
"""The weights times the rows and steps of a burst: a quarter of a second on two cores, so that text seems to flow."""
CPU_ROWS, ACCELERATOR_ROWS, MAX_CACHE_BYTES = 16, 64, 1 << 30


class HiddenStates(NamedTuple):
    """The last hidden states of a row's tokens from `start` on."""

    row: int
    start: int
    hidden_TD: np.ndarray


def rows_that_fit(decoder: Decoder, wanted: int, longest: int, cpu_rows: int = CPU_ROWS) -> int:
    """A batch size for `wanted` sequences. It is a power of two, so that few sizes are ever compiled."""
    shapes = jax.eval_shape(lambda: decoder.empty_caches(1, _slots(decoder, longest)))
    held = jax.tree.leaves(shapes) + routes.recurrent_states(shapes)  # Each state has a snapshot.
    fitting = MAX_CACHE_BYTES // sum(leaf.size * leaf.dtype.itemsize for leaf in held)
    most = min(cpu_rows if decoder.on_cpu else ACCELERATOR_ROWS, 1 << max(fitting.bit_length() - 1, 0))
    return min(most, 1 << max(wanted - 1, 0).bit_length())


def shared_length(first: list[int], second: list[int]) -> int:
    """The length of the common prefix."""
    most = min(len(first), len(second))
    return most if first[:most] == second[:most] else next(at for at in range(most) if first[at] != second[at])


def _long_chunk(decoder: Decoder) -> int:
    return min(LONG_CHUNK if decoder.on_cpu else ACCELERATOR_CHUNK, decoder.config.context)


def _slots(decoder: Decoder, longest: int) -> int:
    config = decoder.config
    widest = max(config.context if window is None else window for window in attention_windows(config))
    within_window = max(widest, 1) + _long_chunk(decoder) - 1
    return min(config.context, within_window, max(MIN_SLOTS, 1 << (longest - 1).bit_length()))


class CachedRows:
    """A call skips its empty rows, and doesn't prefill again what a row's KV cache holds."""

    def __init__(self, decoder: Decoder, variables: Tree, batch: int, longest: int) -> None:
        """`longest` is the most tokens that a row will hold."""
        routes.check_decoding(decoder.config)
        self._decoder, self._variables = decoder, variables
        self.batch, self.slots = batch, _slots(decoder, longest)
        self._weight_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(variables))
        # Placed like the caches that a call returns, or the second call would compile again.
        place = jax.tree.leaves(variables["params"]["embedding"])[0].sharding
        self._caches = jax.jit(type(decoder).empty_caches, static_argnums=(0, 1, 2), out_shardings=place)(
            decoder, batch, self.slots
        )
        self._held: list[list[int]] = [[] for _ in range(batch)]
        self._snapshots = Snapshots(self._caches, batch) if routes.recurrent_states(self._caches) else None

    def has_room(self, tokens: int) -> bool:
        return _slots(self._decoder, tokens) <= self.slots

    def logits_from(self, rows: Sequence[list[int]], wanted_from: Sequence[int]) -> dict[int, np.ndarray]:
        """For each row that isn't empty, [T, vocab] from the wanted position on. T is at most SHORT_CHUNK."""
        by_row: dict[int, list[np.ndarray]] = {}
        for states in self.read(rows, wanted_from):
            by_row.setdefault(states.row, []).append(states.hidden_TD)

        def logits(hidden_TD: np.ndarray) -> np.ndarray:
            padded_TD = np.pad(hidden_TD, [(0, SHORT_CHUNK - len(hidden_TD)), (0, 0)])
            return np.asarray(self._decoder.logits(self._variables, padded_TD))[: len(hidden_TD)]

        return {row: logits(np.concatenate(own)) for row, own in by_row.items()}

    def sample(self, sampler: Sampler, draw: float, logits_V: np.ndarray) -> int:
        return self._decoder.sample(self._decoder.specialized(sampler), logits_V[None], np.float32([draw])).item()

    def write(
        self, rows: Sequence[list[int]], sampler: Sampler, burst: Burst, with_logprobs: bool = False
    ) -> list[Written]:
        """The next tokens of each row, at least one. Those past the context mean nothing."""
        for _ in self.read([row[:-1] for row in rows], [*map(len, rows)]):
            pass
        active = [index for index, row in enumerate(rows) if row]
        # A CPU pays for each row of a step, so the last few rows get a smaller one.
        sizes = [size for size in (1, 4, 16) if len(active) <= size < self.batch and self._decoder.on_cpu]
        size, is_seen_BV = min([*sizes, self.batch]), None
        last = self._chunk(rows, {index: len(rows[index]) - 1 for index in active}, size, 1)
        places = range(size) if last.cache_row_B is None else last.cache_row_B
        if sampler.repetition_penalty != 1:
            is_seen_BV = np.zeros((size, self._decoder.model.vocab_size), bool)
            for place, index in enumerate(places):
                is_seen_BV[place, rows[index]] = True
            is_seen_BV = is_seen_BV[:, : self._decoder.writable_tokens]
        for index in active:
            self._held[index] = []
        steps = np.int32(min(burst.steps, CPU_BURST_BYTES // (self._weight_bytes * size) or 1))
        burst = burst._replace(draws_NB=burst.draws_NB[:, places], steps=steps)
        written, self._caches = self._decoder.write(
            self._variables, last, self._decoder.specialized(sampler), burst, self._caches, is_seen_BV, with_logprobs
        )
        written = jax.device_get(written)
        is_written_N = written.tokens[:, 0] != UNWRITTEN
        by_place = [[None] * size if each is None else each[is_written_N].T.tolist() for each in written]
        results = [Written([])] * len(rows)
        for place in np.flatnonzero(last.count_B).tolist():
            index = places[place]
            results[index] = Written(*(each[place] for each in by_place))
            self._held[index] = rows[index] + results[index].tokens[:-1]
        return results

    def read(self, rows: Sequence[list[int]], wanted_from: Sequence[int] | None = None) -> Iterator[HiddenStates]:
        """Bring the cache up to `rows`, yielding each row's hidden states from the position that is wanted."""
        wanted_from, long_chunk, starts = wanted_from or [0] * len(rows), _long_chunk(self._decoder), {}
        side_by_side = min(self.batch, long_chunk // SIDE_BY_SIDE_CHUNK or 1)
        # A few short chunks cost less than a long one's padding, but one row alone wouldn't keep an accelerator busy.
        short_enough = 4 * SHORT_CHUNK if self._decoder.on_cpu or self.batch > 1 else 1

        def advance(starts: dict[int, int], batch: int, length: int, rows: Any = rows) -> Iterator[HiddenStates]:
            chunk = self._chunk(rows, starts, batch, length)
            for index in starts:
                self._held[index] = []  # Stays so if Ctrl-C interrupts the call.
            # A lone short chunk isn't worth a program of its own.
            if (batch > 1 or length > SHORT_CHUNK) and all(wanted_from[index] >= len(rows[index]) for index in starts):
                self._caches = self._decoder.prefill(self._variables, chunk, self._caches)
            else:
                hidden_BTD, self._caches = self._decoder.read(self._variables, chunk, self._caches)
            for index, start in starts.items():
                self._held[index] = rows[index][: start + length]
            for place in np.flatnonzero(chunk.count_B):
                index = int(place if chunk.cache_row_B is None else chunk.cache_row_B[place])
                if (skipped := max(wanted_from[index] - starts[index], 0)) < chunk.count_B[place]:
                    own_TD = np.asarray(hidden_BTD)[place, skipped : chunk.count_B[place]]
                    yield HiddenStates(index, starts[index] + skipped, own_TD)

        for index, row in enumerate(rows):
            start = self._reuse(index, row[: wanted_from[index]]) if row else 0
            if self._snapshots and row and not start == len(row) == len(self._held[index]):
                restored = self._restore(self._snapshots, index, start)
                length = long_chunk if start - restored > short_enough else min(SHORT_CHUNK, long_chunk)
                for at in range(restored, start, length):
                    yield from advance({index: at}, 1, length, {index: row[:start]})
                self._snapshots.take(index, row[:start], self._caches)
            while len(row) - start > short_enough:
                yield from advance({index: start}, 1, long_chunk)
                start += long_chunk
            starts[index] = start
        while left := sorted((i for i in starts if starts[i] < len(rows[i])), key=lambda i: starts[i] - len(rows[i])):
            chosen = {index: starts[index] for index in left[:side_by_side]}
            shape = (side_by_side, SIDE_BY_SIDE_CHUNK) if len(chosen) > 1 else (1, min(SHORT_CHUNK, long_chunk))
            yield from advance(chosen, *shape)
            starts |= {index: start + shape[1] for index, start in chosen.items()}

    def _reuse(self, index: int, tokens: list[int]) -> int:
        """How many of these first tokens the row holds, after taking over another row's if that has far more."""
        own = self._shared(self._held[index], tokens)
        if len(tokens) - own > SHORT_CHUNK:
            most, source = max((self._shared(held, tokens), other) for other, held in enumerate(self._held))
            if most - own > SHORT_CHUNK:
                self._held[index] = []
                self._caches = self._decoder.copy_row(source, index, self._caches)
                if self._snapshots:
                    self._snapshots.copy_row(source, index)
                self._held[index], own = self._held[source], most
        return own

    def _restore(self, snapshots: Snapshots, index: int, start: int) -> int:
        """Takes the row's recurrent states back to `start` or earlier. Returns their position."""
        if start == len(held := self._held[index]):
            return start
        self._held[index] = []
        position, self._caches = snapshots.restore(index, held[:start], self._caches)
        self._held[index] = held[:position]
        return position

    def _shared(self, held: list[int], tokens: list[int]) -> int:
        # A ring buffer that has wrapped has overwritten the keys that an earlier position needs.
        shared = shared_length(held, tokens)
        return shared if len(held) <= self.slots or shared == len(held) else 0

    def _chunk(self, rows: Sequence[list[int]], starts: dict[int, int], batch: int, length: int) -> Chunk:
        """With the tokens of some rows, each from its start."""
        tokens_BT, document_start_BT = np.zeros((2, batch, length), np.int32)
        start_B, count_B, cache_row_B = np.zeros((3, batch), np.int32)
        for order, (index, start) in enumerate(starts.items()):
            place, tokens = index if batch == self.batch else order, rows[index][start : start + length]
            tokens_BT[place, : len(tokens)] = tokens
            start_B[place], count_B[place], cache_row_B[place] = start, len(tokens), index
            if self._decoder.config.document_mask:
                ids = np.array(rows[index][: start + length], np.int32)
                document_start_BT[place, : len(tokens)] = starts_of(ids == self._decoder.model.eos_id)[start:]
        return Chunk(tokens_BT, document_start_BT, start_B, count_B, None if batch == self.batch else cache_row_B)
