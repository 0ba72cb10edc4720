"""Whether a kernel computes what the Python says. Back ends ask while a program is traced, so no edit goes unseen.

Both run on a small seeded probe in float32. Its rows range from tiny to huge, so that a changed epsilon or an added
clip shows as well as a changed formula.
"""

import hashlib
import logging
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any

import jax
import jaxlib
import numpy as np

from bitnet_jax.backends.kernels import library
from bitnet_jax.core.model import Positions
from bitnet_jax.errors import first_line
from bitnet_jax.system.devices import device_name
from bitnet_jax.system.files import cache_folder, replacing
from bitnet_jax.system.host import cpu_flags

log = logging.getLogger(__name__)

TOLERANCE = 1e-4
LONG_PROBE_TOKENS = 1280
"""Enough to show a window of 1,024."""
FOLDER = "verdicts-v1"
ROW_SCALES = np.array([1e-4, 3e-3, 0.1, 1, 30, 1e4], np.float32)

Function = Callable[..., Any]

# By the Python's traced program, so that code which a notebook reloads is checked again.
_verdicts: dict[tuple[str, str], bool] = {}


def agrees(back_end: str, what: str, kernel: Function, python: Function, *probe: Any, gradients: int = 0) -> bool:
    """Compares the results, and the gradients for the first `gradients` arguments. Says once why they differ."""
    try:
        traced = jax.make_jaxpr(partial(_results, python, 0))(*probe)
        key = back_end, f"{what} {traced} {traced.consts}"
    except Exception as error:  # Edited code may need more than the probe gives it, such as a random key.
        key = back_end, f"{what} {type(error)}"
    if key not in _verdicts:
        try:
            gap = difference(kernel, python, *probe, gradients=gradients)
            problem = None if gap <= TOLERANCE else f"their results or gradients differ by {100 * gap:.2g}%"
        except Exception as error:
            problem = f"comparing them fails with {type(error).__name__}: {first_line(error)}"
        _verdicts[key] = problem is None
        if problem:
            log.warning("Running the Python for %s, not the faster %s code: %s.", what, back_end, problem)
    return _verdicts[key]


def choose(back_end: str, what: str, kernel: Function, python: Function, *probe: Any, gradients: int = 0) -> Function:
    return kernel if agrees(back_end, what, kernel, python, *probe, gradients=gradients) else python


def difference(first: Function, second: Function, *probe: Any, gradients: int = 0) -> float:
    """The largest relative difference in any row of any result."""

    # Compiled by hand, as a jitted call would become part of the program that is being traced.
    with jax.default_matmul_precision("highest"):
        both = jax.jit(lambda *arguments: [_results(function, gradients, *arguments) for function in (first, second)])
        lowered = both.lower(*probe)
    return _remembered(lowered.as_text(), probe, partial(_measure, lowered, probe))


def _remembered(program: str, probe: Any, measure: Callable[[], float]) -> float:
    """Kept on disk, under the lowered comparison `program`, which any edit to either side changes."""
    if "callback" in program:  # The Python that it calls isn't in the text.
        return measure()
    digest = hashlib.sha256(f"{_machine()} {program}".encode())
    for leaf in jax.tree.leaves(probe):
        digest.update(np.asarray(leaf).tobytes())
    file = cache_folder() / FOLDER / digest.hexdigest()
    with suppress(OSError, ValueError):
        gap, checksum = file.read_text().split()
        if checksum == _checksum(gap):
            return float(gap)
    gap = repr(measure())
    with suppress(OSError), replacing(file, durable=False) as new:  # A read-only cache only costs time.
        new.write_text(f"{gap} {_checksum(gap)}")
    return float(gap)


def _checksum(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]


@cache
def _machine() -> str:
    """All else that a result depends on."""
    device = jax.local_devices()[0]
    versions = jaxlib.__version__, device.client.platform_version, os.environ.get("XLA_FLAGS")
    return ascii((versions, device_name(device), sorted(cpu_flags()), library.build_checksums()))


def _measure(lowered: jax.stages.Lowered, probe: Any) -> float:
    quickly: Any = {"xla_backend_optimization_level": 0}
    compiled = lowered.compile(quickly)
    with jax.ensure_compile_time_eval():
        found, expected = jax.device_get(compiled(*probe))
    gaps = [0.0]
    for pair in zip(found, expected, strict=True):
        ours, theirs = (np.asarray(x, np.float64).reshape(len(x) if x.ndim > 1 else 1, -1) for x in pair)
        sizes = np.linalg.norm(theirs, axis=1)
        gaps += [*np.linalg.norm(ours - theirs, axis=1) / np.maximum(sizes, 1e-30)]
    return float(np.max(gaps))


def _results(function: Function, gradients: int, *arguments: Any) -> list[jax.Array]:
    if not gradients:
        return jax.tree.leaves(function(*arguments))
    values, pull_back = jax.vjp(lambda *varied: function(*varied, *arguments[gradients:]), *arguments[:gradients])
    return jax.tree.leaves((values, pull_back(jax.tree.map(lambda value: draw(*value.shape), values))))


def draw(*shape: int, seed: int = 0) -> Any:
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def tie_free_rows(width: int, top_code: int) -> np.ndarray:
    """Activations that lie well away from the ties, where one bit of noise would round them the other way."""
    codes = np.clip(np.rint(draw(len(ROW_SCALES), width) * top_code / 3), 1 - top_code, top_code - 1)
    x = (codes + 0.3 * np.sin(np.arange(width))).astype(np.float32)
    x[:, 0] = top_code
    return x * ROW_SCALES[:, None]


def attention_probe(
    heads: int, kv_heads: int, size: int, length: int = 8, window: int | None = 5, pairs: int | None = None
) -> tuple[Any, ...]:
    """Queries, keys, values and positions. The second row's scores are large, but differ little."""
    qkv = [draw(2, length, count, size, seed=seed) for seed, count in enumerate((heads, kv_heads, kv_heads))]
    angles = draw(1, length, pairs or size // 2)
    angles[..., 0] = 0
    qkv[0][1, ..., 0], qkv[1][1, ..., 0] = 4 * size**0.5, 4 + qkv[1][1, ..., 0] / 8
    index_BT: Any = np.arange(length, dtype=np.int32)[None]
    return *qkv, Positions(index_BT, np.cos(angles), np.sin(angles), window=window)


def loss_probe(vocabulary: int = 40, width: int = 16) -> tuple[Any, ...]:
    """Hidden states, a head, targets and weights. The logits reach 50 or so."""
    hidden_BTD = draw(3, 4, width) * np.array([0.01, 1, 5], np.float32)[:, None, None]
    targets_BT = np.arange(12, dtype=np.int32).reshape(3, 4)
    return hidden_BTD, draw(vocabulary, width, seed=1), targets_BT, np.float32(targets_BT % 3)
