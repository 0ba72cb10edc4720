import dataclasses
from pathlib import Path
from typing import BinaryIO

from bitnet_jax.data import builtin
from bitnet_jax.errors import InputError


@dataclasses.dataclass(frozen=True)
class InputFile:
    path: str
    size: int | None
    stamp: str | None
    changed_at: float
    format: str = "text"
    suffix: str = ""
    is_local: bool = True

    def open(self) -> BinaryIO:
        return Path(self.path).open("rb")

    def check_unchanged(self) -> None:
        if _local(Path(self.path)).stamp != self.stamp:
            raise InputError(f"{self.path} changed while it was being read. Run again once it is complete.")


def _local(path: Path) -> InputFile:
    if not path.is_file():
        raise InputError(f"{path} doesn't exist. Check the path.")
    status = path.stat()
    return InputFile(str(path), status.st_size, f"{status.st_size}/{status.st_ctime_ns}", status.st_ctime)


def expand(pattern: str) -> list[InputFile]:
    paths = builtin.builtin_paths(pattern) if pattern.startswith(builtin.PREFIX) else [Path(pattern)]
    return [_local(path) for path in paths]
