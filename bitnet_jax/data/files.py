"""A path, folder, glob or URL -> the files that it stands for, in a stable order."""

import contextlib
import dataclasses
import difflib
import glob
import logging
import os
import re
import stat
import sysconfig
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from bitnet_jax.data import remote
from bitnet_jax.errors import InputError
from bitnet_jax.system.files import explain_read_errors

log = logging.getLogger(__name__)

_FORMATS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".jsonlines"), "jsonl"),
    **dict.fromkeys((".tsv", ".tab"), "tsv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    ".json": "json",
    ".csv": "csv",
}
_COMPRESSION_SUFFIX = re.compile(r"\.(gz|gzip|zst|zstd|xz|bz2)$")
_HIDDEN = re.compile(r"\..*|~\$.*|.*~|__MACOSX|__pycache__|thumbs\.db|desktop\.ini", re.IGNORECASE | re.DOTALL)
_ABOUT_A_DATA_SET = re.compile(r"(readme|licen[cs]e)(\.md|\.txt)?|dataset_infos?\.json", re.IGNORECASE)
BUILTIN = "builtin:"
# Installed packages, tests, generated tables, and parts that distributions often leave out.
_LEFT_OUT = {
    *("site-packages", "dist-packages", "test", "tests", "idle_test", "__pycache__", "__phello__"),
    *("encodings", "entities.py", "_opcode_metadata.py", "stringprep.py", "locale.py", "token.py", "this.py"),
    *("idlelib", "tkinter", "turtledemo", "turtle.py", "lib2to3", "distutils", "ensurepip", "venv", "sitecustomize.py"),
    *("_pydecimal.py", "_pydatetime.py", "_pyio.py", "_pyrepl", "xml", "xmlrpc", "unittest", "multiprocessing"),
    *("asyncio", "email", "ctypes", "msilib"),
}


@dataclasses.dataclass(frozen=True)
class InputFile:
    path: str
    size: int | None
    stamp: str | None
    """Changes when the content does. None if the server offers nothing of the kind."""
    changed_at: float = 0.0
    is_local: bool = True
    is_named: bool = True
    """False for a file found through a folder or a glob. Such a file is left out if it is binary."""
    is_among_text: bool = False
    """Whether its source is mostly plain text. A table or JSON there may be just a catalogue of the text."""

    @property
    def name(self) -> str:
        return PurePosixPath(self.path if self.is_local else remote.without_query(self.path)).name

    @property
    def format(self) -> str:
        """What the name says the file holds."""
        return _FORMATS.get(PurePosixPath(_COMPRESSION_SUFFIX.sub("", self.name.lower())).suffix, "text")

    @contextlib.contextmanager
    def open(self, *, seekable: bool = False) -> Iterator[BinaryIO]:
        """The stored bytes. An error while they are read is reported as a problem with this file."""
        if self.is_local:
            with explain_read_errors(self.path), Path(self.path).open("rb") as handle:
                yield handle
        else:
            with remote.open_url(self.path, seekable) as handle:
                yield handle

    def check_unchanged(self) -> None:
        if self.is_local and _local_file(Path(self.path)).stamp != self.stamp:
            raise InputError(f"{self.path} changed while it was being read. Run again once it is complete.")


def expand(pattern: str) -> list[InputFile]:
    if pattern.startswith(BUILTIN):
        return [_local_file(path) for path in builtin_paths(pattern)]
    pattern = pattern.removeprefix("file://")
    with explain_read_errors(pattern):
        files = _remote_files(pattern) if remote.is_url(pattern) else _local_files(pattern)
    if not files:
        raise InputError(f"There are no files in {pattern}, hidden ones aside. Name a folder or a glob that has some.")
    return _without_descriptions(sorted(files, key=lambda file: file.path.split("/")))


def _local_files(pattern: str) -> list[InputFile]:
    path = Path(os.path.expanduser(pattern))  # noqa: PTH111 (pathlib raises on a name such as ~draft.txt)
    if path.is_dir():
        found = list(_walk(path, frozenset()))
    elif path.exists():  # before globbing, since a name may hold brackets
        return [_local_file(path)]
    elif glob.has_magic(pattern):
        matches = [Path(match) for match in glob.glob(str(path), recursive=True)]  # noqa: PTH207
        visible = [match for match in matches if match.name.startswith(".") or not _HIDDEN.fullmatch(match.name)]
        found = [file for match in visible for file in (_walk(match, frozenset()) if match.is_dir() else [match])]
        if not found:
            raise InputError(f"No file matches {pattern}. Check the glob; it is relative to {Path.cwd()}.")
    else:
        neighbours = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
        close = difflib.get_close_matches(path.name, neighbours, n=1)
        advice = f"Did you mean {path.with_name(close[0])}?" if close else f"Paths are relative to {Path.cwd()}."
        raise InputError(f"{pattern} doesn't exist. {advice}")
    return [dataclasses.replace(_local_file(file), is_named=False) for file in set(found)]


def _walk(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    real = folder.resolve()
    if real in above:  # a link that leads back up
        return
    for path in folder.iterdir():
        if _HIDDEN.fullmatch(path.name):
            continue
        if path.is_dir():
            yield from _walk(path, above | {real})
        elif path.is_file():
            yield path
        else:
            log.warning(f"Leaving out {path}, which is a broken link or not a regular file.")


def _local_file(path: Path) -> InputFile:
    with explain_read_errors(path):
        status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise InputError(f"{path} is a pipe or a device, which can't be read twice. Save its text to a file.")
    stamp = f"{status.st_ino}/{status.st_size}/{status.st_mtime_ns}/{status.st_ctime_ns}"
    return InputFile(str(path), status.st_size, stamp, status.st_ctime)


def _remote_files(pattern: str) -> list[InputFile]:
    return [
        InputFile(found.url, found.size, found.stamp, is_local=False, is_named=not found.below)
        for found in remote.list_url(pattern)
        if not any(map(_HIDDEN.fullmatch, found.below))
    ]


def _without_descriptions(files: list[InputFile]) -> list[InputFile]:
    """Beside a set of shards, a README describes the data and isn't part of it."""
    described = [file for file in files if file.is_named or not _ABOUT_A_DATA_SET.fullmatch(file.name)]
    if len(described) == len(files) or not any(file.format != "text" for file in described):
        return files
    left_out = ", ".join(sorted({file.name for file in set(files) - set(described)}))
    log.info(f"Leaving out the data set's {left_out}.")
    return described


def builtin_paths(name: str) -> list[Path]:
    if name != f"{BUILTIN}python":
        raise InputError(f"There is no source {name}. The only built-in one is {BUILTIN}python.")
    paths = _source_files(Path(sysconfig.get_path("stdlib")))
    if not paths:
        raise InputError(f"This Python comes without its source, so {name} is empty. Set data.train to a text file.")
    return paths


def _source_files(folder: Path) -> list[Path]:
    found = []
    for path in sorted(folder.iterdir()):
        if path.name in _LEFT_OUT or path.name.startswith(("_sysconfig", "config-", ".")):
            continue
        if path.is_dir():
            found += _source_files(path)
        elif path.suffix == ".py" and _is_utf8(path.read_bytes()):
            found.append(path)
    return found


def _is_utf8(content: bytes) -> bool:
    try:
        return bool(content.decode())
    except UnicodeDecodeError:
        return False
