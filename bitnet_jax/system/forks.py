"""Refusing to use JAX in a forked child, where it would wait for ever on threads that the fork left behind."""

import os
import sys

from bitnet_jax.errors import InputError

_lost_threads = False


def _note_fork() -> None:
    global _lost_threads
    # JAX has no public way to ask whether it has started that doesn't start it.
    _lost_threads = bool(getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", None))


os.register_at_fork(after_in_child=_note_fork)


def refuse_forked_child() -> None:
    """A child that was forked before JAX started is fine, as it starts its own."""
    if _lost_threads:
        raise InputError(
            "This process was forked after JAX had started. A fork doesn't copy JAX's threads, so it would hang. "
            'Start workers with multiprocessing.get_context("spawn") and load the model in each, or use threads.'
        )
