"""A recurrent state can't be rewound, so each row keeps a copy from where its tokens last changed.

That is the end of the context for `score`, and the previous turn in a chat.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from bitnet_jax.backends.routes import is_kv_cache, recurrent_states


class Snapshots:
    def __init__(self, caches: Any, batch: int) -> None:
        self._states, self._tokens = _copied(recurrent_states(caches)), [list[int]() for _ in range(batch)]

    def take(self, row: int, tokens: list[int], caches: Any) -> None:
        """The row's states have read these `tokens`."""
        self._tokens[row] = []  # Stays so if Ctrl-C interrupts the call.
        if tokens:
            self._states = _with_row(self._states, row, recurrent_states(caches), row)
        self._tokens[row] = tokens

    def restore(self, row: int, tokens: list[int], caches: Any) -> tuple[int, Any]:
        """How many of the `tokens` the row's states then hold, and the caches. At 0 a state starts afresh."""
        if not (held := self._tokens[row]) or tokens[: len(held)] != held:
            return 0, caches
        states = iter(_with_row(recurrent_states(caches), row, self._states, row))
        restored = jax.tree.map(lambda each: each if is_kv_cache(each) else next(states), caches, is_leaf=is_kv_cache)
        return len(held), restored

    def copy_row(self, source: int, target: int) -> None:
        self._tokens[target] = []
        self._states = _with_row(self._states, target, None, source)
        self._tokens[target] = self._tokens[source]


_copied = jax.jit(partial(jax.tree.map, jnp.copy))


@partial(jax.jit, donate_argnums=0)
def _with_row(states: list[jax.Array], target: int, others: Any, source: int) -> list[jax.Array]:
    return [own.at[target].set(other[source]) for own, other in zip(states, others or states, strict=True)]
