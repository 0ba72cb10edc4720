import dataclasses
import io
from collections.abc import Iterator

from bitnet_jax.data.files import InputFile


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    encoding: str | None


@dataclasses.dataclass
class Tally:
    skipped: int = 0
    file_bytes: int = 0


def read_documents(file: InputFile, options: ReadOptions, tally: Tally) -> Iterator[tuple[bytes, bool]]:
    with io.TextIOWrapper(file.open(), options.encoding or "utf-8-sig") as text:
        while block := text.read(1 << 20):
            yield block.encode(), False
    yield b"", True
