"""A file's tensors, read and written in chunks, and the sizes that it states. No mmap: its pages count as resident."""

import contextlib
import hashlib
import itertools
import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from bitnet_jax.config import ModelConfig
from bitnet_jax.config.architecture import FULL_ATTENTION, LINEAR_ATTENTION, LINEAR_SETTINGS, shortest_pattern
from bitnet_jax.config.checks import check_model
from bitnet_jax.config.fields import build
from bitnet_jax.data.rendering.conventions import Conventions
from bitnet_jax.data.tokenizers.base import Tokenizer
from bitnet_jax.errors import InputError
from bitnet_jax.migrations.configs import stamped_text
from bitnet_jax.system.files import explain_read_errors

PLAIN_TYPES: dict[str, np.dtype] = {
    "F64": np.dtype("<f8"),
    "F32": np.dtype("<f4"),
    "F16": np.dtype("<f2"),
    "BF16": np.dtype(jnp.bfloat16),
    "I8": np.dtype("i1"),
    "U8": np.dtype("u1"),
}

Chunks = Iterable[tuple[str, np.ndarray]]
"""Tensors by name, each in one or more consecutive pieces."""
MAX_SIZE = 1 << 22


class TypeAndShape(NamedTuple):
    type: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Tensor:
    path: Path
    name: str
    type: str
    shape: tuple[int, ...]
    offset: int
    size: int
    stamp: tuple[int, int]

    def raw(self, rows: slice = slice(None)) -> np.ndarray:
        """uint8 [rows, bytes]. A vector is one row."""
        count = math.prod(self.shape[:-1])
        start, stop, _ = rows.indices(count)
        content = np.empty((max(stop - start, 0), self.size // count), np.uint8)
        with opened(self.path) as file:
            file.seek(self.offset + start * content.shape[1])
            if file.readinto(content) != content.size or stamp_of(self.path) != self.stamp:
                raise InputError(f"{self.path} changed while it was being read. Try again once it is complete.")
        return content

    def split(self, shapes: Sequence[tuple[int, ...]]) -> "list[Tensor]":
        """Its rows, as consecutive matrices."""
        row_bytes = self.size // math.prod(self.shape[:-1])
        starts = itertools.accumulate((rows * row_bytes for rows, _ in shapes), initial=self.offset)
        return [
            replace(self, shape=own, offset=at, size=own[0] * row_bytes)
            for own, at in zip(shapes, starts, strict=False)
        ]

    def values(self, rows: slice = slice(None)) -> np.ndarray:
        """In the file's own type, and unchecked."""
        return self.raw(rows).view(PLAIN_TYPES[self.type])

    def floats(self, rows: slice = slice(None)) -> np.ndarray:
        return self.finite(self.values(rows).astype(np.float32, copy=False))

    def finite(self, values: np.ndarray) -> np.ndarray:
        if not np.isfinite(values).all():
            raise damaged(self.path, f"{self.name} holds NaN or infinity")
        return values


def damaged(path: Path | str, problem: str) -> InputError:
    return InputError(f"{path} is cut off or damaged: {problem}. Download or export it again.")


def unsupported(origin: Path | str, feature: str) -> InputError:
    return InputError(f"{origin} uses {feature}, which bitnet_jax doesn't implement. Choose a model without it.")


def stamp_of(path: Path) -> tuple[int, int]:
    """The size, and the time of the last change."""
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def stamp_of_model(config: object, tensors: Mapping[str, Tensor]) -> str:
    """Changes when the files or `config` do. Layer stores and LoRA runs record it."""
    files = sorted({(str(tensor.path.resolve()), tensor.stamp) for tensor in tensors.values()})
    return hashlib.sha256(stamped_text(config, files).encode()).hexdigest()


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Any]:
    with explain_read_errors(path, "Check that the model's files are all there."), path.open("rb") as file:
        yield file


def read_json(path: Path) -> dict[str, Any]:
    with opened(path) as file:
        try:
            content = json.loads(file.read())
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path} isn't valid JSON ({error}). Correct it, or download it again.") from error
    if not isinstance(content, dict):
        raise damaged(path, "it holds no JSON object")
    return content


def json_bytes(content: Any) -> bytes:
    return json.dumps(content, indent=1, ensure_ascii=False).encode() + b"\n"


