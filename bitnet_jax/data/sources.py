"""The `data` settings -> sources: named sets of files, each with the options to read them."""

import dataclasses
import logging
import os
from collections.abc import Sequence
from typing import Any, TypeVar

from bitnet_jax.config import DataConfig
from bitnet_jax.config.data import SourceConfig
from bitnet_jax.data.files import InputFile, expand
from bitnet_jax.data.reading.options import ReadOptions
from bitnet_jax.errors import InputError

log = logging.getLogger(__name__)

T = TypeVar("T")

_FORMATS_THAT_USE = {
    "text_key": {"jsonl", "json", "csv", "tsv", "parquet"},
    "prompt_key": {"jsonl", "json", "csv", "tsv", "parquet"},
    "separator": {"text"},
    "delimiter": {"csv", "tsv"},
    "quotes": {"csv", "tsv"},
    "encoding": {"text", "jsonl", "json", "csv", "tsv"},
}


@dataclasses.dataclass(frozen=True)
class Source:
    name: str
    """Its name in metrics, as in val_loss/NAME."""
    label: str
    """Its name in messages."""
    files: tuple[InputFile, ...]
    options: ReadOptions
    weight: float | None = None


def check_sources(data: DataConfig) -> None:
    """Refuse a missing file or an option that nothing uses, without reading any text."""
    resolve_sources(data)


def resolve_sources(data: DataConfig) -> tuple[list[Source], list[Source]]:
    """The training sources, and those of data.validation."""
    if not data.train:
        raise InputError("data.train is not set. Name a file, a folder, a glob or a URL.")
    train_entries, validation_entries = _entries(data.train), _entries(data.validation)
    train = _sources("data.train", train_entries, data)
    validation = _sources("data.validation", validation_entries, data)
    for option in _FORMATS_THAT_USE:
        pairs = zip([*train_entries, *validation_entries], [*train, *validation], strict=True)
        inheriting = [source for entry, source in pairs if getattr(entry, option) is None]
        if getattr(data, option) != getattr(DataConfig, option):
            _check_used("data", option, inheriting)
    held_out = {_canonical_path(file) for source in validation for file in source.files}
    return [_without_validation_files(source, held_out) for source in train], validation


def evaluation_source(paths: Sequence[str], data: DataConfig) -> Source:
    """`paths`, read with the options of `data`. Unused options are allowed, since they come from training."""
    if not paths:
        raise InputError("There is nothing to read. Name a file, a folder, a glob or a URL.")
    return _source(SourceConfig(_as_tuple(paths)), "all", data)


def _as_tuple(given: str | Sequence[T]) -> tuple[str | T, ...]:
    """A bare string is one path, not a sequence of characters."""
    return (given,) if isinstance(given, str) else tuple(given)


def _entries(given: Sequence[str | SourceConfig]) -> list[SourceConfig]:
    """A list of bare paths is one source. In a mixture, each item is a source."""
    given = _as_tuple(given)
    paths = tuple(entry for entry in given if isinstance(entry, str))
    if paths and len(paths) == len(given):
        return [SourceConfig(paths, name="all")]
    return [
        SourceConfig((entry,)) if isinstance(entry, str) else dataclasses.replace(entry, path=_as_tuple(entry.path))
        for entry in given
    ]


def _sources(key: str, entries: Sequence[SourceConfig], data: DataConfig) -> list[Source]:
    taken = [entry.name for entry in entries if entry.name]
    if len(set(taken)) < len(taken):
        raise InputError(f"Two sources of {key} have the name {max(taken, key=taken.count)}. Rename one.")
    sources = []
    for index, entry in enumerate(entries):
        name = entry.name or _name_from_path(entry.path[0])
        while not entry.name and name in taken:
            name = f"{name}-{index}"
        taken.append(name)
        sources.append(_source(entry, name, data))
        for option in _FORMATS_THAT_USE:
            if getattr(entry, option) is not None:
                _check_used(f"{key}[{index}]", option, sources[-1:])
    return sources


def _name_from_path(path: str) -> str:
    """The last part that has no wildcard, without its extensions."""
    stems = [part.partition(".")[0] for part in path.split("/") if not set(part) & set("*?[")]
    return next(filter(None, reversed(stems)), "source")


def _source(entry: SourceConfig, name: str, data: DataConfig) -> Source:
    options: dict[str, Any] = {}
    for field in dataclasses.fields(ReadOptions):
        own = getattr(entry, field.name, None)
        options[field.name] = getattr(data, field.name, field.default) if own is None else own
    files: dict[str, InputFile] = {}
    for pattern in entry.path:
        found = {_canonical_path(file): file for file in expand(pattern)}
        if repeated := found.keys() & files.keys():
            log.warning(f"{found[min(repeated)].path} is listed twice, and is read once. Use a weight to repeat it.")
        files |= found
    label = ", ".join(entry.path[:3]) + (f" and {len(entry.path) - 3} more" if len(entry.path) > 3 else "")
    return Source(name, label, _noting_plain_text([*files.values()]), ReadOptions(**options), entry.weight)


def _noting_plain_text(files: Sequence[InputFile]) -> tuple[InputFile, ...]:
    text_bytes = sum(file.size or 0 for file in files if file.format == "text")
    is_mostly_text = 2 * text_bytes > sum(file.size or 0 for file in files)
    return tuple(dataclasses.replace(file, is_among_text=is_mostly_text) for file in files)


def _check_used(key: str, option: str, sources: Sequence[Source]) -> None:
    formats = {source.options.format_of(file) for source in sources for file in source.files}
    if not formats & _FORMATS_THAT_USE[option]:
        reason = f"the files are read as {' and '.join(sorted(formats))}" if formats else "each source has its own"
        raise InputError(
            f"{key}.{option} has no effect, as {reason}. It is for {', '.join(sorted(_FORMATS_THAT_USE[option]))}. "
            f"Remove it, or set {key}.format."
        )


def _canonical_path(file: InputFile) -> str:
    return os.path.realpath(file.path) if file.is_local else file.path


def _without_validation_files(source: Source, held_out: set[str]) -> Source:
    kept = tuple(file for file in source.files if _canonical_path(file) not in held_out) if held_out else source.files
    if not kept:
        raise InputError(
            f"{source.label} is both training and validation text. "
            "Remove data.validation, and a part of the training text is held out."
        )
    if len(kept) < len(source.files):
        log.info(f"Not training on {len(source.files) - len(kept):,} of {source.label}'s files: they are validation.")
    return dataclasses.replace(source, files=kept)
