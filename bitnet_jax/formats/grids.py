"""Finding out that a file's values are -1, 0 or 1 times a scale, and how many of them share one."""

import dataclasses
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from bitnet_jax.backends.packed import WORD_INPUTS
from bitnet_jax.config import ModelConfig
from bitnet_jax.formats.tensor_files import Tensor
from bitnet_jax.weights.latent import by_scale
from bitnet_jax.weights.stored import StoredModel, row_ranges

log = logging.getLogger(__name__)

_FIRST_ROWS = 4  # An ordinary float matrix fails on these.


class Source(NamedTuple):
    """How a format's tensors are looked at."""

    magnitudes: Callable[[Tensor, slice], np.ndarray | None] = lambda tensor, rows: magnitudes(tensor.values(rows))
    """Of each value, or each block, in some rows. None if their codes aren't ternary."""
    block: Callable[[Tensor], int] = lambda _: 1
    """How many values each of those stands for."""


class Sharing(NamedTuple):
    group: int | None
    """How many neighbours in a row share a scale. None for the whole row."""
    is_one_scale: bool
    """For each matrix."""

    @property
    def settings(self) -> dict[str, Any]:
        """Of ModelConfig."""
        return {"weights": "ternary", "scale_group": self.group, "per_channel": not (self.group or self.is_one_scale)}

    def __str__(self) -> str:
        return f"{self.group} inputs" if self.group else "matrix" if self.is_one_scale else "output"


def magnitudes(values: np.ndarray) -> np.ndarray:
    """A float's bits without its sign. They sort as the magnitudes do, and NumPy is slow on 16-bit floats."""
    bits = values.view(f"<u{values.itemsize}")
    return bits & (np.iinfo(bits.dtype).max >> 1)


def _shared(sizes_OB: np.ndarray, count: int) -> np.ndarray | None:
    """The one magnitude besides 0 that each `count` neighbours have, or None if some have several."""
    sizes = sizes_OB.reshape(len(sizes_OB), -1, count)
    if count < WORD_INPUTS:  # NumPy reduces a short last axis slowly.
        sizes = np.moveaxis(np.moveaxis(sizes, 2, 0).copy(), 0, 2)
    largest = sizes.max(axis=2)
    return largest if ((sizes - 1).min(axis=2) == largest - 1).all() else None  # 0 - 1 wraps around to the top.


def split_ternary(values_OI: np.ndarray, scale_shape: tuple[int, int]) -> tuple[np.ndarray, np.ndarray] | None:
    """int8 codes [inputs, outputs] and float32 scales, or None if the floats aren't of that form."""
    sizes_OI = magnitudes(values_OI := np.ascontiguousarray(values_OI))
    if (largest_OG := _shared(sizes_OI, values_OI.shape[1] // scale_shape[0])) is None:
        return None
    scale_GO = np.ascontiguousarray(largest_OG.view(values_OI.dtype).T, np.float32)
    scale = by_scale(scale_GO, scale_shape).max(axis=1)
    if ((scale_GO < scale) & (scale_GO != 0)).any():
        return None
    signs_OI = 1 - 2 * (values_OI.view(f"<i{values_OI.itemsize}") < 0).view(np.int8)
    return transposed(signs_OI * (sizes_OI != 0)), scale


def split_four_bits(values_IO: np.ndarray, block: int) -> tuple[np.ndarray, np.ndarray] | None:
    """int8 codes from -7 to 7 and a float16 scale for each `block` inputs, or None if that isn't exact."""
    if len(values_IO) % block:
        return None
    values_GBO = values_IO.reshape(-1, block, values_IO.shape[1])
    peak_G1O = np.abs(values_GBO).max(axis=1, keepdims=True)
    scale_G1O = np.where(peak_G1O, np.nan, 1)
    with np.errstate(all="ignore"):
        for top in range(7, 0, -1):
            trial = np.float32(np.float16(peak_G1O / top))
            fits = (np.clip(np.rint(values_GBO / trial), -7, 7) * trial == values_GBO).all(axis=1, keepdims=True)
            scale_G1O = np.where(fits, trial, scale_G1O)
    if np.isnan(scale_G1O).any():
        return None
    return np.rint(values_GBO / scale_G1O).astype(np.int8).reshape(values_IO.shape), scale_G1O[:, 0]


def transposed(bytes_RC: np.ndarray) -> np.ndarray:
    """Eight bytes at a time first, which is several times as fast."""
    if bytes_RC.shape[1] % 8:
        return np.ascontiguousarray(bytes_RC.T)
    words = np.ascontiguousarray(np.ascontiguousarray(bytes_RC).view(np.uint64).T)
    return words.view(bytes_RC.dtype).reshape(len(words), -1, 8).swapaxes(1, 2).reshape(bytes_RC.shape[::-1])


def _find_sharing(tensors: Sequence[Tensor], source: Source, unit: int = 1) -> tuple[Sharing | None, list[str]]:
    """The coarsest that holds for them all, in multiples of `unit`. With the tensors that passed and aren't all 0."""
    common, unit = math.gcd(*(each.shape[1] for each in tensors)), math.lcm(unit, *map(source.block, tensors))
    groups = [None, *(size for size in range(common, WORD_INPUTS - 1, -1) if common % size == size % unit == 0)]
    is_one_scale, passed = True, list[str]()
    for tensor in tensors:
        scales: set[int] = set()
        for rows in (slice(_FIRST_ROWS), *row_ranges(tensor.shape[0])):
            if (sizes := source.magnitudes(tensor, rows)) is None:
                return None, passed
            held = groups[0]
            while (shared := _shared(sizes, (groups[0] or tensor.shape[1]) // source.block(tensor))) is None:
                # What has passed so far is only known to hold for the divisors of its group.
                if not (groups := [size for size in groups[1:] if size and (held or size) % size == 0]):
                    return None, passed
            if (used := shared[shared != 0]).size:
                scales |= {int(used.min()), int(used.max())}
        is_one_scale &= len(scales) <= 1
        passed += [tensor.name] * bool(scales)
    return Sharing(groups[0], is_one_scale and not groups[0]) if passed else None, passed


def find_sharing(origin: str, projections: Sequence[Tensor], source: Source) -> Sharing | None:
    """Reads all of a model that is ternary, and a few rows of one that isn't."""
    sharing, passed = _find_sharing(projections, source)
    if passed and not sharing:
        log.info("Only some of the projections of %s are ternary, such as %s, so it loads as float.", origin, passed[0])
    return sharing


def find_table_group(config: ModelConfig, tables: Sequence[Tensor], source: Source) -> int | None:
    if config.weights == "float" or config.width % WORD_INPUTS:
        return None
    sharing, _ = _find_sharing(tables, source, WORD_INPUTS)
    return (sharing.group or config.width) if sharing else None


def found_ternary(ternary: StoredModel, floats: StoredModel, sharing: Sharing) -> StoredModel:
    """Of a file that other programs run as a float model."""
    log.info(
        "The weights of %s are -1, 0 or 1 times a scale for each %s, so it loads as ternary.", floats.origin, sharing
    )
    return dataclasses.replace(ternary, as_floats=floats)