def check_inventory(origin: str, found: Mapping[str, Tensor], expected: Mapping[str, tuple[int, ...]]) -> None:
    """Refuse missing and misshapen tensors, and extra ones, which would mean silently dropping a feature."""
    for name, shape in expected.items():
        if name not in found:
            raise InputError(f"{origin} lacks the tensor {name}, which its settings call for. Get a complete copy.")
        if found[name].shape != shape:
            raise InputError(
                f"{origin} is inconsistent: {name} has the shape {list(found[name].shape)}, and its settings call "
                f"for {list(shape)}. Use the settings that came with these weights."
            )
    if extra := sorted(set(found) - set(expected)):
        more = f" and {len(extra) - 1} more" if extra[1:] else ""
        raise InputError(
            f"{origin} holds the tensor {extra[0]}{more}, with no place in the model that its settings describe. "
            "Either they came with other weights, or it needs a feature that bitnet_jax doesn't implement."
        )


def as_bytes(array: np.ndarray) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def checked_size(origin: str, key: str, size: int) -> int:
    """The tensors to expect are found by tracing the model, and a wild size would crash there."""
    if not 1 <= size <= MAX_SIZE:
        raise InputError(f"{origin} has an invalid {key}: no model has one of {size:,}. Correct it.")
    return size


def model_config(
    origin: str, values: Mapping[str, Any], keys: Mapping[str, str], tensor_count: int, **known: Any
) -> ModelConfig:
    """`keys` gives, for each of our settings, its name in `values`."""
    for ours, theirs in keys.items():
        if theirs not in values:
            raise InputError(f"{origin} doesn't state {theirs}. Get a complete copy.")
        try:
            build(ModelConfig, {ours: values[theirs]})
        except InputError as error:
            raise InputError(f"{origin} has an invalid {theirs}: {error} Correct it.") from error
    settings = {ours: values[theirs] for ours, theirs in keys.items()} | known
    settings = _without_unused(settings, origin)
    config = build(ModelConfig, settings)
    if config.heads_fill_width and config.head_size % 2 == 0:
        config = build(ModelConfig, settings | {"head_dim": None})
    try:
        check_model(config)
    except InputError as error:
        raise InputError(f"{origin} has sizes that don't fit together: {error}") from error
    for ours in ("width", "ffn", "heads", "head_dim"):
        checked_size(origin, keys[ours], config.resolved[ours])
    if config.is_hybrid:
        checked_size(origin, "size of linear attention", config.linear_sizes.channels)
    if config.layers > tensor_count:
        raise InputError(f"{origin} states {config.layers} layers and has {tensor_count} tensors. Get a complete copy.")
    return config


def layer_types_by_interval(layers: int, interval: int) -> list[str]:
    """Every `interval`th layer has full attention."""
    return [LINEAR_ATTENTION if (layer + 1) % interval else FULL_ATTENTION for layer in range(min(layers, MAX_SIZE))]


def _without_unused(settings: dict[str, Any], origin: str) -> dict[str, Any]:
    """A file lists each layer's type, and states the sizes of linear attention even if no layer has it."""
    if "layer_types" not in settings:
        return settings
    types = list(settings["layer_types"])
    if len(types) != settings["layers"]:
        raise InputError(f"{origin} states {settings['layers']!r} layers and {len(types)} layer types. Correct it.")
    if others := set(types) - {FULL_ATTENTION, LINEAR_ATTENTION}:
        raise unsupported(origin, f"the layer type {min(others)}")
    unused = LINEAR_SETTINGS * (LINEAR_ATTENTION not in types)
    return {name: value for name, value in settings.items() if name not in unused} | {
        "layer_types": shortest_pattern(types)
    }


def check_vocabulary(origin: str, rows: int, tokenizer: Tokenizer, conventions: Conventions) -> None:
    used = itertools.chain([tokenizer.vocab_size - 1, conventions.bos_id or 0], conventions.special_tokens.values())
    if (largest := max(used)) >= rows:
        raise InputError(
            f"{origin} is inconsistent: its tokenizer has ids up to {largest:,}, and its embedding only {rows:,} rows. "
            "Use the tokenizer that came with these weights."
        )
