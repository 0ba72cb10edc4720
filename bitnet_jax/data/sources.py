import dataclasses
from collections.abc import Sequence

from bitnet_jax.config import DataConfig
from bitnet_jax.data.files import InputFile, expand
from bitnet_jax.data.reading import ReadOptions
from bitnet_jax.errors import InputError


@dataclasses.dataclass(frozen=True)
class Source:
    name: str
    label: str
    files: tuple[InputFile, ...]
    options: ReadOptions
    weight: float | None = None


def check_sources(data: DataConfig) -> None:
    resolve_sources(data)


def resolve_sources(data: DataConfig) -> tuple[list[Source], list[Source]]:
    if not data.train:
        raise InputError("data.train is not set. Name a file, a folder, a glob or a URL.")
    validation = [evaluation_source(list(map(str, data.validation)), data)] if data.validation else []
    return [evaluation_source(list(map(str, data.train)), data)], validation


def evaluation_source(paths: Sequence[str], data: DataConfig) -> Source:
    files = tuple(file for path in paths for file in expand(path))
    return Source("all", ", ".join(paths), files, ReadOptions(data.encoding))
