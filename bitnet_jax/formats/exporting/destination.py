"""Where an export goes: it appears whole or not at all, and replaces only an earlier export."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from bitnet_jax.errors import InputError
from bitnet_jax.formats.checksums import EXPORT_FILE, exported_files, sha256_of
from bitnet_jax.formats.gguf.container import read_gguf
from bitnet_jax.formats.gguf.reader import DETAILS_KEY
from bitnet_jax.system.files import explain_write_errors, replacing

_FIX = "name another path. Nothing was changed"


def checked_destination(output: str | os.PathLike[str], is_folder: bool) -> Path:
    if "://" in os.fspath(output) or not os.fspath(output):
        raise InputError(f"An export is written to a local path, not to {os.fspath(output)!r}. Name one.")
    path = Path(output).expanduser().resolve()
    with explain_write_errors(path, _FIX):
        if path.exists() and (obstacle := _folder_obstacle(path) if is_folder else _file_obstacle(path)):
            kind = "folder" if is_folder else "file"
            raise InputError(f"{path} {obstacle}. Nothing was changed. Name a new {kind}, or remove this first.")
    return path


def _file_obstacle(path: Path) -> str | None:
    if not path.is_file():
        return "isn't a file, and a GGUF export is one"
    with contextlib.suppress(InputError):
        if not path.stat().st_size or DETAILS_KEY in read_gguf(path)[0]:
            return None
    return "exists, and isn't an earlier export"


def _folder_obstacle(path: Path) -> str | None:
    if not path.is_dir():
        return "isn't a folder, and this export is one"
    if Path.cwd().is_relative_to(path):
        return "holds the working directory, and an export replaces its folder"
    known = exported_files(path) if (path / EXPORT_FILE).is_file() else {}
    for entry in path.rglob("*"):
        name = entry.relative_to(path).as_posix()
        if name in (EXPORT_FILE, ".DS_Store") or (known and entry.is_dir() and not entry.is_symlink()):
            continue
        if name not in known:
            return f"holds {name}, which no export wrote"
        if sha256_of(entry) != known[name]:
            return f"holds {name}, which has changed since it was exported"
    return None


@contextlib.contextmanager
def writing_export(path: Path) -> Iterator[Path]:
    """Yield a path to write, which replaces `path` if the block succeeds."""
    with explain_write_errors(path, _FIX), replacing(path) as temporary:
        yield temporary
